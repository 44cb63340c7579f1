# Linear responses on one design. They come as responses by rows, and are read where they lie.

cdef enum:
    ABREAST = 3  # vectors of responses in a tile
    AXES_AT_ONCE = 4


cdef inline void add_projections(
    vec* sums, const double** y, Py_ssize_t step, Py_ssize_t ahead, const double** axes, Py_ssize_t n,
    bint across, bint squared,
) noexcept nogil:
    """Over n vectors of a tile. If it is `squared`, the responses stand in for the first axis."""
    cdef Py_ssize_t i, a, b
    cdef vec[ABREAST * AXES_AT_ONCE] s
    cdef vec[ABREAST] v
    cdef vec axis
    for a in range(ABREAST * AXES_AT_ONCE):
        s[a] = sums[a]
    for i in range(n):
        for a in range(ABREAST):
            v[a] = in_register(load(y[a] + i * step))
            if squared:
                prefetch(y[a] + i * step + ahead)
                s[a] = s[a] + v[a] * v[a]
        for b in range(squared, AXES_AT_ONCE):
            axis = in_register(splat(axes[b][i]) if across else load(axes[b] + i * LANES))
            for a in range(ABREAST):
                s[b * ABREAST + a] = s[b * ABREAST + a] + axis * v[a]
    for a in range(ABREAST * AXES_AT_ONCE):
        sums[a] = s[a]


cdef struct Projection:
    const double* y
    const double* axes
    Py_ssize_t fits, rows, size, groups
    Py_ssize_t step  # between the rows, if a vector lies across the responses; else between those


cdef inline void add_panel(
    const Projection* p, Py_ssize_t first, Py_ssize_t tiles, vec* sums, bint across
) noexcept nogil:
    """Some tiles from the `first` response on, which share each run of the axes while it is in cache."""
    cdef Py_ssize_t wide = LANES if across else 1, deep = 1 if across else LANES  # what a vector holds
    cdef Py_ssize_t between = 1 if across else p.step, down = p.step if across else 1
    cdef Py_ssize_t row = 0, n, ahead, tile, group, a
    cdef const double* y[ABREAST]
    cdef const double* axes[AXES_AT_ONCE]
    cdef vec* own
    while row + deep <= p.rows:
        n, own = min(32 if across else 64, (p.rows - row) // deep), sums
        ahead = n * deep * down
        if row + (n + 1) * deep > p.rows:
            ahead = tiles * ABREAST * wide * between - row * down
        for tile in range(tiles):
            for a in range(ABREAST):
                y[a] = p.y + min(first + (tile * ABREAST + a) * wide, p.fits - wide) * between + row * down
            for group in range(p.groups):
                for a in range(AXES_AT_ONCE):
                    axes[a] = p.axes + max(min(group * AXES_AT_ONCE + a, p.size) - 1, 0) * p.rows + row
                if group == 0:
                    add_projections(own, y, deep * down, ahead, axes, n, across, True)
                else:
                    add_projections(own, y, deep * down, ahead, axes, n, across, False)
                own += ABREAST * AXES_AT_ONCE
        row += n * deep


cdef inline Py_ssize_t place_of(const Projection* p, Py_ssize_t a) noexcept nogil:
    """Of the first sum of a panel's a-th vector of responses."""
    return a // ABREAST * p.groups * AXES_AT_ONCE * ABREAST + a % ABREAST


cdef inline void finish_panel(
    const Projection* p, Py_ssize_t first, Py_ssize_t count, const vec* sums, double* out
) noexcept nogil:
    """Where each vector lay along a response: add up its lanes, and the rows that filled none."""
    cdef Py_ssize_t a = 0, i, j, lane, spare = p.rows % LANES, row = p.rows - spare
    cdef Py_ssize_t[8] place, start
    cdef vec[8] own, last
    cdef vec s
    while a < count:
        for lane in range(LANES):
            i = min(a + lane, count - 1)
            place[lane], start[lane] = place_of(p, i), (first + i) * p.step + row
        for i in range(spare):
            last[i] = gather(p.y + i, start)
        for j in range(1 + p.size):
            for lane in range(LANES):
                own[lane] = sums[place[lane] + j * ABREAST]
            s = lane_sums_of(own)
            for i in range(spare):
                s = s + last[i] * (splat(p.axes[(j - 1) * p.rows + row + i]) if j else last[i])
            store_some(out + j * p.fits + first + a, s, count - a)
        a += LANES


def project_responses(y, axes):
    """Each one's sum of squares, and then its products with the `axes`, which are by rows too.

    The result has a column a response.
    """
    if not (y.flags.aligned and 8 in y.strides and min(y.strides) > 0):
        y = np.array(y)
    cdef bint across = y.strides[1] != 8 and len(y) >= LANES and y.shape[1] > 1
    if not across and y.strides[1] != 8:
        y = np.ascontiguousarray(y)
    cdef const double[:, :] given = y
    cdef Projection p
    p.y, p.fits, p.rows, p.size = &given[0, 0], given.shape[0], given.shape[1], len(axes)
    p.step, p.groups = given.strides[across] // 8, p.size // AXES_AT_ONCE + 1
    axes = axes if p.size else np.zeros(p.rows)  # a tile reads one at least
    p.axes = floats(axes, max(p.size, 1) * p.rows)
    result = np.empty((1 + p.size, p.fits))
    cdef double* out = floats(result, (1 + p.size) * p.fits)
    cdef Py_ssize_t wide = LANES if across else 1, most = 32 if across else 8, first = 0, tiles, a, j, k
    cdef Py_ssize_t each = p.groups * AXES_AT_ONCE * ABREAST
    cdef Arena arena = Arena()
    cdef vec* sums = arena.vectors(most * each)
    with nogil:
        while first < p.fits:
            tiles = min(most, (p.fits - first - 1) // (ABREAST * wide) + 1)
            fill(sums, tiles * each, 0.0)
            if across:
                add_panel(&p, first, tiles, sums, True)
            else:
                add_panel(&p, first, tiles, sums, False)
            for a in range(tiles * ABREAST if across else 0):
                k = min(first + a * LANES, p.fits - LANES)
                for j in range(1 + p.size):
                    store(out + j * p.fits + k, sums[place_of(&p, a) + j * ABREAST])
            if not across:
                finish_panel(&p, first, min(tiles * ABREAST, p.fits - first), sums, out)
            first += tiles * ABREAST * wide
    return result


def constant_responses(const double[:, :] y):
    result = np.empty(y.shape[0], bool)
    cdef cnp.npy_bool* out = <cnp.npy_bool*>data_of(result, cnp.NPY_BOOL, y.shape[0])
    cdef Py_ssize_t k, i
    with nogil:
        for k in range(y.shape[0]):
            i = 1
            while i < y.shape[1] and y[k, i] == y[k, 0]:
                i += 1
            out[k] = i == y.shape[1]
    return result


def residual_products(const double[:, :] y, lengths, axes, directions, order, starts):
    """The meat of a sandwich for each row of y, whose residuals are y - lengths axes'.

    A score is a residual times its row of `directions`. The clusters are as `sort_by_group` gives them.
    """
    cdef Py_ssize_t fits = y.shape[0], n = y.shape[1], size = axes.shape[1], count = len(starts) - 1
    cdef Py_ssize_t tile, lane, c, i, j, k, row, queued, step = y.strides[1] // <Py_ssize_t>sizeof(double)
    cdef const Py_ssize_t* start = ints(starts, count + 1)
    cdef const Py_ssize_t* rows = ints(order, n) if order is not None else NULL
    cdef const double* given = floats(lengths, fits * size)
    cdef const double* axis = floats(axes, n * size)
    cdef const double* direction = floats(directions, n * size)
    result = np.empty((fits, size, size))
    cdef double* out = floats(result, fits * size * size)
    cdef Arena arena = Arena()
    # Each lane has a response. The clusters' scores queue up, to be multiplied many at a time.
    cdef vec* length = arena.vectors(size * (3 + size + BLOCK))
    cdef vec* dots = length + size
    cdef vec* products = dots + size
    cdef vec* scores = products + size * size
    cdef vec** queue = arena.pointers(size)
    cdef Py_ssize_t[8] place
    cdef vec residual
    with nogil:
        for tile in range((fits + LANES - 1) // LANES):
            for lane in range(LANES):
                k = min(tile * LANES + lane, fits - 1)
                place[lane] = &y[k, 0] - &y[0, 0]
                for j in range(size):
                    (<double*>(length + j))[lane], queue[j] = given[k * size + j], scores + j * (BLOCK + 1)
            fill(products, size * size, 0.0)
            for c in range(count):
                queued = c % BLOCK
                if queued == 0:
                    fill(scores, size * (BLOCK + 1), 0.0)
                for i in range(start[c], start[c + 1]):
                    row = rows[i] if rows else i
                    residual = gather(&y[0, 0] + row * step, place)
                    for j in range(size):
                        residual = residual - axis[row * size + j] * length[j]
                    for j in range(size):
                        k = j * (BLOCK + 1) + queued
                        scores[k] = scores[k] + direction[row * size + j] * residual
                for j in range(size if queued == BLOCK - 1 or c == count - 1 else 0):
                    lane_dots(queue[j], queue, j + 1, 0, queued + 1, dots, 1)
                    add_scaled(products + j * size, 1.0, dots, j + 1)
            for lane in range(min(LANES, fits - tile * LANES)):
                for j in range(size * size):
                    out[j] = (<double*>(products + j))[lane]
                mirror(out, size)
                out += size * size
    return result
