# Dense row-major matrices of parameters: Cholesky's factor, solves, inverses and congruences.

cdef enum:
    LARGE = 160  # from this many parameters BLAS and LAPACK repay the cost of calling them
    SMALL = 16  # and for a product of matrices, beyond this many
    PANEL = 32  # columns that are factorised between their matrix products


cdef square(const double* data, Py_ssize_t n):
    cdef cnp.npy_intp[2] shape = [n, n]
    return cnp.PyArray_SimpleNewFromData(2, shape, cnp.NPY_DOUBLE, <void*>data)


cdef bint start_panel(const double* a, double* root, Py_ssize_t n, Py_ssize_t j) noexcept with gil:
    """Write the next columns of a to root, less what the earlier ones explain. False on failure."""
    lower = square(root, n)
    with np.errstate(all="ignore"):
        explained = lower[j:, :j] @ lower[j : j + PANEL, :j].T
        np.subtract(square(a, n)[j:, j : j + PANEL], explained, out=lower[j:, j : j + PANEL])
    return True


cdef double factorise_by_lapack(const double* a, double* root, Py_ssize_t n) noexcept with gil:
    """As `factorise`; but 0 unless every pivot is safely positive."""
    from scipy.linalg.lapack import dpotrf

    cdef Py_ssize_t j
    cdef double least = 1.0
    copy(root, a, n * n)
    if dpotrf(square(root, n).T, clean=False, overwrite_a=True)[1]:
        return 0.0
    for j in range(n):
        if not root[j * n + j] > 1e-145:
            return 0.0
        least = min(least, root[j * n + j] * root[j * n + j] / a[j * n + j])
        root[j * n + j] = 1.0 / root[j * n + j]
    return least if least > 1e-14 else 0.0


cdef double factorise(const double* a, double* root, Py_ssize_t n) noexcept nogil:
    """Cholesky's factor of a, or of a positive matrix near it, with its diagonal inverted.

    Returns the least pivot relative to its diagonal element. A pivot lost in rounding gets the inverse
    0, which freezes that parameter. Once one is negative, pivots are raised to keep the factor bounded
    (Gill and Murray).
    """
    cdef Py_ssize_t i, j, done = 0  # the columns whose part is already taken from `left`
    cdef double pivot, size, least = 1.0, inverse
    cdef const double* left = a
    if n >= LARGE:
        pivot = factorise_by_lapack(a, root, n)
        if pivot:
            return pivot
    for j in range(n):
        if n >= LARGE and j % PANEL == 0:
            done = j if start_panel(a, root, n, j) else 0
            left = <const double*>root if done else a
        size = fabs(a[j * n + j])
        pivot = left[j * n + j] - dot(root + j * n + done, root + j * n + done, j - done)
        least = min(least, pivot / size if size > 0.0 else 0.0)
        for i in range(j + 1, n):
            root[i * n + j] = left[i * n + j] - dot(root + i * n + done, root + j * n + done, j - done)
        pivot = fabs(pivot)
        if least < -1e-10:
            for i in range(j + 1, n):
                if a[i * n + i] != 0.0:
                    pivot = max(pivot, root[i * n + j] * root[i * n + j] / fabs(a[i * n + i]))
        inverse = 1.0 / sqrt(pivot) if pivot > 1e-14 * size and pivot > 1e-290 else 0.0
        root[j * n + j] = inverse
        for i in range(j + 1, n):
            root[i * n + j] *= inverse
    return least


cdef inline void solve_transposed(const double* root, double* x, Py_ssize_t n) noexcept nogil:
    """With the factor's transpose alone, in place."""
    cdef Py_ssize_t i
    for i in range(n - 1, -1, -1):
        x[i] *= root[i * n + i]
        add_doubles(x, -x[i], root + i * n, i)


cdef double solve(const double* root, const double* b, double* x, Py_ssize_t n) noexcept nogil:
    """Solve with that factor, and return b'x."""
    cdef Py_ssize_t i
    cdef double square = 0.0
    for i in range(n):
        x[i] = (b[i] - dot(root + i * n, x, i)) * root[i * n + i]
        square += x[i] * x[i]
    solve_transposed(root, x, n)
    return square


cdef bint invert_by_lapack(const double* root, double* out, Py_ssize_t n) noexcept with gil:
    """To the lower triangle of out; False on failure. A frozen parameter is inverted as if alone."""
    from scipy.linalg.lapack import dpotri

    cdef Py_ssize_t i
    for i in range(n):
        clear(out + i * n, n)
        copy(out + i * n, root + i * n, i if root[i * n + i] else 0)
        out[i * n + i] = 1.0 / root[i * n + i] if root[i * n + i] else 1.0
    failed = dpotri(square(out, n).T, overwrite_c=True)[1]
    for i in range(n):
        if root[i * n + i] == 0.0:
            out[i * n + i] = 0.0
    return not failed


cdef inline void mirror(double* out, Py_ssize_t n) noexcept nogil:
    """Copy the lower triangle to the upper, sixteen columns at a time so that they stay in cache."""
    cdef Py_ssize_t i, j, first
    for first in range(0, n, 16):
        for i in range(first, n):
            for j in range(first, min(first + 16, i)):
                out[j * n + i] = out[i * n + j]


cdef void invert_factor(const double* root, double* out, Py_ssize_t n) noexcept nogil:
    """The inverse of L L', as U U' with U = inverse(L)', which is built in out's upper triangle."""
    cdef Py_ssize_t i, j
    if n < LARGE or not invert_by_lapack(root, out, n):
        for i in range(n):
            for j in range(i + 1):
                out[j * n + i] = ((i == j) - dot(root + i * n + j, out + j * n + j, i - j)) * root[i * n + i]
        for j in range(n):
            for i in range(j, n):
                out[i * n + j] = dot(out + i * n + i, out + j * n + i, n - i)
    mirror(out, n)


def invert(information):
    """The inverse of a matrix, or of each fit's. It is zero in the directions that `factorise` freezes."""
    cdef cnp.ndarray stack = contiguous(information)
    cdef Py_ssize_t s, fits = stack_size(stack, 2), n = extent(stack, 1)
    cdef const double* given = floats(stack, fits * n * n)
    scratch, inverse = np.empty(n * n), cnp.PyArray_EMPTY(stack.ndim, stack.shape, cnp.NPY_DOUBLE, 0)
    cdef double* root = floats(scratch, n * n)
    cdef double* out = floats(inverse, fits * n * n)
    with nogil:
        for s in range(fits):
            factorise(given + s * n * n, root, n)
            invert_factor(root, out + s * n * n, n)
    return inverse


def exceeds(matrices, others, factors):
    """For each fit, whether its matrix less a multiple of the other is positive definite."""
    matrices, others, factors = contiguous(matrices), contiguous(others), contiguous(factors)
    cdef Py_ssize_t tile, lane, i, j, k, fits = len(matrices), n = extent(matrices, 1)
    cdef const double* a = floats(matrices, fits * n * n)
    cdef const double* b = floats(others, fits * n * n)
    cdef const double* factor = floats(factors, fits)
    result = np.empty(fits + LANES)
    cdef double* out = floats(result, fits + LANES)
    cdef Arena arena = Arena()
    cdef vec* root = arena.vectors(n * n)  # Cholesky's, with a fit in each lane
    cdef Py_ssize_t[8] fit, place
    cdef vec s, multiple, positive, inverse = 0.0
    with nogil:
        for tile in range((fits + LANES - 1) // LANES):
            for lane in range(LANES):
                fit[lane] = min(tile * LANES + lane, fits - 1)
                place[lane] = fit[lane] * n * n
            multiple, positive = gather(factor, fit), 1.0
            for j in range(n):
                for i in range(j, n):
                    s = gather(a + i * n + j, place) - multiple * gather(b + i * n + j, place)
                    for k in range(j):
                        s = s - root[i * n + k] * root[j * n + k]
                    if i == j:
                        positive, inverse = where(less(0.0, s), positive, 0.0), 1.0 / vsqrt(s)
                    root[i * n + j] = s * inverse
            store(out + tile * LANES, positive)
    return result[:fits] > 0


cdef inline void rotate(vec* u, vec* v, vec cosine, vec sine, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        u[i], v[i] = cosine * u[i] - sine * v[i], sine * u[i] + cosine * v[i]


cdef bint jacobi_sweep(vec* a, vec* axes, Py_ssize_t n, vec negligible) noexcept nogil:
    """Rotate each cell off the diagonal to zero in turn. Returns whether any was not so."""
    cdef Py_ssize_t gap, p, q, i
    cdef bint moved = False
    cdef lanemask live
    cdef vec cell, half, tangent, cosine, first, second
    for gap in range(n - 1, 0, -1):
        for p in range(n - gap):
            q = p + gap
            cell, first, second = a[p * n + q], a[p * n + p], a[q * n + q]
            live = less(negligible, vabs(cell))
            if not any_lane(live):
                continue
            moved, half = True, 0.5 * (second - first)
            tangent = cell / (vabs(half) + vsqrt(half * half + cell * cell))
            tangent = where(live, where(less(half, 0.0), -tangent, tangent), 0.0)
            cosine = 1.0 / vsqrt(1.0 + tangent * tangent)
            rotate(a + p * n, a + q * n, cosine, tangent * cosine, n)
            rotate(axes + p * n, axes + q * n, cosine, tangent * cosine, n)
            a[p * n + p], a[q * n + q] = first - tangent * cell, second + tangent * cell
            a[p * n + q] = a[q * n + p] = where(live, 0.0, cell)
            for i in range(n):
                a[i * n + p], a[i * n + q] = a[p * n + i], a[q * n + i]
    return moved


def eigen(matrices):
    """The eigenvalues of a list of symmetric matrices, in no order, and their vectors as columns."""
    matrices = contiguous(matrices)
    cdef Py_ssize_t tile, lane, i, j, count = len(matrices), n = extent(matrices, 1)
    if n > SMALL:
        return np.linalg.eigh(matrices)
    values, vectors = np.empty((count, n)), np.empty((count, n, n))
    cdef const double* given = floats(matrices, count * n * n)
    cdef double* value = floats(values, count * n)
    cdef double* vector = floats(vectors, count * n * n)
    cdef vec[SMALL * SMALL] a, axes  # with a matrix in each lane
    cdef Py_ssize_t[8] place
    cdef vec largest
    with nogil:
        for tile in range((count + LANES - 1) // LANES):
            for lane in range(LANES):
                place[lane] = min(tile * LANES + lane, count - 1) * n * n
            largest = 1e-130  # below which squares would underflow
            for i in range(n):
                for j in range(i + 1):
                    a[i * n + j] = a[j * n + i] = gather(given + i * n + j, place)
                    axes[i * n + j] = axes[j * n + i] = <double>(i == j)
                    largest = vmax(largest, vabs(a[i * n + j]))
            for i in range(50):  # fewer than ten are usual
                if not jacobi_sweep(a, axes, n, 1e-16 * largest):
                    break
            for lane in range(min(LANES, count - tile * LANES)):
                for i in range(n):
                    value[i] = (<double*>(a + i * n + i))[lane]
                    for j in range(n):
                        vector[j * n + i] = (<double*>(axes + i * n + j))[lane]
                value, vector = value + n, vector + n * n
    return values, vectors


cdef sparse_product(transform, matrix):
    """transform @ matrix, passing over the transform's zeros."""
    cdef Py_ssize_t i, j, m = len(transform), n = len(matrix), width = matrix.shape[1]
    result = np.zeros((m, width))
    cdef const double* left = floats(transform, m * n)
    cdef const double* right = floats(matrix, n * width)
    cdef double* out = floats(result, m * width)
    with nogil:
        for i in range(m):
            for j in range(n):
                if left[i * n + j] != 0.0:
                    add_doubles(out + i * width, left[i * n + j], right + j * width, width)
    return result


cdef inline void four_rows_times(
    const double* rows, Py_ssize_t left, const vec* v, Py_ssize_t n, vec* out
) noexcept nogil:
    """Their products with v. If fewer are `left`, the last is repeated."""
    cdef Py_ssize_t i, k
    cdef vec[4] s
    cdef const double* row[4]
    for k in range(4):
        s[k], row[k] = 0.0, rows + min(k, left - 1) * n
    for i in range(n):
        for k in range(4):
            s[k] = s[k] + row[k][i] * v[i]
    for k in range(4):
        out[k] = s[k]


def congruent(transform, matrix):
    """transform @ matrix @ transform', where either or both may have a leading axis of fits."""
    transform, matrix = contiguous(transform), contiguous(matrix)
    cdef Py_ssize_t lefts = stack_size(transform, 2), middles = stack_size(matrix, 2)
    cdef Py_ssize_t s, i, j, k, row, m = extent(transform, 2), n = extent(transform, 1)
    cdef Py_ssize_t fits = middles if lefts == 1 else lefts
    if extent(matrix, 1) != n or extent(matrix, 2) != n or middles not in (1, fits):
        raise ValueError(f"a transform of shape {transform.shape} does not fit {matrix.shape}")
    if n >= LARGE and transform.ndim == matrix.ndim == 2 and np.count_nonzero(transform != 0) < 8 * n:
        return sparse_product(transform, contiguous(sparse_product(transform, matrix).T))
    if n > SMALL or (n > 8 and m > SMALL):  # BLAS is quicker from here
        return transform @ matrix @ np.ascontiguousarray(transform.swapaxes(-1, -2))
    result = np.empty((fits, m, m)) if transform.ndim + matrix.ndim > 4 else np.empty((m, m))
    cdef const double* left = floats(transform, lefts * m * n)
    cdef const double* middle = floats(matrix, middles * n * n)
    cdef double* out = floats(result, fits * m * m)
    cdef vec[SMALL] columns, halves
    cdef vec[4] sums
    cdef Py_ssize_t[8] place
    with nogil:
        for s in range(fits):
            # A lane has a column of the result. The last come first, since spare lanes spill onward.
            for j in range((m - 1) // LANES if m else -1, -1, -1):
                j *= LANES
                for k in range(LANES):
                    place[k] = min(j + k, m - 1) * n
                for i in range(n):
                    columns[i] = gather(left + i, place)
                for i in range(0, n, 4):
                    four_rows_times(middle + i * n, n - i, columns, n, halves + i)
                for i in range(0, m, 4):
                    four_rows_times(left + i * n, m - i, halves, n, sums)
                    for k in range(min(4, m - i)):
                        row = (s * m + i + k) * m + j
                        store_some(out + row, sums[k], LANES if row + LANES <= fits * m * m else m - j)
            left += m * n if lefts > 1 else 0
            middle += n * n if middles > 1 else 0
    return result
