# Sums of the units' scores, for sandwiches. The scores are units by parameters, in either order.

cdef inline void add_some(double* out, vec v, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    if count >= LANES:
        store(out, load(out) + v)
        return
    for k in range(LANES - 1):
        if k < count:
            out[k] += (<double*>&v)[k]


def sum_by_code(const double[:, :] scores, codes, Py_ssize_t count):
    """Over the rows that have each code."""
    cdef Py_ssize_t i, j, n = scores.shape[0], size = scores.shape[1]
    cdef const Py_ssize_t* code = ints(codes, n)
    result = np.zeros((count, size))
    cdef double* out = floats(result, count * size)
    with nogil:
        for i in range(n):
            if not 0 <= code[i] < count:
                raise IndexError("a group code is out of range")
            for j in range(size):
                out[code[i] * size + j] += scores[i, j]
    return result


def products_by_run(left, right, starts):
    """left' right over each run of rows, which must be symmetric."""
    if left.shape != right.shape or starts.min() < 0 or starts.max() > len(left):
        raise IndexError("the runs must lie within two arrays of one shape")
    left, right = contiguous(left), contiguous(right)
    cdef Py_ssize_t s, i, a, b, k, runs = len(starts) - 1, size = left.shape[1], cells = left.size
    cdef const Py_ssize_t* start = ints(starts, runs + 1)
    cdef const double* u = floats(left, cells)
    cdef const double* v = floats(right, cells)
    result = np.zeros((runs, size, size))
    cdef double* out = floats(result, runs * size * size)
    cdef vec[4] product
    cdef vec row
    cdef Py_ssize_t[4] place
    with nogil:
        for s in range(runs):
            for a in range(0, size, 4):  # four sums take no longer than one
                for b in range(min(a + 3, size - 1) // LANES + 1):
                    b *= LANES
                    for k in range(4):
                        product[k], place[k] = 0.0, min(a + k, size - 1)
                    for i in range(start[s], start[s + 1]):
                        i *= size
                        row = load_some(v + i + b, min(cells - i - b, LANES))
                        for k in range(4):
                            product[k] = product[k] + u[i + place[k]] * row
                    for k in range(4):
                        if a + k < size:
                            add_some(out + (a + k) * size + b, product[k], size - b)
            mirror(out, size)
            out += size * size
    return result


cdef class ClusterScores(PooledSum):
    """`unit_scores` gives those of the clusters that the rows' `codes` number."""

    cdef const Py_ssize_t* code
    cdef vec* by_row  # the block's scores in as many params as there are lanes
    cdef readonly double squares  # of the rows' scores, where they are finite

    def __init__(self, Source source not None, starts, codes):
        PooledSum.__init__(self, source, starts)
        self.code = <Py_ssize_t*>self.hold(codes, cnp.NPY_INTP, source.rows)
        self.by_row = self.vectors(BLOCK * LANES)

    cdef void add_part(
        self, Py_ssize_t part, const double* params, int order, double* out
    ) noexcept nogil:
        cdef Py_ssize_t row = self.part_rows[part], count, runs, e, i
        cdef Py_ssize_t[BLOCK * 8 + 1] first  # of each run of a cluster's rows
        cdef const Py_ssize_t* code
        cdef vec sums
        while self.scores and row < self.part_rows[part + 1]:
            count, code = min(BLOCK * LANES, self.part_rows[part + 1] - row), self.code + row
            self.load_block(row, count, params)
            self.differentiate(GRADIENT)
            first[0], runs = 0, 1
            for i in range(1, count):
                first[runs] = i
                runs += code[i] != code[i - 1]
            first[runs], e = count, 0
            while e < self.size:
                self.turn_scores(e)
                for i in range(runs):
                    sums = total(self.by_row + first[i], first[i + 1] - first[i])
                    add_some(self.scores + code[first[i]] * self.size + e, sums, self.size - e)
                e += LANES
            row += count

    cdef inline void turn_scores(self, Py_ssize_t first) noexcept nogil:
        """Fill `by_row`, from that param on. Spare lanes repeat the last."""
        cdef Py_ssize_t e, i, k
        cdef const vec* x[8]
        cdef const vec* slope[8]
        cdef vec[8] v
        cdef vec squares = 0.0, own
        cdef vec* out = self.by_row
        for k in range(LANES):
            e = min(first + k, self.size - 1)
            x[k], slope[k] = self.x[e], self.rows.d1 + self.source.predictor[e] * self.capacity
        for i in range(self.rows.n):
            for k in range(LANES):
                v[k] = x[k][i] * slope[k][i]
            interleave(v, LANES, LANES)
            own = 0.0
            for k in range(LANES):
                out[i * LANES + k], own = v[k], own + v[k] * v[k]
            squares = squares + own
        own = where(less(squares, INFINITY), squares, 0.0)
        for k in range(min(LANES, self.size - first)):
            self.squares += (<double*>&own)[k]
