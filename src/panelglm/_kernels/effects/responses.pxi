# Linear responses on one design. They come as responses by rows, and are read where they lie.

cdef enum:
    ABREAST = 3  # vectors of responses in a tile
    AXES_AT_ONCE = 4
    STRETCH = 64  # rows of a tile whose residuals are held at once
    QUEUED = 16  # clusters whose scores are multiplied together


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


cdef class ResidualProducts(Arena):
    """The meat of each response's sandwich. A score is a residual times its column of `directions`.

    Those and the `axes` have the rows in the clusters' `order`, which is as `sort_by_group` gives it.
    Without `starts`, each row is a cluster. A vector lies across the responses.
    """

    cdef (const double*) axes, directions
    cdef (const Py_ssize_t*) order, start
    cdef Py_ssize_t rows, rank, size, each, cluster
    cdef (vec*) lengths, residuals, scores, sums

    def __init__(self, axes, directions, order, starts):
        self.rank, self.size, self.rows = len(axes), len(directions), axes.shape[1]
        self.axes = <double*>self.hold(axes, cnp.NPY_DOUBLE, self.rank * self.rows)
        self.directions = <double*>self.hold(directions, cnp.NPY_DOUBLE, self.size * self.rows)
        self.order = <Py_ssize_t*>self.hold(order, cnp.NPY_INTP, self.rows)
        if starts is not None:
            self.start = <Py_ssize_t*>self.hold(starts, cnp.NPY_INTP, len(starts))
            if starts[0] != 0 or starts[len(starts) - 1] != self.rows:
                raise IndexError("the clusters must hold all the rows")
        self.each = (self.size + AXES_AT_ONCE) * ABREAST
        self.lengths = self.vectors((self.rank + AXES_AT_ONCE) * ABREAST)
        self.residuals, self.scores = self.vectors(STRETCH * ABREAST), self.vectors(QUEUED * self.each)
        self.sums = self.vectors((pair(self.size, 0) + AXES_AT_ONCE) * ABREAST)

    def of(self, const double[:, :] y, lengths):
        """`lengths` along the axes have a column a response."""
        cdef Py_ssize_t fits = y.shape[0], size = self.size, first = 0, row, n, j, k, lane
        cdef Py_ssize_t between = y.strides[0] // 8, down = y.strides[1] // 8, wide = ABREAST * LANES
        cdef const double* given = floats(lengths, self.rank * fits)
        cdef Py_ssize_t[ABREAST * 8] place
        if y.shape[1] != self.rows:
            raise ValueError("the responses must have the rows of the axes")
        result = np.empty((fits, size, size))
        cdef double* out = floats(result, fits * size * size)
        with nogil:
            fill(self.lengths, (self.rank + AXES_AT_ONCE) * ABREAST, 0.0)
            while first < fits:
                for lane in range(wide):
                    k = min(first + lane, fits - 1)
                    place[lane] = k * between
                    for j in range(self.rank):
                        (<double*>self.lengths)[j * wide + lane] = given[j * fits + k]
                fill(self.sums, (pair(size, 0) + AXES_AT_ONCE) * ABREAST, 0.0)
                fill(self.scores, QUEUED * self.each if self.start else 0, 0.0)
                row = self.cluster = 0
                while row < self.rows:
                    n = min(STRETCH, self.rows - row)
                    for k in range(ABREAST):
                        self.load_rows(&y[0, 0], place + k * LANES, between, down, row, n, self.residuals + k)
                    self.subtract_fit(row, n)
                    if self.start:
                        self.add_clusters(row, n)
                    else:
                        self.add_rows(row, n)
                    row += n
                if self.cluster % QUEUED:
                    self.multiply_scores(self.cluster % QUEUED)
                for lane in range(min(wide, fits - first)):
                    for j in range(size):
                        for k in range(j + 1):
                            out[j * size + k] = (<double*>self.sums)[pair(j, k) * wide + lane]
                            out[k * size + j] = out[j * size + k]
                    out += size * size
                first += wide
        return result

    cdef inline void load_rows(
        self, const double* y, const Py_ssize_t* place, Py_ssize_t between, Py_ssize_t down, Py_ssize_t row,
        Py_ssize_t n, vec* out,
    ) noexcept nogil:
        cdef Py_ssize_t done = 0, i, lane
        cdef bint adjacent = between == 1 and place[LANES - 1] - place[0] == LANES - 1
        cdef const double* own
        cdef vec[8] v
        while down == 1 and not self.order and done + LANES <= n:
            for lane in range(LANES):
                v[lane] = load(y + place[lane] + row + done)
                prefetch(y + place[lane] + row + done + STRETCH)
            interleave(v, LANES, LANES)
            for lane in range(LANES):
                out[(done + lane) * ABREAST] = v[lane]
            done += LANES
        for i in range(done, n):
            own = y + (self.order[row + i] if self.order else row + i) * down
            out[i * ABREAST] = load(own + place[0]) if adjacent else gather(own, place)

    cdef void subtract_fit(self, Py_ssize_t row, Py_ssize_t n) noexcept nogil:
        cdef Py_ssize_t first = 0, i, a, b
        cdef const double* axes[AXES_AT_ONCE]
        cdef vec[ABREAST * AXES_AT_ONCE] lengths
        cdef vec[ABREAST] v
        cdef vec* residuals = self.residuals
        while first < self.rank:
            for b in range(AXES_AT_ONCE):
                axes[b] = self.axes + min(first + b, self.rank - 1) * self.rows + row
            for a in range(ABREAST * AXES_AT_ONCE):
                lengths[a] = self.lengths[first * ABREAST + a]
            for i in range(n):
                for a in range(ABREAST):
                    v[a] = residuals[i * ABREAST + a]
                for b in range(AXES_AT_ONCE):
                    for a in range(ABREAST):
                        v[a] = v[a] - axes[b][i] * lengths[b * ABREAST + a]
                for a in range(ABREAST):
                    residuals[i * ABREAST + a] = v[a]
            first += AXES_AT_ONCE

    cdef inline void project(
        self, vec* sums, const double** factors, Py_ssize_t first, Py_ssize_t n
    ) noexcept nogil:
        cdef Py_ssize_t a
        cdef const double* residuals[ABREAST]
        for a in range(ABREAST):
            residuals[a] = <double*>(self.residuals + first * ABREAST + a)
        add_projections(sums, residuals, ABREAST * LANES, 0, factors, n, True, False)

    cdef void add_rows(self, Py_ssize_t row, Py_ssize_t n) noexcept nogil:
        """The squared residuals, times the products of the directions two by two."""
        cdef Py_ssize_t j = 0, k = 0, first = 0, b, i
        cdef double[AXES_AT_ONCE * STRETCH] products
        cdef const double* factors[AXES_AT_ONCE]
        cdef (const double*) left, right
        multiply(self.residuals, self.residuals, self.residuals, n * ABREAST)
        while j < self.size:
            for b in range(AXES_AT_ONCE):
                left = self.directions + min(j, self.size - 1) * self.rows + row
                right = self.directions + min(k, self.size - 1) * self.rows + row
                for i in range(n // LANES):
                    i *= LANES
                    store(products + b * STRETCH + i, load(left + i) * load(right + i))
                for i in range(n - n % LANES, n):
                    products[b * STRETCH + i] = left[i] * right[i]
                factors[b] = products + b * STRETCH
                j, k = j + (k == j), 0 if k == j else k + 1
            self.project(self.sums + first * ABREAST, factors, 0, n)
            first += AXES_AT_ONCE

    cdef void add_clusters(self, Py_ssize_t row, Py_ssize_t n) noexcept nogil:
        cdef Py_ssize_t at = row, end, first, b
        cdef const double* factors[AXES_AT_ONCE]
        cdef vec* scores
        while at < row + n:
            end, first = min(self.start[self.cluster + 1], row + n), 0
            scores = self.scores + self.cluster % QUEUED * self.each
            while first < self.size:
                for b in range(AXES_AT_ONCE):
                    factors[b] = self.directions + min(first + b, self.size - 1) * self.rows + at
                self.project(scores + first * ABREAST, factors, at - row, end - at)
                first += AXES_AT_ONCE
            at = end
            if end == self.start[self.cluster + 1]:
                self.cluster += 1
                if self.cluster % QUEUED == 0:
                    self.multiply_scores(QUEUED)

    cdef void multiply_scores(self, Py_ssize_t count) noexcept nogil:
        """Three by three, which the registers hold. The queue is then empty."""
        cdef Py_ssize_t a, j, k, c, u, v
        cdef vec[9] s
        cdef const vec* own
        for a in range(ABREAST):
            for j in range(0, self.size, 3):
                for k in range(0, j + 1, 3):
                    for u in range(9):
                        s[u] = 0.0
                    for c in range(count):
                        own = self.scores + c * self.each + a
                        for u in range(3):
                            for v in range(3):
                                s[3 * u + v] = s[3 * u + v] + own[(j + u) * ABREAST] * own[(k + v) * ABREAST]
                    for u in range(3):
                        for v in range(3):
                            if k + v <= j + u < self.size:
                                c = pair(j + u, k + v) * ABREAST + a
                                self.sums[c] = self.sums[c] + s[3 * u + v]
        fill(self.scores, count * self.each, 0.0)
