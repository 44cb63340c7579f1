# The products of a design matrix: X b, X'v and X'WX, over columns that sit in cache.

cdef inline vec total(const vec* v, Py_ssize_t n) noexcept nogil:
    cdef vec s = 0.0
    cdef Py_ssize_t i
    for i in range(n):
        s = s + v[i]
    return s


cdef inline void fill(vec* v, Py_ssize_t n, vec value) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        v[i] = value


cdef inline void add_scaled(vec* out, vec a, const vec* v, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = out[i] + a * v[i]


cdef inline void scale_by(vec* v, vec a, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        v[i] = v[i] * a


cdef inline void add_product(
    vec* out, vec a, const vec* u, const vec* v, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = out[i] + a * u[i] * v[i]


cdef inline void multiply(vec* out, const vec* a, const vec* b, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = a[i] * b[i]


cdef inline void add_columns(
    vec* out, vec** x, const double* b, Py_ssize_t count, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i, j = 0
    cdef vec b0, b1, b2, b3
    cdef vec* x0
    cdef vec* x1
    cdef vec* x2
    cdef vec* x3
    while j + 4 <= count:
        b0, b1, b2, b3 = b[j], b[j + 1], b[j + 2], b[j + 3]
        x0, x1, x2, x3 = x[j], x[j + 1], x[j + 2], x[j + 3]
        for i in range(n):
            out[i] = out[i] + b0 * x0[i] + b1 * x1[i] + b2 * x2[i] + b3 * x3[i]
        j += 4
    for j in range(j, count):
        add_scaled(out, b[j], x[j], n)


cdef inline void lane_dots(
    const vec* v, vec** x, Py_ssize_t count, Py_ssize_t first, Py_ssize_t n,
    vec* out, Py_ssize_t stride,
) noexcept nogil:
    """out[j * stride] = sum of v[i] x[j][first + i], lane by lane."""
    cdef Py_ssize_t i, j = 0
    cdef vec s0, s1, s2, s3
    cdef vec* x0
    cdef vec* x1
    cdef vec* x2
    cdef vec* x3
    while j + 4 <= count:
        x0, x1, x2, x3 = x[j] + first, x[j + 1] + first, x[j + 2] + first, x[j + 3] + first
        s0 = s1 = s2 = s3 = 0.0
        for i in range(n):
            s0 = s0 + v[i] * x0[i]
            s1 = s1 + v[i] * x1[i]
            s2 = s2 + v[i] * x2[i]
            s3 = s3 + v[i] * x3[i]
        out[j * stride], out[(j + 1) * stride] = s0, s1
        out[(j + 2) * stride], out[(j + 3) * stride] = s2, s3
        j += 4
    for j in range(j, count):
        x0 = x[j] + first
        s0 = 0.0
        for i in range(n):
            s0 = s0 + v[i] * x0[i]
        out[j * stride] = s0


cdef inline void add_row_of_tile(
    double* out, Py_ssize_t count, vec a, vec b, vec c, vec d
) noexcept nogil:
    out[0] += lane_sum(a)
    if count > 1:
        out[1] += lane_sum(b)
    if count > 2:
        out[2] += lane_sum(c)
    if count > 3:
        out[3] += lane_sum(d)


cdef inline bint all_zero(vec** x, Py_ssize_t count, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j, i
    for j in range(count):
        for i in range(n):
            if not all_lanes(equal(x[j][i], 0.0)):
                return False
    return True


cdef void add_gram(
    vec** left, Py_ssize_t height, vec** right, Py_ssize_t width, const vec* w, Py_ssize_t n,
    double* out, Py_ssize_t ld, bint lower,
) noexcept nogil:
    """out[a * ld + b] += sum of w left[a] right[b]; with `lower`, only for b <= a.

    Tiles of 3 by 4 fill the sixteen registers of AVX2.
    """
    cdef Py_ssize_t a = 0, b, i, end
    cdef vec s00, s01, s02, s03, s10, s11, s12, s13, s20, s21, s22, s23, u0, u1, u2, v
    cdef vec* l0
    cdef vec* l1
    cdef vec* l2
    cdef vec* r0
    cdef vec* r1
    cdef vec* r2
    cdef vec* r3
    while a < height:
        if height > 64 and all_zero(left + a, min(3, height - a), n):  # dummies of other units
            a += 3
            continue
        l0, l1, l2 = left[a], left[min(a + 1, height - 1)], left[min(a + 2, height - 1)]
        end = min(a + 3, height) if lower else width
        for b in range(0, end, 4):
            r0, r1 = right[b], right[min(b + 1, end - 1)]
            r2, r3 = right[min(b + 2, end - 1)], right[min(b + 3, end - 1)]
            s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = s20 = s21 = s22 = s23 = 0.0
            if a + 1 == height:
                for i in range(n):
                    u0 = w[i] * l0[i]
                    s00, s01 = s00 + u0 * r0[i], s01 + u0 * r1[i]
                    s02, s03 = s02 + u0 * r2[i], s03 + u0 * r3[i]
            else:
                for i in range(n):
                    u0, u1, u2 = w[i] * l0[i], w[i] * l1[i], w[i] * l2[i]
                    v = r0[i]
                    s00, s10, s20 = s00 + u0 * v, s10 + u1 * v, s20 + u2 * v
                    v = r1[i]
                    s01, s11, s21 = s01 + u0 * v, s11 + u1 * v, s21 + u2 * v
                    v = r2[i]
                    s02, s12, s22 = s02 + u0 * v, s12 + u1 * v, s22 + u2 * v
                    v = r3[i]
                    s03, s13, s23 = s03 + u0 * v, s13 + u1 * v, s23 + u2 * v
            if not lower or b <= a:
                add_row_of_tile(out + a * ld + b, (a + 1 if lower else end) - b, s00, s01, s02, s03)
            if a + 1 < height and (not lower or b <= a + 1):
                add_row_of_tile(
                    out + (a + 1) * ld + b, (a + 2 if lower else end) - b, s10, s11, s12, s13
                )
            if a + 2 < height:
                add_row_of_tile(out + (a + 2) * ld + b, end - b, s20, s21, s22, s23)
        a += 3


cdef inline double dot(const double* a, const double* b, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef double s = 0.0
    cdef vec s0 = 0.0, s1 = 0.0
    if n >= 2 * LANES:
        while i + 2 * LANES <= n:
            s0 = s0 + load(a + i) * load(b + i)
            s1 = s1 + load(a + i + LANES) * load(b + i + LANES)
            i += 2 * LANES
        s = lane_sum(s0 + s1)
    for i in range(i, n):
        s += a[i] * b[i]
    return s


cdef inline void add_doubles(double* out, double a, const double* v, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + LANES <= n:
        store(out + i, load(out + i) + a * load(v + i))
        i += LANES
    for i in range(i, n):
        out[i] += a * v[i]
