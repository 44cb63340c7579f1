# What the likelihoods that sum over rows or groups share, and how threads divide such a sum.

cdef class Sum(Objective):
    """A sum over partitions of the data, worked through a block of rows at a time.

    Each instance has scratch of its own, so each thread needs one.
    """

    cdef Source source
    cdef const KernelFamily* family
    cdef Py_ssize_t* segment_parts  # the first partition of each fit of a batch
    cdef Py_ssize_t first, last, thinning
    cdef Py_ssize_t capacity
    cdef RowBlock rows
    cdef vec** x  # the entries' columns in the current block
    cdef (vec*) ones, masked, lane_sums, base
    cdef double* partial
    cdef Upcoming upcoming
    cdef double* scores  # where each unit's gradient goes, if it is wanted

    cdef int prepare(self, Source source, Py_ssize_t size, Py_ssize_t capacity) except -1:
        cdef Py_ssize_t e, count = source.entries + source.effects, masks = 0
        self.source, self.family, self.size = source, &source.family, size
        self.capacity = capacity | 1  # an odd stride spreads the columns over the cache's sets
        for e in range(count):
            masks += source.level[e] >= 0
        self.x = self.pointers(count)
        self.ones = self.vectors((1 + masks) * self.capacity + count)
        self.masked = self.ones + self.capacity
        self.lane_sums = self.masked + masks * self.capacity
        fill(self.ones, self.capacity, 1.0)
        self.rows = self.new_rows(False)
        self.partial = self.doubles(result_size(size))
        self.upcoming.columns = <const double**>self.pointers(source.width)
        return 0

    cdef RowBlock new_rows(self, bint third) except *:
        cdef Py_ssize_t s = self.capacity, predictors = self.family.predictors
        cdef Py_ssize_t count = 1 + 2 * predictors + pair(predictors, 0)
        cdef vec* v = self.vectors(s * (count + third * third_count(self.family)))
        cdef RowBlock rows = rows_in(v, s, predictors, third)
        if self.family.shaped:
            rows.table = <RisingTable*>self.take(sizeof(RisingTable))
            rows.table.rising.theta = NAN
        return rows

    cdef void focus(self, Py_ssize_t segment, Py_ssize_t thinning) noexcept nogil:
        self.first, self.last = self.segment_parts[segment], self.segment_parts[segment + 1]
        self.thinning = thinning

    cdef void add_part(
        self, Py_ssize_t part, const double* params, int order, double* out
    ) noexcept nogil:
        """Add a partition's value, gradient, and the lower triangle of its Hessian."""

    @property
    def parts(self):
        return self.part_total()

    cdef inline Py_ssize_t part_total(self) noexcept nogil:
        return (self.last - self.first + self.thinning - 1) // self.thinning

    cdef void compute_part(
        self, Py_ssize_t k, const double* params, int order, double* out
    ) noexcept nogil:
        clear(out, result_size(self.size) if order > GRADIENT else 1 + self.size)
        self.add_part(self.first + k * self.thinning, params, order, out)

    cdef void merge(self, const double* part, int order, double* out) noexcept nogil:
        cdef Py_ssize_t i, size = self.size
        for i in range(1 + size):
            out[i] += part[i]
        if order > GRADIENT:
            for i in range(size):
                add_doubles(out + 1 + size + i * size, -1.0, part + 1 + size + i * size, i + 1)
            mirror(out + 1 + size, size)

    cdef int compute(self, const double* params, int order, double* out) except -1 nogil:
        cdef Py_ssize_t k
        clear(out, result_size(self.size) if order > GRADIENT else 1 + self.size)
        for k in range(self.part_total()):
            self.compute_part(k, params, order, self.partial)
            self.merge(self.partial, order, out)
        return 0

    def unit_scores(self, params, Py_ssize_t units):
        """Each unit's gradient: a row's in pooled models, else a group's.

        Stacked fits have a row of params each.
        """
        scores = np.zeros((units, self.size))
        self.scores = floats(scores, units * self.size)
        try:
            if params.ndim == 2:
                self.evaluate_each(params, np.flatnonzero(np.isfinite(params).all(axis=1)), GRADIENT)
            else:
                self.evaluate(params, GRADIENT)
        finally:
            self.scores = NULL
        return scores

    cdef void bind(
        self, vec* block, Py_ssize_t stride, Py_ssize_t n, const double* params, vec* eta
    ) noexcept nogil:
        """Make `x` and `rows` refer to this block of the table, and write its predictors to eta."""
        self.refer(block, stride, n)
        self.predict(0, block, stride, params, eta)

    cdef inline void refer(self, vec* block, Py_ssize_t stride, Py_ssize_t n) noexcept nogil:
        cdef Py_ssize_t e, i, k
        cdef vec* spare = self.masked
        cdef vec* y = block + self.source.columns * stride
        cdef (vec*) target, column
        cdef vec level
        self.rows.n, self.rows.y, self.rows.w = n, y, y + stride
        for e in range(self.source.entries + self.source.effects):
            k = self.source.column[e]
            self.x[e] = self.ones if k < 0 else block + k * stride
            if self.source.level[e] >= 0:
                target, column, level = y - k * stride if k < -1 else y, self.x[e], self.source.level[e]
                for i in range(n):
                    spare[i] = where(equal(target[i], level), column[i], 0.0)
                self.x[e] = spare
                spare += self.capacity

    cdef inline void predict(
        self, Py_ssize_t known, const vec* block, Py_ssize_t stride, const double* params, vec* eta
    ) noexcept nogil:
        """Write the predictors after the first `known`."""
        cdef Py_ssize_t k, first, n = self.rows.n
        cdef vec* target
        for k in range(known, self.family.predictors):
            target, first = eta + k * self.capacity, self.source.predictor_start[k]
            if self.source.offset_at[k] < 0:
                fill(target, n, 0.0)
            else:
                copy(target, block + self.source.offset_at[k] * stride, n * LANES)
            add_columns(target, self.x + first, params + first, self.source.predictor_start[k + 1] - first, n)

    cdef void entry_dots(
        self, const vec* d, Py_ssize_t first, Py_ssize_t n, vec* out, Py_ssize_t stride
    ) noexcept nogil:
        """For each entry, the sums by lane of its column times its predictor's array in d."""
        cdef Py_ssize_t k, start
        for k in range(self.family.predictors):
            start = self.source.predictor_start[k]
            lane_dots(
                d + k * self.capacity, self.x + start, self.source.predictor_start[k + 1] - start,
                first, n, out + start * stride, stride,
            )

    cdef void add_rows(self, int order, double* out) noexcept nogil:
        """Add the block's value, X' d1 and the lower triangle of X' d2 X."""
        cdef Py_ssize_t a, b, n = self.rows.n
        out[0] += lane_sum(total(self.rows.value, n))
        self.entry_dots(self.rows.d1, 0, n, self.lane_sums, 1)
        for a in range(self.source.entries):
            out[1 + a] += lane_sum(self.lane_sums[a])
        if order > GRADIENT:
            for a in range(self.family.predictors):
                for b in range(a + 1):
                    self.add_products(a, b, out + 1 + self.size)

    cdef inline void add_products(self, Py_ssize_t a, Py_ssize_t b, double* hessian) noexcept nogil:
        """Of the entries of predictor a with those of b, which is no later."""
        cdef const Py_ssize_t* start = self.source.predictor_start
        cdef const Py_ssize_t* level = self.source.level
        cdef const vec* d2 = self.rows.d2 + pair(a, b) * self.capacity
        cdef Py_ssize_t e, j, width = start[b + 1] - start[b]
        cdef double own
        if not self.source.only_selects(a, b):
            add_gram(
                self.x + start[a], start[a + 1] - start[a], self.x + start[b], width, d2, self.rows.n,
                hessian + self.size * start[a] + start[b], self.size, a == b, &self.upcoming,
            )
            return
        lane_dots(d2, self.x + start[b], width, 0, self.rows.n, self.lane_sums, 1)
        for j in range(start[b], start[b + 1]):
            own = lane_sum(self.lane_sums[j - start[b]])
            for e in range(max(start[a], j), start[a + 1]):
                if level[e] < 0 or level[e] == level[j]:
                    hessian[e * self.size + j] += own


cdef extern from "<atomic>" nogil:
    cdef cppclass Counter "std::atomic<Py_ssize_t>":
        Py_ssize_t fetch_add(Py_ssize_t)
        void store(Py_ssize_t)


cdef class Threaded(Objective):
    """The same sum, with its partitions shared among threads and then added in order.

    run(task, count) must call task(0) ... task(count - 1), side by side, and wait for them.
    """

    cdef list workers
    cdef Sum leader
    cdef object run
    cdef Counter* taken  # by partition: not zero once a thread has claimed it
    cdef const double* params
    cdef double* parts
    cdef int order

    def __init__(self, list workers, run):
        self.workers, self.leader, self.run = workers, workers[0], run
        self.size, self.rough = self.leader.size, self.leader.rough
        self.taken = <Counter*>self.take(self.leader.part_total() * sizeof(Counter))
        self.parts = self.doubles(self.leader.part_total() * result_size(self.size))

    cdef void focus(self, Py_ssize_t segment, Py_ssize_t thinning) noexcept nogil:
        with gil:
            for worker in self.workers:
                (<Sum>worker).focus(0, thinning)

    def work(self, Py_ssize_t index):
        cdef Sum worker = self.workers[index]
        cdef Py_ssize_t i, k, count = worker.part_total(), size = result_size(self.size)
        # Threads begin far apart, so that they do not fault in the same pages, and go backwards,
        # because the longest groups come last.
        cdef Py_ssize_t first = count - 1 - index * count // len(self.workers)
        with nogil:
            for i in range(count):
                k = (first + count - i) % count
                if self.taken[k].fetch_add(1) == 0:
                    worker.compute_part(k, self.params, self.order, self.parts + k * size)

    cdef int compute(self, const double* params, int order, double* out) except -1 nogil:
        cdef Py_ssize_t k
        self.params, self.order = params, order
        for k in range(self.leader.part_total()):
            self.taken[k].store(0)
        with gil:
            self.run(self.work, len(self.workers))
        clear(out, result_size(self.size) if order > GRADIENT else 1 + self.size)
        for k in range(self.leader.part_total()):
            self.leader.merge(self.parts + k * result_size(self.size), order, out)
        return 0
