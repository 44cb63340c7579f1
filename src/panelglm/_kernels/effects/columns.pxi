# Single passes over the caller's columns, made before a model is built.

cdef enum:
    SAMPLE = 48  # at least about this many rows, and under twice as many, give a column's scale
    AHEAD = 64  # rows, when they are read out of order
    CLASS_RUN = 32  # vectors


cdef double sampled_spread(const double* x, Py_ssize_t n, bint centred, double* centre) noexcept nogil:
    """Set the centre, and return the farthest that a sample of the values is from it. NaN is skipped."""
    cdef Py_ssize_t i, step = (n // SAMPLE) | 1, taken = 0
    cdef double[2 * SAMPLE] sample
    cdef double below = -INFINITY, spread = 0.0
    for i in range((n + step - 1) // step):
        sample[taken] = x[i * step]
        taken += sample[taken] == sample[taken]
    # The median is not dragged off by an outlier, and leaves a dummy's zeros as they are.
    nth_element(&sample[0], &sample[taken // 2], &sample[0] + taken)
    for i in range((taken + 1) // 2):
        below = max(below, sample[i])
    centre[0] = 0.5 * below + 0.5 * sample[taken // 2] if centred and taken else 0.0
    for i in range(taken):
        spread = max(spread, fabs(sample[i] - centre[0]))
    return spread


def standardise(columns, bint centred):
    """A centre and a reciprocal scale for each column, from a sample of its rows.

    Any centre near the data and any scale near their spread serve, which saves a pass over them.
    """
    cdef Py_ssize_t count = len(columns), n, j, i
    centres, scales = np.empty(count), np.empty(count)
    cdef double* centre = floats(centres, count)
    cdef double* scale = floats(scales, count)
    cdef const double* x
    cdef double spread
    for j in range(count):
        n = len(columns[j])
        x = floats(columns[j], n)
        spread = sampled_spread(x, n, centred, centre + j)
        if spread <= 1e-13 * fabs(centre[j]):
            for i in range(n):
                spread = max(spread, fabs(x[i] - centre[j]))
        # A column that is constant but for rounding becomes zero, and so is seen to be aliased.
        scale[j] = 2.0 / spread if spread > 1e-13 * fabs(centre[j]) + 1e-300 else 0.0
    return centres, scales


def unscaling(centre, scale, bint intercept):
    """The matrix that takes coefficients back to the columns as given, or one for each fit."""
    centre, scale = contiguous(centre), contiguous(scale)
    cdef Py_ssize_t s, j, fits = stack_size(centre, 1), count = extent(centre, 1), n = count + intercept
    cdef const double* shift = floats(centre, fits * count)
    cdef const double* factor = floats(scale, fits * count)
    result = np.zeros((fits, n, n)) if centre.ndim == 2 else np.zeros((n, n))
    cdef double* out = floats(result, fits * n * n)
    for s in range(fits):
        for j in range(count):
            out[s * n * n + (j + intercept) * (n + 1)] = factor[s * count + j]
            if intercept:
                out[s * n * n + j + 1] = -shift[s * count + j] * factor[s * count + j]
        if intercept:
            out[s * n * n] = 1.0
    return result


cdef inline vec padded(const double* data, Py_ssize_t count, double padding) noexcept nogil:
    """Lane by lane, since a call in a loop would push its sums out of the registers."""
    cdef double[8] lanes
    cdef Py_ssize_t k
    for k in range(LANES):
        lanes[k] = data[k] if k < count else padding
    return load(lanes)


def describe(y):
    """The least value, the greatest, the sum, and whether all are whole numbers."""
    cdef Py_ssize_t n = len(y), i = 0
    cdef const double* values = floats(y, n)
    cdef vec v, low = values[0], high = values[0], total = 0.0, fraction = 0.0
    with nogil:
        while i < n:
            v = load(values + i) if i + LANES <= n else padded(values + i, n - i, values[0])
            low, high, total = vmin(low, v), vmax(high, v), total + v
            v = vmin(vabs(v), 4503599627370496.0)
            fraction = vmax(fraction, vabs((v + 4503599627370496.0) - 4503599627370496.0 - v))
            i += LANES
    return (
        -lane_max(-low), lane_max(high), lane_sum(total) - (i - n) * values[0],
        lane_max(fraction) == 0.0,
    )


cdef inline void add_few_classes(
    const double* code, const double* w, Py_ssize_t count, double* out
) noexcept nogil:
    """A run of rows, class by class: sums in memory would wait on each other."""
    cdef Py_ssize_t i, k
    cdef vec own, weight, low, high, sums
    for k in range(count):
        sums, low, high = 0.0, k if k else -INFINITY, k + 1.0 if k + 1 < count else INFINITY
        for i in range(CLASS_RUN):
            own, weight = load(code + i * LANES), load(w + i * LANES) if w else splat(1.0)
            sums = sums + where(both(negate(less(own, low)), less(own, high)), weight, 0.0)
        out[k] += lane_sum(sums)


def class_totals(y, weights, Py_ssize_t count, starts=None):
    """The weight of each class, or of each fit's. The last class takes all the codes above it."""
    cdef Py_ssize_t n = len(y), fits = 1 if starts is None else len(starts) - 1, s, i, first, end
    cdef Py_ssize_t[2] whole = [0, n]
    cdef const Py_ssize_t* start = &whole[0] if starts is None else ints(starts, fits + 1)
    cdef const double* code = floats(y, n)
    cdef const double* w = floats(weights, n) if weights is not None else NULL
    result = np.zeros(count) if starts is None else np.zeros((fits, count))
    cdef double* out = floats(result, fits * count)
    with nogil:
        for s in range(fits if count else 0):
            first, end = max(start[s], 0), min(start[s + 1], n)
            while count <= LANES and first + CLASS_RUN * LANES <= end:
                add_few_classes(code + first, w + first if w else NULL, count, out + s * count)
                first += CLASS_RUN * LANES
            for i in range(first, end):
                out[s * count + max(min(<Py_ssize_t>code[i], count - 1), 0)] += w[i] if w else 1.0
    return result


def long_tails(ordered):
    """For sorted samples that may end in NaN, as columns by fits by rows: their upper and lower tails.

    The result is columns, by those two, by three numbers, by fits. The numbers are the crowded edge
    opposite the tail, the way from it to the middle of the rest, and the tail's length in such ways.
    """
    cdef Py_ssize_t columns = len(ordered), fits = ordered.shape[1], rows = ordered.shape[2]
    cdef Py_ssize_t j, s, side, n, within, step
    cdef const double* values = floats(ordered, columns * fits * rows)
    cdef const double* x
    result = np.zeros((columns, 2, 3, fits))
    cdef double* tails = floats(result, columns * 6 * fits)
    cdef double* out
    cdef double middle
    for j in range(columns):
        for s in range(fits):
            x, n, step = values + (j * fits + s) * rows, rows, 1
            while n and not isfinite(x[n - 1]):
                n -= 1
            for side in range(2 if n else 0):
                out, within = tails + (2 * j + side) * 3 * fits + s, n // 10
                out[0] = x[within * step]
                while within < n and x[within * step] == out[0]:
                    within += 1
                middle = x[min(within + (n - within) * 4 // 9, n - 1) * step]
                out[fits] = middle - out[0] if within < n else step
                out[2 * fits] = (x[min(within + (n - within) * 99 // 100, n - 1) * step] - middle) / out[fits]
                x, step = x + n - 1, -1
    return result


def taken(values, places):
    """values[places], quicker for a large vector of eight-byte numbers."""
    cdef cnp.ndarray given = cnp.PyArray_GETCONTIGUOUS(values)
    if given.ndim != 1 or cnp.PyArray_ITEMSIZE(given) != 8 or given.dtype.kind not in "fiu":
        return given[places]
    cdef Py_ssize_t i, n = len(places)
    cdef size_t size = len(given)
    cdef const Py_ssize_t* place = ints(places, n)
    cdef cnp.ndarray result = spacious(n, given.dtype)
    cdef const long long* value = <long long*>cnp.PyArray_DATA(given)
    cdef long long* out = <long long*>cnp.PyArray_DATA(result)
    with nogil:
        for i in range(n):
            if <size_t>place[i] >= size:
                raise IndexError("a place is out of range")
            prefetch(<const double*>value + place[min(i + AHEAD, n - 1)])
            out[i] = value[place[i]]
    return result


def group_sums(values, weights, order, starts):
    """Each group's weighted sum, least value and greatest, over its rows of positive weight."""
    cdef Py_ssize_t n = len(values), count = len(starts) - 1, g, i, row
    cdef const double* v = floats(values, n)
    cdef const Py_ssize_t* start = ints(starts, count + 1)
    cdef const double* w = floats(weights, n) if weights is not None else NULL
    cdef const Py_ssize_t* rows = ints(order, n) if order is not None else NULL
    result = np.empty((3, count))
    cdef double* out = floats(result, 3 * count)
    cdef double total, low, high
    with nogil:
        for g in range(count):
            total, low, high = 0.0, INFINITY, -INFINITY
            for i in range(start[g], start[g + 1]):
                row = rows[i] if rows else i
                if rows and i + AHEAD < n:
                    prefetch(v + rows[i + AHEAD])
                    prefetch((w if w else v) + rows[i + AHEAD])
                if w == NULL or w[row] > 0.0:
                    total += v[row] * w[row] if w else v[row]
                    low, high = min(low, v[row]), max(high, v[row])
            out[g], out[count + g], out[2 * count + g] = total, low, high
    return result


cdef inline bint add_words(
    const double* data, Py_ssize_t lines, lanebits* sums, lanebits* running
) noexcept nogil:
    """Eight sums of every eighth word, and the sums of those. Returns whether all are finite, as doubles."""
    cdef Py_ssize_t i, k
    cdef vec v
    cdef lanebits zero = splat_bits(0)
    for k in range(8 // LANES):
        sums[k] = running[k] = zero
    for i in range(lines):
        prefetch(data + 8 * i + 1024)
        for k in range(8 // LANES):
            v = load(data + 8 * i + k * LANES)
            zero = zero | to_bits(v - v)
            # Whole numbers differ only in their high bits, which are folded down.
            sums[k] = sums[k] + (to_bits(v) ^ (to_bits(v) >> 32))
            running[k] = running[k] + sums[k]
    return all_lanes(equal(from_bits(zero), 0.0))


def checksum(array):
    """Of the bytes of any array of numbers, and their order."""
    cdef cnp.ndarray held = cnp.PyArray_GETCONTIGUOUS(array)
    cdef const char* data = <const char*>cnp.PyArray_DATA(held)
    cdef Py_ssize_t i, k, size = cnp.PyArray_NBYTES(held)
    cdef lanebits[8] sums, running
    cdef unsigned long long result = size
    with nogil:
        add_words(<const double*>data, size // 64, sums, running)
        for k in range(8):
            result = 1099511628211ULL * result + (<unsigned long long*>running)[k]
            result = 1099511628211ULL * result + (<unsigned long long*>sums)[k]
        for i in range(size - size % 64, size):
            result = 1099511628211ULL * result + <unsigned char>data[i]
    return result


def fingerprint(x):
    """A checksum of the values and their order, the same in every build; None unless all are finite."""
    cdef Py_ssize_t k, n = len(x)
    cdef const double* values = floats(x, n)
    cdef lanebits[8] sums, running
    cdef unsigned long long checksum = 0, word
    cdef bint finite
    with nogil:
        finite = add_words(values, n // 8, sums, running)
        for k in range(8):
            checksum = 1099511628211ULL * checksum + (<unsigned long long*>running)[k]
        for k in range(n - n % 8, n):
            finite = finite and isfinite(values[k])
            memcpy(&word, values + k, 8)
            checksum = 1099511628211ULL * checksum + (word ^ (word >> 32))
    return checksum if finite else None
