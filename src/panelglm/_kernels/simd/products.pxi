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
    cdef (vec*) x0, x1, x2, x3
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
    cdef (vec*) x0, x1, x2, x3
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


cdef inline bint all_zero(vec** x, Py_ssize_t count, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j, i
    for j in range(count):
        for i in range(n):
            if not all_lanes(equal(x[j][i], 0.0)):
                return False
    return True


cdef enum:
    GRAM_RUN = 48  # vectors of rows whose weighted columns are held at once


cdef inline void add_tile(
    const vec* u, Py_ssize_t height, vec** right, Py_ssize_t width, Py_ssize_t first, Py_ssize_t n,
    double* sums,
) noexcept nogil:
    """sums[4 a + b] = sum of u[height i + a] right[b][first + i].

    Tiles of 3 by 4 fill the registers of AVX2, and 6 by 4 those of AVX-512.
    """
    cdef Py_ssize_t i, k
    cdef vec[24] s
    cdef vec v
    cdef const vec* r0 = right[0] + first
    cdef const vec* r1 = right[min(1, width - 1)] + first
    cdef const vec* r2 = right[min(2, width - 1)] + first
    cdef const vec* r3 = right[min(3, width - 1)] + first
    for k in range((4 * height + LANES - 1) // LANES * LANES):
        s[k] = 0.0
    for i in range(n):
        v = r0[i]
        for k in range(height):
            s[4 * k] = s[4 * k] + u[height * i + k] * v
        v = r1[i]
        for k in range(height):
            s[4 * k + 1] = s[4 * k + 1] + u[height * i + k] * v
        v = r2[i]
        for k in range(height):
            s[4 * k + 2] = s[4 * k + 2] + u[height * i + k] * v
        v = r3[i]
        for k in range(height):
            s[4 * k + 3] = s[4 * k + 3] + u[height * i + k] * v
    for k in range((4 * height + LANES - 1) // LANES):
        store(sums + k * LANES, lane_sums_of(&s[k * LANES]))


cdef void add_gram(
    vec** left, Py_ssize_t height, vec** right, Py_ssize_t width, const vec* w, Py_ssize_t n,
    double* out, Py_ssize_t ld, bint lower,
) noexcept nogil:
    """out[a * ld + b] += sum of w left[a] right[b]; with `lower`, only for b <= a."""
    cdef Py_ssize_t a, b, i, j, k, first, run, tall, end
    cdef vec[6 * GRAM_RUN] u
    cdef double[24] sums
    cdef const vec* column
    cdef Py_ssize_t tile = 0
    a = 0
    while a + tile < height:
        a += tile
        tile = 6 if LANES == 8 and height - a > 4 and width > 16 else 3 if height - a > 1 else 1
        tall = min(tile, height - a)
        if height > 64 and all_zero(left + a, tall, n):  # in a wide design, most dummies are all zero here
            continue
        end = a + tall if lower else width
        first = 0
        while first < n:
            run = min(GRAM_RUN, n - first)
            for k in range(tile):
                column = left[a + min(k, tall - 1)] + first
                for i in range(run):
                    u[tile * i + k] = w[first + i] * column[i]
            for b in range(0, end, 4):
                if tile == 1:
                    add_tile(u, 1, right + b, end - b, first, run, sums)
                elif tile == 3:
                    add_tile(u, 3, right + b, end - b, first, run, sums)
                else:
                    add_tile(u, 6, right + b, end - b, first, run, sums)
                for k in range(tall):
                    for j in range(min(4, (a + k + 1 if lower else end) - b)):
                        out[(a + k) * ld + b + j] += sums[4 * k + j]
            first += run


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
