# Reading a family from Python, and the families and links on whole arrays.

# Plain dictionaries, because a look-up in an enum costs several times as much.
cdef dict LIKELIHOODS = {member.name: member.value for member in _Likelihood}
cdef dict LINKS = {member.name: member.value for member in _Link}
cdef dict VARIANCES = {member.name: member.value for member in _Variance} | {None: NO_VARIANCE}


cdef int code_of(dict codes, name) except? -1:
    code = codes.get(name)
    if code is None:
        raise ValueError(f"the kernels know {list(codes)}, but not {name!r}")
    return code


cdef KernelFamily read_family(family) except *:
    likelihood, link, variance, predictors, levels, shaped, *flags = family
    cdef KernelFamily f = KernelFamily(
        code_of(LIKELIHOODS, likelihood), code_of(LINKS, link), code_of(VARIANCES, variance),
        predictors, levels, shaped, len(flags) > 0 and flags[0], len(flags) > 1 and flags[1],
    )
    if not is_implemented(&f):
        raise ValueError(f"no kernel implements the family {family!r}")
    return f


cdef inline vec within(vec x, double limit) noexcept nogil:
    """Clip x, keeping NaN. Separation gives infinite predictors, whose limits are wanted."""
    return where(less(limit, x), limit, where(less(x, -limit), -limit, x))


def family_derivatives(family, y, weights, eta, int order=OBSERVED, bint third=False, result=None):
    """Each row's log-likelihood and derivatives, from eta of predictors by rows.

    Returns value, d1, d2 (by pairs of predictors, as a lower triangle) and, with `third`, d3: all
    views of `result`, which a later call may be given to use again.
    """
    cdef KernelFamily f = read_family(family)
    cdef Py_ssize_t n = len(y), s = BLOCK + 1, row = 0, count, k, predictors = f.predictors
    cdef Py_ssize_t outputs = 1 + predictors + pair(predictors, 0) + third * third_count(&f)
    cdef const double* response = floats(y, n)
    cdef const double* predictor = floats(eta, predictors * n)
    cdef const double* w = floats(weights, n) if weights is not None else NULL
    if result is None:
        result = np.empty((outputs, n))
    cdef double* out = floats(result, outputs * n)
    cdef Arena arena = Arena()
    cdef vec* v = arena.vectors(s * (2 + predictors + outputs))
    cdef vec* value = v + (2 + predictors) * s
    cdef RowBlock r = rows_in(v + 2 * s, s, predictors, third)
    r.y, r.w = v, v + s
    with nogil:
        fill(r.w, s, 1.0)
        while row < n:
            count = min(BLOCK * LANES, n - row)
            r.n = (count + LANES - 1) // LANES
            pad(r.y, response + row, count, 1.0)
            if w:
                pad(r.w, w + row, count, 1.0)
            for k in range(predictors):
                pad(r.eta + k * s, predictor + k * n + row, count, 0.5)
            family_rows(&f, &r, order == EXPECTED)
            add_eta_free_terms(&f, &r)
            for k in range(outputs):
                copy(out + k * n + row, value + k * s, count)
            row += count
    k = 1 + predictors + pair(predictors, 0)
    return result[0], result[1 : 1 + predictors], result[1 + predictors : k], result[k:]


def inverse_link(link, eta):
    """The mean and its first two derivatives in eta, stacked along a new first axis."""
    eta = np.ascontiguousarray(eta, dtype=np.float64)
    cdef Py_ssize_t n = eta.size, i = 0
    cdef int code = code_of(LINKS, link)
    result = np.empty((3, *eta.shape))
    cdef const double* z = floats(eta, n)
    cdef double* out = floats(result, 3 * n)
    cdef vec argument
    cdef Jet mean
    with nogil:
        while i < n:
            argument = within(load_some(z + i, n - i), 1e100)
            mean = mean_of(code, argument)
            if is_unbounded(code):
                mean.v = where(less(mean.v, 1e-80), 0.0, where(less(1e130, mean.v), INFINITY, mean.v))
            store_some(out + i, where(equal(argument, argument), mean.v, argument), n - i)
            store_some(out + n + i, mean.d1, n - i)
            store_some(out + 2 * n + i, mean.d2, n - i)
            i += LANES
    return result


def level_chances(family, eta, thresholds=None):
    """The probability of each level, as levels by rows. A NaN makes its whole row NaN.

    A multinomial has eta of levels - 1 by rows, and its base level comes first. An ordinal has one
    row of eta, and thresholds of levels - 1 by rows or by 1; between crossed ones the result is 0.
    """
    cdef KernelFamily f = read_family(family)
    if f.likelihood != (MULTINOMIAL if thresholds is None else ORDINAL):
        raise ValueError("level_chances needs a multinomial family, or an ordinal one with thresholds")
    eta = contiguous(eta)
    cdef Py_ssize_t n = eta.shape[1], i = 0, k, width = 0, levels = f.levels
    cdef Py_ssize_t etas = levels - 1 if thresholds is None else 1
    cdef const double* z = floats(eta, etas * n)
    cdef const double* cuts = NULL
    if thresholds is not None:
        thresholds = contiguous(thresholds)
        width = 1 if thresholds.shape[1] == 1 else n
        cuts = floats(thresholds, (levels - 1) * width)
    result = np.empty((levels, n))
    cdef double* out = floats(result, levels * n)
    cdef Arena arena = Arena()
    cdef vec* given = arena.vectors(2 * levels)
    cdef vec* p = given + levels
    cdef vec zero  # or NaN, if any input is
    with nogil:
        while i < n:
            for k in range(etas):
                given[k] = within(load_some(z + k * n + i, n - i), 1e100)
            if f.likelihood == MULTINOMIAL:
                softmax(given, etas, 1, 1, p + 1, p, NULL)
            elif f.likelihood == ORDINAL:
                for k in range(levels - 1):  # an infinite threshold outweighs an infinite eta
                    given[k + 1] = within(
                        splat(cuts[k]) if width == 1 else load_some(cuts + k * n + i, n - i), 2e100
                    )
                ordinal_chances(f.link, given, levels, p)
            zero = 0.0 * total(given, levels if cuts else etas)
            for k in range(levels):
                store_some(out + k * n + i, where(less(1e-80, p[k]), p[k], 0.0) + zero, n - i)
            i += LANES
    return result


def log_factorial(y):
    """lgamma(y + 1) for y >= 0."""
    cdef Py_ssize_t n = len(y), i = 0
    result = spacious(n)
    cdef const double* values = floats(y, n)
    cdef double* out = floats(result, n)
    cdef RisingTable table
    table.rising, table.filled = rising_from(1.0), False
    with nogil:
        while i < n:
            store_some(out + i, tabled_log_rising(load_some(values + i, n - i), &table).v, n - i)
            i += LANES
    return result


def log_factorial_totals(y, weights, starts=None):
    """Their weighted sum, or each fit's, without an array by row, whose pages would cost more than it."""
    cdef Py_ssize_t n = len(y), fits = 1 if starts is None else len(starts) - 1, s, i, end, _vector
    cdef Py_ssize_t[2] whole = [0, n]
    cdef const Py_ssize_t* start = &whole[0] if starts is None else ints(starts, fits + 1)
    cdef const double* values = floats(y, n)
    cdef const double* w = floats(weights, n) if weights is not None else NULL
    result = np.empty(fits)
    cdef double* out = floats(result, fits)
    cdef vec counts, weight, run
    cdef RisingTable table
    table.rising, table.filled = rising_from(1.0), False
    with nogil:
        for s in range(fits):
            i, end, out[s] = max(start[s], 0), min(start[s + 1], n), 0.0
            while i < end:
                run = 0.0  # short runs keep the rounding small
                for _vector in range(min(256, (end - i + LANES - 1) // LANES)):
                    if i + LANES <= end:
                        counts, weight = load(values + i), load(w + i) if w else splat(1.0)
                    else:
                        counts = padded(values + i, end - i, 0.0)
                        weight = padded(w + i, end - i, 0.0) if w else splat(1.0)
                    run, i = run + weight * tabled_log_rising(counts, &table).v, i + LANES
                out[s] += lane_sum(run)
    return result if starts is not None else out[0]
