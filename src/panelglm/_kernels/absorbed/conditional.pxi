# The conditional logit of short groups, in place of the family's own derivatives in a sweep.
#
# Each row's chance given its group's total comes from a forward and a backward recursion over the
# totals so far. The curvatures are Hajek's approximation, scaled to the variances' right sum, so the
# steps converge quickly but the information is only a guide.

cdef inline Py_ssize_t conditional_scratch(Py_ssize_t longest) noexcept nogil:
    return (longest + 2) * (longest + 7)


cdef void condition_lanes(
    RowBlock r, const Py_ssize_t* first, const Py_ssize_t* size, vec* scratch
) noexcept nogil:
    """For a group in each lane. Its rows of positive weight all have the same."""
    cdef Py_ssize_t t, j, lane, n = 0, most
    cdef Py_ssize_t[8] at
    cdef double[8] sizes
    for lane in range(LANES):
        n, sizes[lane] = max(n, size[lane]), size[lane]
    cdef vec* p = scratch
    cdef vec* q = p + n
    cdef vec* y = q + n
    cdef vec* live = y + n
    cdef vec* after = live + n  # the chance that the later rows bring each total so far to k
    cdef vec* before = after + n + 2  # by row, the chance of each total of the earlier ones
    cdef vec k = 0.0, weight = 0.0, low = INFINITY, high = -INFINITY, w, odds, large, observed = 1.0
    for t in range(n):
        for lane in range(LANES):
            at[lane] = first[lane] + min(t, size[lane] - 1)
        w = where(less(t, load(sizes)), gather(<double*>r.w, at), 0.0)
        live[t], weight = where(less(0.0, w), 1.0, 0.0), vmax(weight, w)
        p[t], y[t] = gather(<double*>r.eta, at), live[t] * gather(<double*>r.y, at)
        low = where(less(0.0, y[t]), vmin(low, p[t]), low)
        high = where(less(y[t], live[t]), vmax(high, p[t]), high)
        k = k + y[t]
    # The intercept cancels. This one keeps the observed outcomes likely, so that nothing underflows.
    w = where(less(vabs(low + high), INFINITY), 0.5 * (low + high), 0.0)
    most = <Py_ssize_t>lane_max(k)
    before[0] = 1.0
    cdef vec* row = before
    cdef lanemask likely
    for t in range(n):
        likely, odds = less(w, p[t]), vexp(-vmin(vabs(p[t] - w), 200.0))
        large = 1.0 / (1.0 + odds)
        p[t] = where(less(0.0, live[t]), where(likely, large, odds * large), 0.0)
        q[t] = where(less(0.0, live[t]), where(likely, odds * large, large), 1.0)
        observed = observed * where(less(0.0, y[t]), p[t], q[t])
    cdef vec yes, no, lower, own
    for t in range(n):
        yes, no, lower = p[t], q[t], 0.0
        for j in range(min(t, most) + 1):
            own = row[j]
            row[most + 1 + j], lower = no * own + yes * lower, own
        if t < most:
            row[most + 2 + t] = yes * lower
        row += most + 1
    cdef vec success, failure, chance = 0.0, spread = 1e-150, squares = 0.0
    for j in range(most + 2):
        after[j] = where(equal(k, j), 1.0, 0.0)
    for j in range(most + 1):
        chance = chance + after[j] * row[j]
    large = 1.0 / chance
    for t in range(n - 1, -1, -1):
        row, success, failure, lower = row - (most + 1), 0.0, 0.0, after[0]
        yes, no = p[t], q[t]
        for j in range(min(t, most) + 1):
            own = after[j + 1]
            success, failure = success + row[j] * own, failure + row[j] * lower
            after[j], lower = no * lower + yes * own, own
        success, failure = success * p[t] * large, failure * q[t] * large
        p[t], q[t] = weight * where(less(0.0, y[t]), failure, -success), success * failure
        spread, squares = spread + q[t], squares + q[t] * q[t]
    scale_by(q, -weight / (1.0 - vmin(squares / (spread * spread), 0.5)), n)
    w = weight * vlog(observed * large) / vmax(total(live, n), 1.0)
    for lane in range(LANES):
        for t in range(size[lane]):
            j = first[lane] + t
            (<double*>r.d1)[j], (<double*>r.d2)[j] = (<double*>(p + t))[lane], (<double*>(q + t))[lane]
            (<double*>r.value)[j] = (<double*>&w)[lane]


cdef void condition_groups(
    RowBlock r, const Py_ssize_t* start, Py_ssize_t groups, vec* scratch
) noexcept nogil:
    """The block's rows are those of these groups. Each row gets a share of its group's value."""
    cdef Py_ssize_t g = 0, lane, own
    cdef Py_ssize_t[8] first, size
    while g < groups:
        for lane in range(LANES):
            own = min(g + lane, groups - 1)
            first[lane], size[lane] = start[own] - start[0], start[own + 1] - start[own]
        condition_lanes(r, first, size, scratch)
        g += LANES


def conditional_rows(y, weights, eta, starts):
    """For rows sorted by group: each one's share of the value, its slope and its curvature."""
    cdef Py_ssize_t n = len(y), groups = len(starts) - 1
    cdef const Py_ssize_t* start = ints(starts, groups + 1)
    sizes, result = np.diff(starts), np.empty((3, n))
    if start[0] != 0 or start[groups] != n or sizes.min() < 1:
        raise IndexError("the groups must share the rows out")
    cdef double* out = floats(result, 3 * n)
    cdef RowBlock r
    r.y, r.w, r.eta = <vec*>floats(y, n), <vec*>floats(weights, n), <vec*>floats(eta, n)
    r.value, r.d1, r.d2 = <vec*>out, <vec*>(out + n), <vec*>(out + 2 * n)
    cdef Arena arena = Arena()
    cdef vec* scratch = arena.vectors(conditional_scratch(sizes.max()))
    with nogil:
        condition_groups(r, start, groups, scratch)
    return result


def shares_elsewhere(values, codes, Py_ssize_t count, order, starts, bint of_whole=True):
    """By row, its group's values in other levels than the row's own: as a share, or their sum."""
    cdef Py_ssize_t n = len(values), groups = len(starts) - 1, g, i, row
    cdef const double* v = floats(values, n)
    cdef const Py_ssize_t* code = ints(codes, n)
    cdef const Py_ssize_t* start = ints(starts, groups + 1)
    cdef const Py_ssize_t* rows = ints(order, n) if order is not None else NULL
    sums, result = np.zeros(count), np.empty(n)
    cdef double* in_level = floats(sums, count)
    cdef double* out = floats(result, n)
    cdef double whole, scale
    with nogil:
        for g in range(groups):
            whole = 0.0
            for i in range(start[g], start[g + 1]):
                row = rows[i] if rows else i
                if rows and i + AHEAD < n:
                    prefetch(v + rows[i + AHEAD])
                    prefetch(<const double*>code + rows[i + AHEAD])
                whole += v[row]
                in_level[code[row]] += v[row]
            scale = 1.0 / max(whole, 1e-300) if of_whole else 1.0
            for i in range(start[g], start[g + 1]):
                row = rows[i] if rows else i
                out[row] = (whole - in_level[code[row]]) * scale
            for i in range(start[g], start[g + 1]):
                in_level[code[rows[i] if rows else i]] = 0.0
    return result
