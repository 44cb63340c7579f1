# The multinomial logit. Level 0 is the base, and predictor k is the log odds of level k + 1.

cdef inline vec softmax(
    const vec* eta, Py_ssize_t count, Py_ssize_t s, vec* p, vec* base, vec chosen
) noexcept nogil:
    """Set the probabilities p, at stride s like eta. Return the log of that whose predictor is `chosen`."""
    cdef Py_ssize_t a
    cdef vec top = 0.0, total, inverse
    for a in range(count):
        top = vmax(top, eta[a * s])
    total = base[0] = vexp(-top)
    for a in range(count):
        p[a * s] = vexp(eta[a * s] - top)
        total = total + p[a * s]
    inverse = 1.0 / total
    base[0] = base[0] * inverse
    for a in range(count):
        p[a * s] = p[a * s] * inverse
    return chosen - top - reduced_log(total, total - 1.0)


cdef inline void multinomial_row(const KernelFamily* f, RowBlock* r, Py_ssize_t i) noexcept nogil:
    cdef Py_ssize_t s = r.stride, a, b, k, at = i
    cdef vec chosen = 0.0, w = r.w[i], base, share, curvature
    cdef vec* p = r.d1 + i
    for a in range(f.predictors):
        chosen = where(equal(r.y[i], a + 1), r.eta[a * s + i], chosen)
    r.value[i] = w * softmax(r.eta + i, f.predictors, s, p, &base, chosen)
    for a in range(f.predictors):
        share = w * p[a * s]
        for b in range(a):
            r.d2[at] = share * p[b * s]
            at += s
        r.d2[at] = share * p[a * s] - share
        at += s
    if r.d3:
        for a in range(f.predictors):
            for b in range(a + 1):
                for k in range(f.predictors):
                    curvature = r.d2[pair(a, k) * s + i] * (<double>(a == b) - p[b * s])
                    r.d3[(pair(a, b) * f.predictors + k) * s + i] = (
                        curvature - p[a * s] * r.d2[pair(b, k) * s + i]
                    )
    for a in range(f.predictors):
        p[a * s] = where(equal(r.y[i], a + 1), w, 0.0) - w * p[a * s]


cdef inline void multinomial_rows(const KernelFamily* f, RowBlock r) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(r.n):
        multinomial_row(f, &r, i)
