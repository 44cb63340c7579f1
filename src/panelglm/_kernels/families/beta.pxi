# Beta regression, with mean mu = F(eta). The shape is log(phi), the log of the precision.
#
# With a = mu phi and b = (1 - mu) phi, a row's value is
#     lgamma(phi) - lgamma(a) - lgamma(b) + a log(y) + b log(1 - y),
# and the caller adds -log(y) - log(1 - y). For large phi these terms nearly cancel, so it is found as
#     G(phi) - G(a) - G(b) - phi divergence(mu, y),   with G(x) = lgamma(x) - x log(x) + x.

cdef inline Jet gamma_excess(vec x, vec log_x) noexcept nogil:
    """G(x), with derivatives in log(x). It stays right where x has underflowed."""
    cdef lanemask small = less(x, 10.0)
    cdef vec z = where(small, x + 10.0, x), r = 1.0 / z, log_z, product
    cdef Jet tail = stirling(r), rising, g
    if any_lane(small):
        # Stirling's series needs z >= 10, so use gamma(x) = gamma(z) / (x (x + 1) ... (x + 9)).
        rising, log_z = shifted_product(x + 1.0, 9), vlog(z)
        tail = choose(small, Jet(
            tail.v + (z - 0.5) * log_z - 10.0 - vlog(rising.v),
            tail.d1 + log_z + 1.0 - 0.5 * r - rising.d1,
            tail.d2 + r * (1.0 + 0.5 * r) - rising.d2,
            tail.d3 - r * r * (1.0 + r) - rising.d3,
        ), tail)
    g = chain(tail, Jet(x, x, x, x))
    # What remains is -(x + 1) log(x) after the shift, and -log(x) / 2 without it.
    x, r = where(small, x, 0.0), where(small, 1.0, 0.5)
    product = x * log_x
    return Jet(
        g.v - product - r * log_x + 0.9189385332046728,  # log(2 pi) / 2
        g.d1 - product - x - r, g.d2 - product - 2.0 * x, g.d3 - product - 3.0 * x,
    )


cdef inline Jet divergence(vec y, vec mu, vec rest, Tails t) noexcept nogil:
    """mu log(mu / y) + rest log(rest / (1 - y)) as a function of eta, where rest = 1 - mu."""
    cdef lanemask left = less(mu, rest)
    cdef vec inverse = 1.0 / (y * (1.0 - y)), over_y = (1.0 - y) * inverse, over_rest = y * inverse
    # Both logarithms use the same mu - y, so its rounding error cancels between them.
    cdef vec gap = where(left, mu - y, (1.0 - y) - rest)
    cdef vec up = reduced_log(mu * over_y, gap * over_y)
    cdef vec down = reduced_log(rest * over_rest, -gap * over_rest)
    cdef vec m = where(left, mu, -rest)  # mu's derivatives are accurate only from the smaller tail
    cdef Jet mean = chain(Jet(m, m, m, m), choose(left, t.lower, t.upper))
    cdef Jet odds = Jet(up - down, t.lower.d1 - t.upper.d1, t.lower.d2 - t.upper.d2, 0.0)
    return Jet(
        if_positive(inverse, mu * up + rest * down + 0.0 * inverse),  # NaN unless 0 < y < 1
        mean.d1 * odds.v,
        mean.d2 * odds.v + mean.d1 * odds.d1,
        mean.d3 * odds.v + 2.0 * mean.d2 * odds.d1 + mean.d1 * odds.d2,
    )


cdef inline Jet2 of_share(Jet g, Jet log_share) noexcept nogil:
    """A function of log(share phi), as one of eta and log(phi)."""
    cdef Jet along = chain(g, log_share)
    return Jet2(
        g.v, along.d1, g.d1, along.d2, g.d2 * log_share.d1, g.d2,
        along.d3, g.d3 * log_share.d1 * log_share.d1 + g.d2 * log_share.d2,
    )


cdef void beta_rows(const KernelFamily* f, RowBlock r) noexcept nogil:
    cdef Py_ssize_t i
    cdef lanemask absent
    cdef vec mu, rest, check, log_phi = shape_of(f, &r), phi = exp(shape_of(f, &r))
    cdef Tails t
    cdef Jet d
    cdef Jet2 a, b, row
    for i in range(r.n):
        absent = equal(r.w[i], 0.0)  # such rows may hold anything, and 0 times NaN is NaN
        if f.varying:
            log_phi = where(absent, 0.0, shape_at(f, &r, i))
            phi = vexp(log_phi)
        t = tails(f.link, where(absent, 0.0, r.eta[i]))
        mu, rest = vexp(t.lower.v), vexp(t.upper.v)
        a = of_share(gamma_excess(mu * phi, t.lower.v + log_phi), t.lower)
        b = of_share(gamma_excess(rest * phi, t.upper.v + log_phi), t.upper)
        d = divergence(where(absent, 0.5, r.y[i]), mu, rest, t)
        row = Jet2(
            a.v + b.v + phi * d.v, a.e + b.e + phi * d.d1, a.t + b.t + phi * d.v,
            a.ee + b.ee + phi * d.d2, a.et + b.et + phi * d.d1, a.tt + b.tt + phi * d.v,
            a.eee + b.eee + phi * d.d3, a.eet + b.eet + phi * d.d2,
        )
        check = 0.0 * (row.v + row.e + row.ee + row.eee + row.eet)  # an overflow makes the row NaN
        store_row(&r, i, where(absent, 0.0, check - r.w[i]), row, 1)


cdef inline void add_precision_terms(const KernelFamily* f, RowBlock* r) noexcept nogil:
    cdef Jet term = gamma_excess(exp(shape_of(f, r)), shape_of(f, r))
    cdef Py_ssize_t i
    for i in range(r.n):
        if f.varying:
            term = gamma_excess(vexp(shape_at(f, r, i)), shape_at(f, r, i))
        add_term(r, i, r.w[i], term, 1)
