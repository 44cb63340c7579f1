# Dense row-major matrices of parameters: Cholesky's factor, solves, inverses and congruences.

cdef double factorise(const double* a, double* root, Py_ssize_t n) noexcept nogil:
    """Cholesky's factor of a, or of a positive matrix near it, with its diagonal inverted.

    Returns the least pivot relative to its diagonal element. A pivot lost in rounding gets the inverse
    0, which freezes that parameter. Once one is negative, pivots are raised to keep the factor bounded
    (Gill and Murray).
    """
    cdef Py_ssize_t i, j
    cdef double pivot, size, least = 1.0, inverse
    for j in range(n):
        size = fabs(a[j * n + j])
        pivot = a[j * n + j] - dot(root + j * n, root + j * n, j)
        least = min(least, pivot / size if size > 0.0 else 0.0)
        for i in range(j + 1, n):
            root[i * n + j] = a[i * n + j] - dot(root + i * n, root + j * n, j)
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


cdef double solve(const double* root, const double* b, double* x, Py_ssize_t n) noexcept nogil:
    """Solve with that factor, and return b'x."""
    cdef Py_ssize_t i, j
    cdef double square = 0.0
    for i in range(n):
        x[i] = (b[i] - dot(root + i * n, x, i)) * root[i * n + i]
        square += x[i] * x[i]
    for i in range(n - 1, -1, -1):
        x[i] *= root[i * n + i]
        add_doubles(x, -x[i], root + i * n, i)
    return square


cdef void invert_factor(const double* root, double* out, Py_ssize_t n) noexcept nogil:
    """The inverse of L L', as U U' with U = inverse(L)', which is built in out's upper triangle."""
    cdef Py_ssize_t i, j, first
    for first in range(0, n, 16):  # sixteen rows stay in cache while the others stream past
        for i in range(first, n):
            for j in range(first, min(first + 16, i + 1)):
                out[j * n + i] = ((i == j) - dot(root + i * n + j, out + j * n + j, i - j)) * root[i * n + i]
    for first in range(0, n, 16):
        for j in range(min(first + 16, n)):
            for i in range(max(first, j), min(first + 16, n)):
                out[i * n + j] = dot(out + i * n + i, out + j * n + i, n - i)
    for i in range(n):
        for j in range(i):
            out[j * n + i] = out[i * n + j]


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


def congruent(transform, matrix):
    """transform @ matrix @ transform', where either or both may have a leading axis of fits."""
    transform, matrix = contiguous(transform), contiguous(matrix)
    cdef Py_ssize_t lefts = stack_size(transform, 2), middles = stack_size(matrix, 2)
    cdef Py_ssize_t s, i, j, m = extent(transform, 2), n = extent(transform, 1)
    cdef Py_ssize_t fits = middles if lefts == 1 else lefts
    if extent(matrix, 1) != n or extent(matrix, 2) != n or middles not in (1, fits):
        raise ValueError(f"a transform of shape {transform.shape} does not fit {matrix.shape}")
    if n > 8 or n == 8 and fits > 1:  # BLAS is quicker from here
        return transform @ matrix @ np.ascontiguousarray(transform.swapaxes(-1, -2))
    result = np.empty((fits, m, m)) if transform.ndim + matrix.ndim > 4 else np.empty((m, m))
    cdef const double* left = floats(transform, lefts * m * n)
    cdef const double* middle = floats(matrix, middles * n * n)
    cdef double* out = floats(result, fits * m * m)
    cdef double[8] column
    with nogil:
        for s in range(fits):
            for j in range(m):
                for i in range(n):
                    column[i] = dot(middle + i * n, left + j * n, n)
                for i in range(m):
                    out[(s * m + i) * m + j] = dot(left + i * n, column, n)
            left += m * n if lefts > 1 else 0
            middle += n * n if middles > 1 else 0
    return result
