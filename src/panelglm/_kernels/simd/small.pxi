# Row-major d by d matrices with one group in each lane.

cdef inline void small_product(
    vec* out, const vec* a, bint transpose_a, const vec* b, bint transpose_b, Py_ssize_t d
) noexcept nogil:
    cdef Py_ssize_t i, j, k
    cdef vec s
    for i in range(d):
        for j in range(d):
            s = 0.0
            for k in range(d):
                s = s + (
                    a[k * d + i if transpose_a else i * d + k]
                    * b[j * d + k if transpose_b else k * d + j]
                )
            out[i * d + j] = s


cdef inline void small_apply(
    vec* out, const vec* a, bint transpose, const vec* v, Py_ssize_t d
) noexcept nogil:
    cdef Py_ssize_t i, k
    cdef vec s
    for i in range(d):
        s = 0.0
        for k in range(d):
            s = s + a[k * d + i if transpose else i * d + k] * v[k]
        out[i] = s


cdef inline void small_inverse_root(vec* c, vec* k, double floor, Py_ssize_t d) noexcept nogil:
    """Set c to the upper triangle with c c' = inverse(k), overwriting k.

    Where the log-likelihood is not concave, a pivot's size stands in for it, but at least `floor`.
    """
    cdef Py_ssize_t i, j, m
    cdef vec s
    for j in range(d):
        for i in range(j, d):
            s = k[i * d + j]
            for m in range(j):
                s = s - k[i * d + m] * k[j * d + m]
            if i == j:
                c[j * d + j] = 1.0 / vsqrt(vmax(vabs(s), floor))
            else:
                k[i * d + j] = s * c[j * d + j]
    for j in range(d):
        for i in range(j + 1, d):
            s = 0.0
            for m in range(j, i):
                s = s - k[i * d + m] * c[j * d + m]
            c[j * d + i], c[i * d + j] = s * c[i * d + i], 0.0
