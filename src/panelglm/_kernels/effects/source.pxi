# The data of one model, and how its columns feed the family's predictors.

cdef enum:
    MOST_PARTS = 64


cdef struct CodedCells:
    const int* codes  # by row
    const double* values  # by row; NULL for ones
    const Py_ssize_t* column  # by code, or -1


cdef class Source(Arena):
    """A table of columns: the design's, then the response, the weights, any keys and any offsets.

    An entry describes one coefficient's column, as (predictor, column, level). Column -1 is all ones.
    A level other than -1 zeroes the rows whose outcome is not that level; with column -2 - k it is the
    dummy for keys[k] == level. Entries are sorted by predictor. `effects` describes the columns of
    random or absorbed effects in the same way.

    A column of None is one of the `cells`, as `by_cells` gives them, and is written out a block at a time.
    """

    cdef KernelFamily family
    cdef readonly Py_ssize_t rows, entries, effects
    cdef Py_ssize_t columns, width
    cdef const double** data
    cdef CodedCells* cells
    cdef Py_ssize_t cell_sets
    cdef (double*) centre, scale
    cdef (Py_ssize_t*) predictor, column, level  # by entry, and then by effect
    cdef (Py_ssize_t*) predictor_start, offset_at  # by predictor: its first entry; its offset, or -1

    def __init__(
        self, family, y, weights, columns, centre, scale, offsets, entries, effects=(), keys=(), cells=()
    ):
        cdef Py_ssize_t j, count = len(entries) + len(effects)
        self.family = read_family(family)
        self.rows, self.columns = len(y), len(columns)
        self.entries, self.effects = len(entries), len(effects)
        table = [*columns, y, weights, *keys]
        self.predictor = self.indices(3 * count + 2 * self.family.predictors + 1)
        self.column, self.level = self.predictor + count, self.predictor + 2 * count
        self.offset_at = self.predictor + 3 * count
        self.predictor_start = self.offset_at + self.family.predictors
        for j in range(self.family.predictors):
            self.offset_at[j] = -1
            self.predictor_start[j + 1] = 0
            if j < len(offsets) and offsets[j] is not None:
                self.offset_at[j] = len(table)
                table.append(offsets[j])
        self.width = len(table)
        self.data = <const double**>self.take(self.width * sizeof(double*))
        for j in range(self.width):
            self.data[j] = <double*>self.hold(table[j], cnp.NPY_DOUBLE, self.rows)
        self.centre = <double*>self.hold(centre, cnp.NPY_DOUBLE, self.columns)
        self.scale = <double*>self.hold(scale, cnp.NPY_DOUBLE, self.columns)
        self.predictor_start[0] = 0
        for j, entry in enumerate([*entries, *effects]):
            self.predictor[j], self.column[j], self.level[j] = entry
            if j < self.entries:
                self.predictor_start[self.predictor[j] + 1] += 1
        for j in range(self.family.predictors):
            self.predictor_start[j + 1] += self.predictor_start[j]
        self.cell_sets = len(cells)
        self.cells = <CodedCells*>self.take(self.cell_sets * sizeof(CodedCells))
        for j, ((codes, size, values), positions) in enumerate(cells):
            self.cells[j].codes = <int*>self.hold(codes, cnp.NPY_INT, self.rows)
            self.cells[j].values = <double*>self.hold(values, cnp.NPY_DOUBLE, self.rows)
            self.cells[j].column = <Py_ssize_t*>self.hold(positions, cnp.NPY_INTP, size)

    cdef Py_ssize_t leading_columns(self) noexcept:
        """How many the first predictor has, if they are the table's first, as given and in order; else 0."""
        cdef Py_ssize_t e, count = self.predictor_start[1], intercept = count > 0 and self.column[0] == -1
        for e in range(count):
            if self.column[e] != e - intercept or self.level[e] >= 0:
                return 0
            if e >= intercept and self.data[e - intercept] == NULL:
                return 0
        return count - intercept

    cdef inline bint only_selects(self, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
        """Whether each column of predictor a, times each of b's, is the latter or zero.

        So it is with a shape's column of ones, and among thresholds, which are dummies of the outcome.
        """
        cdef Py_ssize_t e, j
        cdef bint by_level = False
        for e in range(self.predictor_start[a], self.predictor_start[a + 1]):
            if self.column[e] != -1:
                return False
            by_level |= self.level[e] >= 0
        for j in range(self.predictor_start[b], self.predictor_start[b + 1] if by_level else 0):
            if self.level[j] < 0 or self.column[j] < -1:
                return False
        return True

    cdef inline void add_cells(
        self, Py_ssize_t row, double sign, double* out, Py_ssize_t stride
    ) noexcept nogil:
        """Add a row's scaled values to those coded columns, `stride` vectors apart, that have them."""
        cdef Py_ssize_t k, j
        cdef const CodedCells* own
        for k in range(self.cell_sets):
            own = self.cells + k
            j = own.column[own.codes[row]]
            if j >= 0:
                out[j * stride * LANES] += sign * self.scale[j] * (own.values[row] if own.values else 1.0)


cdef inline Py_ssize_t part_count(Py_ssize_t rows, Py_ssize_t size) noexcept nogil:
    """Partitions depend on the data alone, so that any number of threads gives the same bits."""
    return max(1, min(rows // 1024, MOST_PARTS, 4 + (1 << 22) // (1 + size * size)))
