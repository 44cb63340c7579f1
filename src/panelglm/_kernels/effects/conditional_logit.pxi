# The conditional logit: each stratum's outcomes given their total k.
#
# The denominator is P(total = k) for independent rows, under an intercept that makes k the expected total.
# That is the coefficient of z^k in the product of (q + p z), and is found by evaluating the product at
# roots of unity, in time linear in the rows. docs/derivations.md gives the details.

cdef struct Complex:
    vec re, im


cdef inline Complex times(Complex a, Complex b) noexcept nogil:
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


cdef inline Complex product_of_lanes(Complex z) noexcept nogil:
    cdef Complex result = Complex(1.0, 0.0)
    cdef Py_ssize_t lane
    for lane in range(LANES):
        result = times(result, Complex((<double*>&z.re)[lane], (<double*>&z.im)[lane]))
    return result


cdef inline Complex square_root(Complex z) noexcept nogil:
    """Either root, for z whose size is at most about one."""
    cdef vec large = vsqrt(0.5 * (vsqrt(z.re * z.re + z.im * z.im) + vabs(z.re)) + 1e-100)
    cdef vec small = 0.5 * z.im / large
    cdef lanemask left = less(z.re, 0.0)
    return Complex(where(left, small, large), where(left, large, small))


cdef enum:
    # A narrow stratum uses at most half as many roots as rows; `add_cut` stops wide ones sooner.
    MOST_ROOTS = WIDE // 2 + 2


cdef inline Py_ssize_t root_count(double exact, double variance) noexcept nogil:
    """Enough roots that totals so far from k are impossible or negligible. Odd, so that none is -1."""
    return <Py_ssize_t>min(exact + 1.0, 16.0 + sqrt(196.0 + 90.0 * variance)) | 1


cdef class ConditionalLogit(ModeSum):
    """Sums the conditional logits of y > 0, ..., y > cuts - 1. Weights are constant in a stratum."""

    cdef Py_ssize_t cuts
    cdef RowBlock tilted  # the rows under the stratum's intercept, with a binary response
    cdef (vec*) p, q  # by row: the chances of success and failure under that intercept
    cdef (vec*) re, im, mean, square  # by row: s at one root, and the sums over roots of a s and a s^2

    def __init__(self, Bundles bundles not None, modes, Py_ssize_t cuts=1):
        self.cuts = cuts
        self.attach(bundles, bundles.source.entries, 2 * MOST_ROOTS)
        self.allocate_modes(1, 0.0, modes, cuts)
        cdef Py_ssize_t s = self.capacity
        self.tilted = self.new_rows(False)
        self.p = self.vectors(8 * s)
        self.q, self.re, self.im = self.p + s, self.p + 2 * s, self.p + 3 * s
        self.mean, self.square = self.p + 4 * s, self.p + 5 * s
        self.tilted.y, self.tilted.w = self.p + 6 * s, self.p + 7 * s

    cdef void add_bundle(self, Py_ssize_t index, int order, double* out) noexcept nogil:
        cdef const Bundle* b = self.bundles.bundle + index
        cdef RowBlock own = window(self.rows, b)
        cdef Py_ssize_t cut
        fill(own.value, own.n, 0.0)
        fill(own.d1, own.n, 0.0)
        fill(own.d2, own.n, 0.0)
        for cut in range(self.cuts):
            if self.queued >= BLOCK:
                self.flush(out)
            self.add_cut(b, &own, cut, order, out)

    cdef void add_cut(
        self, const Bundle* b, RowBlock* own, Py_ssize_t cut, int order, double* out
    ) noexcept nogil:
        cdef Py_ssize_t t, j, n = b.length, first = self.queued, count
        cdef RowBlock r = window(self.tilted, b)
        cdef vec size = 0.0, k = 0.0, denominator = 0.0, value, variance, share
        for t in range(n):
            r.w[t] = where(less(0.0, own.w[t]), 1.0, 0.0)
            r.y[t] = where(less(cut, own.y[t]), r.w[t], 0.0)
            size, k = size + r.w[t], k + r.y[t]
        size, k = across(b, size), across(b, k)
        cdef lanemask informative = both(less(0.0, k), less(k, size))
        if not any_lane(informative):
            return
        cdef vec keep = where(informative, 1.0, 0.0), weight = keep * own.w[0]
        if b.wide:
            weight = lane_max(weight)
        scale_by(r.w, keep, n)
        k, size = k * keep, size * keep
        # The intercept cancels, so a rough one serves.
        value = 0.0 * self.find_mode(b, &r, self.kept + cut * self.bundles.units, 0.0, 0.1)
        if not all_lanes(equal(value, 0.0)):
            out[0] = NAN
            return
        for t in range(n):
            self.p[t] = r.w[t] * r.y[t] - r.d1[t]
            self.q[t] = 1.0 - self.p[t]
            self.mean[t] = self.square[t] = 0.0
        variance = -self.mode.curvature[0]
        count = root_count(lane_max(vmax(k, size - k)), lane_max(variance))
        cdef double least = -lane_max(where(informative, -variance, -INFINITY))
        cdef Complex turn = Complex(cos(2.0 * M_PI / count), sin(2.0 * M_PI / count))
        cdef Complex z = Complex(1.0, 0.0)
        for j in range(count // 2 + 1):
            # The product's size is at most exp(-variance (1 - cos)).
            if least * (1.0 - lane_max(z.re)) > 42.0:
                break
            denominator = denominator + self.add_root(b, &r, z, (2.0 if j else 1.0) / count, order)
            z = times(z, turn)
        value = self.mode.h[0] - vlog(denominator)
        out[0] += lane_sum(weight * live_lanes(b) * value)
        share = 1.0 / denominator
        for t in range(n):
            self.mean[t] = self.mean[t] * share
            own.d1[t] = own.d1[t] + weight * (r.y[t] - self.mean[t])
            own.d2[t] = own.d2[t] - weight * (self.mean[t] - self.square[t] * share)
        if order > GRADIENT:
            scale_by(self.queue_weight + first, weight * live_lanes(b) * share, self.queued - first)
            self.enqueue(b, self.mean, weight * live_lanes(b))

    cdef inline void enqueue(self, const Bundle* b, const vec* v, vec weight) noexcept nogil:
        cdef Py_ssize_t e
        lane_dots(v, self.x, self.size, b.at, b.length, self.queue[0] + self.queued, self.queue_size)
        for e in range(self.size if b.wide else 0):
            self.queue[e][self.queued] = across(b, self.queue[e][self.queued])
        self.queue_weight[self.queued] = weight
        self.queued += 1

    cdef vec add_root(
        self, const Bundle* b, const RowBlock* r, Complex z, double share, int order
    ) noexcept nogil:
        """Return one root's part of the denominator, and add its part of E[y] and E[y y'].

        That part is a = share z^-k prod(q + p z). A success in a row multiplies it by s = p z / (q + p z).
        """
        cdef Py_ssize_t t, n = b.length
        cdef Complex a = Complex(1.0, 0.0), factor, s, half
        cdef vec inverse
        cdef lanemask success
        for t in range(n):
            factor = Complex(self.q[t] + self.p[t] * z.re, self.p[t] * z.im)
            inverse = self.p[t] / (factor.re * factor.re + factor.im * factor.im)
            self.re[t] = (self.p[t] + self.q[t] * z.re) * inverse
            self.im[t] = self.q[t] * z.im * inverse
            success = less(0.0, r.y[t] * r.w[t])  # dividing these by z gives the z^-k
            a = times(a, Complex(
                where(success, self.p[t] + self.q[t] * z.re, factor.re),
                where(success, -self.q[t] * z.im, factor.im),
            ))
        if b.wide:
            a = product_of_lanes(a)
        a = Complex(a.re * share, a.im * share)
        half = square_root(a)
        for t in range(n):
            s = times(half, Complex(self.re[t], self.im[t]))
            self.mean[t] = self.mean[t] + (half.re * s.re - half.im * s.im)
            self.square[t] = self.square[t] + (s.re * s.re - s.im * s.im)
            self.re[t], self.im[t] = s.re, s.im
        if order > GRADIENT:
            self.enqueue(b, self.re, -1.0)
            if any_lane(less(0.0, z.im)):
                self.enqueue(b, self.im, 1.0)
        return a.re
