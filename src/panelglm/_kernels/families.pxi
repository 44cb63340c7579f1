# What one row says about its predictors: the log-likelihood and its derivatives.
#
# A family reads several predictors, called slots. Slot 0 is eta. A two-part family adds the zero
# part; an ordinal one the thresholds above and below the outcome; a multinomial has one for each
# level but the base. A shape parameter (log theta or log dispersion) is the last slot.
# Terms that hold no parameter are left to the caller.

cdef enum:
    GLM, COUNT, INFLATED, HURDLE, ORDINAL, MULTINOMIAL

cdef enum:
    CONSTANT, MU, MU_SQUARED, MU_CUBED, BERNOULLI

cdef enum:
    # How much an evaluation works out. EXPECTED swaps in expected curvature where there is one.
    GRADIENT = 1
    OBSERVED = 2
    EXPECTED = 3

KINDS = ("glm", "count", "inflated", "hurdle", "ordinal", "multinomial")
VARIANCES = ("constant", "mu", "mu^2", "mu^3", "mu(1-mu)")


cdef struct Family:
    int kind, link, variance, slots, levels
    bint shaped


cdef struct Rows:
    # n vectors of rows. Slot k of eta or d1 starts at k * stride; d2 goes by pair(a, b); d3 by
    # pair(a, b) * slots + k, for the slots a and b that can carry random effects.
    Py_ssize_t n, stride
    vec* y
    vec* w
    vec* eta
    vec* value
    vec* d1
    vec* d2
    vec* d3  # NULL where third derivatives are not wanted


cdef Family read_family(spec) except *:
    return Family(
        KINDS.index(spec.kind), LINKS.index(spec.link), VARIANCES.index(spec.variance),
        spec.slots, spec.levels, spec.shaped,
    )


cdef inline Py_ssize_t pair(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return a * (a + 1) // 2 + b if a >= b else b * (b + 1) // 2 + a


cdef inline Rows rows_in(vec* v, Py_ssize_t stride, Py_ssize_t slots, bint third) noexcept nogil:
    """Lay out eta and the results, one after another, from v."""
    cdef Rows r
    r.n, r.stride, r.eta = 0, stride, v
    r.y = NULL
    r.w = NULL
    r.d3 = NULL
    r.value = v + slots * stride
    r.d1 = r.value + stride
    r.d2 = r.d1 + slots * stride
    if third:
        r.d3 = r.d2 + pair(slots, 0) * stride
    return r


cdef inline Py_ssize_t third_count(const Family* f) noexcept nogil:
    return f.slots * (pair(f.slots, 0) if f.kind == MULTINOMIAL else 1)


cdef inline Jet quasi_likelihood(int variance, vec y, vec mu, vec* precision) noexcept nogil:
    """The integral of (y - mu) / V(mu), as a function of mu. Sets precision to 1 / V(mu)."""
    cdef vec e = y - mu, r, s, value
    if variance == CONSTANT:
        precision[0] = 1.0
        return Jet(-0.5 * e * e, e, -1.0, 0.0)
    r = if_positive(mu, 1.0 / mu)
    if variance == MU:
        precision[0] = r
        return Jet(y * vlog(mu) - mu, e * r, -y * r * r, 2.0 * y * r * r * r)
    if variance == MU_SQUARED:
        precision[0] = s = r * r
        value = vlog(where(less(0.0, y), y, 1.0) * r) - e * r
        return Jet(value, e * s, s * (1.0 - 2.0 * y * r), s * r * (6.0 * y * r - 2.0))
    if variance == MU_CUBED:
        precision[0] = s = r * r * r
        value = -0.5 * e * e * r * r / y
        return Jet(value, e * s, s * (2.0 - 3.0 * y * r), s * r * (12.0 * y * r - 6.0))
    s = 1.0 / (1.0 - mu)
    precision[0] = r * s
    return blend(
        y, Jet(vlog(mu), r, -r * r, 2.0 * r * r * r),
        1.0 - y, Jet(vlog(1.0 - mu), -s, -s * s, -2.0 * s * s * s),
    )


cdef inline Jet glm_row(int link, int variance, vec y, vec eta, bint expected) noexcept nogil:
    cdef Tails t
    cdef Jet row, mean
    cdef vec mu, precision
    if variance == BERNOULLI and link <= CAUCHIT:
        t = tails(link, eta)
        row = blend(y, t.lower, 1.0 - y, t.upper)
        if expected:
            row.d2 = t.lower.d1 * t.upper.d1
        return row
    if variance == MU and link == LOG:
        mu = vexp(eta)
        return Jet(y * eta - mu, y - mu, -mu, -mu)
    if variance == CONSTANT and link == IDENTITY:
        return quasi_likelihood(CONSTANT, y, eta, &precision)
    mean = mean_of(link, eta)
    row = chain(quasi_likelihood(variance, y, mean.v, &precision), mean)
    if expected:
        row.d2 = -mean.d1 * mean.d1 * precision
    return row


cdef inline Jet2 count_row(vec y, vec eta, vec mu, double theta) noexcept nogil:
    """Poisson if theta is 0; else the negative binomial, with t = log(theta)."""
    if theta == 0.0:
        return Jet2(y * eta - mu, y - mu, 0.0, -mu, 0.0, 0.0, -mu, 0.0)
    cdef vec ratio = mu * (1.0 / theta)
    cdef vec size = y + theta, excess = vlog1p(ratio), q = 1.0 / (1.0 + ratio)
    cdef vec p = ratio * q
    cdef vec ee = -size * p * q
    return Jet2(
        y * eta - size * excess, (y - mu) * q, size * p - theta * excess,
        ee, -theta * p - ee, theta * (2.0 * p - excess) + ee,
        ee * (q - p), -theta * p * q - ee * (q - p),
    )


cdef inline Jet2 negbin_row(int link, vec y, vec eta, double theta, bint expected) noexcept nogil:
    cdef vec mu, slope = 1.0, bend = 0.0  # of log(mu) in eta
    cdef Jet mean
    if link == LOG:
        mu = vexp(eta)
    else:  # for fixed effects only, so the third derivatives are not carried over
        mean = mean_of(link, eta)
        mu, eta, slope = mean.v, vlog(mean.v), mean.d1 / mean.v
        bend = mean.d2 / mu - slope * slope
    cdef Jet2 row = count_row(y, eta, mu, theta)
    if expected:
        row.ee, row.et, bend = -mu * theta / (mu + theta), 0.0, 0.0
    if link != LOG:
        row.e, row.ee, row.et = row.e * slope, row.ee * slope * slope + row.e * bend, row.et * slope
    return row


cdef inline Jet2 two_part_row(const Family* f, Rows* r, Py_ssize_t i, double theta) noexcept nogil:
    """Write the derivatives in the zero part's slot, and return the rest."""
    cdef Py_ssize_t s = r.stride
    cdef vec y = r.y[i], w = r.w[i], zeta = r.eta[s + i]
    cdef lanemask zero = equal(y, 0.0)
    # Below -100 a truncated count's log density is a straight line, and its terms would overflow.
    cdef vec eta = r.eta[i] if f.kind == INFLATED else where(zero, 0.0, vmax(r.eta[i], -100.0))
    cdef vec mu = vexp(eta)
    cdef Jet2 c = count_row(y, eta, mu, theta), row
    cdef Tails gate = logistic_tails(zeta)
    cdef vec positive = where(zero, 0.0, 1.0)
    cdef Jet own, mix
    if f.kind == INFLATED:
        # A zero has likelihood (1 - F) (exp(zeta) + exp(c)).
        mix = logistic_tails(c.v - zeta).upper
        mix = choose(zero, Jet(zeta - mix.v, -mix.d1, -mix.d2, -mix.d3), Jet(c.v, 1.0, 0.0, 0.0))
        row = chain2(mix, c)
        own = Jet(gate.upper.v, gate.upper.d1 + (1.0 - mix.d1), gate.upper.d2 + mix.d2, 0.0)
    else:
        row = count_row(0.0, eta, mu, theta)
        row = chain2(log1mexp(row.v), row)
        row = Jet2(
            positive * (c.v - row.v), positive * (c.e - row.e), positive * (c.t - row.t),
            positive * (c.ee - row.ee), positive * (c.et - row.et), positive * (c.tt - row.tt),
            positive * (c.eee - row.eee), positive * (c.eet - row.eet),
        )
        row.v = row.v + positive * (y - 1.0) * (r.eta[i] - eta)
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


cdef inline Jet2 ordinal_row(const Family* f, Rows* r, Py_ssize_t i) noexcept nogil:
    """log(F(upper - eta) - F(lower - eta)), from the nearer tail. t is the lower threshold.

    Writes the derivatives in the upper threshold, which follow because a common shift of eta and
    both thresholds changes nothing.
    """
    cdef Py_ssize_t s = r.stride
    cdef vec w = r.w[i], high = r.eta[s + i] - r.eta[i], low = r.eta[2 * s + i] - r.eta[i]
    cdef lanemask first = equal(r.y[i], 0.0), last = equal(r.y[i], f.levels - 1), flip
    cdef Tails above = tails(f.link, high), below = tails(f.link, low)
    cdef Jet nothing = Jet(0.0, 0.0, 0.0, 0.0), a, b, gap
    cdef Jet2 row
    if f.link == LOGIT:  # the logistic difference factors; its eta-free part comes separately
        a = choose(last, nothing, above.lower)
        b = choose(first, nothing, below.upper)
        row = Jet2(a.v + b.v, -a.d1 - b.d1, b.d1, a.d2 + b.d2, -b.d2, b.d2, -a.d3 - b.d3, b.d3)
    else:
        flip = either(last, both(negate(first), less(0.0, high + low)))
        a = choose(flip, below.upper, above.lower)
        b = choose(flip, above.upper, below.lower)
        gap = choose(either(first, last), nothing, log1mexp(b.v - a.v))
        above.lower = choose(flip, Jet(0.0, -a.d1, -a.d2, -a.d3), b)  # b - a, moved by `low` alone
        row = chain2(gap, Jet2(
            0.0, a.d1 - b.d1, above.lower.d1, b.d2 - a.d2, -above.lower.d2, above.lower.d2,
            a.d3 - b.d3, above.lower.d3,
        ))
        b = choose(flip, a, nothing)
        row = Jet2(
            row.v + a.v, row.e - a.d1, row.t + b.d1, row.ee + a.d2, row.et - b.d2, row.tt + b.d2,
            row.eee - a.d3, row.eet + b.d3,
        )
    r.d1[s + i] = -w * (row.e + row.t)
    r.d2[pair(1, 0) * s + i] = -w * (row.ee + row.et)
    r.d2[pair(1, 1) * s + i] = w * (row.ee + 2.0 * row.et + row.tt)
    r.d2[pair(2, 1) * s + i] = -w * (row.et + row.tt)
    if r.d3:
        r.d3[s + i] = -w * (row.eee + row.eet)
    return row


cdef inline void multinomial_row(const Family* f, Rows* r, Py_ssize_t i) noexcept nogil:
    cdef Py_ssize_t s = r.stride, a, b, k, at = i
    cdef vec top = 0.0, chosen = 0.0, w = r.w[i], total, inverse, share, bend
    cdef vec* p = r.d1 + i
    for a in range(f.slots):
        top = vmax(top, r.eta[a * s + i])
        chosen = where(equal(r.y[i], a + 1), r.eta[a * s + i], chosen)
    total = vexp(-top)
    for a in range(f.slots):
        p[a * s] = vexp(r.eta[a * s + i] - top)
        total = total + p[a * s]
    r.value[i] = w * (chosen - top - reduced_log(total, total - 1.0))
    inverse = 1.0 / total
    for a in range(f.slots):
        p[a * s] = p[a * s] * inverse
        share = w * p[a * s]
        for b in range(a):
            r.d2[at] = share * p[b * s]
            at += s
        r.d2[at] = share * p[a * s] - share
        at += s
    if r.d3:
        for a in range(f.slots):
            for b in range(a + 1):
                for k in range(f.slots):
                    bend = r.d2[pair(a, k) * s + i] * (<double>(a == b) - p[b * s])
                    r.d3[(pair(a, b) * f.slots + k) * s + i] = (
                        bend - p[a * s] * r.d2[pair(b, k) * s + i]
                    )
    for a in range(f.slots):
        p[a * s] = where(equal(r.y[i], a + 1), w, 0.0) - w * p[a * s]


cdef inline double shape_of(const Family* f, const Rows* r) noexcept nogil:
    """The shape parameter's logarithm, which all rows share."""
    return (<double*>(r.eta + (f.slots - 1) * r.stride))[0]


cdef inline void rows_of_kind(int kind, const Family* f, Rows r, bint expected) noexcept nogil:
    cdef Py_ssize_t i, s = r.stride, last = f.slots - 1
    cdef double shape = exp(shape_of(f, &r)) if f.shaped else 0.0
    cdef int link = f.link, variance = f.variance
    cdef vec w, mu
    cdef Jet one
    cdef Jet2 row
    for i in range(r.n):
        w = r.w[i]
        if kind == MULTINOMIAL:
            multinomial_row(f, &r, i)
            continue
        if kind == GLM:
            one = glm_row(link, variance, r.y[i], r.eta[i], expected)
            row = Jet2(one.v, one.d1, -one.v, one.d2, -one.d1, one.v, one.d3, -one.d2)
            if last:
                w = w * (1.0 / shape)
        elif kind == ORDINAL:
            row = ordinal_row(f, &r, i)
        elif kind == COUNT:
            row = negbin_row(link, r.y[i], r.eta[i], shape, expected)
        else:
            row = two_part_row(f, &r, i, shape)
        r.value[i] = w * row.v
        r.d1[i] = w * row.e
        r.d2[i] = w * row.ee
        if r.d3:
            r.d3[i] = w * row.eee
        if kind == ORDINAL or f.shaped:
            r.d1[last * s + i] = w * row.t
            r.d2[pair(last, 0) * s + i] = w * row.et
            r.d2[pair(last, last) * s + i] = w * row.tt
            if r.d3:
                r.d3[last * s + i] = w * row.eet


cdef void family_rows(const Family* f, Rows* r, bint expected) noexcept nogil:
    """Fill in the part of the log-likelihood that depends on eta."""
    # A constant first argument makes the compiler specialise the one loop for each kind.
    if f.kind == GLM:
        rows_of_kind(GLM, f, r[0], expected)
    elif f.kind == COUNT:
        rows_of_kind(COUNT, f, r[0], expected)
    elif f.kind == ORDINAL:
        rows_of_kind(ORDINAL, f, r[0], expected)
    elif f.kind == MULTINOMIAL:
        rows_of_kind(MULTINOMIAL, f, r[0], expected)
    else:
        rows_of_kind(INFLATED, f, r[0], expected)


cdef inline Jet dispersion_term(int variance, double log_dispersion) noexcept nogil:
    """The normalising term of a density with a dispersion, as a function of its logarithm."""
    if variance != MU_SQUARED:
        return Jet(-0.5 * log_dispersion, -0.5, 0.0, 0.0)
    cdef double nu = exp(-log_dispersion)
    cdef Rising one = rising_from(1.0)
    cdef Jet g = log_rising(nu, &one)  # lgamma(nu + 1), by way of differences from lgamma(1)
    cdef vec psi = g.d1 + nu - 0.5772156649015329
    cdef vec trigamma = g.d2 - (g.d1 + nu) + M_PI * M_PI / 6.0
    cdef vec slope = nu * (-log_dispersion - psi) + 1.0
    return Jet(
        -(nu + 1.0) * log_dispersion - nu - g.v, -slope, slope - 1.0 + nu - nu * nu * trigamma, 0.0
    )


cdef void add_eta_free_terms(const Family* f, Rows* r) noexcept nogil:
    """Add the terms that eta does not enter, which an integral over eta needs only once."""
    cdef Py_ssize_t i, s = r.stride, last = f.slots - 1
    cdef bint ordinal = f.kind == ORDINAL and f.link == LOGIT
    cdef Rising rising
    cdef Jet term
    cdef vec w
    cdef lanemask inner
    if not (f.shaped or ordinal):
        return
    if f.kind == GLM:
        term = dispersion_term(f.variance, shape_of(f, r))
    elif not ordinal:
        rising = rising_from(exp(shape_of(f, r)))
    for i in range(r.n):
        w = r.w[i]
        if ordinal:
            inner = both(less(0.0, r.y[i]), less(r.y[i], f.levels - 1))
            w = where(inner, w, 0.0)
            term = log1mexp(where(inner, r.eta[2 * s + i] - r.eta[s + i], -1.0))
            r.d1[s + i] = r.d1[s + i] - w * term.d1
            r.d2[pair(1, 1) * s + i] = r.d2[pair(1, 1) * s + i] + w * term.d2
            r.d2[pair(2, 1) * s + i] = r.d2[pair(2, 1) * s + i] - w * term.d2
        elif f.kind != GLM:
            term = log_rising(r.y[i], &rising)
        elif f.variance == CONSTANT:  # Gaussian weights are precisions, as in lmer
            w = where(less(0.0, w), 1.0, 0.0)
        r.value[i] = r.value[i] + w * term.v
        r.d1[last * s + i] = r.d1[last * s + i] + w * term.d1
        r.d2[pair(last, last) * s + i] = r.d2[pair(last, last) * s + i] + w * term.d2
