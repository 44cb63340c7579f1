# What the solver sees of a model. An evaluation fills one buffer: the value, the gradient, and
# (above GRADIENT) the information, which is minus the Hessian, as a full matrix.

cdef inline Py_ssize_t result_size(Py_ssize_t size) noexcept nogil:
    return 1 + size + size * size


cdef tuple split_result(result, Py_ssize_t size):
    return result.item(0), result[1 : 1 + size], result[1 + size :].reshape(size, size)


cdef class Objective(Arena):
    cdef readonly Py_ssize_t size
    # If not negative, the information is only a guide, and useless for this many last parameters.
    cdef public Py_ssize_t rough
    # This many last parameters are standard deviations, which a long step would carry through zero.
    cdef public Py_ssize_t spreads
    cdef readonly Py_ssize_t segments

    def __cinit__(self):
        self.rough = -1
        self.segments = 1

    cdef int compute(self, const double* theta, int order, double* out) except -1 nogil:
        return 0

    cdef void focus(self, Py_ssize_t segment, Py_ssize_t thinning) noexcept nogil:
        pass

    def select(self, Py_ssize_t segment=0, Py_ssize_t thinning=1):
        """From now on, sum over every `thinning`-th partition of one fit of a batch."""
        if not 0 <= segment < self.segments or thinning < 1:
            raise IndexError(segment)
        self.focus(segment, thinning)

    def evaluate(self, theta, int order=OBSERVED):
        """Return the value, the gradient and the information."""
        result = np.zeros(result_size(self.size))
        cdef double* point = floats(theta, self.size)
        cdef double* out = floats(result, result_size(self.size))
        with nogil:
            self.compute(point, order, out)
        return split_result(result, self.size)


cdef class Callback(Objective):
    """An objective computed by function(theta, order), which returns what `evaluate` does."""

    cdef object function

    def __init__(self, function, Py_ssize_t size, Py_ssize_t rough=-1):
        self.function, self.size, self.rough = function, size, rough

    cdef int compute(self, const double* theta, int order, double* out) except -1 nogil:
        cdef Py_ssize_t size = self.size
        with gil:
            point = np.empty(size)
            copy(floats(point, size), theta, size)
            value, gradient, information = self.function(point, order)
            out[0] = value
            gradient = np.ascontiguousarray(gradient)
            copy(out + 1, floats(gradient, size), size)
            if order > GRADIENT:
                information = np.ascontiguousarray(information)
                copy(out + 1 + size, floats(information, size * size), size * size)
        return 0


cdef class Mapped(Objective):
    """inner(base + matrix @ theta): threshold structures, and parameters held fixed."""

    cdef Objective inner
    cdef double* base
    cdef double* weight
    cdef double* point
    cdef double* result
    cdef Py_ssize_t* row
    cdef Py_ssize_t* column
    cdef Py_ssize_t count

    def __init__(self, Objective inner not None, matrix, base=None):
        self.inner, self.size, self.segments = inner, matrix.shape[1], inner.segments
        self.rough, self.spreads = min(inner.rough, self.size), min(inner.spreads, self.size)
        cdef Py_ssize_t i, j
        matrix = np.ascontiguousarray(matrix)
        cdef const double* dense = floats(matrix, inner.size * self.size)
        cdef Py_ssize_t most = np.count_nonzero(matrix)
        self.row, self.column, self.weight = self.indices(most), self.indices(most), self.doubles(most)
        for i in range(inner.size):
            for j in range(self.size):
                if dense[i * self.size + j] != 0.0:
                    self.row[self.count], self.column[self.count] = i, j
                    self.weight[self.count] = dense[i * self.size + j]
                    self.count += 1
        self.base = <double*>self.hold(base, cnp.NPY_DOUBLE, inner.size)
        self.point = self.doubles(inner.size * (1 + self.size))
        self.result = self.doubles(result_size(inner.size))

    cdef void focus(self, Py_ssize_t segment, Py_ssize_t thinning) noexcept nogil:
        self.inner.focus(segment, thinning)

    cdef int compute(self, const double* theta, int order, double* out) except -1 nogil:
        cdef Py_ssize_t k, j, n = self.inner.size, size = self.size
        cdef double* half = self.point + n
        for j in range(n):
            self.point[j] = self.base[j] if self.base else 0.0
        for k in range(self.count):
            self.point[self.row[k]] += self.weight[k] * theta[self.column[k]]
        self.inner.compute(self.point, order, self.result)
        clear(out, result_size(size) if order > GRADIENT else 1 + size)
        out[0] = self.result[0]
        for k in range(self.count):
            out[1 + self.column[k]] += self.weight[k] * self.result[1 + self.row[k]]
        if order > GRADIENT:
            clear(half, size * n)
            for k in range(self.count):
                for j in range(n):
                    half[self.column[k] * n + j] += (
                        self.weight[k] * self.result[1 + n + self.row[k] * n + j]
                    )
            for k in range(self.count):
                for j in range(size):
                    out[1 + size + self.column[k] * size + j] += (
                        self.weight[k] * half[j * n + self.row[k]]
                    )
        return 0


cdef class Sum(Objective):
    """A sum over partitions of the data, worked through a block of rows at a time.

    Each instance has scratch of its own, so each thread needs one.
    """

    cdef Source source
    cdef const Family* family
    cdef Py_ssize_t* segment_parts  # the first partition of each fit of a batch
    cdef Py_ssize_t first, last, thinning
    cdef Py_ssize_t capacity
    cdef Rows rows
    cdef vec** x  # the entries' columns in the current block
    cdef vec* ones
    cdef vec* masked
    cdef vec* lane_sums
    cdef vec* base
    cdef double* partial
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
        return 0

    cdef Rows new_rows(self, bint third) except *:
        cdef Py_ssize_t s = self.capacity, slots = self.family.slots
        cdef Py_ssize_t count = 1 + 2 * slots + pair(slots, 0)
        cdef vec* v = self.vectors(s * (count + third * third_count(self.family)))
        return rows_in(v, s, slots, third)

    cdef void focus(self, Py_ssize_t segment, Py_ssize_t thinning) noexcept nogil:
        self.first, self.last = self.segment_parts[segment], self.segment_parts[segment + 1]
        self.thinning = thinning

    cdef void add_part(
        self, Py_ssize_t part, const double* theta, int order, double* out
    ) noexcept nogil:
        """Add a partition's value, gradient, and the lower triangle of its Hessian."""

    @property
    def parts(self):
        return self.part_total()

    cdef inline Py_ssize_t part_total(self) noexcept nogil:
        return (self.last - self.first + self.thinning - 1) // self.thinning

    cdef void compute_part(
        self, Py_ssize_t k, const double* theta, int order, double* out
    ) noexcept nogil:
        clear(out, result_size(self.size) if order > GRADIENT else 1 + self.size)
        self.add_part(self.first + k * self.thinning, theta, order, out)

    cdef void merge(self, const double* part, int order, double* out) noexcept nogil:
        cdef Py_ssize_t i, j, size = self.size
        for i in range(1 + size):
            out[i] += part[i]
        if order > GRADIENT:
            for i in range(size):
                for j in range(i + 1):
                    out[1 + size + i * size + j] -= part[1 + size + i * size + j]
                    out[1 + size + j * size + i] = out[1 + size + i * size + j]

    cdef int compute(self, const double* theta, int order, double* out) except -1 nogil:
        cdef Py_ssize_t k
        clear(out, result_size(self.size) if order > GRADIENT else 1 + self.size)
        for k in range(self.part_total()):
            self.compute_part(k, theta, order, self.partial)
            self.merge(self.partial, order, out)
        return 0

    def unit_scores(self, theta, Py_ssize_t units):
        """Each unit's gradient: a row's in pooled models, else a group's."""
        scores = np.zeros((units, self.size))
        self.scores = floats(scores, units * self.size)
        try:
            self.evaluate(theta, GRADIENT)
        finally:
            self.scores = NULL
        return scores

    cdef void bind(
        self, vec* block, Py_ssize_t stride, Py_ssize_t n, const double* theta, vec* eta
    ) noexcept nogil:
        """Point at a block of the table, and work out its predictors."""
        cdef Py_ssize_t e, i, k, first
        cdef vec* spare = self.masked
        cdef vec* y = block + self.source.columns * stride
        cdef vec* target
        self.rows.n, self.rows.y, self.rows.w = n, y, y + stride
        for e in range(self.source.entries + self.source.effects):
            k = self.source.column[e]
            self.x[e] = self.ones if k < 0 else block + k * stride
            if self.source.level[e] >= 0:
                target = y - k * stride if k < -1 else y
                for i in range(n):
                    spare[i] = where(equal(target[i], self.source.level[e]), self.x[e][i], 0.0)
                self.x[e] = spare
                spare += self.capacity
        for k in range(self.family.slots):
            target, first = eta + k * self.capacity, self.source.slot_start[k]
            if self.source.offset_at[k] < 0:
                fill(target, n, 0.0)
            else:
                copy(target, block + self.source.offset_at[k] * stride, n * LANES)
            add_columns(target, self.x + first, theta + first, self.source.slot_start[k + 1] - first, n)

    cdef void entry_dots(
        self, const vec* d, Py_ssize_t first, Py_ssize_t n, vec* out, Py_ssize_t stride
    ) noexcept nogil:
        """For each entry, the sums by lane of its column times its slot's array in d."""
        cdef Py_ssize_t k, start
        for k in range(self.family.slots):
            start = self.source.slot_start[k]
            lane_dots(
                d + k * self.capacity, self.x + start, self.source.slot_start[k + 1] - start,
                first, n, out + start * stride, stride,
            )

    cdef void add_rows(self, int order, double* out) noexcept nogil:
        """Carry the block's derivatives in the slots over to the entries."""
        cdef Py_ssize_t a, b, n = self.rows.n
        cdef const Py_ssize_t* start = self.source.slot_start
        out[0] += lane_sum(total(self.rows.value, n))
        self.entry_dots(self.rows.d1, 0, n, self.lane_sums, 1)
        for a in range(self.source.entries):
            out[1 + a] += lane_sum(self.lane_sums[a])
        if order > GRADIENT:
            for a in range(self.family.slots):
                for b in range(a + 1):
                    add_gram(
                        self.x + start[a], start[a + 1] - start[a],
                        self.x + start[b], start[b + 1] - start[b],
                        self.rows.d2 + pair(a, b) * self.capacity, n,
                        out + 1 + self.size * (1 + start[a]) + start[b], self.size, a == b,
                    )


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
    cdef Counter* taken  # for each partition
    cdef const double* theta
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
                    worker.compute_part(k, self.theta, self.order, self.parts + k * size)

    cdef int compute(self, const double* theta, int order, double* out) except -1 nogil:
        cdef Py_ssize_t k
        self.theta, self.order = theta, order
        for k in range(self.leader.part_total()):
            self.taken[k].store(0)
        with gil:
            self.run(self.work, len(self.workers))
        clear(out, result_size(self.size) if order > GRADIENT else 1 + self.size)
        for k in range(self.leader.part_total()):
            self.leader.merge(self.parts + k * result_size(self.size), order, out)
        return 0
