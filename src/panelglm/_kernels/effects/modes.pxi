# Each group's most likely effects, by Newton's method in all lanes at once.
#
# The effects are b = L u. With a prior, u is standard normal and a zero variance is an ordinary
# point; without one, L is 1 and b is a fixed effect. h(u) is the log of the integrand.

cdef struct Point:
    # A bundle at one value of u. These are pointers because Python objects are not aligned for vectors.
    (vec*) h, u, b
    (vec*) slope, curvature  # the gradient and Hessian of the log-likelihood in b
    vec* g  # the gradient of h in u


cdef class ModeSum(BundleSum):
    cdef Py_ssize_t d  # effects in a group
    cdef double prior, reach  # the precision of u, 1 or 0; the longest step in b
    cdef double* kept  # the last modes, from which the next search starts
    cdef public bint remember
    cdef Point mode
    cdef (vec*) factor, root  # L, and the upper triangle with root root' = inverse(-h'')
    cdef (vec*) anchor, step  # the search's best u so far, and the step being tried from it
    cdef (vec*) work, other, weighted  # scratch
    cdef vec* base_means  # while they are known, the bundle's means without its one intercept

    cdef int allocate_modes(self, Py_ssize_t d, double prior, modes, Py_ssize_t sets) except -1:
        self.d, self.prior, self.remember = d, prior, True
        self.kept = <double*>self.hold(modes, cnp.NPY_DOUBLE, self.bundles.units * d * sets)
        self.mode = self.new_point()
        self.factor = self.vectors(4 * d * d + 2 * d + self.capacity)
        self.root, self.work = self.factor + d * d, self.factor + 2 * d * d
        self.other, self.step = self.factor + 3 * d * d, self.factor + 4 * d * d
        self.anchor, self.weighted = self.step + d, self.step + 2 * d
        fill(self.factor, d * d, 0.0)
        self.factor[0] = 1.0
        # On the scale of logs or logits, longer steps overshoot.
        self.reach = 3.0 if is_unbounded(self.family.link) else INFINITY
        return 0

    cdef Point new_point(self) except *:
        cdef Py_ssize_t d = self.d
        cdef vec* v = self.vectors(4 * d + d * d + 1)
        return Point(v + 4 * d + d * d, v, v + d, v + 2 * d, v + 4 * d, v + 3 * d)

    cdef inline Py_ssize_t predictor_of(self, Py_ssize_t a) noexcept nogil:
        return self.source.predictor[self.source.entries + a]

    cdef inline Py_ssize_t pair_of(self, Py_ssize_t a, Py_ssize_t c) noexcept nogil:
        return pair(self.predictor_of(a), self.predictor_of(c))

    cdef inline vec* column_of(self, Py_ssize_t a, const Bundle* b) noexcept nogil:
        return self.x[self.source.entries + a] + b.at

    cdef inline vec by_lane(self, const Bundle* b, const double* values, Py_ssize_t stride) noexcept nogil:
        """Each group's value, in the lanes that hold its rows: the reverse of `scatter`."""
        cdef Py_ssize_t lane
        cdef Py_ssize_t[8] at
        for lane in range(LANES):
            at[lane] = self.bundles.unit[b.first + min(lane, b.count - 1)] * stride
        return gather(values, at)

    cdef inline const vec* times_column(self, const vec* v, Py_ssize_t a, const Bundle* b) noexcept nogil:
        if self.source.column[self.source.entries + a] < 0:
            return v
        multiply(self.weighted, v, self.column_of(a, b), b.length)
        return self.weighted

    cdef inline vec effect_sum(self, const vec* v, Py_ssize_t a, const Bundle* b) noexcept nogil:
        cdef vec s
        lane_dots(v, self.x + self.source.entries + a, 1, b.at, b.length, &s, 1)
        return across(b, s)

    cdef inline void visit_in(
        self, Py_ssize_t d, const Bundle* b, RowBlock* r, Point* p, bint expected
    ) noexcept nogil:
        cdef Py_ssize_t a, c, i, k, s = self.capacity
        cdef (const vec*) v, z
        cdef vec* eta
        small_apply(p.b, self.factor, False, p.u, d)
        for a in range(d):
            k = self.predictor_of(a)
            eta, z = r.eta + k * s, self.column_of(a, b)
            v = eta if a and k == self.predictor_of(a - 1) else self.base + k * s + b.at
            for i in range(b.length):
                eta[i] = v[i] + p.b[a] * z[i]
        cdef vec rise
        if d == 1 and self.base_means and all_lanes(less(vabs(p.b[0]), 100.0)):
            r.mu, rise = self.weighted, vexp(p.b[0])
            for i in range(b.length):
                r.mu[i] = rise * self.base_means[i]
        family_rows(self.family, r, expected)
        r.mu = NULL
        p.h[0] = across(b, total(r.value, b.length))
        for a in range(d):
            p.slope[a] = self.effect_sum(r.d1 + self.predictor_of(a) * s, a, b)
            for c in range(a + 1):
                v = self.times_column(r.d2 + self.pair_of(a, c) * s, a, b)
                p.curvature[a * d + c] = p.curvature[c * d + a] = self.effect_sum(v, c, b)
        small_apply(p.g, self.factor, True, p.slope, d)
        for a in range(d):
            p.g[a] = p.g[a] - self.prior * p.u[a]
            p.h[0] = p.h[0] - 0.5 * self.prior * p.u[a] * p.u[a]

    cdef void visit(self, const Bundle* b, RowBlock* r, Point* p, bint expected) noexcept nogil:
        """Evaluate the bundle at p.u."""
        # A constant dimension lets the compiler unroll the small loops.
        if self.d == 1:
            self.visit_in(1, b, r, p, expected)
        elif self.d == 2:
            self.visit_in(2, b, r, p, expected)
        else:
            self.visit_in(self.d, b, r, p, expected)

    cdef void copy_fixed_predictors(self, const Bundle* b, RowBlock* r) noexcept nogil:
        cdef Py_ssize_t k, s = self.capacity
        for k in range(self.predictor_of(self.d - 1) + 1, self.family.predictors):
            copy(r.eta + k * s, self.base + k * s + b.at, b.length * LANES)

    cdef inline void set_root(self, Py_ssize_t d, const vec* curvature, vec* root) noexcept nogil:
        """root root' = inverse(prior - L' curvature L)."""
        cdef Py_ssize_t a
        small_product(self.other, curvature, False, self.factor, False, d)
        small_product(self.work, self.factor, True, self.other, False, d)
        for a in range(d * d):
            self.work[a] = -self.work[a]
        for a in range(d):
            self.work[a * d + a] = self.work[a * d + a] + self.prior
        small_inverse_root(root, self.work, 1e-3 if self.prior else 1e-200, d)

    cdef inline vec newton_step_in(self, Py_ssize_t d) noexcept nogil:
        cdef Py_ssize_t a
        cdef vec decrement = 0.0
        self.set_root(d, self.mode.curvature, self.root)
        small_apply(self.work, self.root, True, self.mode.g, d)
        for a in range(d):
            decrement = decrement + self.work[a] * self.work[a]
        small_apply(self.other, self.root, False, self.work, d)
        small_apply(self.work, self.factor, False, self.other, d)
        return decrement

    cdef vec newton_step(self) noexcept nogil:
        """Leave the step in u in `other` and that in b in `work`; return the decrement."""
        if self.d == 1:
            return self.newton_step_in(1)
        if self.d == 2:
            return self.newton_step_in(2)
        return self.newton_step_in(self.d)

    cdef vec find_mode(
        self, const Bundle* b, RowBlock* r, double* kept, double relative, double absolute
    ) noexcept nogil:
        """Leave `mode`, `root` and the rows at the mode. Returns what is left of the decrement.

        A group without a mode gets NaN.
        """
        cdef Py_ssize_t a, attempt, d = self.d
        cdef vec best = -INFINITY, decrement = 0.0, longest, scale
        cdef lanemask better, settled
        cdef Point* p = &self.mode
        for a in range(d):
            p.u[a] = self.by_lane(b, kept + a, d)
            self.anchor[a], self.step[a] = 0.0, p.u[a]
        self.copy_fixed_predictors(b, r)
        for attempt in range(400):
            self.visit(b, r, p, False)
            decrement = self.newton_step()
            longest = 1e-300
            for a in range(d):
                longest = vmax(longest, vabs(self.work[a]))
            # Rounding can hide the gain of a very short step, so such a step is accepted regardless.
            scale = splat(1.0) if is_unbounded(self.family.link) else vabs(r.eta[0])
            better = either(
                less(best - 1e-11 * vabs(best), p.h[0] + 1e-300),
                both(less(-INFINITY, p.h[0]), less(longest, 1e-4 * scale)),
            )
            settled = both(better, either(
                less(decrement, relative * vabs(p.h[0]) + absolute),
                both(less(longest, (1e-13 if self.prior else 1e-9) * scale), less(0.0, attempt)),
            ))
            if all_lanes(settled) or (attempt > 40 and not all_lanes(less(-INFINITY, best))):
                break
            scale = where(settled, 0.0, vmin(1.0, self.reach * (1 + attempt % 31) / longest))
            if attempt > 10 and is_unbounded(self.family.link) and not self.prior:
                # Under steep slopes h is about straight for a long way, so the steps may double.
                scale = where(settled, 0.0, vmax(scale, vmin(1.0, 2.0 * vabs(self.step[0]) / longest)))
                # Where h is about -exp(b), each step is about 1 however far off the mode is: lengthen it.
                scale = where(less(vabs(longest - 1.0), 1e-3), scale * (attempt - 10), scale)
            best = where(better, p.h[0], best)
            for a in range(d):
                self.anchor[a] = where(better, p.u[a], self.anchor[a])
                self.step[a] = where(better, scale * self.other[a], 0.5 * self.step[a])
                p.u[a] = self.anchor[a] + self.step[a]
            if attempt == 30 and self.prior:  # the remembered modes were a bad start: restart from zero
                best = where(settled, best, -INFINITY)
                for a in range(d):
                    p.u[a] = self.anchor[a] = where(settled, p.u[a], 0.0)
                    self.step[a] = 0.0
        if not all_lanes(settled):
            return splat(NAN)
        if self.remember:
            for a in range(d):
                self.scatter(b, p.u[a] + self.other[a], kept + a, d)
        return decrement
