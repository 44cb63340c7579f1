# The families and links on whole arrays, for what Python works out itself.

def family_derivatives(family, y, weights, eta, int order=OBSERVED, bint third=False, result=None):
    """Each row's log-likelihood and derivatives, from eta of slots by rows.

    Returns value, d1, d2 (by pairs of slots, as a lower triangle) and, with `third`, d3: all
    views of `result`, which a later call may be given to use again.
    """
    cdef Family f = read_family(family)
    cdef Py_ssize_t n = len(y), s = BLOCK + 1, row = 0, count, k, slots = f.slots
    cdef Py_ssize_t outputs = 1 + slots + pair(slots, 0) + third * third_count(&f)
    cdef const double* response = floats(y, n)
    cdef const double* predictor = floats(eta, slots * n)
    cdef const double* w = NULL
    if weights is not None:
        w = floats(weights, n)
    if result is None:
        result = np.empty((outputs, n))
    cdef double* out = floats(result, outputs * n)
    cdef Arena arena = Arena()
    cdef vec* v = arena.vectors(s * (2 + slots + outputs))
    cdef vec* value = v + (2 + slots) * s
    cdef Rows r = rows_in(v + 2 * s, s, slots, third)
    r.y, r.w = v, v + s
    with nogil:
        fill(r.w, s, 1.0)
        while row < n:
            count = min(BLOCK * LANES, n - row)
            r.n = (count + LANES - 1) // LANES
            pad(r.y, response + row, count, 1.0)
            if w:
                pad(r.w, w + row, count, 1.0)
            for k in range(slots):
                pad(r.eta + k * s, predictor + k * n + row, count, 0.5)
            family_rows(&f, &r, order == EXPECTED)
            add_eta_free_terms(&f, &r)
            for k in range(outputs):
                copy(out + k * n + row, value + k * s, count)
            row += count
    k = 1 + slots + pair(slots, 0)
    return result[0], result[1 : 1 + slots], result[1 + slots : k], result[k:]


def inverse_link(link, eta):
    """The mean and its first two derivatives in eta, stacked along a new first axis."""
    eta = np.ascontiguousarray(eta, dtype=np.float64)
    cdef Py_ssize_t n = eta.size, i = 0, count
    cdef int code = LINKS.index(link)
    result = np.empty((3, *eta.shape))
    cdef const double* z = floats(eta, n)
    cdef double* out = floats(result, 3 * n)
    cdef vec argument
    cdef Jet mean
    with nogil:
        while i < n:
            count = min(LANES, n - i)
            pad(&argument, z + i, count, 0.5)
            # Infinite predictors, from separation, give their limits.
            mean = mean_of(code, vmin(splat(1e100), vmax(splat(-1e100), argument)))
            if code <= LOG:
                mean.v = where(less(mean.v, 1e-80), 0.0, where(less(1e130, mean.v), INFINITY, mean.v))
            mean.v = where(equal(argument, argument), mean.v, argument)
            copy(out + i, &mean.v, count)
            copy(out + n + i, &mean.d1, count)
            copy(out + 2 * n + i, &mean.d2, count)
            i += LANES
    return result


def log_factorial(y):
    """lgamma(y + 1) for y >= 0."""
    cdef Py_ssize_t n = len(y), i, k
    result = np.empty(n)
    cdef const double* values = floats(y, n)
    cdef double* out = floats(result, n)
    cdef double[64] table
    cdef Rising one = rising_from(1.0)
    cdef vec v
    with nogil:
        table[0] = 0.0
        for k in range(1, 64):
            table[k] = table[k - 1] + log(k)
        for i in range(n):
            if 0.0 <= values[i] < 64.0 and <Py_ssize_t>values[i] == values[i]:
                out[i] = table[<Py_ssize_t>values[i]]
            else:
                out[i] = NAN
        i = 0
        while i < n:
            k = min(LANES, n - i)
            pad(&v, out + i, k, 0.0)
            if not all_lanes(equal(v, v)):
                pad(&v, values + i, k, 0.0)
                v = log_rising(v, &one).v
                copy(out + i, &v, k)
            i += LANES
    return result


def describe(y):
    """The least value, the greatest, the sum, and whether all are whole numbers."""
    cdef Py_ssize_t n = len(y), i = 0
    cdef const double* values = floats(y, n)
    cdef vec v, low = values[0], high = values[0], total = 0.0, fraction = 0.0
    with nogil:
        while i < n:
            if i + LANES <= n:
                v = load(values + i)
            else:
                pad(&v, values + i, n - i, values[0])
            low, high, total = vmin(low, v), vmax(high, v), total + v
            v = vmin(vabs(v), 4503599627370496.0)
            fraction = vmax(fraction, vabs((v + 4503599627370496.0) - 4503599627370496.0 - v))
            i += LANES
    return (
        -lane_max(-low), lane_max(high), lane_sum(total) - (i - n) * values[0],
        lane_max(fraction) == 0.0,
    )


def group_sums(values, weights, order, starts):
    """Each group's weighted sum, least value and greatest, over its rows of positive weight."""
    cdef Py_ssize_t n = len(values), count = len(starts) - 1, g, i, row
    cdef const double* v = floats(values, n)
    cdef const Py_ssize_t* start = ints(starts, count + 1)
    cdef const double* w = NULL
    cdef const Py_ssize_t* rows = NULL
    if weights is not None:
        w = floats(weights, n)
    if order is not None:
        rows = ints(order, n)
    result = np.empty((3, count))
    cdef double* out = floats(result, 3 * count)
    cdef double total, low, high
    with nogil:
        for g in range(count):
            total, low, high = 0.0, INFINITY, -INFINITY
            for i in range(start[g], start[g + 1]):
                row = rows[i] if rows else i
                if w == NULL or w[row] > 0.0:
                    total += v[row] * w[row] if w else v[row]
                    low, high = min(low, v[row]), max(high, v[row])
            out[g], out[count + g], out[2 * count + g] = total, low, high
    return result


def fingerprint(x):
    """A checksum of the values and their order, the same in every build; None unless all are finite."""
    cdef Py_ssize_t n = len(x), i = 0, k
    cdef const double* values = floats(x, n)
    cdef lanebits[4] sums, running  # eight lanes of each, however wide a vector is
    cdef vec v, zero = 0.0
    cdef unsigned long long checksum = 0, word
    cdef double rest = 0.0
    with nogil:
        for k in range(4):
            sums[k] = running[k] = splat_bits(0)
        while i + 8 <= n:
            for k in range(8 // LANES):
                v = load(values + i + k * LANES)
                zero = zero + (v - v)
                # Whole numbers differ only in their high bits, which are folded down.
                sums[k] = sums[k] + (to_bits(v) ^ (to_bits(v) >> 32))
                running[k] = running[k] + sums[k]
            i += 8
        for k in range(8):
            checksum = 1099511628211ULL * checksum + (<unsigned long long*>running)[k]
        for k in range(i, n):
            rest += values[k] - values[k]
            memcpy(&word, values + k, 8)
            checksum = 1099511628211ULL * checksum + (word ^ (word >> 32))
    return checksum if lane_sum(zero) + rest == 0.0 else None
