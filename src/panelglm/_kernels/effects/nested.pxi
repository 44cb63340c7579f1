# The innermost of nested factors. The intercepts above it only shift each group's eta.

cdef class NestedSum(GroupedSum):
    """Each group's own integral. Entry 0 must be a column of ones in eta, which stands for the shift.

    `results` has a column for each group: its value, its gradient and, above GRADIENT, the shift's
    row of its Hessian. With `group_weights` the sum's Hessian is added up too, and `results` lacks the
    terms that eta does not enter.
    """

    cdef double* results

    def write_to(self, results):
        self.results = <double*>self.hold(results, cnp.NPY_DOUBLE, (1 + 2 * self.size) * self.bundles.units)

    cdef inline void keep(self, const Bundle* b, Py_ssize_t row, vec v) noexcept nogil:
        self.scatter(b, v, self.results + row * self.bundles.units, 1)

    cdef void hand_outwards(self, const Bundle* b, RowBlock* mean, vec value, int order) noexcept nogil:
        cdef Py_ssize_t j, entries = self.source.entries
        cdef RowBlock r = mean[0]
        if self.results == NULL:
            return
        if order > GRADIENT:
            self.keep_shift_row(b, mean)
        if not self.group_weights:
            r.eta, self.queued = self.base + b.at, 0
            fill(r.value, r.n, 0.0)
            add_eta_free_terms(self.family, &r)
            value = value + across(b, total(r.value, r.n))
        self.keep(b, 0, value)
        self.entry_dots(r.d1, b.at, r.n, self.lane_sums, 1)
        for j in range(self.size):
            self.keep(b, 1 + j, across(b, self.lane_sums[j]) if j < entries else self.mean_score[j - entries])

    cdef void keep_shift_row(self, const Bundle* b, const RowBlock* mean) noexcept nogil:
        cdef Py_ssize_t j, k, q, s = self.capacity, entries = self.source.entries
        cdef Py_ssize_t nodes = self.node_count if self.node_count > 1 else 0
        cdef Py_ssize_t first = self.queued - nodes - self.d
        cdef vec own
        for j in range(self.size):
            if j < entries:
                k = pair(self.source.predictor[j], 0)
                own = across(b, lane_dot(mean.d2 + k * s, self.x[j] + b.at, b.length))
            else:
                k = self.cell_column[j - entries] * pair(self.family.predictors, 0)
                own = self.effect_sum(self.moments + k * s, self.cell_row[j - entries], b)
            for q in range(first, self.queued):
                if q < first + nodes:
                    own = own + self.node_weight[q - first] * self.queue[0][q] * self.queue[j][q]
                else:
                    own = own + self.queue[0][q] * self.queue[j][q]
            self.keep(b, 1 + self.size + j, own)

    cdef void add_chunk(self, int order, double* out) noexcept nogil:
        if self.group_weights:
            GroupedSum.add_chunk(self, order, out)


cdef inline vec lane_dot(const vec* u, const vec* v, Py_ssize_t n) noexcept nogil:
    cdef vec s
    lane_dots(u, <vec**>&v, 1, 0, n, &s, 1)
    return s
