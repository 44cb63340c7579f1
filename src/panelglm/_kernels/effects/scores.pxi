# Sums of the units' scores, for sandwiches. The scores are units by parameters, in either order.

def sum_by_code(const double[:, :] scores, codes, Py_ssize_t count):
    """Over the rows that have each code."""
    cdef Py_ssize_t i, j, n = scores.shape[0], size = scores.shape[1]
    cdef const Py_ssize_t* code = ints(codes, n)
    result = np.zeros((count, size))
    cdef double* out = floats(result, count * size)
    with nogil:
        for i in range(n):
            if not 0 <= code[i] < count:
                raise IndexError("a group code is out of range")
            for j in range(size):
                out[code[i] * size + j] += scores[i, j]
    return result


def products_by_run(const double[:, :] left, const double[:, :] right, starts):
    """left' right over each run of rows, which must be symmetric."""
    cdef Py_ssize_t s, i, a, b, runs = len(starts) - 1, size = left.shape[1]
    cdef const Py_ssize_t* start = ints(starts, runs + 1)
    if np.shape(left) != np.shape(right) or starts.min() < 0 or starts.max() > len(left):
        raise IndexError("the runs must lie within two arrays of one shape")
    result = np.empty((runs, size, size))
    cdef double* out = floats(result, runs * size * size)
    cdef double product
    with nogil:
        for s in range(runs):
            for a in range(size):
                for b in range(a + 1):
                    product = 0.0
                    for i in range(start[s], start[s + 1]):
                        product += left[i, a] * right[i, b]
                    out[(s * size + a) * size + b] = out[(s * size + b) * size + a] = product
    return result
