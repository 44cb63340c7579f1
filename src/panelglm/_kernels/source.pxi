# The data of one model, and how its columns feed the family's slots.

cdef enum:
    BLOCK = 32  # vectors of rows worked on at once: a dozen columns stay in the first-level cache
    MOST_PARTS = 64
    SAMPLE = 48  # at least about this many rows, and under twice as many, give a column's scale


def standardise(columns, bint centred, bint intercept):
    """A centre and a reciprocal scale for each column, from a sample of its rows.

    Any centre near the data and any scale near their spread serve, which saves a pass over them.
    Also returns the matrix that takes coefficients back to the columns as given.
    """
    cdef Py_ssize_t count = len(columns), n, j, i, step, taken
    centres, scales = np.empty(count), np.empty(count)
    cdef double* centre = floats(centres, count)
    cdef double* scale = floats(scales, count)
    cdef const double* x
    cdef double[2 * SAMPLE] sample
    cdef double spread
    for j in range(count):
        n = len(columns[j])
        x = floats(columns[j], n)
        step = (n // SAMPLE) | 1
        taken = (n + step - 1) // step
        for i in range(taken):
            sample[i] = x[i * step]
        # The median is not dragged off by an outlier, and leaves a dummy's zeros as they are.
        nth_element(&sample[0], &sample[taken // 2], &sample[0] + taken)
        spread = -INFINITY
        for i in range((taken + 1) // 2):
            spread = max(spread, sample[i])
        centre[j], spread = 0.5 * spread + 0.5 * sample[taken // 2] if centred and n else 0.0, 0.0
        for i in range(taken):
            spread = max(spread, fabs(sample[i] - centre[j]))
        if spread <= 1e-13 * fabs(centre[j]):
            for i in range(n):
                spread = max(spread, fabs(x[i] - centre[j]))
        # A column that is constant but for rounding becomes zero, and so is seen to be aliased.
        scale[j] = 2.0 / spread if spread > 1e-13 * fabs(centre[j]) + 1e-300 else 0.0
    n = count + intercept
    transform = np.zeros((n, n))
    cdef double* out = floats(transform, n * n)
    for j in range(count):
        out[(j + intercept) * (n + 1)] = scale[j]
        if intercept:
            out[j + 1] = -centre[j] * scale[j]
    if intercept:
        out[0] = 1.0
    return centres, scales, transform


cdef class Source(Arena):
    """A table of columns: the design's, then the response, the weights, any keys and any offsets.

    An entry is one coefficient's column: (slot, column or -1 for ones, level or -1). With a level,
    the column is zero in rows with another outcome; column -2 - k is instead the dummy for that
    level of keys[k]. Entries come in slot order. After them come
    `effects` more entries, which are the columns of random or absorbed effects.
    """

    cdef Family family
    cdef readonly Py_ssize_t rows, entries, effects
    cdef Py_ssize_t columns, width
    cdef const double** data
    cdef double* centre
    cdef double* scale
    cdef Py_ssize_t* slot
    cdef Py_ssize_t* column
    cdef Py_ssize_t* level
    cdef Py_ssize_t* slot_start
    cdef Py_ssize_t* offset_at

    def __init__(
        self, family, y, weights, columns, centre, scale, offsets, entries, effects=(), keys=()
    ):
        cdef Py_ssize_t j, count = len(entries) + len(effects)
        self.family = read_family(family)
        self.rows, self.columns = len(y), len(columns)
        self.entries, self.effects = len(entries), len(effects)
        table = [*columns, y, weights, *keys]
        self.slot = self.indices(3 * count + 2 * self.family.slots + 1)
        self.column, self.level = self.slot + count, self.slot + 2 * count
        self.offset_at = self.slot + 3 * count
        self.slot_start = self.offset_at + self.family.slots
        for j in range(self.family.slots):
            self.offset_at[j] = -1
            self.slot_start[j + 1] = 0
            if j < len(offsets) and offsets[j] is not None:
                self.offset_at[j] = len(table)
                table.append(offsets[j])
        self.width = len(table)
        self.data = <const double**>self.take(self.width * sizeof(double*))
        for j in range(self.width):
            self.data[j] = <double*>self.hold(table[j], cnp.NPY_DOUBLE, self.rows)
        self.centre = <double*>self.hold(centre, cnp.NPY_DOUBLE, self.columns)
        self.scale = <double*>self.hold(scale, cnp.NPY_DOUBLE, self.columns)
        self.slot_start[0] = 0
        for j, entry in enumerate([*entries, *effects]):
            self.slot[j], self.column[j], self.level[j] = entry
            if j < self.entries:
                self.slot_start[self.slot[j] + 1] += 1
        for j in range(self.family.slots):
            self.slot_start[j + 1] += self.slot_start[j]


cdef inline Py_ssize_t part_count(Py_ssize_t rows, Py_ssize_t size) noexcept nogil:
    """Partitions depend on the data alone, so that any number of threads gives the same bits."""
    return max(1, min(rows // 1024, MOST_PARTS, 4 + (1 << 22) // (1 + size * size)))
