# Working correlations within units. The rows are in the order of their unit, and then their wave.
#
# With R = L L' a unit's correlation, its rows are whitened by multiplying them by L^-1. Estimating
# equations, information and sandwich are then those of least squares (Liang and Zeger 1986).

cpdef enum Structure:
    INDEPENDENCE, EXCHANGEABLE, AR1, UNSTRUCTURED

cdef enum:
    READ_AHEAD = 64  # rows


cdef inline void combine_rows(
    double* row, double own, const double* other, double share, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width // LANES):
        store(row + j * LANES, own * load(row + j * LANES) + share * load(other + j * LANES))


cdef inline void sum_rows(
    double* out, const double* z, Py_ssize_t n, Py_ssize_t width, const double* weight, Py_ssize_t stride
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef vec running
    for j in range(width // LANES):
        running = 0.0
        for i in range(n):
            running = running + weight[i * stride] * load(z + i * width + j * LANES)
        store(out + j * LANES, running)


cdef void add_lower_products(
    double* out, const double* z, Py_ssize_t n, Py_ssize_t size, Py_ssize_t width
) noexcept nogil:
    """The lower triangle of z' z, four rows of it at a time."""
    cdef Py_ssize_t a, i, j, k
    cdef const double* row
    cdef vec[4] tile
    cdef vec v
    for a in range(0, size, 4):
        for j in range(min(a + 3, size - 1) // LANES + 1):
            for k in range(4):
                tile[k] = load(out + (a + k) * width + j * LANES)
            for i in range(n):
                row = z + i * width
                v = load(row + j * LANES)
                for k in range(4):
                    tile[k] = tile[k] + row[a + k] * v
            for k in range(4):
                store(out + (a + k) * width + j * LANES, tile[k])


cdef inline double whole_power(double base, Py_ssize_t exponent) noexcept nogil:
    return base if exponent == 1 else base ** <double>exponent


cdef class CorrelatedRows(Arena):
    """Columns, and each row's unit and wave.

    Under AR1 a wave is a time, and under UNSTRUCTURED a row of the matrix. A row's loading is the
    root of the number of its copies, which only EXCHANGEABLE reads.
    """

    cdef readonly Py_ssize_t width  # of a whitened row: the columns, the residual and padding
    cdef Py_ssize_t rows, units, columns, intercept
    cdef const double** data
    cdef (double*) centre, scale, loading
    cdef (Py_ssize_t*) start, wave
    cdef int structure

    def __init__(self, int structure, columns, centre, scale, bint intercept, starts, waves, loadings):
        cdef Py_ssize_t j
        self.structure, self.intercept = structure, intercept
        self.rows, self.units, self.columns = len(waves), len(starts) - 1, len(columns)
        if starts[0] != 0 or starts[self.units] != self.rows or (np.diff(starts) < 0).any():
            raise IndexError("the units must cover the rows in order")
        j = max(LANES, 4)
        self.width = (self.intercept + self.columns + j) // j * j
        self.data = <const double**>self.take((self.columns + 1) * sizeof(double*))
        for j in range(self.columns):
            self.data[j] = <double*>self.hold(columns[j], cnp.NPY_DOUBLE, self.rows)
        padded = np.zeros((2, self.width))
        padded[:, self.intercept : self.intercept + self.columns] = centre, scale
        self.centre = <double*>self.hold(padded, cnp.NPY_DOUBLE, 2 * self.width)
        self.scale = self.centre + self.width
        self.loading = <double*>self.hold(loadings, cnp.NPY_DOUBLE, self.rows)
        self.start = <Py_ssize_t*>self.hold(starts, cnp.NPY_INTP, self.units + 1)
        self.wave = <Py_ssize_t*>self.hold(waves, cnp.NPY_INTP, self.rows)

    def whiten(self, correlation, roots, residuals, Py_ssize_t first, Py_ssize_t last, result, scores):
        """Fill `result` with the rows of units `first` to `last`, and their rows of `scores`.

        Their cross-products are added to the lower triangle of a square that follows the scores.
        A row is its standardised columns times its root, and then its residual. `correlation` is
        one by one, or the whole matrix. Returns whether each unit's is positive definite.
        """
        if not 0 <= first <= last <= self.units:
            raise IndexError("the units are out of range")
        cdef Py_ssize_t g, i, j, n, count = len(correlation), width = self.width
        cdef Py_ssize_t size = self.intercept + self.columns, base = self.start[first]
        cdef Py_ssize_t ready = base, added = base
        cdef const double* given = floats(correlation, count * count)
        cdef const double* root = floats(roots, self.rows)
        cdef const double* residual = floats(residuals, self.rows)
        cdef double* out = floats(result, (self.start[last] - base) * width)
        cdef double* score = floats(scores, (self.units + width) * width)
        cdef double* product = score + self.units * width
        scratch = np.zeros(width + count * count)
        cdef double* spare = floats(scratch, width + count * count)
        cdef double* z
        cdef bint definite = True, again
        with nogil:
            for g in range(first, last):
                i, n = self.start[g], self.start[g + 1] - self.start[g]
                z = out + (i - base) * width
                # Reading ahead lets the scalar stores retire before they are loaded as vectors.
                while ready < min(i + n + READ_AHEAD, self.start[last]):
                    j = min(READ_AHEAD, self.start[last] - ready)
                    self.read(ready, j, root, residual, out + (ready - base) * width)
                    ready += j
                if self.structure == EXCHANGEABLE:
                    definite &= self.exchangeable(given[0], i, n, z, spare)
                elif self.structure == AR1:
                    self.autoregressive(given[0], i, n, z)
                elif self.structure == UNSTRUCTURED:
                    again = g > first and self.start[g - 1] == i - n and not memcmp(
                        self.wave + i - n, self.wave + i, n * sizeof(Py_ssize_t)
                    )
                    if not again:
                        definite &= self.factor(given, count, i, n, spare + width)
                    if not definite:
                        break
                    self.substitute(spare + width, n, z)
                sum_rows(score + g * width, z, n, width, z + size, width)
                if i + n - added >= READ_AHEAD or g == last - 1:
                    z = out + (added - base) * width
                    add_lower_products(product, z, i + n - added, size + 1, width)
                    added = i + n
        return definite

    cdef inline void read(
        self, Py_ssize_t first, Py_ssize_t n, const double* root, const double* residual, double* z
    ) noexcept nogil:
        cdef Py_ssize_t i, j, width = self.width, size = self.intercept + self.columns
        cdef const double* column
        cdef double* cell
        cdef vec centre, scale
        for j in range(self.columns):
            column, cell = self.data[j] + first, z + self.intercept + j
            for i in range(0, n, 8):
                prefetch(column + READ_AHEAD + i)
            for i in range(n):
                cell[i * width] = column[i]
        for j in range(width // LANES):
            centre, scale = load(self.centre + j * LANES), load(self.scale + j * LANES)
            for i in range(n):
                cell = z + i * width + j * LANES
                store(cell, where(equal(scale, 0.0), 0.0, (load(cell) - centre) * scale * root[first + i]))
        for i in range(n):
            if self.intercept:
                z[i * width] = root[first + i]
            z[i * width + size] = residual[first + i]

    cdef inline bint exchangeable(
        self, double alpha, Py_ssize_t first, Py_ssize_t n, double* z, double* total
    ) noexcept nogil:
        """R has the eigenvalue 1 + (copies - 1) alpha along the loadings, and 1 - alpha across."""
        cdef Py_ssize_t i, width = self.width
        cdef const double* loading = self.loading + first
        cdef double copies = dot(loading, loading, n), along = 1.0 + (copies - 1.0) * alpha
        if not (along > 1e-8 and alpha < 1.0 - 1e-8):
            return False
        cdef double across = 1.0 / sqrt(1.0 - alpha), share = (1.0 / sqrt(along) - across) / copies
        sum_rows(total, z, n, width, loading, 1)
        for i in range(n):
            combine_rows(z + i * width, across, total, share * loading[i], width)
        return True

    cdef inline void autoregressive(
        self, double alpha, Py_ssize_t first, Py_ssize_t n, double* z
    ) noexcept nogil:
        """Each row less what the one before predicts, over the sd of what is left."""
        cdef Py_ssize_t i, gap, known = 0, width = self.width
        cdef double rho = 0.0, scale = 1.0
        for i in range(n - 1, 0, -1):
            gap = self.wave[first + i] - self.wave[first + i - 1]
            if gap != known:
                known, rho = gap, whole_power(alpha, gap)
                scale = 1.0 / sqrt(1.0 - rho * rho)
            combine_rows(z + i * width, scale, z + (i - 1) * width, -rho * scale, width)

    cdef bint factor(
        self, const double* matrix, Py_ssize_t count, Py_ssize_t first, Py_ssize_t n, double* lower
    ) noexcept nogil:
        """L for the unit's own waves."""
        cdef const Py_ssize_t* wave = self.wave + first
        cdef Py_ssize_t i, j
        cdef double left
        if n > count:
            return False
        for i in range(n):
            if not 0 <= wave[i] < count:
                return False
            for j in range(i + 1):
                left = matrix[wave[i] * count + wave[j]] - dot(lower + i * n, lower + j * n, j)
                if j == i and not left > 1e-8:
                    return False
                lower[i * n + j] = sqrt(left) if j == i else left / lower[j * n + j]
        return True

    cdef inline void substitute(self, const double* lower, Py_ssize_t n, double* z) noexcept nogil:
        cdef Py_ssize_t i, j, width = self.width
        for i in range(1, n):
            for j in range(i):
                combine_rows(z + i * width, 1.0, z + j * width, -lower[i * n + j], width)
            combine_rows(z + i * width, 1.0 / lower[i * n + i], z, 0.0, width)

    def decaying_products(self, values, double alpha):
        """The sum of v_j v_k alpha^(t_k - t_j) over pairs in a unit, and two derivatives in alpha.

        What the earlier rows add up to decays from row to row, so the time is linear.
        """
        cdef const double* v = floats(values, self.rows)
        cdef Py_ssize_t g, i, gap, known = 1
        cdef double p = alpha, p1 = 1.0, p2 = 0.0, a, a1, a2, f = 0.0, f1 = 0.0, f2 = 0.0
        with nogil:
            for g in range(self.units):
                a = a1 = a2 = 0.0
                for i in range(self.start[g] + 1, self.start[g + 1]):
                    gap = self.wave[i] - self.wave[i - 1]
                    if gap != known:
                        known, p, p1 = gap, whole_power(alpha, gap), gap * whole_power(alpha, gap - 1)
                        p2 = gap * (gap - 1.0) * whole_power(alpha, gap - 2) if gap > 1 else 0.0
                    a += v[i - 1]
                    a, a1, a2 = p * a, p1 * a + p * a1, p2 * a + 2.0 * p1 * a1 + p * a2
                    f, f1, f2 = f + v[i] * a, f1 + v[i] * a1, f2 + v[i] * a2
        return f, f1, f2
