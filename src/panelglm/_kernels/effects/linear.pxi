# The linear mixed model with one grouping factor, in closed form.
#
# Each group's weighted Z is written as Q R. Its rows then enter only through R, C = Q'[X y], and
# the cross-products of what Q leaves of [X y], which are summed over all groups. With
# M = dispersion I + R L L' R' and c = C (-beta, 1), a group adds -(log det M + c' M^-1 c) / 2.

cdef class LinearMixed(BundleSum):
    """The parameters are those of GroupedSum. The rows are read once, as residuals from `origin`."""

    cdef Py_ssize_t d, width, cell_count
    cdef (Py_ssize_t*) cell_row, cell_column
    cdef double spare_rows  # the rows, less d for each group
    cdef (double*) origin, within, point
    cdef vec* reduced  # for each bundle, R and then C
    cdef vec* small
    cdef vec** left

    def __init__(self, Bundles bundles not None, cells, origin):
        cdef Py_ssize_t j, d = bundles.source.effects, width = bundles.source.entries
        self.d, self.width, self.cell_count = d, width, len(cells)
        self.cell_row = self.copy_indices([cell[0] for cell in cells])
        self.cell_column = self.copy_indices([cell[1] for cell in cells])
        self.attach(bundles, width + self.cell_count, d)
        self.origin = <double*>self.hold(origin.copy(), cnp.NPY_DOUBLE, self.size)
        self.within, self.point = self.doubles(width * width), self.doubles(width)
        self.reduced = self.vectors(bundles.count * d * (d + width))
        self.small = self.vectors(5 * d * d + 3 * d + self.size)
        self.left = self.pointers(d + width)
        for j in range(d + width):
            self.left[j] = self.vectors(self.capacity)
        with nogil:
            clear(self.within, width * width)
            for j in range(self.part_total()):
                self.add_part(j, self.origin, GRADIENT, self.partial)

    cdef void add_bundle(self, Py_ssize_t index, int order, double* out) noexcept nogil:
        """Gram-Schmidt on the columns [Z X y]."""
        cdef const Bundle* b = self.bundles.bundle + index
        cdef Py_ssize_t a, j, i, d = self.d, count = d + self.width, n = b.length
        cdef vec* reduced = self.reduced + index * d * count
        cdef const vec* w = self.rows.w + b.at
        cdef vec* weighted = self.rows.d1
        cdef vec before, square, inverse, present = 0.0
        for j in range(count - 1):
            copy(self.left[j] + b.at, self.x[self.width + j if j < d else j - d] + b.at, n * LANES)
        for i in range(n):
            self.left[count - 1][b.at + i] = self.rows.y[b.at + i] - self.base[b.at + i]
            present = present + where(less(0.0, w[i]), 1.0, 0.0)
        self.spare_rows += lane_sum(present) - d * b.count
        fill(reduced, d * count, 0.0)
        for a in range(d):
            multiply(weighted, w, self.left[a] + b.at, n)
            lane_dots(weighted, self.left + a, count - a, b.at, n, self.lane_sums, 1)
            square = before = across(b, self.lane_sums[0])
            for j in range(a):
                before = before + reduced[j * count + a] * reduced[j * count + a]
            inverse = where(less(1e-20 * before, square), 1.0 / vsqrt(square), 0.0)
            for j in range(a, count):
                square = across(b, self.lane_sums[j - a]) * inverse
                reduced[a * count + j] = square
                if j > a:
                    add_scaled(self.left[j] + b.at, -square * inverse, self.left[a] + b.at, n)

    cdef void add_chunk(self, int order, double* out) noexcept nogil:
        cdef vec** left = self.left + self.d
        add_gram(
            left, self.width, left, self.width, self.rows.w, self.rows.n,
            self.within, self.width, True,
        )

    cdef int compute(self, const double* params, int order, double* out) except -1 nogil:
        cdef Py_ssize_t i, j, d = self.d, p = self.width - 1, size = self.size
        cdef double* sums = self.partial
        cdef double precision = exp(-params[p]), cross, square = 0.0
        cdef vec* totals = self.small + 5 * d * d + 3 * d
        clear(sums, result_size(size))
        fill(self.small, d * d, 0.0)
        fill(totals, size, 0.0)
        for j in range(self.cell_count):
            self.small[self.cell_row[j] * d + self.cell_column[j]] = params[p + 1 + j]
        for j in range(p):
            self.point[j] = self.origin[j] - params[j]
        self.point[p] = 1.0
        for j in range(self.bundles.count):
            if d == 1:
                sums[0] += self.add_groups(1, j, 1.0 / precision, order, totals)
            elif d == 2:
                sums[0] += self.add_groups(2, j, 1.0 / precision, order, totals)
            else:
                sums[0] += self.add_groups(d, j, 1.0 / precision, order, totals)
            if self.queued >= BLOCK or (self.queued and j == self.bundles.count - 1):
                self.flush(sums)
        for j in range(size):
            sums[1 + j] = lane_sum(totals[j])
        for i in range(p + 1):
            for j in range(p + 1):
                cross = precision * self.within[max(i, j) * (p + 1) + min(i, j)]
                square += cross * self.point[i] * self.point[j]
                if i < p:
                    sums[1 + i] += cross * self.point[j]
                if j <= i < p:
                    sums[1 + size + i * size + j] -= cross
        sums[0] -= 0.5 * (square + self.spare_rows * params[p])
        sums[1 + p] += 0.5 * (square - self.spare_rows)
        clear(out, result_size(size) if order > GRADIENT else 1 + size)
        self.merge(sums, order, out)
        return 0

    cdef inline double add_groups(
        self, Py_ssize_t d, Py_ssize_t index, double dispersion, int order, vec* totals
    ) noexcept nogil:
        """Return the bundle's value, add to the gradient's totals, and queue root' C."""
        cdef Py_ssize_t a, c, j, p = self.width - 1, count = d + self.width
        cdef const vec* reduced = self.reduced + index * d * count
        cdef vec* r = self.small + d * d
        cdef vec* rl = r + d * d
        cdef vec* m = rl + d * d
        cdef vec* root = m + d * d
        cdef vec* residual = root + d * d
        cdef vec* white = residual + d
        cdef vec* solved = white + d
        cdef vec live = live_lanes(self.bundles.bundle + index), volume = 1.0, value = 0.0, s
        for a in range(d):
            s = 0.0
            for j in range(p + 1):
                s = s + reduced[a * count + d + j] * self.point[j]
            residual[a] = s
            for c in range(d):
                r[a * d + c] = reduced[a * count + c]
        small_product(rl, r, False, self.small, False, d)
        small_product(m, rl, False, rl, True, d)
        for a in range(d):
            m[a * d + a] = m[a * d + a] + dispersion
        small_inverse_root(root, m, dispersion, d)
        small_apply(white, root, True, residual, d)
        small_apply(solved, root, False, white, d)
        small_product(m, root, False, root, True, d)
        for a in range(d):
            volume = volume * root[a * d + a]
            value = value - 0.5 * white[a] * white[a]
            for c in range(d):
                m[a * d + c] = live * (solved[a] * solved[c] - m[a * d + c])
            totals[p] = totals[p] + 0.5 * dispersion * m[a * d + a]
            add_scaled(totals, live * solved[a], reduced + a * count + d, p)
        if order > GRADIENT:
            for a in range(d):
                for j in range(self.size):
                    s = 0.0
                    for c in range(a + 1 if j < p else 0):
                        s = s + root[c * d + a] * reduced[c * count + d + j]
                    self.queue[j][self.queued] = s
                self.queue_weight[self.queued] = -live
                self.queued += 1
        small_product(root, m, False, rl, False, d)
        small_product(m, r, True, root, False, d)
        for j in range(self.cell_count):
            totals[p + 1 + j] = totals[p + 1 + j] + m[self.cell_row[j] * d + self.cell_column[j]]
        return lane_sum(live * (value + vlog(volume)))
