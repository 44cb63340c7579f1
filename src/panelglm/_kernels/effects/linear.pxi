# The linear mixed model with one grouping factor, in closed form.
#
# Each group's weighted Z is written as Q R. Its rows then enter only through R, C = Q'[X y], and
# the cross-products of what Q leaves of [X y], which are summed over all groups. With
# M = dispersion I + R L L' R' and c = C (-beta, 1), a group adds -(log det M + c' M^-1 c) / 2.

cdef class LinearMixed(BundleSum):
    """The parameters are those of GroupedSum. The rows are read once, as residuals from `origins`.

    `origins` and `observations` have an entry for each stacked fit. `weights` multiply the groups' terms.
    """

    cdef Py_ssize_t d, width, cell_count, segment
    cdef (Py_ssize_t*) cell_row, cell_column
    cdef double* spare_rows  # by fit: the observations, less d for each group
    cdef (double*) origins, within, point
    cdef const double* group_weight
    cdef vec* reduced  # for each bundle, R and then C
    cdef vec* share  # for each bundle, its groups' weights, and zero in the other lanes
    cdef (vec*) factor, root, b, work  # L; root root' = inverse(M); B = root' R; scratch
    # Totals: the gradient; twice that in L L'; R' M^-2 R; the expected information among the variances.
    cdef (vec*) totals, slope, squared, expected
    cdef vec** left

    def __init__(self, Bundles bundles not None, cells, origins, observations, weights=None):
        cdef Py_ssize_t j, d = bundles.source.effects, width = bundles.source.entries
        self.d, self.width, self.cell_count = d, width, len(cells)
        self.cell_row = self.copy_indices([cell[0] for cell in cells])
        self.cell_column = self.copy_indices([cell[1] for cell in cells])
        self.attach(bundles, width + self.cell_count, d)
        self.origins = <double*>self.hold(origins.copy(), cnp.NPY_DOUBLE, self.segments * self.size)
        self.spare_rows = <double*>self.hold(np.array(observations, float), cnp.NPY_DOUBLE, self.segments)
        self.group_weight = <double*>self.hold(weights, cnp.NPY_DOUBLE, bundles.units)
        self.point = self.doubles(width + self.segments * width * width)
        self.within = self.point + width
        self.share = self.vectors(bundles.count * (1 + d * (d + width)))
        self.reduced = self.share + bundles.count
        self.factor = self.vectors(10 * d * d + 5 * d + width + 1 + pair(self.cell_count, 0))
        self.root, self.b, self.work = self.factor + d * d, self.factor + 2 * d * d, self.factor + 3 * d * d
        self.totals = self.work + 5 * d * d + 5 * d
        self.slope, self.squared = self.totals + width, self.totals + width + d * d
        self.expected = self.squared + d * d
        self.left = self.pointers(d + width)
        cdef vec* block = self.vectors((bundles.source.width + d + width) * self.capacity)
        for j in range(d + width):
            self.left[j] = block + (bundles.source.width + j) * self.capacity
        with nogil:
            clear(self.within, self.segments * width * width)
            for j in range(self.segments - 1, -1, -1):
                self.focus(j, 1)
                self.read_rows(block)

    cdef void focus(self, Py_ssize_t segment, Py_ssize_t thinning) noexcept nogil:
        Sum.focus(self, segment, thinning)
        self.segment = segment

    cdef inline Py_ssize_t first_bundle(self, Py_ssize_t part) noexcept nogil:
        return self.bundles.chunk_bundle[self.bundles.part_chunk[part]]

    cdef void read_rows(self, vec* block) noexcept nogil:
        """The rows are not needed again, so every chunk is packed into the same `block`."""
        cdef Py_ssize_t c, b, n, width = self.width
        cdef vec** left = self.left + self.d
        cdef double* within = self.within + self.segment * width * width
        for c in range(self.bundles.part_chunk[self.first], self.bundles.part_chunk[self.last]):
            n = self.bundles.chunk_at[c + 1] - self.bundles.chunk_at[c]
            for b in range(self.bundles.chunk_bundle[c], self.bundles.chunk_bundle[c + 1]):
                self.bundles.pack(self.bundles.bundle + b, block, n)
            self.bind(block, n, n, self.origins + self.segment * self.size, self.base)
            for b in range(self.bundles.chunk_bundle[c], self.bundles.chunk_bundle[c + 1]):
                self.reduce_bundle(b)
                self.weigh_bundle(b)
            add_gram(left, width, left, width, self.rows.w, n, within, width, True)

    cdef void weigh_bundle(self, Py_ssize_t index) noexcept nogil:
        cdef const Bundle* b = self.bundles.bundle + index
        cdef Py_ssize_t j
        cdef double[8] weight
        self.share[index] = live_lanes(b)
        if self.group_weight:
            for j in range(LANES):
                weight[j] = self.group_weight[self.bundles.unit[b.first + min(j, b.count - 1)]]
            self.share[index] = self.share[index] * load(weight)
            for j in range(self.d, self.d + self.width):
                scale_by(self.left[j] + b.at, vsqrt(load(weight)), b.length)
        self.spare_rows[self.segment] -= self.d * lane_sum(self.share[index])

    cdef void reduce_bundle(self, Py_ssize_t index) noexcept nogil:
        """Gram-Schmidt on the columns [Z X y]."""
        cdef const Bundle* b = self.bundles.bundle + index
        cdef Py_ssize_t a, j, i, d = self.d, count = d + self.width, n = b.length
        cdef vec* reduced = self.reduced + index * d * count
        cdef const vec* w = self.rows.w + b.at
        cdef vec* weighted = self.rows.d1
        cdef vec before, square, inverse
        for j in range(count - 1):
            copy(self.left[j] + b.at, self.x[self.width + j if j < d else j - d] + b.at, n * LANES)
        for i in range(n):
            self.left[count - 1][b.at + i] = self.rows.y[b.at + i] - self.base[b.at + i]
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

    cdef void begin(self, const double* params) noexcept nogil:
        cdef Py_ssize_t j, d = self.d
        fill(self.factor, d * d, 0.0)
        fill(self.totals, self.width + 2 * d * d + 1 + pair(self.cell_count, 0), 0.0)
        for j in range(self.cell_count):
            self.factor[self.cell_row[j] * d + self.cell_column[j]] = params[self.width + j]

    cdef double selected_share(self) noexcept nogil:
        """Of the groups, in a subsample. It takes that share of what lies within all the groups."""
        cdef Py_ssize_t k, part, count = 0
        for k in range(self.part_total()):
            part = self.first + k * self.thinning
            count += self.first_bundle(part + 1) - self.first_bundle(part)
        return count / max(1.0, self.first_bundle(self.last) - self.first_bundle(self.first))

    cdef int compute(self, const double* params, int order, double* out) except -1 nogil:
        cdef Py_ssize_t j, k, part, d = self.d, p = self.width - 1, size = self.size
        cdef double* sums = self.partial
        cdef double dispersion = exp(params[p])
        clear(sums, result_size(size) if order > GRADIENT else 1 + size)
        self.begin(params)
        for j in range(p):
            self.point[j] = self.origins[self.segment * size + j] - params[j]
        self.point[p] = 1.0
        for k in range(self.part_total()):
            part = self.first + k * self.thinning
            for j in range(self.first_bundle(part), self.first_bundle(part + 1)):
                if d == 1:
                    sums[0] += self.add_groups(1, j, dispersion, order)
                elif d == 2:
                    sums[0] += self.add_groups(2, j, dispersion, order)
                else:
                    sums[0] += self.add_groups(d, j, dispersion, order)
                if self.queued >= BLOCK:
                    self.flush(sums)
        for j in range(p):
            sums[1 + j] = lane_sum(self.totals[j])
        self.add_variance_slopes(sums + 1 + p)
        if order > GRADIENT:
            self.flush(sums)
            self.add_variance_curvature(dispersion, sums + 1 + size + p * size + p)
        self.add_within(params[p], order, sums)
        clear(out, result_size(size) if order > GRADIENT else 1 + size)
        self.merge(sums, order, out)
        return 0

    cdef void add_within(self, double log_dispersion, int order, double* sums) noexcept nogil:
        cdef Py_ssize_t i, j, p = self.width - 1, size = self.size
        cdef const double* within = self.within + self.segment * (p + 1) * (p + 1)
        cdef double share = self.selected_share(), precision = share * exp(-log_dispersion)
        cdef double slope, square = 0.0, spare_rows = share * self.spare_rows[self.segment]
        cdef double* hessian = sums + 1 + size
        for i in range(p + 1):
            slope = 0.0
            for j in range(p + 1):
                slope += precision * within[max(i, j) * (p + 1) + min(i, j)] * self.point[j]
            square += slope * self.point[i]
            if i < p:
                sums[1 + i] += slope
            if i < p and order > GRADIENT:
                add_doubles(hessian + i * size, -precision, within + i * (p + 1), i + 1)
                hessian[p * size + i] -= slope
        sums[0] -= 0.5 * (square + spare_rows * log_dispersion)
        sums[1 + p] += 0.5 * (square - spare_rows)
        if order > GRADIENT:
            hessian[p * size + p] -= 0.5 * square

    cdef void add_variance_slopes(self, double* out) noexcept nogil:
        cdef Py_ssize_t j, d = self.d
        out[0] += lane_sum(self.totals[self.width - 1])
        small_product(self.work, self.slope, False, self.factor, False, d)
        for j in range(self.cell_count):
            out[1 + j] += lane_sum(self.work[self.cell_row[j] * d + self.cell_column[j]])

    cdef void add_variance_curvature(self, double dispersion, double* out) noexcept nogil:
        """The Hessian beside the queue's products: the expected information, and M's own curvature."""
        cdef Py_ssize_t j, k, d = self.d
        cdef double* row
        out[0] += lane_sum(self.expected[0] + self.totals[self.width - 1])
        small_product(self.work, self.squared, False, self.factor, False, d)
        for j in range(self.cell_count):
            row = out + (1 + j) * self.size
            row[0] += dispersion * lane_sum(self.work[self.cell_row[j] * d + self.cell_column[j]])
            for k in range(j + 1):
                row[1 + k] += lane_sum(self.expected[1 + pair(j, k)])
                if self.cell_column[j] == self.cell_column[k]:
                    row[1 + k] += lane_sum(self.slope[self.cell_row[j] * d + self.cell_row[k]])

    cdef inline void invert_groups(self, Py_ssize_t d, const vec* reduced, double dispersion) noexcept nogil:
        """Set root and b."""
        cdef Py_ssize_t a, c
        cdef (vec*) r = self.work, rl = self.work + d * d, m = self.work + 2 * d * d
        for a in range(d):
            for c in range(d):
                r[a * d + c] = reduced[a * (d + self.width) + c]
        small_product(rl, r, False, self.factor, False, d)
        small_product(m, rl, False, rl, True, d)
        for a in range(d):
            m[a * d + a] = m[a * d + a] + dispersion
        small_inverse_root(self.root, m, dispersion, d)
        small_product(self.b, self.root, True, r, False, d)

    cdef inline double add_groups(
        self, Py_ssize_t d, Py_ssize_t index, double dispersion, int order
    ) noexcept nogil:
        """Return the bundle's value, and add to the totals."""
        cdef Py_ssize_t a, c, j, p = self.width - 1, count = d + self.width
        cdef const vec* reduced = self.reduced + index * d * count
        cdef (vec*) root = self.root, precision = self.work, residual = self.work + 5 * d * d
        cdef (vec*) white = residual + d, solved = residual + 2 * d, pull = residual + 3 * d
        cdef vec share = self.share[index], volume = 1.0, value = 0.0, excess = 0.0, s
        for a in range(d):
            s = 0.0
            for j in range(p + 1):
                s = s + reduced[a * count + d + j] * self.point[j]
            residual[a] = s
        self.invert_groups(d, reduced, dispersion)
        small_apply(white, root, True, residual, d)
        small_apply(solved, root, False, white, d)
        small_apply(pull, self.b, True, white, d)
        small_product(precision, self.b, True, self.b, False, d)
        for a in range(d):
            volume = volume * root[a * d + a]
            value = value - 0.5 * white[a] * white[a]
            excess = excess + solved[a] * solved[a]
            for c in range(d):
                excess = excess - root[a * d + c] * root[a * d + c]
                s = pull[a] * pull[c] - precision[a * d + c]
                self.slope[a * d + c] = self.slope[a * d + c] + share * s
            add_scaled(self.totals, share * solved[a], reduced + a * count + d, p)
        self.totals[p] = self.totals[p] + 0.5 * dispersion * share * excess
        if order > GRADIENT:
            self.queue_groups(d, reduced, share, dispersion, solved, pull)
            self.add_expected(d, share, dispersion, precision)
        return lane_sum(share * (value + vlog(volume)))

    cdef inline void queue_groups(
        self, Py_ssize_t d, const vec* reduced, vec share, double dispersion,
        const vec* solved, const vec* pull,
    ) noexcept nogil:
        """Queue root' times each coefficient's column of C, and times each variance's dM M^-1 c."""
        cdef Py_ssize_t a, c, j, row, column, p = self.width - 1, count = d + self.width
        cdef (vec*) bl = self.work + d * d, white = self.work + 5 * d * d, mode = white + 4 * d
        cdef vec s
        small_product(bl, self.b, False, self.factor, False, d)
        small_apply(mode, self.factor, True, pull, d)
        small_apply(white, self.root, True, solved, d)
        for a in range(d):
            for j in range(p):
                s = 0.0
                for c in range(a + 1):
                    s = s + self.root[c * d + a] * reduced[c * count + d + j]
                self.queue[j][self.queued] = s
            self.queue[p][self.queued] = dispersion * white[a]
            for j in range(self.cell_count):
                row, column = self.cell_row[j], self.cell_column[j]
                self.queue[p + 1 + j][self.queued] = (
                    self.b[a * d + row] * mode[column] + bl[a * d + column] * pull[row]
                )
            self.queue_weight[self.queued] = -share
            self.queued += 1

    cdef inline void add_expected(
        self, Py_ssize_t d, vec share, double dispersion, const vec* precision
    ) noexcept nogil:
        """Half the trace of M^-1 dM M^-1 dM, for each pair of variances. `precision` is R' M^-1 R."""
        cdef Py_ssize_t j, k, a, b, c, e
        cdef (vec*) once = self.work + d * d, twice = once + d * d, product = twice + d * d
        cdef vec* out = self.expected
        cdef vec s = 0.0
        small_product(product, self.root, False, self.root, True, d)
        small_product(once, self.root, False, self.b, False, d)
        small_product(twice, once, True, once, False, d)
        for j in range(d * d):
            s = s + product[j] * product[j]
            self.squared[j] = self.squared[j] + share * twice[j]
        out[0] = out[0] + 0.5 * dispersion * dispersion * share * s
        small_product(once, precision, False, self.factor, False, d)
        small_product(twice, self.factor, True, once, False, d)
        for j in range(self.cell_count):
            a, b = self.cell_row[j], self.cell_column[j]
            for k in range(j + 1):
                c, e = self.cell_row[k], self.cell_column[k]
                out += 1
                out[0] = out[0] + share * (
                    precision[a * d + c] * twice[b * d + e] + once[a * d + e] * once[c * d + b]
                )

    cdef void add_restriction(self, const double* params, const double* root, double* out) noexcept nogil:
        """Add the gradient in the variances of -trace(root' X' V^-1 X root) / 2; root is upper triangular."""
        cdef Py_ssize_t i, j, k, part, d = self.d, p = self.width - 1
        cdef const double* within = self.within + self.segment * (p + 1) * (p + 1)
        cdef double dispersion = exp(params[p]), trace = 0.0, covariance
        self.begin(params)
        for k in range(self.part_total()):
            part = self.first + k * self.thinning
            for j in range(self.first_bundle(part), self.first_bundle(part + 1)):
                if d == 1:
                    self.restrict_groups(1, j, dispersion, root)
                elif d == 2:
                    self.restrict_groups(2, j, dispersion, root)
                else:
                    self.restrict_groups(d, j, dispersion, root)
        self.add_variance_slopes(out)
        for i in range(p):
            for j in range(i + 1):
                covariance = dot(root + i * p + i, root + j * p + i, p - i)
                trace += (1 + (i != j)) * within[i * (p + 1) + j] * covariance
        out[0] += 0.5 * self.selected_share() * trace / dispersion

    cdef inline void restrict_groups(
        self, Py_ssize_t d, Py_ssize_t index, double dispersion, const double* root
    ) noexcept nogil:
        """Each column of X root acts as one more residual."""
        cdef Py_ssize_t a, c, j, k, p = self.width - 1, count = d + self.width
        cdef const vec* reduced = self.reduced + index * d * count
        cdef (vec*) squares = self.work, half = squares + d * d, white = half + d * d
        cdef vec* residual = self.work + 5 * d * d
        cdef vec s, share = self.share[index]
        self.invert_groups(d, reduced, dispersion)
        fill(squares, d * d, 0.0)
        for k in range(p):
            for a in range(d):
                s = 0.0
                for j in range(k + 1):
                    s = s + reduced[a * count + d + j] * root[j * p + k]
                residual[a] = s
            for a in range(d):
                add_scaled(squares + a * d, residual[a], residual, d)
        small_product(half, squares, False, self.root, False, d)
        small_product(white, self.root, True, half, False, d)
        small_product(half, self.root, False, white, False, d)
        s = 0.0
        for c in range(d * d):
            s = s + half[c] * self.root[c]
        self.totals[p] = self.totals[p] + 0.5 * dispersion * share * s
        small_product(half, white, False, self.b, False, d)
        small_product(squares, self.b, True, half, False, d)
        add_scaled(self.slope, share, squares, d * d)

    def restriction(self, params, root):
        """That gradient, for rows that are only some of a fit's."""
        cdef Py_ssize_t p = self.width - 1
        slopes = np.zeros(self.size - p)
        self.add_restriction(floats(params, self.size), floats(root, p * p), floats(slopes, self.size - p))
        return slopes


cdef class Restricted(Objective):
    """REML: a linear mixed model's log-likelihood, plus constant - log det(X' V^-1 X) / 2.

    That term depends on the variances alone, which follow the `count` coefficients; the information lacks
    its curvature. Unless the likelihood is a LinearMixed, restriction(params, root) must give what the
    method of that name does.
    """

    cdef Objective likelihood
    cdef LinearMixed native
    cdef object restriction
    cdef Py_ssize_t count, segment
    cdef (double*) constants, result, factor, root
    cdef (double*) variances, term  # the last at which the term was found; its value and gradient

    def __init__(self, Objective likelihood not None, Py_ssize_t count, constants, restriction):
        self.likelihood, self.count, self.restriction = likelihood, count, restriction
        self.native = likelihood if isinstance(likelihood, LinearMixed) else None
        self.size, self.segments = likelihood.size, likelihood.segments
        self.rough, self.sd_count = max(likelihood.rough, 0), likelihood.sd_count
        self.constants = <double*>self.hold(constants, cnp.NPY_DOUBLE, self.segments)
        self.result = self.doubles(result_size(self.size) + 2 * count * count + 2 * self.size + 1)
        self.factor = self.result + result_size(self.size)
        self.root = self.factor + count * count
        self.variances = self.root + count * count
        self.term = self.variances + self.size
        self.focus(0, 1)

    cdef void focus(self, Py_ssize_t segment, Py_ssize_t thinning) noexcept nogil:
        self.likelihood.focus(segment, thinning)
        self.segment, self.variances[0] = segment, NAN

    cdef int compute(self, const double* params, int order, double* out) except -1 nogil:
        cdef Py_ssize_t p = self.count, rest = self.size - self.count
        if memcmp(params + p, self.variances, rest * sizeof(double)):
            self.variances[0] = NAN
            self.likelihood.compute(params, OBSERVED, self.result)
            copy(out, self.result, result_size(self.size) if order > GRADIENT else 1 + self.size)
            self.find_term(params)
            copy(self.variances, params + p, rest)
        else:
            self.likelihood.compute(params, order, out)
        out[0] += self.term[0]
        add_doubles(out + 1 + p, 1.0, self.term + 1, rest)
        return 0

    cdef int find_term(self, const double* params) except -1 nogil:
        cdef Py_ssize_t i, j, p = self.count, size = self.size
        cdef (double*) factor = self.factor, root = self.root
        clear(self.term, 1 + size - p)
        for i in range(p):
            copy(root + i * p, self.result + 1 + size + i * size, p)
        self.term[0] = self.constants[self.segment] if factorise(root, factor, p) > 0.0 else NAN
        clear(root, p * p)
        for i in range(p):
            self.term[0] += log(factor[i * p + i])
            for j in range(i + 1):
                root[j * p + i] = (i == j) - dot(factor + i * p + j, root + j * p + j, i - j)
                root[j * p + i] *= factor[i * p + i]
        if not isfinite(self.term[0]):
            return 0
        if self.native is not None:
            self.native.add_restriction(params, root, self.term + 1)
            return 0
        with gil:
            point, matrix = np.empty(size), np.empty((p, p))
            copy(floats(point, size), params, size)
            copy(floats(matrix, p * p), root, p * p)
            slopes = self.restriction(point, matrix)
            copy(self.term + 1, floats(slopes, size - p), size - p)
        return 0
