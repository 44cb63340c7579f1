# Products of column-major matrices, by SciPy's BLAS where they are large enough to repay the call.

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer

ctypedef void (*Gemm)(
    const char*, const char*, int*, int*, int*, double*, const double*, int*, const double*, int*,
    double*, double*, int*,
) noexcept nogil


cdef Gemm load_gemm() except NULL:
    """As `cimport` would, but only once it is needed, since scipy.linalg is slow to import."""
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__["dgemm"]
    return <Gemm>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))


cdef struct Columns:
    double* data
    int step  # from one column to the next
    bint turned  # the product takes its transpose


cdef inline Columns plain(const double* data, Py_ssize_t step) noexcept nogil:
    return Columns(<double*>data, <int>step, False)


cdef inline Columns turned(const double* data, Py_ssize_t step) noexcept nogil:
    return Columns(<double*>data, <int>step, True)


cdef inline void matrix_product(
    Gemm gemm, Columns out, int sign, Columns a, Columns b, Py_ssize_t m, Py_ssize_t k, Py_ssize_t n
) noexcept nogil:
    """With a `sign` of 0, out = a b; else out += sign a b. a is m by k, and b is k by n."""
    cdef Py_ssize_t i, j, c
    cdef double s
    if m * k * n > 64:
        call_gemm(gemm, out, sign, a, b, <int>m, <int>k, <int>n)
        return
    for j in range(n):
        for i in range(m):
            s = 0.0
            for c in range(k):
                s += (
                    a.data[i * a.step + c if a.turned else c * a.step + i]
                    * b.data[c * b.step + j if b.turned else j * b.step + c]
                )
            out.data[j * out.step + i] = out.data[j * out.step + i] + sign * s if sign else s


cdef void call_gemm(
    Gemm gemm, Columns out, int sign, Columns a, Columns b, int m, int k, int n
) noexcept nogil:
    cdef double scale = sign if sign else 1.0, kept = sign != 0
    cdef const char* codes = "NT"
    gemm(
        codes + a.turned, codes + b.turned, &m, &n, &k, &scale, a.data, &a.step, b.data, &b.step,
        &kept, out.data, &out.step,
    )
