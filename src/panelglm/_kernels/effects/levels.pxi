# The normal effects of several factors, integrated out level by level from their cross-products.
#
# A level has d effects of covariance G = L L', cross-products C among them, and B with the later
# effects that it shares rows with. Integrating it out takes B M B' from those effects' cross-products,
# where M = L (I + L'C L)^-1 L', so G is never inverted. The last effects are a dense block, which the
# caller hands to LAPACK. docs/derivations.md has the equations.

cdef enum:
    STRIP = 32  # columns of B M B' that are held at once
    LONGEST_RUN = 256  # effects


cdef struct Run:
    # Consecutive levels of one factor that share rows with the same later effects. Their B lie side by
    # side, so that one product serves them all.
    Py_ssize_t factor, d, levels, level, effect  # the last two are its first
    Py_ssize_t own, panel  # where its C and its B are stored
    Py_ssize_t first_row, height  # its later effects, in `rows`


cdef class LevelBlocks(Arena):
    """Where the cross-products' lower triangle is stored: each sparse level's C, their B, the dense block.

    `pattern` is that of the levels, numbered factor by factor; `counts` and `widths` are by factor.
    Every method works in the caller's arrays, so threads may share this.
    """

    cdef Gemm gemm
    cdef vector[Run] runs
    cdef vector[int] rows, run_of  # the latter by sparse effect
    cdef Py_ssize_t* first_root  # by factor, among the cells of all the L
    cdef Py_ssize_t widest, tallest, longest, root_size
    # Effects in all, and before the dense block; levels before it; cells of all C, and with all B.
    cdef readonly Py_ssize_t size, split, levels, own_size, sparse_size

    def __init__(self, SparseFactor pattern not None, counts, widths):
        cdef Py_ssize_t j, d, f = 0, factors = len(counts)
        cdef vector[int] later
        cdef vector[Py_ssize_t] first_effect = [0]
        cdef Run* last = NULL
        self.gemm, self.levels, self.widest = load_gemm(), pattern.split, max(widths)
        self.first_root = self.copy_indices(np.cumsum([0] + [d * d for d in widths]))
        self.root_size = self.first_root[factors]
        cdef Py_ssize_t* ends = self.copy_indices(np.cumsum(counts))
        if ends[factors - 1] != pattern.size or min(widths) < 1 or np.dot(counts, widths) > INT_MAX:
            raise ValueError("the factors do not match the pattern")
        for count, d in zip(counts, widths, strict=True):
            for j in range(count):
                first_effect.push_back(first_effect.back() + d)
        self.size, self.split = first_effect.back(), first_effect[self.levels]
        for j in range(self.levels):
            while j >= ends[f]:
                f += 1
            d = first_effect[j + 1] - first_effect[j]
            self.list_later(pattern, j, first_effect.data(), later)
            if not (
                last and last.factor == f and last.levels * d < LONGEST_RUN
                and last.height == <Py_ssize_t>later.size()
                and not (last.height and memcmp(self.rows_of(last), later.data(), last.height * sizeof(int)))
            ):
                self.runs.push_back(Run(
                    f, d, 0, j, first_effect[j], self.own_size, self.sparse_size,
                    self.rows.size(), later.size(),
                ))
                self.rows.insert(self.rows.end(), later.begin(), later.end())
                last = &self.runs.back()
            last.levels += 1
            self.run_of.insert(self.run_of.end(), <size_t>d, <int>(self.runs.size() - 1))
            self.own_size += d * d
            self.sparse_size += d * last.height
            self.tallest, self.longest = max(self.tallest, last.height), max(self.longest, last.levels * d)
        for j in range(<Py_ssize_t>self.runs.size()):
            self.runs[j].panel += self.own_size
        self.sparse_size += self.own_size

    cdef int list_later(
        self, SparseFactor pattern, Py_ssize_t level, const Py_ssize_t* first_effect, vector[int]& later
    ) except -1:
        """A level that touches much of the dense block is taken to touch it all, and so joins a run."""
        cdef Py_ssize_t k, e, sparse = 0
        later.clear()
        for k in range(pattern.start[level] + 1, pattern.start[level + 1]):
            for e in range(first_effect[pattern.below[k]], first_effect[pattern.below[k] + 1]):
                later.push_back(<int>e)
                sparse += e < self.split
        if 4 * (<Py_ssize_t>later.size() - sparse) > self.size - self.split:
            later.resize(sparse)
            for e in range(self.split, self.size):
                later.push_back(<int>e)
        return 0

    cdef inline const int* rows_of(self, const Run* run) noexcept nogil:
        return self.rows.data() + run.first_row

    cdef inline double* stored(self, values) except? NULL:
        return floats(values, self.sparse_size + (self.size - self.split) * (self.size - self.split))

    cdef inline void locate(self, const int* effects, Py_ssize_t count, Py_ssize_t* out) noexcept nogil:
        """Where the first effect's column holds each of them. They rise, and are in the pattern."""
        cdef Py_ssize_t a, k, origin, own, column = effects[0]
        if column >= self.split:
            origin = self.sparse_size + (column - self.split) * (self.size - self.split) - self.split
            for a in range(count):
                out[a] = origin + effects[a]
            return
        cdef const Run* run = &self.runs[self.run_of[column]]
        cdef int* rows = <int*>self.rows_of(run)
        cdef int* row = rows
        k = column - run.effect
        own = column if run.d == 1 else column - k % run.d  # the level's first effect
        for a in range(count):
            if effects[a] < own + run.d:
                out[a] = run.own + k * run.d + effects[a] - own
                continue
            if row[0] != effects[a]:
                row = lower_bound(row, rows + run.height, effects[a])
            out[a] = run.panel + k * run.height + (row - rows)
            row += row + 1 < rows + run.height

    def positions(self, index):
        """For rows of rising effects, where each pair (a, b >= a) is stored, in np.triu_indices' order."""
        cdef Py_ssize_t i, a, n = len(index), depth = index.shape[1]
        cdef const int* effects = <int*>data_of(index, cnp.NPY_INT, n * depth)
        if n and not (index.min() >= 0 and index.max() < self.size):
            raise IndexError("an effect's index is out of range")
        result = np.empty((n, pair(depth, 0)), np.intp)
        cdef Py_ssize_t* out = ints(result, result.size)
        with nogil:
            for i in range(n):
                for a in range(depth):
                    self.locate(effects + i * depth + a, depth - a, out)
                    out += depth - a
        return result


cdef class LevelSweep(Arena):
    """Integrates the sparse levels out of `values`, in place. `roots` has each factor's L, by columns.

    `log_dets` then has log det(I + L'C L) by level, which is NaN unless that is positive definite.
    """

    cdef LevelBlocks blocks
    cdef Gemm gemm
    cdef (double*) values, roots, posteriors  # the last has each level's M
    cdef (double*) panel, strip, small
    cdef Py_ssize_t* where
    cdef readonly object log_dets

    def __init__(self, LevelBlocks blocks not None, values, roots):
        cdef size_t j
        self.blocks, self.gemm, self.log_dets = blocks, blocks.gemm, np.empty(blocks.levels)
        self.values, self.arrays = blocks.stored(values), [values]
        self.roots = <double*>self.hold(roots, cnp.NPY_DOUBLE, blocks.root_size)
        self.posteriors, self.small = self.doubles(blocks.own_size), self.doubles(4 * blocks.widest**2)
        self.panel = self.doubles(blocks.tallest * blocks.longest)
        self.strip = self.doubles(blocks.tallest * STRIP)
        self.where = self.indices(blocks.tallest)
        cdef double* log_dets = floats(self.log_dets, blocks.levels)
        with nogil:
            for j in range(blocks.runs.size()):
                if blocks.runs[j].d == 1:
                    self.condition(1, &blocks.runs[j], log_dets)
                else:
                    self.condition(blocks.runs[j].d, &blocks.runs[j], log_dets)
                self.update_later(&blocks.runs[j])

    cdef inline void condition(self, Py_ssize_t d, const Run* run, double* log_dets) noexcept nogil:
        """Find each level's M, and write B M to the panel."""
        cdef Py_ssize_t j, a, b, h = run.height
        cdef const double* root = self.roots + self.blocks.first_root[run.factor]
        cdef (double*) own, posterior, half = self.small, k = half + d * d, pivots = k + d * d
        cdef double volume
        for j in range(run.levels):
            own, posterior = self.values + run.own + j * d * d, self.posteriors + run.own + j * d * d
            for a in range(d):
                for b in range(a):
                    own[a * d + b] = own[b * d + a]
            matrix_product(self.gemm, plain(half, d), 0, plain(own, d), plain(root, d), d, d, d)
            matrix_product(self.gemm, plain(k, d), 0, turned(root, d), plain(half, d), d, d, d)
            volume = 1.0
            for a in range(d):  # Cholesky's factor of I + k, and half = L times its inverse, transposed
                for b in range(a):
                    k[a * d + b] = (k[a * d + b] - dot(k + a * d, k + b * d, b)) * pivots[b]
                pivots[a] = 1.0 / sqrt(1.0 + k[a * d + a] - dot(k + a * d, k + a * d, a))
                volume *= pivots[a]
                for b in range(d):
                    half[b * d + a] = (root[a * d + b] - dot(half + b * d, k + a * d, a)) * pivots[a]
            log_dets[run.level + j] = -2.0 * log(volume)
            matrix_product(self.gemm, plain(posterior, d), 0, turned(half, d), plain(half, d), d, d, d)
            matrix_product(
                self.gemm, plain(self.panel + j * d * h, h), 0,
                plain(self.values + run.panel + j * d * h, h), plain(posterior, d), h, d, d,
            )

    cdef void update_later(self, const Run* run) noexcept nogil:
        cdef Py_ssize_t a, b, first = 0, tall, wide, h = run.height
        cdef const int* rows = self.blocks.rows_of(run)
        cdef (double*) values = self.values, column
        cdef Py_ssize_t* where = self.where
        while first < h:
            tall, wide = h - first, min(<Py_ssize_t>STRIP, h - first)
            matrix_product(
                self.gemm, plain(self.strip, tall), 0, plain(self.panel + first, h),
                turned(values + run.panel + first, h), tall, run.levels * run.d, wide,
            )
            for b in range(wide):
                self.blocks.locate(rows + first + b, tall - b, where)
                column = self.strip + b * tall + b
                for a in range(tall - b):
                    values[where[a]] -= column[a]
            first += STRIP

    def substitute(self, right, mean, bint forward):
        """The sparse levels' half of a solve, in place; both arrays are effects by any columns.

        Given Z'y and the effects' prior mean, the two halves leave Z'(y - Z b) and the posterior mean b.
        """
        cdef Py_ssize_t j, count = self.blocks.runs.size(), k = right.shape[1]
        cdef double* t = floats(right, self.blocks.size * k)
        cdef double* b = floats(mean, self.blocks.size * k)
        cdef Arena arena = Arena()
        cdef double* work = arena.doubles((self.blocks.tallest + self.blocks.longest) * k)
        cdef const Run* run
        with nogil:
            for j in range(count):
                run = &self.blocks.runs[j if forward else count - 1 - j]
                if forward and run.d == 1:
                    self.go_forward(1, run, k, t, b, work)
                elif forward:
                    self.go_forward(run.d, run, k, t, b, work)
                elif run.d == 1:
                    self.go_back(1, run, k, t, b, work)
                else:
                    self.go_back(run.d, run, k, t, b, work)

    cdef inline void by_level(
        self, Py_ssize_t d, const Run* run, Py_ssize_t k, double* out, int sign,
        const double* x, const double* own,
    ) noexcept nogil:
        """Multiply each level's rows of x by its block of `own`."""
        cdef Py_ssize_t j
        for j in range(run.levels):
            matrix_product(
                self.gemm, plain(out + j * d * k, k), sign, plain(x + j * d * k, k),
                plain(own + run.own + j * d * d, d), k, d, d,
            )

    cdef inline void go_forward(
        self, Py_ssize_t d, const Run* run, Py_ssize_t k, double* t, double* b, double* work
    ) noexcept nogil:
        cdef Py_ssize_t a, h = run.height, width = run.levels * d
        cdef const int* rows = self.blocks.rows_of(run)
        cdef double* guess = work + h * k  # the posterior mean, were the later effects zero
        self.by_level(d, run, k, t + run.effect * k, -1, b + run.effect * k, self.values)
        copy(guess, b + run.effect * k, width * k)
        self.by_level(d, run, k, guess, 1, t + run.effect * k, self.posteriors)
        matrix_product(
            self.gemm, plain(work, k), 0, plain(guess, k), turned(self.values + run.panel, h), k, width, h
        )
        for a in range(h):
            add_doubles(t + rows[a] * k, -1.0, work + a * k, k)

    cdef inline void go_back(
        self, Py_ssize_t d, const Run* run, Py_ssize_t k, double* t, double* b, double* work
    ) noexcept nogil:
        cdef Py_ssize_t a, h = run.height, width = run.levels * d
        cdef const int* rows = self.blocks.rows_of(run)
        cdef double* own = t + run.effect * k
        for a in range(h):
            copy(work + a * k, b + rows[a] * k, k)
        matrix_product(
            self.gemm, plain(own, k), -1, plain(work, k), plain(self.values + run.panel, h), k, h, width
        )
        self.by_level(d, run, k, work, 0, own, self.posteriors)
        add_doubles(b + run.effect * k, 1.0, work, width * k)
        self.by_level(d, run, k, own, -1, work, self.values)

    def invert(self):
        """Given the dense block's posterior covariance in `values`, put the rest there, on the pattern.

        Returns each sparse level's block of Z' V^-1 Z. No solve can follow.
        """
        cdef Py_ssize_t j
        cdef const Run* run
        result = np.empty(self.blocks.own_size)
        cdef double* out = floats(result, self.blocks.own_size)
        with nogil:
            for j in range(<Py_ssize_t>self.blocks.runs.size() - 1, -1, -1):
                run = &self.blocks.runs[j]
                self.spread_later(run)
                if run.d == 1:
                    self.invert_levels(1, run, out)
                else:
                    self.invert_levels(run.d, run, out)
        return result

    cdef void spread_later(self, const Run* run) noexcept nogil:
        """Write the later effects' covariance times B to the panel."""
        cdef Py_ssize_t a, b, first = 0, tall, wide, h = run.height, width = run.levels * run.d
        cdef const int* rows = self.blocks.rows_of(run)
        cdef (double*) values = self.values, strip = self.strip, given = self.values + run.panel
        cdef Py_ssize_t* where = self.where
        clear(self.panel, h * width)
        while first < h:
            tall, wide = h - first, min(<Py_ssize_t>STRIP, h - first)
            for b in range(wide):
                self.blocks.locate(rows + first + b, tall - b, where)
                for a in range(tall - b):
                    strip[b * tall + b + a] = values[where[a]]
            for b in range(wide):
                for a in range(b):
                    strip[b * tall + a] = strip[a * tall + b]
            matrix_product(
                self.gemm, plain(self.panel + first, h), 1, plain(strip, tall), plain(given + first, h),
                tall, wide, width,
            )
            if tall > wide:
                matrix_product(
                    self.gemm, plain(self.panel + first, h), 1, turned(strip + wide, tall),
                    plain(given + first + wide, h), wide, tall - wide, width,
                )
            first += STRIP

    cdef inline void invert_levels(self, Py_ssize_t d, const Run* run, double* out) noexcept nogil:
        """With H = B' covariance B and N = I - C M, the block is N C - N H N' and its covariance M + MHM."""
        cdef Py_ssize_t j, a, at, h = run.height
        cdef Columns own, posterior, given, spread, block
        cdef Columns inner = plain(self.small, d), kept = plain(self.small + d * d, d)
        cdef Columns half = plain(self.small + 2 * d * d, d)
        for j in range(run.levels):
            at = run.own + j * d * d
            own, posterior = plain(self.values + at, d), plain(self.posteriors + at, d)
            block = plain(out + at, d)
            given, spread = plain(self.values + run.panel + j * d * h, h), plain(self.panel + j * d * h, h)
            matrix_product(self.gemm, inner, 0, turned(given.data, h), spread, d, h, d)
            clear(given.data, d * h)
            matrix_product(self.gemm, given, -1, spread, posterior, h, d, d)
            for a in range(d * d):
                kept.data[a] = a % (d + 1) == 0
            matrix_product(self.gemm, kept, -1, own, posterior, d, d, d)
            matrix_product(self.gemm, own, -1, inner, turned(kept.data, d), d, d, d)
            matrix_product(self.gemm, block, 0, kept, own, d, d, d)
            matrix_product(self.gemm, half, 0, inner, posterior, d, d, d)
            copy(own.data, posterior.data, d * d)
            matrix_product(self.gemm, own, 1, posterior, half, d, d, d)
