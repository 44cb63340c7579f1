# The products of a design matrix: X b, X'v and X'WX, over columns that sit in cache.

cdef inline Py_ssize_t pair(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    """The place of (a, b) in a packed lower triangle; pair(n, 0) is the size of one with n rows."""
    return a * (a + 1) // 2 + b if a >= b else b * (b + 1) // 2 + a


cdef inline vec total(const vec* v, Py_ssize_t n) noexcept nogil:
    cdef vec even = 0.0, odd = 0.0
    cdef Py_ssize_t i
    for i in range(n // 2):
        even, odd = even + v[2 * i], odd + v[2 * i + 1]
    return even + odd + v[n - 1] if n % 2 else even + odd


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
    cdef Py_ssize_t i, k, j = 0
    cdef vec[4] f
    cdef vec* column[4]
    while j + 1 < count:  # four at a time, of which one or two may be padding
        for k in range(4):
            f[k], column[k] = b[j + k] if j + k < count else 0.0, x[min(j + k, count - 1)]
        for i in range(n):
            out[i] = (
                out[i] + f[0] * column[0][i] + f[1] * column[1][i] + f[2] * column[2][i] + f[3] * column[3][i]
            )
        j += 4
    if j < count:
        add_scaled(out, b[j], x[j], n)


cdef inline void dots_at_once(
    Py_ssize_t width, const vec* v, vec** x, Py_ssize_t count, Py_ssize_t first, Py_ssize_t n,
    vec* out, Py_ssize_t stride,
) noexcept nogil:
    """The first `width` of `lane_dots`. If there are fewer, the last is repeated."""
    cdef Py_ssize_t i, k
    cdef vec[6] s
    cdef vec* column[6]
    for k in range(width):
        s[k], column[k] = 0.0, x[min(k, count - 1)] + first
    for i in range(n):
        for k in range(width):
            s[k] = s[k] + v[i] * column[k][i]
    for k in range(width):
        out[min(k, count - 1) * stride] = s[k]


cdef inline void lane_dots(
    const vec* v, vec** x, Py_ssize_t count, Py_ssize_t first, Py_ssize_t n,
    vec* out, Py_ssize_t stride,
) noexcept nogil:
    """out[j * stride] = sum of v[i] x[j][first + i], lane by lane."""
    while count > 4:  # several sums take no longer than one, whose additions wait on each other
        dots_at_once(6, v, x, count, first, n, out, stride)
        x, out, count = x + 6, out + 6 * stride, count - 6
    if count > 1:
        dots_at_once(4, v, x, count, first, n, out, stride)
    elif count == 1:
        dots_at_once(1, v, x, count, first, n, out, stride)


cdef inline bint all_zero(vec** x, Py_ssize_t count, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j, i
    for j in range(count):
        for i in range(n):
            if not all_lanes(equal(x[j][i], 0.0)):
                return False
    return True


cdef enum:
    GRAM_RUN = 48  # vectors of rows whose weighted columns are held at once


cdef struct Upcoming:
    # Columns whose next rows are fetched from memory while a product is formed, a few in each tile.
    const double** columns
    Py_ssize_t count, row, fetched


cdef inline void sum_tile(
    vec* u, Py_ssize_t height, vec** right, Py_ssize_t width, Py_ssize_t first, Py_ssize_t n,
    double* sums, Upcoming* upcoming, vec** left, const vec* w, bint triangle,
) noexcept nogil:
    """The sums of u[height i + a] right[b][first + i], by rows of three.

    A `triangle` has the b <= a instead, packed, and first sets u to w times `left`.
    """
    cdef Py_ssize_t i, a, b, count = pair(height, 0) if triangle else 3 * height
    cdef Py_ssize_t streams = 3 if LANES == 8 else 1  # a small tile has no loads to spare
    cdef vec[24] s
    cdef vec[6] v
    cdef vec weighted
    cdef const vec* rows[6]
    cdef const vec* columns[6]
    cdef const double* far[3]
    for b in range(streams):
        far[b] = <double*>u  # a branch in the loop would push the sums out of the registers
        if upcoming and upcoming.fetched < upcoming.count:
            far[b] = upcoming.columns[upcoming.fetched] + upcoming.row
            upcoming.fetched += 1
    for b in range(height if triangle else 3):
        columns[b] = right[min(b, width - 1)] + first
        rows[b] = left[b] + first if triangle else NULL
    for a in range((count + LANES - 1) // LANES * LANES):
        s[a] = 0.0
    for i in range(n):
        for b in range(streams):
            prefetch(far[b] + i * LANES)
        for b in range(height if triangle else 3):
            v[b] = in_register(columns[b][i])
        for a in range(height):
            if triangle:
                u[height * i + a] = weighted = w[first + i] * rows[a][i]
                for b in range(height):
                    if b <= a:
                        s[pair(a, b)] = s[pair(a, b)] + weighted * v[b]
            else:
                weighted = u[height * i + a]
                for b in range(3):
                    s[3 * a + b] = s[3 * a + b] + weighted * v[b]
    for a in range((count + LANES - 1) // LANES):
        store(sums + a * LANES, lane_sums_of(&s[a * LANES]))


cdef inline void add_strip(
    vec** left, Py_ssize_t top, Py_ssize_t height, vec** right, Py_ssize_t width, const vec* w,
    Py_ssize_t first, Py_ssize_t n, vec* u, double* out, Py_ssize_t ld, bint lower, bint mirrored,
    Upcoming* upcoming,
) noexcept nogil:
    """The rows of `add_gram` from `top`, over n vectors from `first`."""
    cdef Py_ssize_t a, b, i, j
    cdef double[24] sums
    if lower:
        sum_tile(u, height, right + top, height, first, n, sums, upcoming, left + top, w, True)
        for a in range(height):
            for b in range(a + 1):
                out[(top + a) * ld + top + b] += sums[pair(a, b)]
                if mirrored and b < a:
                    out[(top + b) * ld + top + a] += sums[pair(a, b)]
        width = top
    else:
        for i in range(n):
            for a in range(height):
                u[height * i + a] = w[first + i] * left[top + a][first + i]
    for j in range(0, width, 3):
        sum_tile(u, height, right + j, width - j, first, n, sums, upcoming, NULL, NULL, False)
        for b in range(min(3, width - j)):
            for a in range(height):
                out[(top + a) * ld + j + b] += sums[3 * a + b]
                if mirrored:
                    out[(j + b) * ld + top + a] += sums[3 * a + b]


cdef void add_gram(
    vec** left, Py_ssize_t height, vec** right, Py_ssize_t width, const vec* w, Py_ssize_t n,
    double* out, Py_ssize_t ld, bint lower, Upcoming* upcoming=NULL,
) noexcept nogil:
    """out[a * ld + b] += sum of w left[a] right[b]; with `lower`, only for b <= a."""
    cdef Py_ssize_t a = 0, first, run, tall
    cdef vec[6 * GRAM_RUN] u
    # Between two predictors with the same columns, as a multinomial's are, half is enough too.
    cdef bint mirrored = not lower and height == width and not memcmp(left, right, width * sizeof(vec*))
    lower |= mirrored
    while a < height:
        tall = min(6 if LANES == 8 else 3, height - a)  # as many as the registers hold
        if LANES == 4 and height - a == 4:  # these just fit, and a row alone would wait on its sums
            tall = 4
        # In a wide design, most dummies are all zero here.
        first = n if height > 64 and all_zero(left + a, tall, n) else 0
        while first < n:
            run = min(GRAM_RUN, n - first)
            # A constant height lets the compiler keep the sums in registers.
            if tall == 1:
                add_strip(left, a, 1, right, width, w, first, run, u, out, ld, lower, mirrored, upcoming)
            elif tall == 2:
                add_strip(left, a, 2, right, width, w, first, run, u, out, ld, lower, mirrored, upcoming)
            elif tall == 3:
                add_strip(left, a, 3, right, width, w, first, run, u, out, ld, lower, mirrored, upcoming)
            elif tall == 4 and LANES >= 4:
                add_strip(left, a, 4, right, width, w, first, run, u, out, ld, lower, mirrored, upcoming)
            elif tall == 5 and LANES == 8:
                add_strip(left, a, 5, right, width, w, first, run, u, out, ld, lower, mirrored, upcoming)
            elif tall == 6 and LANES == 8:
                add_strip(left, a, 6, right, width, w, first, run, u, out, ld, lower, mirrored, upcoming)
            first += run
        a += tall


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
