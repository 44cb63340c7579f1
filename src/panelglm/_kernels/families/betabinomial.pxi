# The beta-binomial, with mean mu = F(eta). The predictors are eta, the trials n and log(theta).
#
# As in the binomial, y is the share of successes and the weight includes the trials. With k = n y and
# R(k, a) = lgamma(k + a) - lgamma(a) - k log(a), the value of n trials is
#     k log(mu) + (n - k) log(1 - mu) + R(k, mu theta) + R(n - k, (1 - mu) theta) - R(n, theta).

cdef inline Jet2 outcomes_of_a_kind(vec count, Jet log_share, vec log_theta) noexcept nogil:
    """count log(share) + R(count, share theta)."""
    cdef Jet2 row = of_share(log_rising_by_row(count, log_share.v + log_theta), log_share)
    row.v, row.e = row.v + count * log_share.v, row.e + count * log_share.d1
    row.ee, row.eee = row.ee + count * log_share.d2, row.eee + count * log_share.d3
    return row


cdef inline vec trials_at(const RowBlock* r, Py_ssize_t i) noexcept nogil:
    """A row without trials has no weight, and is given one so that it can be divided by."""
    return where(less(0.0, r.eta[r.stride + i]), r.eta[r.stride + i], 1.0)


cdef void betabinomial_rows(const KernelFamily* f, RowBlock r) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec n, log_theta
    cdef Tails t
    cdef Jet2 a, b
    for i in range(r.n):
        n, log_theta, t = trials_at(&r, i), shape_at(f, &r, i), tails(f.link, r.eta[i])
        a = outcomes_of_a_kind(n * r.y[i], t.lower, log_theta)
        b = outcomes_of_a_kind(n * (1.0 - r.y[i]), t.upper, log_theta)
        store_row(&r, i, r.w[i] / n, Jet2(
            a.v + b.v, a.e + b.e, a.t + b.t, a.ee + b.ee, a.et + b.et, a.tt + b.tt,
            a.eee + b.eee, a.eet + b.eet,
        ), 2)
        store_known(&r, i)


cdef inline void add_trial_terms(const KernelFamily* f, RowBlock* r) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec n
    for i in range(r.n):
        n = trials_at(r, i)
        add_term(r, i, -r.w[i] / n, log_rising_by_row(n, shape_at(f, r, i)), 2)
