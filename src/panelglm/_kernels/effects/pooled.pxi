# Independent rows. The caller's columns are read in place, a block at a time.

cdef enum:
    LOAD_RUN = 8  # vectors of the first predictor that stay in registers while its columns are read


cdef class PooledSum(Sum):
    """`starts` holds the first row of each fit of a batch, and then the number of rows."""

    cdef Py_ssize_t* part_rows
    cdef (vec*) block, observed, leverages
    cdef Py_ssize_t supposed  # the outcome that every row is taken to have, or -1
    cdef Py_ssize_t leading  # the first columns, if they and any intercept are all of the first predictor
    cdef public bint outer  # the information is the sum of the outer products of the rows' scores

    def __init__(self, Source source not None, starts=None):
        cdef Py_ssize_t[2] whole = [0, source.rows]
        cdef const Py_ssize_t* start = whole
        cdef Py_ssize_t s, k, count, rows, parts = 0
        if starts is not None:
            self.segments = len(starts) - 1
            start = ints(starts, self.segments + 1)
        self.prepare(source, source.entries, BLOCK)
        self.block = self.vectors((source.width + 1 + pair(self.family.predictors, 0)) * self.capacity)
        self.observed, self.supposed = self.block + source.width * self.capacity, -1
        self.leverages, self.leading = self.observed + self.capacity, source.leading_columns()
        self.segment_parts = self.indices(self.segments + 1)
        self.part_rows = self.indices(self.segments + source.rows // 1024 + 1)
        for s in range(self.segments):
            rows = start[s + 1] - start[s]
            if start[s] < 0 or rows < 0 or start[s + 1] > source.rows:
                raise IndexError("the fits' rows must follow one another")
            self.segment_parts[s] = parts
            count = part_count(rows, self.size)
            for k in range(count):
                self.part_rows[parts + k] = start[s] + rows * k // count // 256 * 256
            parts += count
        self.segment_parts[self.segments], self.part_rows[parts] = parts, start[self.segments]
        self.focus(0, 1)

    cdef void take_params(self, const double* params) noexcept nogil:
        pass

    cdef inline void load_leading(
        self, Py_ssize_t row, const double* params, Py_ssize_t reached
    ) noexcept nogil:
        """A whole block of the leading columns. Their predictor is summed while memory is awaited."""
        cdef Py_ssize_t i, j, k, columns = self.leading, stride = self.capacity
        cdef bint intercept = self.source.predictor_start[1] > columns
        cdef const double** table = self.source.data
        cdef const double* offset = table[self.source.offset_at[0]] if self.source.offset_at[0] >= 0 else NULL
        cdef const double* data
        cdef (const double*) centres = self.source.centre, scales = self.source.scale
        cdef (vec*) block = self.block, out
        cdef vec centre, scale, slope, x, base = params[0] if intercept else 0.0
        cdef vec[LOAD_RUN] eta
        for i in range(BLOCK // LOAD_RUN):
            for k in range(LOAD_RUN):
                eta[k] = load(offset + row + k * LANES) + base if offset else base
            for j in range(columns):
                data, out = table[j] + row, block + j * stride + i * LOAD_RUN
                centre, scale, slope = centres[j], scales[j], params[intercept + j]
                if j >= reached:
                    for k in range(LOAD_RUN * LANES // 8):  # by cache line
                        prefetch(data + BLOCK * LANES + 8 * k)
                for k in range(LOAD_RUN):
                    out[k] = x = (load(data + k * LANES) - centre) * scale
                    eta[k] = eta[k] + slope * x
            out, row = self.rows.eta + i * LOAD_RUN, row + LOAD_RUN * LANES
            for k in range(LOAD_RUN):
                out[k] = eta[k]

    cdef void load_block(self, Py_ssize_t row, Py_ssize_t count, const double* params) noexcept nogil:
        """The last vector is padded with copies of the last row, of weight zero."""
        cdef Py_ssize_t j, i, whole = count // LANES, n = (count + LANES - 1) // LANES
        cdef Py_ssize_t columns = self.source.columns
        cdef const double* data
        cdef vec* out
        cdef double centre, scale
        cdef Py_ssize_t reached = self.upcoming.fetched  # the columns that the last block's products fetched
        cdef Py_ssize_t loaded = self.leading if count == BLOCK * LANES else 0
        if loaded:
            self.load_leading(row, params, reached)
        for j in range(loaded):
            self.upcoming.columns[j] = self.source.data[j]
        self.upcoming.count, self.upcoming.row, self.upcoming.fetched = loaded, row + count, 0
        for j in range(loaded, self.source.width):
            out, data = self.block + j * self.capacity, self.source.data[j]
            centre = self.source.centre[j] if j < columns else 0.0
            scale = self.source.scale[j] if j < columns else 1.0
            if data == NULL:
                fill(out, n, -centre * scale if j < columns else 1.0)
            else:
                self.upcoming.columns[self.upcoming.count] = data
                self.upcoming.count += 1
                data += row
                for i in range(whole):
                    if j >= reached:
                        prefetch(data + (BLOCK + i) * LANES)
                    out[i] = (load(data + i * LANES) - centre) * scale
                if n > whole:
                    for i in range(whole * LANES, n * LANES):
                        (<double*>out)[i] = (data[min(i, count - 1)] - centre) * scale
            if j == columns + 1:
                for i in range(count, n * LANES):
                    (<double*>out)[i] = 0.0
        for i in range(n * LANES if self.source.cell_sets else 0):
            self.source.add_cells(row + min(i, count - 1), 1.0, <double*>self.block + i, self.capacity)
        if self.supposed >= 0:
            copy(self.observed, self.block + columns * self.capacity, n * LANES)
            fill(self.block + columns * self.capacity, n, self.supposed)
        self.refer(self.block, self.capacity, n)
        self.predict(loaded > 0, self.block, self.capacity, params, self.rows.eta)

    cdef inline Py_ssize_t passes(self, int order) noexcept nogil:
        """Over each block: one, or one for each outcome that is supposed."""
        return self.family.levels if order in (ADJUSTMENT, FISHER) and sums_over_outcomes(self.family) else 1

    cdef void find_leverages(
        self, const double* inverse, Py_ssize_t size, const Py_ssize_t* place
    ) noexcept nogil:
        """`inverse` has `size` rows, among which the entries have their `place` (NULL: their own)."""
        cdef Py_ssize_t e, j, a, b, last, n = self.rows.n
        cdef const Py_ssize_t* start = self.source.predictor_start
        cdef double* factors = <double*>self.lane_sums
        cdef vec* mixture = self.rows.value
        fill(self.leverages, pair(self.family.predictors, 0) * self.capacity, 0.0)
        for e in range(self.size):
            if self.source.level[e] >= 0 and self.source.level[e] != self.supposed:
                continue
            a = self.source.predictor[e]
            for j in range(e + 1):  # the lower triangle counts twice within a predictor
                factors[j] = inverse[place[e] * size + place[j] if place else e * size + j]
                factors[j] *= 2.0 if start[a] <= j < e else 1.0
            for b in range(a + 1):
                last = min(start[b + 1], e + 1)
                fill(mixture, n, 0.0)
                add_columns(mixture, self.x + start[b], factors + start[b], last - start[b], n)
                add_product(self.leverages + pair(a, b) * self.capacity, 1.0, self.x[e], mixture, n)

    cdef inline void differentiate(self, int order) noexcept nogil:
        """The block's derivatives in its predictors. An ADJUSTMENT needs the leverages first."""
        cdef const vec* leverages = self.leverages if order == ADJUSTMENT else NULL
        cdef Py_ssize_t a, b, s = self.capacity
        cdef vec* square
        if self.supposed >= 0:
            supposed_rows(self.family, &self.rows, self.ones, self.observed, leverages)
        elif leverages:
            adjustment_rows(self.family, &self.rows, leverages)
        else:
            family_rows(self.family, &self.rows, order >= EXPECTED)
            add_eta_free_terms(self.family, &self.rows)
        for a in range(self.family.predictors if self.outer else 0):
            for b in range(a + 1):
                square = self.rows.d2 + pair(a, b) * s
                fill(square, self.rows.n, 0.0)
                add_product(square, -1.0, self.rows.d1 + a * s, self.rows.d1 + b * s, self.rows.n)

    cdef void add_part(
        self, Py_ssize_t part, const double* params, int order, double* out
    ) noexcept nogil:
        cdef Py_ssize_t row = self.part_rows[part], count, e, i, k, passes = self.passes(order)
        cdef (const double*) column, slope
        while row < self.part_rows[part + 1]:
            count = min(BLOCK * LANES, self.part_rows[part + 1] - row)
            for k in range(passes):
                self.supposed = k if passes > 1 else -1
                self.load_block(row, count, params)
                if order == ADJUSTMENT:
                    self.find_leverages(params + self.size, self.size, NULL)
                self.differentiate(order)
                self.add_rows(order, out)
            self.supposed = -1
            if self.scores:
                for e in range(self.size):
                    column = <double*>self.x[e]
                    slope = <double*>(self.rows.d1 + self.source.predictor[e] * self.capacity)
                    for i in range(count):
                        self.scores[(row + i) * self.size + e] = column[i] * slope[i]
            row += count

    def predictors(self, params, result=None):
        """The predictors, by rows. With `starts`, params has a row for each fit."""
        cdef Py_ssize_t rows = self.source.rows, row = self.part_rows[0], end, count, k, s
        if result is None:
            result = np.empty((self.family.predictors, rows))
        cdef double* out = floats(result, self.family.predictors * rows)
        cdef const double* point = floats(params, self.segments * self.size)
        if row > 0 or self.part_rows[self.segment_parts[self.segments]] < rows:
            result.fill(NAN)  # for the rows of no fit
        with nogil:
            for s in range(self.segments):
                end = self.part_rows[self.segment_parts[s + 1]]
                self.take_params(point + s * self.size)
                while row < end:
                    count = min(BLOCK * LANES, end - row)
                    self.load_block(row, count, point + s * self.size)
                    for k in range(self.family.predictors):
                        copy(out + k * rows + row, self.rows.eta + k * self.capacity, count)
                    row += count
        return result

    def products(self, d1, d2=None):
        """The gradient and information that these derivatives in the predictors imply."""
        cdef Py_ssize_t rows = self.source.rows, row = 0, count, k, predictors = self.family.predictors
        cdef const double* slope = floats(d1, predictors * rows)
        cdef const double* curvature = floats(d2, pair(predictors, 0) * rows) if d2 is not None else NULL
        cdef int order = GRADIENT if d2 is None else OBSERVED
        result = np.zeros(result_size(self.size))
        cdef double* out = floats(result, result_size(self.size))
        with nogil:
            clear(self.partial, result_size(self.size))
            fill(self.rows.value, self.capacity, 0.0)
            while row < rows:
                count = min(BLOCK * LANES, rows - row)
                self.load_block(row, count, out)
                for k in range(predictors):
                    pad(self.rows.d1 + k * self.capacity, slope + k * rows + row, count, 0.0)
                for k in range(pair(predictors, 0) if curvature else 0):
                    pad(self.rows.d2 + k * self.capacity, curvature + k * rows + row, count, 0.0)
                self.add_rows(order, self.partial)
                row += count
            self.merge(self.partial, order, out)
        return split_result(result, self.size)[1:]
