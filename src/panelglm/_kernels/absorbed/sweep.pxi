# One pass over the rows for a Newton step in the coefficients and all the absorbed effects.
#
# With W the rows' curvature, the columns are the working residual d1 / W, the regressors, and for a
# shape its cross-curvature over W. Each is taken less its projection on the terms as known so far,
# and then less its projection on the groups. What is left, Z, gives Z'WZ and D'WZ.

cdef enum:
    SWEEP_ROWS = 256  # rows worked on at once, unless one group has more


cdef enum:
    # Sums over the rows, and then two maxima.
    TOTAL_VALUE, GROUP_DECREMENT, TOTAL_WEIGHT, SHAPE_SLOPE, SHAPE_CURVATURE, CONVEX_GROUPS
    LONGEST_MOVE, OVERSHOOT, TALLIES


cdef struct Stretch:
    Py_ssize_t first, last  # its groups
    Py_ssize_t row, count  # its rows
    RowBlock rows
    vec* columns  # a stride apart
    vec* z  # for each block of LANES columns, a vector for each row
    (vec*) weight, before
    vec* recursions  # NULL unless the likelihood is conditional


cdef inline void add_row_products(
    const vec* left, const vec* right, const double* w, Py_ssize_t n, Py_ssize_t height, vec* out
) noexcept nogil:
    """out[a] += sum of w left[lane a] right. Even and odd rows are summed apart, for speed."""
    cdef vec[8] even, odd
    cdef vec v
    cdef Py_ssize_t a, i
    for a in range(height):
        even[a] = odd[a] = 0.0
    for i in range(0, n - 1, 2):
        v = w[i] * right[i]
        for a in range(height):
            even[a] = even[a] + (<const double*>(left + i))[a] * v
        v = w[i + 1] * right[i + 1]
        for a in range(height):
            odd[a] = odd[a] + (<const double*>(left + i + 1))[a] * v
    v = w[n - 1] * right[n - 1] if n % 2 else splat(0.0)
    for a in range(height):
        out[a] = out[a] + (even[a] + odd[a] + (<const double*>(left + n - 1))[a] * v)


cdef inline double short_dot(const double* a, const double* b, Py_ssize_t n) noexcept nogil:
    """For arrays that may be read a vector past their end."""
    cdef double[8] lanes = [0, 1, 2, 3, 4, 5, 6, 7]
    cdef vec s = 0.0
    while n > LANES:
        s, a, b, n = s + load(a) * load(b), a + LANES, b + LANES, n - LANES
    return lane_sum(s + where(less(load(lanes), <double>n), load(a) * load(b), 0.0))


cdef inline void columns_to_rows(
    const double* columns, Py_ssize_t stride, Py_ssize_t height, const vec* units, Py_ssize_t n, vec* z
) noexcept nogil:
    cdef vec[8] unit
    cdef vec v
    cdef Py_ssize_t a, i
    for a in range(height):
        unit[a] = units[a]
    for i in range(n):
        v = columns[i] * unit[0]
        for a in range(1, height):
            v = v + columns[a * stride + i] * unit[a]
        z[i] = v


cdef class Sweep(TableSum):
    """The source's rows must be in the order of `factors`. `weights` replace its own."""

    cdef Source source
    cdef Factors factors
    cdef readonly Py_ssize_t width  # of Z
    cdef public double ridge  # W is at least this times the row's weight
    cdef Py_ssize_t blocks, dense_blocks, stride, head
    cdef Stretch* chunks  # each worker's scratch
    cdef vec* units  # the identity matrix, for LANES columns or the dense terms' unknowns
    cdef vec* projection  # by block and unknown
    cdef vec* sums  # Z'WZ, and then a table for each block of D'WZ and of the dense terms' equations
    cdef double* tallies
    cdef double total_weight
    # What the next step needs of this one. By row: W, and the groups' slopes made orthonormal under it.
    cdef (double*) weight, basis
    # By group: 1 / sum of W; and for each effect, how the residual and the shape's column load on it.
    cdef (double*) inverse_weight, pull, coupling
    # The request in hand.
    cdef (const double*) prior, eta, step, effect_step
    cdef (double*) trial, scores, left
    cdef double log_shape, least, loss
    cdef bint expected, positive, equations, by_row

    def __init__(self, Source source not None, Factors factors not None, Py_ssize_t threads, run):
        cdef Py_ssize_t k, d = 1 + factors.slopes, n = factors.rows, predictors = source.family.predictors
        if source.rows != n or predictors != 1 + source.family.shaped:
            raise ValueError("a sweep needs the factors' rows, and one predictor")
        self.source, self.factors, self.width = source, factors, source.columns + predictors
        self.blocks, self.dense_blocks = vectors_for(self.width), vectors_for(factors.dense_size)
        self.head = self.blocks * self.blocks * LANES
        cdef Py_ssize_t length = self.head + (self.blocks + self.dense_blocks) * factors.size
        self.divide(factors.start, factors.groups, length, threads, run)
        self.sums, self.projection = self.vectors(length), self.vectors(self.blocks * factors.size)
        fill(self.projection, self.blocks * factors.size, 0.0)
        self.units = self.vectors(2 * (LANES + factors.dense_size) + 1) + LANES + factors.dense_size
        fill(self.units - LANES - factors.dense_size, 2 * (LANES + factors.dense_size) + 1, 0.0)
        for k in range(LANES):
            (<double*>(self.units + k))[k] = 1.0
        self.tallies = self.doubles(self.parts * TALLIES)
        self.inverse_weight = self.doubles(factors.groups * (1 + d * predictors))
        self.pull = self.inverse_weight + factors.groups
        self.coupling = self.pull + d * factors.groups if source.family.shaped else NULL
        self.weight = <double*>self.hold(np.empty(d * n + LANES), cnp.NPY_DOUBLE, d * n + LANES)
        self.basis = self.weight + n
        self.stride = vectors_for(min(n, max(SWEEP_ROWS, factors.longest))) | 1
        self.chunks = <Stretch*>self.take(self.workers * sizeof(Stretch))
        for k in range(self.workers):
            self.allocate(self.chunks + k)

    cdef int allocate(self, Stretch* c) except -1:
        cdef Py_ssize_t s = self.stride, predictors = self.source.family.predictors
        cdef Py_ssize_t wide = self.blocks * LANES * s
        cdef vec* v = self.vectors(2 * wide + s * (5 + 2 * predictors + pair(predictors, 0)))
        c.columns, c.z, c.weight, c.before = v, v + wide, v + 2 * wide, v + 2 * wide + s
        fill(v, 2 * wide, 0.0)
        c.rows = rows_in(c.before + 3 * s, s, predictors, False)
        c.recursions = NULL
        c.rows.y, c.rows.w = c.before + s, c.before + 2 * s
        return 0

    def condition(self):
        """From now on, take a logit's likelihood given each group's total."""
        cdef Py_ssize_t k
        for k in range(self.workers):
            self.chunks[k].recursions = self.vectors(conditional_scratch(self.factors.longest))

    cdef inline void read(self, const Stretch* c, const double* data, vec* out, double absent) noexcept nogil:
        cdef Py_ssize_t i, whole = c.count // LANES
        if data == NULL:
            fill(out, c.rows.n, absent)
            return
        data += c.row
        for i in range(whole):
            prefetch(data + SWEEP_ROWS + i * LANES)
            out[i] = load(data + i * LANES)
        if whole < c.rows.n:
            pad(out + whole, data + whole * LANES, c.count - whole * LANES, data[0])

    cdef void load(self, Stretch* c) noexcept nogil:
        cdef Py_ssize_t i, j, p = self.source.columns
        cdef vec* out
        cdef vec centre, scale
        for j in range(self.factors.terms.count):
            for i in range(0, c.count, 8):
                prefetch(<const double*>(self.factors.terms.code[j] + c.row + SWEEP_ROWS + i))
        for j in range(p):
            out = c.columns + (1 + j) * self.stride
            centre, scale = self.source.centre[j], self.source.scale[j]
            self.read(c, self.source.data[j], out, 0.0)
            for i in range(c.rows.n):
                out[i] = (out[i] - centre) * scale
        self.read(c, self.source.data[p], c.rows.y, 0.0)
        self.read(c, self.prior, c.rows.w, 1.0)
        for i in range(c.count, c.rows.n * LANES):
            (<double*>c.rows.w)[i] = 0.0
        self.read(c, self.eta, c.before, 0.0)
        if self.coupling:
            fill(c.rows.eta + self.stride, c.rows.n, self.log_shape)

    cdef void move(self, Stretch* c) noexcept nogil:
        """The predictors after the step. Each group's own step follows from the others'."""
        cdef Py_ssize_t a, g, i, j, k, end, n = c.rows.n, rows = self.factors.rows
        cdef Py_ssize_t groups = self.factors.groups, p = self.source.columns
        cdef const Terms* terms = &self.factors.terms
        cdef const Py_ssize_t* start = self.factors.start
        cdef const Py_ssize_t* code
        cdef (const double*) table, q, w = self.weight + c.row
        cdef vec* change = c.rows.eta
        cdef double* t = <double*>change
        cdef double* spread = <double*>c.z
        cdef double own
        fill(change, n, 0.0)
        for j in range(p):
            add_scaled(change, self.step[j], c.columns + (1 + j) * self.stride, n)
        for k in range(terms.count):
            table, code, j = self.effect_step + terms.first[k], terms.code[k] + c.row, 0
            if terms.value[k] == NULL:
                for i in range(c.count // LANES):
                    change[i] = change[i] + gather(table, code + i * LANES)
                j = c.count // LANES * LANES
            for i in range(j, c.count):
                t[i] += table[code[i]] * term_value(terms, k, c.row + i)
        for g in range(c.first, c.last):
            j, end = start[g] - c.row, start[g + 1] - c.row
            own = self.pull[g] - (self.step[p] * self.coupling[g] if self.coupling else 0.0)
            own -= short_dot(w + j, t + j, end - j) * self.inverse_weight[g]
            # The last vector spills into the next group, which then writes over it.
            for i in range(vectors_for(end - j)):
                store(spread + j + i * LANES, own)
        add_scaled(change, 1.0, c.z, n)
        for a in range(self.factors.slopes):
            q = self.basis + a * rows + c.row
            for g in range(c.first, c.last):
                j, end, k = start[g] - c.row, start[g + 1] - c.row, (1 + a) * groups + g
                own = self.pull[k] - (self.step[p] * self.coupling[k] if self.coupling else 0.0)
                for i in range(j, end):
                    own -= w[i] * q[i] * t[i]
                for i in range(j, end):
                    t[i] += own * q[i]
        add_scaled(change, 1.0, c.before, n)

    cdef void weigh(self, Stretch* c, double* tally) noexcept nogil:
        """The family's derivatives, and from them W and the first and last columns."""
        cdef RowBlock r = c.rows
        cdef Py_ssize_t i, s = self.stride
        cdef vec value = 0.0, weight = 0.0, longest = 0.0, overshoot = 0.0, slope = 0.0, curvature = 0.0
        cdef vec d1, w, change, u, floor, least = self.least, ridge = self.ridge, loss = -self.loss
        cdef lanemask live
        cdef bint positive = self.positive
        if c.recursions:
            condition_groups(r, self.factors.start + c.first, c.last - c.first, c.recursions)
        else:
            family_rows(&self.source.family, &r, self.expected)
        add_eta_free_terms(&self.source.family, &r)
        for i in range(r.n):
            live = less(0.0, r.w[i])
            r.d1[i] = d1 = where(live, r.d1[i], 0.0)
            w = where(live, -r.d2[i], 0.0)
            floor = least * vabs(d1) + ridge * r.w[i]
            w = where(less(w if positive else vabs(w), floor), floor, w)
            c.weight[i], c.columns[i] = w, d1 / where(equal(w, 0.0), 1.0, w)
            value, weight = value + where(live, r.value[i], 0.0), weight + w
            change = where(live, r.eta[i] - c.before[i], 0.0)
            longest = vmax(longest, vabs(change))
            overshoot = vmax(overshoot, where(less(change * d1, loss), vabs(change), 0.0))
        for i in range(r.n if self.coupling else 0):
            live, w = less(0.0, r.w[i]), c.weight[i]
            u = where(equal(w, 0.0), 0.0, -r.d2[s + i] / w)
            c.columns[(self.width - 1) * s + i] = u
            r.d1[s + i] = where(live, r.d1[s + i], 0.0) - u * r.d1[i]
            slope = slope + r.d1[s + i]
            curvature = curvature - where(live, r.d2[2 * s + i], 0.0) - w * u * u
        tally[<int>TOTAL_VALUE] += lane_sum(value)
        tally[<int>TOTAL_WEIGHT] += lane_sum(weight)
        tally[<int>SHAPE_SLOPE] += lane_sum(slope)
        tally[<int>SHAPE_CURVATURE] += lane_sum(curvature)
        tally[<int>LONGEST_MOVE] = max(tally[<int>LONGEST_MOVE], lane_max(longest))
        tally[<int>OVERSHOOT] = max(tally[<int>OVERSHOOT], lane_max(overshoot))
        copy(self.weight + c.row, c.weight, c.count)

    cdef void orthonormalise(self, const Stretch* c, double* tally) noexcept nogil:
        """Gram-Schmidt on each group's slopes. One that adds nothing to those before it becomes zero."""
        cdef Py_ssize_t a, b, g, i, first, end, rows = self.factors.rows
        cdef const double* w = self.weight
        cdef (double*) q, earlier
        cdef double total, s, before, after
        for g in range(c.first, c.last):
            first, end, total = self.factors.start[g], self.factors.start[g + 1], 0.0
            for i in range(first, end):
                total += w[i]
            for a in range(self.factors.slopes):
                q, s, before, after = self.basis + a * rows, 0.0, 0.0, 0.0
                for i in range(first, end):
                    q[i] = self.factors.slope[a][i]
                    s, before = s + w[i] * q[i], before + fabs(w[i]) * q[i] * q[i]
                s = s / total if total > 0.0 else 0.0
                for i in range(first, end):
                    q[i] -= s
                for b in range(a):
                    earlier, s = self.basis + b * rows, 0.0
                    for i in range(first, end):
                        s += w[i] * q[i] * earlier[i]
                    for i in range(first, end):
                        q[i] -= s * earlier[i]
                for i in range(first, end):
                    after += w[i] * q[i] * q[i]
                tally[<int>CONVEX_GROUPS] += after < -1e-18 * before
                s = 1.0 / sqrt(after) if after > 1e-18 * before + 1e-290 else 0.0
                for i in range(first, end):
                    q[i] *= s

    cdef inline void sweep_block(
        self, const Stretch* c, int shape, Py_ssize_t b, bint dense, vec* table, double* tally
    ) noexcept nogil:
        """Take the projections from a block of columns, and add D'W times what is left to the table."""
        cdef Terms terms = self.factors.terms
        cdef Py_ssize_t a, g, i, first, end, groups = self.factors.groups, slopes = self.factors.slopes
        cdef Py_ssize_t row = c.row, last_lane = (self.width - 1) % LANES
        cdef const Py_ssize_t* start = self.factors.start
        cdef const vec* known = self.projection + (0 if dense else b * self.factors.size)
        cdef vec* z = c.z + (0 if dense else b * LANES * self.stride)
        cdef const double* w = <double*>c.weight
        cdef const double* q
        cdef double* inverse_weight = self.inverse_weight
        cdef bint leads = b == 0 and not dense
        cdef bint coupled = self.coupling != NULL and b == self.blocks - 1 and not dense
        cdef vec v, origin, s
        cdef double total, inverse, decrement = 0.0, convex = 0.0
        for g in range(c.first, c.last):
            first, end = start[g] - row, start[g + 1] - row
            # Measured from one of its rows, a group's rounding is that of its spread, not of its mean.
            i = first
            while w[i] == 0.0 and i < end - 1:
                i += 1
            origin = z[i] if dense else z[i] - looked_up(&terms, shape, known, row + i)
            s, total = 0.0, 0.0
            for i in range(first, end):
                v = (z[i] if dense else z[i] - looked_up(&terms, shape, known, row + i)) - origin
                z[i], s, total = v, s + w[i] * v, total + w[i]
            inverse = 1.0 / total if total > 1e-290 else 0.0
            s = s * inverse if total > 1e-290 else -origin  # a group without weight has no effect
            v = s + origin
            if leads:
                inverse_weight[g], self.pull[g] = inverse, (<double*>&v)[0]
                decrement += total * self.pull[g] * self.pull[g]
                convex += total < 0.0
            if coupled:
                self.coupling[g] = (<double*>&v)[last_lane]
            for a in range(slopes):
                q, v = self.basis + a * self.factors.rows + row, 0.0
                for i in range(first, end):
                    v = v + (w[i] * q[i]) * (z[i] - s)
                for i in range(first, end):
                    z[i] = z[i] - q[i] * v
                if leads:
                    self.pull[(1 + a) * groups + g] = (<double*>&v)[0]
                    decrement += (<double*>&v)[0] * (<double*>&v)[0]
                if coupled:
                    self.coupling[(1 + a) * groups + g] = (<double*>&v)[last_lane]
            if table:
                for i in range(first, end):
                    z[i] = v = z[i] - s
                    spread_over(&terms, shape, table, row + i, w[i] * v)
            else:
                for i in range(first, end):
                    z[i] = z[i] - s
        tally[<int>GROUP_DECREMENT] += decrement
        tally[<int>CONVEX_GROUPS] += convex

    cdef void sweep_columns(self, const Stretch* c, Py_ssize_t b, vec* table, double* tally) noexcept nogil:
        cdef int shape = self.factors.terms.shape
        cdef Py_ssize_t s = self.stride * LANES
        cdef const double* columns = <double*>(c.columns + b * s)
        if self.width - b * LANES <= LANES // 2:
            columns_to_rows(columns, s, LANES // 2, self.units, c.count, c.z + b * s)
        else:
            columns_to_rows(columns, s, LANES, self.units, c.count, c.z + b * s)
        if shape == 0:
            self.sweep_block(c, 0, b, False, NULL, tally)
        elif shape == 1:
            self.sweep_block(c, 1, b, False, table, tally)
        elif shape == 2:
            self.sweep_block(c, 2, b, False, table, tally)
        else:
            self.sweep_block(c, ANY_TERMS, b, False, table, tally)

    cdef void sweep_dummies(self, const Stretch* c, Py_ssize_t b, vec* table, double* tally) noexcept nogil:
        """The same for the dense terms' own dummies, which gives their columns of the equations."""
        cdef Terms dense = self.factors.terms
        cdef int shape = dense.shape
        cdef const vec* units = self.units - b * LANES
        cdef Py_ssize_t i
        dense.count = self.factors.dense_terms
        if dense.count == 1 and shape < ANY_TERMS:
            for i in range(c.count):
                c.z[i] = looked_up(&dense, 1, units, c.row + i)
        else:
            for i in range(c.count):
                c.z[i] = looked_up(&dense, ANY_TERMS, units, c.row + i)
        if shape == 1:
            self.sweep_block(c, 1, b, True, table, tally)
        elif shape == 2:
            self.sweep_block(c, 2, b, True, table, tally)
        else:
            self.sweep_block(c, ANY_TERMS, b, True, table, tally)

    cdef void add_products(self, const Stretch* c, vec* out) noexcept nogil:
        """Row a of Z'WZ, as far as the diagonal's block."""
        cdef Py_ssize_t a, b, s = self.stride * LANES
        cdef const double* w = <double*>c.weight
        for a in range(self.blocks):
            for b in range(a + 1):
                if self.width - a * LANES <= LANES // 2:
                    add_row_products(
                        c.z + a * s, c.z + b * s, w, c.count, LANES // 2, out + (b * self.blocks + a) * LANES
                    )
                else:
                    add_row_products(
                        c.z + a * s, c.z + b * s, w, c.count, LANES, out + (b * self.blocks + a) * LANES
                    )

    cdef void keep_results(self, const Stretch* c) noexcept nogil:
        cdef Py_ssize_t b, g, i, j, s = self.stride * LANES, size = self.width - 1
        cdef const Py_ssize_t* start = self.factors.start
        cdef const double* d1 = <double*>c.rows.d1
        cdef const double* column
        cdef const vec* z
        cdef vec score
        if self.scores and self.by_row:
            for j in range(size):
                column = <double*>(c.z + (j + 1) // LANES * s) + (j + 1) % LANES
                for i in range(c.count):
                    self.scores[(c.row + i) * size + j] = d1[i] * column[i * LANES]
            for i in range(c.count if self.coupling else 0):
                self.scores[(c.row + i) * size + size - 1] += d1[s + i]
            return
        for b in range(self.blocks if self.scores else 0):
            z = c.z + b * s
            for g in range(c.first, c.last):
                score = 0.0
                for i in range(start[g] - c.row, start[g + 1] - c.row):
                    score = score + d1[i] * z[i]
                for j in range(b == 0, min(LANES, self.width - b * LANES)):
                    self.scores[g * size + b * LANES + j - 1] = (<double*>&score)[j]
        for g in range(c.first, c.last if self.scores and self.coupling else 0):
            for i in range(start[g] - c.row, start[g + 1] - c.row):
                self.scores[g * size + size - 1] += d1[s + i]
        for j in range(size if self.left else 0):
            column = <double*>(c.z + (j + 1) // LANES * s) + (j + 1) % LANES
            for i in range(c.count):
                self.left[j * self.factors.rows + c.row + i] = column[i * LANES]

    cdef void add_part(self, Py_ssize_t part, Py_ssize_t worker, vec* table) noexcept nogil:
        cdef Stretch c = self.chunks[worker]
        cdef const Py_ssize_t* start = self.factors.start
        cdef Py_ssize_t b, size = self.factors.size, end = self.part_start[part + 1]
        cdef double[<int>TALLIES] tally
        clear(tally, TALLIES)
        c.last = self.part_start[part]
        while c.last < end:
            c.first, c.row = c.last, start[c.last]
            c.last += 1
            while c.last < end and start[c.last + 1] - c.row <= SWEEP_ROWS:
                c.last += 1
            c.count = start[c.last] - c.row
            c.rows.n = vectors_for(c.count)
            self.load(&c)
            if self.step:
                self.move(&c)
                copy(self.trial + c.row, c.rows.eta, c.count)
            else:
                self.read(&c, <const double*>self.trial if self.trial else self.eta, c.rows.eta, 0.0)
            self.weigh(&c, tally)
            if self.factors.slopes:
                self.orthonormalise(&c, tally)
            for b in range(self.dense_blocks if self.equations else 0):
                self.sweep_dummies(&c, b, table + self.head + (self.blocks + b) * size, tally)
            for b in range(self.blocks):
                self.sweep_columns(&c, b, table + self.head + b * size if self.equations else NULL, tally)
            self.add_products(&c, table)
            self.keep_results(&c)
        copy(self.tallies + part * TALLIES, tally, TALLIES)

    def evaluate(
        self, weights, eta, trial, step, effect_step, double log_shape, bint expected, bint positive,
        double least, double loss, bint equations, scores=None, bint by_row=False, left=None,
    ):
        """Return Z'WZ and the tallies: the value, the groups' part of the decrement, the sum of W,
        what Z leaves out of the shape's slope and curvature, the number of groups that are not concave,
        the longest move from eta, and the longest that ends on a slope which loses over `loss`.

        With a `step` (of the params, and of the terms' effects), `trial` is set to where it leads from
        eta, at which the last pass must have been. Without one the pass is at `trial`, or else at eta.
        A missing eta is zero. W is raised to `least` |d1| in size, and is made `positive` if asked.
        `scores` gets each group's or row's, and `left` the columns of Z but the first.
        """
        cdef Py_ssize_t i, j, n = self.factors.rows, size = self.width - 1
        self.prior = floats(weights, n) if weights is not None else NULL
        self.eta = floats(eta, n) if eta is not None else NULL
        self.trial = floats(trial, n) if trial is not None or step is not None else NULL
        self.step = floats(step, size) if step is not None else NULL
        self.effect_step = floats(effect_step, self.factors.size) if step is not None else NULL
        i = n if by_row else self.factors.groups
        self.scores = floats(scores, i * size) if scores is not None else NULL
        self.left = floats(left, size * n) if left is not None else NULL
        self.log_shape, self.least, self.loss = log_shape, least, loss
        self.expected, self.positive = expected, positive
        self.equations, self.by_row = equations, by_row
        products = np.empty((self.width, self.width))
        cdef double* out = floats(products, self.width * self.width)
        cdef double* tally = self.tallies
        with nogil:
            self.add_parts(
                self.sums, self.head + equations * (self.blocks + self.dense_blocks) * self.factors.size
            )
            for i in range(self.width):
                for j in range(i + 1):
                    out[i * self.width + j] = out[j * self.width + i] = (
                        <double*>(self.sums + j // LANES * self.blocks * LANES + i)
                    )[j % LANES]
            for i in range(1, self.parts):
                for j in range(<int>TALLIES):
                    if j < LONGEST_MOVE:
                        tally[j] += tally[i * TALLIES + j]
                    else:
                        tally[j] = max(tally[j], tally[i * TALLIES + j])
        self.total_weight = tally[<int>TOTAL_WEIGHT]
        return products, *[tally[j] for j in range(<int>TALLIES)]

    def projections(self, given=None):
        """The terms' coefficients in each column's projection, as columns by unknowns; or set them."""
        cdef Py_ssize_t j, k, size = self.factors.size
        result = np.empty((self.width, size)) if given is None else given
        cdef double* out = floats(result, self.width * size)
        cdef double* own
        cdef bint setting = given is not None
        for j in range(self.width):
            own = <double*>(self.projection + j // LANES * size) + j % LANES
            for k in range(size):
                if setting:
                    own[k * LANES] = out[j * size + k] if j else 0.0
                else:
                    out[j * size + k] = own[k * LANES]
        return result


def by_row(values, starts):
    """Each group's value, in each of its rows."""
    cdef Py_ssize_t g, i, count = len(values)
    cdef const double* value = floats(values, count)
    cdef const Py_ssize_t* start = ints(starts, count + 1)
    result = np.empty(start[count])
    cdef double* out = floats(result, start[count])
    with nogil:
        for g in range(count):
            for i in range(start[g], start[g + 1]):
                out[i] = value[g]
    return result
