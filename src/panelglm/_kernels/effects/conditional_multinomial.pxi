# The conditional multinomial logit: each stratum's outcomes given how often each level occurs.
#
# A state is a vector of counts so far. forward[s] is the chance that the first rows reach it and
# backward[s] the chance that the rest complete it. The strata of a bundle have the same counts,
# so they share one lattice of states.

cdef class ConditionalMultinomial(BundleSum):
    """`states` is the most that any stratum has. Weights are constant in a stratum."""

    cdef Py_ssize_t levels, states
    cdef (Py_ssize_t*) counts, stride  # by level: its total, and how far one more moves the state's index
    cdef Py_ssize_t* time  # by state: the rows that it has used
    cdef unsigned char* moves  # by state and level: bit 1 if that level can lead to it, bit 2 if from it
    cdef (vec*) p, forward, backward, carried, joint, shift
    cdef vec** later  # by predictor and entry: what is multiplied by that predictor's columns
    cdef double* half

    def __init__(self, Bundles bundles not None, Py_ssize_t states):
        self.attach(bundles, bundles.source.entries, 1)
        cdef Py_ssize_t j, s = self.capacity, predictors = self.family.predictors, size = self.size
        self.levels = predictors + 1
        self.counts, self.stride = self.indices(2 * self.levels), self.indices(self.levels)
        self.counts[0] = -1
        self.time = self.indices(states)
        self.moves = <unsigned char*>self.take(states * self.levels)
        self.p, self.shift = self.vectors(self.levels * s), self.vectors(self.levels)
        self.forward, self.backward = self.vectors(states), self.vectors(states)
        self.carried = self.vectors(states * (size // predictors))
        self.joint = self.vectors(s * predictors * size)
        self.later = self.pointers(predictors * size)
        for j in range(predictors * size):
            self.later[j] = self.joint + j * s
        self.half = self.doubles(size * size)

    cdef void lay_out(self, const RowBlock* r) noexcept nogil:
        cdef Py_ssize_t k, t, s, levels = self.levels
        cdef Py_ssize_t* digit = self.counts + levels
        memset(digit, 0, levels * sizeof(Py_ssize_t))
        for t in range(r.n):
            digit[<Py_ssize_t>(<double*>(r.y + t))[0]] += 1
        if memcmp(digit, self.counts, levels * sizeof(Py_ssize_t)) == 0:
            return
        self.states = 1
        for k in range(levels):
            self.counts[k], self.stride[k], digit[k] = digit[k], self.states, 0
            self.states *= self.counts[k] + 1
        for s in range(self.states):
            self.time[s] = 0
            for k in range(levels):
                self.time[s] += digit[k]
                self.moves[s * levels + k] = (digit[k] > 0) + 2 * (digit[k] < self.counts[k])
            for k in range(levels):
                digit[k] = digit[k] + 1 if digit[k] < self.counts[k] else 0
                if digit[k]:
                    break

    cdef void favour_observed(self, const RowBlock* r) noexcept nogil:
        """Shift each level's predictors in p, which cancels, until every row's own outcome is likeliest.

        Such shifts exist if no other order of the outcomes is likelier, as under separation, and are then
        shortest paths between the levels (Bellman and Ford). The chances that matter cannot underflow.
        """
        cdef Py_ssize_t k, t, _sweep, s = self.capacity
        cdef vec own
        fill(self.shift, self.levels, 0.0)
        for _sweep in range(min(self.levels, r.n)):
            for t in range(r.n):
                own = self.shift[0] + self.p[t]
                for k in range(1, self.levels):
                    own = where(equal(r.y[t], k), self.shift[k] + self.p[k * s + t], own)
                for k in range(self.levels):
                    self.shift[k] = vmin(self.shift[k], own - self.p[k * s + t])
        for k in range(self.levels):
            for t in range(r.n):
                self.p[k * s + t] = self.p[k * s + t] + self.shift[k]

    cdef void set_chances(self, const Bundle* b, const RowBlock* r) noexcept nogil:
        """Rescale p by row and by level, which cancels, until the counts are typical: nothing underflows."""
        cdef Py_ssize_t k, t, sweep, n = b.length, s = self.capacity
        cdef vec top, reached, largest = 0.0
        cdef vec* p = self.p
        cdef bint near
        fill(p, n, 0.0)
        for k in range(1, self.levels):
            for t in range(n):
                p[k * s + t] = self.base[(k - 1) * s + b.at + t]
                largest = vmax(largest, vabs(p[k * s + t]))
        if any_lane(less(50.0, largest)):
            self.favour_observed(r)
        for t in range(n):
            top = -INFINITY
            for k in range(self.levels):
                if self.counts[k]:
                    top = vmax(top, p[k * s + t])
            for k in range(self.levels):
                p[k * s + t] = vexp(p[k * s + t] - top) if self.counts[k] else splat(0.0)
        for sweep in range(50):
            near = sweep > 0
            for k in range(self.levels):
                if self.counts[k]:
                    reached = total(p + k * s, n)
                    near = near and all_lanes(less(vabs(reached - self.counts[k]), 2.0))
                    scale_by(p + k * s, self.counts[k] / reached, n)
            for t in range(n):
                top = 0.0
                for k in range(self.levels):
                    top = top + p[k * s + t]
                top = 1.0 / top
                for k in range(self.levels):
                    p[k * s + t] = p[k * s + t] * top
            if near:
                break

    cdef void add_bundle(self, Py_ssize_t index, int order, double* out) noexcept nogil:
        cdef const Bundle* b = self.bundles.bundle + index
        cdef RowBlock r = window(self.rows, b)
        cdef Py_ssize_t k, t, state, levels = self.levels, s = self.capacity
        cdef vec v, chance, weight = r.w[0]
        self.lay_out(&r)
        self.set_chances(b, &r)
        self.forward[0] = 1.0
        for state in range(1, self.states):
            v, t = 0.0, self.time[state] - 1
            for k in range(levels):
                if self.moves[state * levels + k] & 1:
                    v = v + self.forward[state - self.stride[k]] * self.p[k * s + t]
            self.forward[state] = v
        out[0] -= lane_sum(weight * vlog(self.forward[self.states - 1]))
        self.backward[self.states - 1] = 1.0 / self.forward[self.states - 1]
        for k in range(levels - 1):
            fill(r.d1 + k * s, r.n, 0.0)
        for state in range(self.states - 2, -1, -1):
            v, t = 0.0, self.time[state]
            for k in range(levels):
                if self.moves[state * levels + k] & 2:
                    chance = self.backward[state + self.stride[k]] * self.p[k * s + t]
                    v = v + chance
                    if k:
                        r.d1[(k - 1) * s + t] = r.d1[(k - 1) * s + t] + self.forward[state] * chance
            self.backward[state] = v
        if order > GRADIENT and self.size:
            self.add_pairs(b, &r)
        for t in range(r.n):
            chance = self.p[t]
            for k in range(1, levels):
                chance = where(equal(r.y[t], k), self.p[k * s + t], chance)
                r.d1[(k - 1) * s + t] = weight * (
                    where(equal(r.y[t], k), 1.0, 0.0) - r.d1[(k - 1) * s + t]
                )
            r.value[t] = weight * vlog(chance)

    cdef void add_pairs(self, const Bundle* b, const RowBlock* r) noexcept nogil:
        """For each row and level, the expected scores of earlier rows jointly with that outcome.

        r.d1 holds each row's conditional chances. The scores of one predictor go at a time.
        """
        cdef Py_ssize_t predictor, state, k, j, t, levels = self.levels, s = self.capacity
        cdef Py_ssize_t size = self.size, width = size // (levels - 1)
        cdef (vec*) here, target
        cdef vec** x
        cdef vec chance
        self.entry_dots(r.d1, b.at, r.n, self.queue[0] + self.queued, self.queue_size)
        self.queue_weight[self.queued] = r.w[0]
        self.queued += 1
        for j in range((levels - 1) * size):
            fill(self.later[j] + b.at, r.n, 0.0)
        for predictor in range(levels - 1):
            if not self.counts[predictor + 1]:
                continue
            x = self.x + predictor * width
            for j in range(width):  # half, because the sum is added to its transpose
                target = self.later[predictor * (size + width) + j] + b.at
                add_product(target, 0.5, r.d1 + predictor * s, x[j] + b.at, r.n)
            fill(self.carried, width, 0.0)
            for state in range(1, self.states - 1):
                here, t = self.carried + state * width, self.time[state] - 1
                if not self.moves[state * levels + predictor + 1] & 1:
                    continue
                chance = self.forward[state - self.stride[predictor + 1]] * self.p[(predictor + 1) * s + t]
                for j in range(width):
                    here[j] = chance * x[j][b.at + t]
                for k in range(levels):
                    j = state - self.stride[k]
                    if self.moves[state * levels + k] & 1 and self.moves[j * levels + predictor + 1] & 1:
                        add_scaled(here, self.p[k * s + t], self.carried + j * width, width)
                for k in range(1, levels):
                    if self.moves[state * levels + k] & 2:
                        chance = self.backward[state + self.stride[k]] * self.p[k * s + t + 1]
                        target = self.later[(k - 1) * size + predictor * width] + b.at + t + 1
                        for j in range(width):
                            target[j * s] = target[j * s] + chance * here[j]

    cdef void add_chunk(self, int order, double* out) noexcept nogil:
        cdef Py_ssize_t i, j, size = self.size, width = size // self.family.predictors
        self.add_rows(GRADIENT, out)
        if order == GRADIENT:
            return
        clear(self.half, size * size)
        for i in range(self.family.predictors):
            add_gram(
                self.x + i * width, width, self.later + i * size, size, self.rows.w, self.rows.n,
                self.half + i * width * size, size, False,
            )
        for i in range(size):
            for j in range(i + 1):
                out[1 + size + i * size + j] -= self.half[i * size + j] + self.half[j * size + i]
