# The negative binomial, and truncated, zero-inflated and hurdle counts. The shape is log(theta).

cdef struct Size:
    bint poisson
    vec theta, inverse


cdef inline Size size_at(const KernelFamily* f, const RowBlock* r, Py_ssize_t i) noexcept nogil:
    if not f.shaped:
        return Size(True, 0.0, 0.0)
    cdef vec theta = vexp(shape_at(f, r, i)) if f.varying else splat(exp(shape_of(f, r)))
    return Size(False, theta, 1.0 / theta)


cdef inline Jet2 count_row(vec y, vec eta, vec mu, Size given) noexcept nogil:
    """Poisson, or the negative binomial with t = log(theta)."""
    if given.poisson:
        return Jet2(y * eta - mu, y - mu, 0.0, -mu, 0.0, 0.0, -mu, 0.0)
    cdef vec theta = given.theta, ratio = mu * given.inverse
    cdef vec size = y + theta, q = 1.0 / (1.0 + ratio)
    # vexp stops at e^300. Without the rest of eta, a count would grow likelier as its mean ran away.
    cdef vec excess = vlog1p(ratio) + vmax(eta - 300.0, 0.0)
    cdef vec p = ratio * q
    cdef vec ee = -size * p * q
    return Jet2(
        y * eta - size * excess, (y - mu) * q, size * p - theta * excess,
        ee, -theta * p - ee, theta * (2.0 * p - excess) + ee,
        ee * (q - p), -theta * p * q - ee * (q - p),
    )


cdef inline Jet2 negbin_row(int link, vec y, vec eta, vec mu, Size size, bint expected) noexcept nogil:
    """mu is exp(eta), which only the log link reads."""
    cdef vec slope = 1.0, curvature = 0.0  # of log(mu) in eta
    cdef Jet mean
    if link != LOG:  # random effects need the log link, so no other has third derivatives
        mean = mean_of(link, eta)
        mu, eta, slope = mean.v, vlog(mean.v), mean.d1 / mean.v
        curvature = mean.d2 / mu - slope * slope
    cdef Jet2 row = count_row(y, eta, mu, size)
    if expected:
        row.ee, row.et, curvature = -mu * size.theta / (mu + size.theta), 0.0, 0.0
    if link != LOG:
        row.ee = row.ee * slope * slope + row.e * curvature
        row.e, row.et, row.eee, row.eet = row.e * slope, row.et * slope, NAN, NAN
    return row


cdef inline Jet2 truncated_row(vec y, vec eta, Size size) noexcept nogil:
    """A count, given that it is positive."""
    # Below -100 the terms would overflow. The value is linear in eta there, and is extended below.
    cdef vec inside = vmax(eta, -100.0), mu = vexp(inside)
    cdef Jet2 c = count_row(y, inside, mu, size), zero = count_row(0.0, inside, mu, size)
    cdef Jet2 p = chain2(log1mexp(zero.v), zero)
    return Jet2(
        c.v - p.v + (y - 1.0) * (eta - inside), c.e - p.e, c.t - p.t, c.ee - p.ee, c.et - p.et,
        c.tt - p.tt, c.eee - p.eee, c.eet - p.eet,
    )


cdef inline Jet2 two_part_row(
    const KernelFamily* f, RowBlock* r, Py_ssize_t i, Jet2 c, vec gate_decay, vec mix_decay, int likelihood
) noexcept nogil:
    """From the count part's row c, write the derivatives in the zero part's predictor; return the rest."""
    cdef Py_ssize_t s = r.stride
    cdef vec y = r.y[i], w = r.w[i], zeta = r.eta[s + i]
    cdef lanemask zero = equal(y, 0.0)
    cdef Jet2 row
    cdef Tails gate = logistic_tails(zeta, gate_decay)
    cdef vec positive = where(zero, 0.0, 1.0)
    cdef Jet own, mix
    if likelihood == APART:
        row, mix, own = c, Jet(0.0, 0.0, 0.0, 0.0), choose(zero, gate.lower, gate.upper)
    elif likelihood == INFLATED:
        # With F = logistic(zeta), a zero has likelihood F + (1 - F) exp(c) = (1 - F) (exp(zeta) + exp(c)).
        mix = logistic_tails(c.v - zeta, mix_decay).upper
        mix = choose(zero, Jet(zeta - mix.v, -mix.d1, -mix.d2, -mix.d3), Jet(c.v, 1.0, 0.0, 0.0))
        row = chain2(mix, c)
        own = Jet(gate.upper.v, gate.upper.d1 + (1.0 - mix.d1), gate.upper.d2 + mix.d2, 0.0)
    else:
        row = Jet2(
            positive * c.v, positive * c.e, positive * c.t, positive * c.ee, positive * c.et,
            positive * c.tt, positive * c.eee, positive * c.eet,
        )
        mix = Jet(0.0, 0.0, 0.0, 0.0)
        own = choose(zero, gate.upper, gate.lower)
    row.v = row.v + own.v
    r.d1[s + i] = w * own.d1
    r.d2[pair(1, 0) * s + i] = -w * mix.d2 * c.e
    r.d2[pair(1, 1) * s + i] = w * own.d2
    if f.shaped:
        r.d2[pair(2, 1) * s + i] = -w * mix.d2 * c.t
    if r.d3:
        r.d3[s + i] = -w * (mix.d3 * c.e * c.e + mix.d2 * c.ee)
    return row


cdef inline void negbin_rows(const KernelFamily* f, RowBlock r, int link, bint expected) noexcept nogil:
    cdef Size size = size_at(f, &r, 0)
    cdef Py_ssize_t i, first = 0
    cdef vec[STAGED] room
    cdef const vec* mu
    while first < r.n:
        mu = staged_means(&r, first, room)
        for i in range(first, min(first + STAGED, r.n)):
            if f.varying:
                size = size_at(f, &r, i)
            size.poisson = False  # which the compiler cannot know
            store_row(&r, i, r.w[i], negbin_row(link, r.y[i], r.eta[i], mu[i - first], size, expected), 1)
        first += STAGED


cdef void truncated_rows(const KernelFamily* f, RowBlock r) noexcept nogil:
    cdef Size size = size_at(f, &r, 0)
    cdef Py_ssize_t i
    for i in range(r.n):
        if f.varying:
            size = size_at(f, &r, i)
        store_row(&r, i, r.w[i], truncated_row(r.y[i], r.eta[i], size), f.shaped)


cdef inline void two_part_rows(const KernelFamily* f, RowBlock r, int likelihood) noexcept nogil:
    cdef Size size = size_at(f, &r, 0)
    cdef Py_ssize_t i, k, count, first = 0
    cdef const vec* zeta = r.eta + r.stride
    cdef vec[STAGED] mu, gate, mix
    cdef Jet2[STAGED] counts
    cdef Jet2 row
    while first < r.n:
        count = min(STAGED, r.n - first)
        for k in range(count):
            gate[k] = logistic_decay(zeta[first + k])
            mu[k] = splat(0.0) if likelihood == HURDLE else vexp(r.eta[first + k])
        for k in range(count):
            i = first + k
            if f.varying:
                size = size_at(f, &r, i)
            if likelihood == HURDLE:
                counts[k] = truncated_row(r.y[i], where(equal(r.y[i], 0.0), 0.0, r.eta[i]), size)
            else:
                counts[k] = count_row(r.y[i], r.eta[i], mu[k], size)
        for k in range(count):
            mix[k] = logistic_decay(counts[k].v - zeta[first + k]) if likelihood == INFLATED else splat(0.0)
        for k in range(count):
            row = two_part_row(f, &r, first + k, counts[k], gate[k], mix[k], likelihood)
            store_row(&r, first + k, r.w[first + k], row, 2 * f.shaped)
        first += STAGED


cdef inline void add_theta_terms(const KernelFamily* f, RowBlock r) noexcept nogil:
    cdef RisingTable own
    cdef RisingTable* table = r.table if r.table else &own
    cdef double theta = exp(shape_of(f, &r))
    cdef Py_ssize_t i, last = f.predictors - 1
    cdef bint varying = f.varying
    cdef Jet term
    if not r.table or table.rising.theta != theta:
        table.rising, table.filled = rising_from(theta), False
    for i in range(r.n):
        if not varying:
            term = tabled_log_rising(r.y[i], table)
        elif all_lanes(equal(r.y[i] * r.y[i], r.y[i])):  # 0 and 1, most of sparse counts, add nothing
            continue
        else:
            term = log_rising_by_row(r.y[i], shape_at(f, &r, i))
        add_term(&r, i, r.w[i], term, last)
