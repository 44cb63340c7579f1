# The log posterior in coordinates without constraints, and draws of the group effects.

cdef extern from "<math.h>" nogil:
    double cosh(double)
    double log1p(double)
    double tanh(double)

cpdef enum Form:
    SUM, POSITIVE_SUM, EXPONENTIAL, LENGTH

cpdef enum PriorShape:
    PRIOR_FLAT, PRIOR_NORMAL, PRIOR_STUDENT, PRIOR_EXPONENTIAL

cpdef enum Bound:
    FREE = -2
    POSITIVE = -1


cdef struct Quantity:
    # What a prior is stated for. It adds log prior(q) + power * log(q), less constants.
    double form, factor, power, prior, df, location, scale


cdef class LogPosterior(Objective):
    """likelihood(params(v)) + priors + Jacobians. It has a gradient but no Hessian.

    params[j] is v[j] where after[j] is FREE, exp(v[j]) where it is POSITIVE, and otherwise
    params[after[j]] + exp(v[j]). A row of a Cholesky factor, given in `spans` by its first and last
    cell, comes from the atanh of its partial correlations and the log of its length (Lewandowski,
    Kurowicka and Joe 2009). Quantity k is made from rows first[k] to first[k + 1] of `sums` @ params.
    """

    cdef Objective likelihood
    cdef Py_ssize_t count, span_count
    cdef const Quantity* quantity
    cdef (Py_ssize_t*) after, spans, first
    cdef (Py_ssize_t*) row_start, column  # with `weight`, `sums` as a sparse matrix
    cdef const double* weight
    cdef (double*) params, radius, total

    def __init__(self, Objective likelihood not None, after, spans, sums, first, quantities):
        self.likelihood, self.size, self.rough = likelihood, likelihood.size, likelihood.size
        self.count, self.span_count = len(quantities), len(spans)
        self.quantity = <Quantity*>self.hold(quantities, cnp.NPY_DOUBLE, 7 * self.count)
        self.after, self.first = self.copy_indices(after), self.copy_indices(first)
        self.spans = self.copy_indices([end for span in spans for end in span])
        rows, columns = np.nonzero(sums)
        self.row_start = self.copy_indices(np.searchsorted(rows, np.arange(len(sums) + 1)))
        self.column = self.copy_indices(columns)
        self.weight = <double*>self.hold(sums[rows, columns], cnp.NPY_DOUBLE, len(rows))
        self.params, self.radius = self.doubles(self.size), self.doubles(self.size)
        self.total = self.doubles(len(sums))

    cdef double constrain(self, const double* v) noexcept nogil:
        """Fill in params, and return the log of the Jacobian."""
        cdef Py_ssize_t j, k, last
        cdef double jacobian = 0.0, r
        for j in range(self.size):
            self.params[j] = v[j]
            if self.after[j] != FREE:
                self.params[j] = exp(v[j]) + (self.params[self.after[j]] if self.after[j] >= 0 else 0.0)
                jacobian += v[j]
        for k in range(self.span_count):
            last = self.spans[2 * k + 1]
            r = exp(v[last])
            jacobian += v[last]
            for j in range(self.spans[2 * k], last):
                self.params[j] = r * tanh(v[j])
                r = self.radius[j] = r / cosh(v[j])
                jacobian += log(r)
            self.params[last] = r
        return jacobian

    cdef void pull_back(self, const double* v, double* g) noexcept nogil:
        """From the gradient in params to that in v, the Jacobian's included."""
        cdef Py_ssize_t j, k, last
        cdef double by_log_radius, by_cell
        for j in range(self.size - 1, -1, -1):
            if self.after[j] >= 0:
                g[self.after[j]] += g[j]
            if self.after[j] != FREE:
                g[j] = g[j] * exp(v[j]) + 1.0
        for k in range(self.span_count):
            last = self.spans[2 * k + 1]
            by_log_radius = g[last] * self.params[last] + 1.0
            for j in range(last - 1, self.spans[2 * k] - 1, -1):
                by_cell = g[j]
                g[j] = by_cell * self.radius[j] / cosh(v[j]) - by_log_radius * tanh(v[j])
                by_log_radius += by_cell * self.params[j] + 1.0
            g[last] = by_log_radius

    cdef double measure(self, Py_ssize_t k) noexcept nogil:
        cdef Py_ssize_t row, i
        cdef double s = 0.0, squares = 0.0
        cdef const Quantity* q = self.quantity + k
        cdef int form = <int>q.form
        for row in range(self.first[k], self.first[k + 1]):
            s = 0.0
            for i in range(self.row_start[row], self.row_start[row + 1]):
                s += self.weight[i] * self.params[self.column[i]]
            self.total[row] = s
            squares += s * s
        if form == EXPONENTIAL:
            return q.factor * exp(s)
        if form == LENGTH:
            return sqrt(squares)
        return s if form == SUM or form == POSITIVE_SUM else NAN

    cdef double add_prior(self, Py_ssize_t k, double* g) noexcept nogil:
        cdef Py_ssize_t row, i
        cdef const Quantity* q = self.quantity + k
        cdef int form = <int>q.form, prior = <int>q.prior
        cdef double x = self.measure(k), z = (x - q.location) / q.scale
        cdef double value = 0.0, slope = 0.0, share
        if form != SUM and not x > 0.0:
            return -INFINITY
        if prior == PRIOR_NORMAL:
            value, slope = -0.5 * z * z, -z
        elif prior == PRIOR_STUDENT:
            value = -0.5 * (q.df + 1.0) * log1p(z * z / q.df)
            slope = -(q.df + 1.0) * z / (q.df + z * z)
        elif prior == PRIOR_EXPONENTIAL:
            value, slope = -z, -1.0
        elif prior != PRIOR_FLAT:
            return NAN
        slope /= q.scale
        if q.power:
            value += q.power * log(x)
            slope += q.power / x
        for row in range(self.first[k], self.first[k + 1]):
            share = self.total[row] / x if form == LENGTH else x if form == EXPONENTIAL else 1.0
            for i in range(self.row_start[row], self.row_start[row + 1]):
                g[self.column[i]] += slope * share * self.weight[i]
        return value

    cdef int compute(self, const double* v, int order, double* out) except -1 nogil:
        cdef Py_ssize_t k
        cdef double jacobian = self.constrain(v)
        self.likelihood.compute(self.params, GRADIENT, out)
        out[0] += jacobian
        for k in range(self.count):
            out[0] += self.add_prior(k, out + 1)
        self.pull_back(v, out + 1)
        if order > GRADIENT:
            clear(out + 1 + self.size, self.size * self.size)
        return 0

    def expand(self, points, Py_ssize_t count):
        """For each row of `points`, params and the first `count` quantities."""
        cdef Py_ssize_t i, k, n = len(points)
        if not 0 <= count <= self.count:
            raise IndexError(count)
        constrained, quantities = np.empty((n, self.size)), np.empty((n, count))
        cdef const double* v = floats(points, n * self.size)
        cdef double* params = floats(constrained, n * self.size)
        cdef double* out = floats(quantities, n * count)
        for i in range(n):
            self.constrain(v + i * self.size)
            copy(params + i * self.size, self.params, self.size)
            for k in range(count):
                out[i * count + k] = self.measure(k)
        return constrained, quantities


cdef class EffectDraws(GroupedSum):
    """Each group's effects given params, by independence Metropolis steps from its mode."""

    cdef const double* proposals
    cdef double* drawn
    cdef Py_ssize_t steps

    def draw(self, params, proposals):
        """Return u, as groups by effects, from `proposals` of steps by groups by d + 2.

        A proposal is z, for u = mode + root z; the log of its density over that at zero; and the
        log of a uniform variable.
        """
        drawn = np.empty((self.bundles.units, self.d))
        self.steps, self.drawn = len(proposals), floats(drawn, drawn.size)
        self.proposals = floats(proposals, self.steps * self.bundles.units * (self.d + 2))
        try:
            self.evaluate(params, GRADIENT)
        finally:
            self.drawn = NULL
        return drawn

    cdef void add_chunk(self, int order, double* out) noexcept nogil:
        pass

    cdef void add_bundle(self, Py_ssize_t index, int order, double* out) noexcept nogil:
        cdef const Bundle* b = self.bundles.bundle + index
        cdef Py_ssize_t a, c, step, d = self.d
        cdef const double* z
        cdef vec* u = self.pull
        cdef vec ratio, current
        cdef lanemask accepted
        if self.drawn == NULL:
            return
        cdef RowBlock r = self.enter(b)
        self.find_mode(b, &r, self.kept, 1e-14, 1e-14)
        current = self.mode.h[0]
        copy(u, self.mode.u, d * LANES)
        for step in range(self.steps):
            z = self.proposals + step * self.bundles.units * (d + 2)
            for a in range(d):
                self.node.u[a] = self.mode.u[a]
                for c in range(a, d):
                    self.node.u[a] = self.node.u[a] + self.root[a * d + c] * self.by_lane(b, z + c, d + 2)
            self.visit(b, &r, &self.node, False)
            ratio = self.node.h[0] - self.by_lane(b, z + d, d + 2)
            accepted = less(self.by_lane(b, z + d + 1, d + 2), ratio - current)
            current = where(accepted, ratio, current)
            for a in range(d):
                u[a] = where(accepted, self.node.u[a], u[a])
        for a in range(d):
            self.scatter(b, u[a], self.drawn + a, d)


# nutpie's callbacks. Its threads take a new thread state at each call, and a Python function would
# then map and unmap a frame stack, which costs about half as much as a small model's gradient.

def value_and_gradient(Mapped objective not None, point):
    cdef Py_ssize_t size = objective.size
    result = np.empty(1 + size)
    cdef const double* v = floats(point, size)
    cdef double* out = floats(result, 1 + size)
    with nogil:
        objective.compute(v, GRADIENT, out)
    return out[0], result[1:]


cdef class Tally:
    """Hands each draw back under the name z, and counts it."""

    cdef readonly Py_ssize_t count

    def __call__(self, z):
        self.count += 1
        return {"z": z}
