# Rising factorials whose base differs from row to row.

cdef inline Jet log_rising_series(vec y, vec v) noexcept nogil:
    """In powers of v = 1 / a. Stirling's terms cancel there, and a search would follow their rounding."""
    cdef vec first = 0.5 * y * (y - 1.0) * v
    cdef vec second = first * (1.0 - 2.0 * y) * v / 6.0, third = first * first * v / 3.0
    return Jet(
        first + second + third, -(first + 2.0 * second + 3.0 * third),
        first + 4.0 * second + 9.0 * third, -(first + 8.0 * second + 27.0 * third),
    )


cdef inline Jet log_rising_by_row(vec y, vec log_a) noexcept nogil:
    """lgamma(y + a) - lgamma(a) - y log(a), with three derivatives in log(a).

    As `log_rising`, it stays accurate as a runs to infinity; and also where a has underflowed.
    """
    log_a = vmin(log_a, 69.0)  # the result is zero by then, and a^3 is still finite
    cdef vec a = vexp(log_a)
    cdef lanemask small = less(a, 10.0)
    cdef vec base = where(small, a + 10.0, a), u = 1.0 / (y + base), v = 1.0 / base
    cdef vec growth = vlog1p(y * v), gap = y * u * v, p, bend
    cdef Jet above = stirling(u), below = stirling(v), first = Jet(0.0, 0.0, 0.0, 0.0)
    cdef Jet g = Jet(  # its derivatives are in a
        (y + (base - 0.5)) * growth - y + (above.v - below.v),
        growth + 0.5 * gap + (above.d1 - below.d1),
        (above.d2 - below.d2) - gap * (1.0 + 0.5 * (u + v)),
        (above.d3 - below.d3) + gap * (u + v + u * u + u * v + v * v),
    )
    if any_lane(small):
        # Stirling's series was taken ten steps up. The first step is kept apart, since a may be tiny.
        above, below = shifted_product(y + a + 1.0, 9), shifted_product(a + 1.0, 9)
        g = choose(small, Jet(
            g.v + y * (vlog(base) - log_a) - vlog(above.v / below.v),
            g.d1 - (above.d1 - below.d1), g.d2 - (above.d2 - below.d2), g.d3 - (above.d3 - below.d3),
        ), g)
        p = y / (y + a)
        bend = p * (1.0 - p)
        first = choose(
            both(small, less(0.0, y)), Jet(vlog(y + a) - log_a, -p, bend, bend * (2.0 * p - 1.0)), first
        )
    g = chain(g, Jet(a, a, a, a))
    g = Jet(g.v - first.v, g.d1 - y - first.d1, g.d2 - first.d2, g.d3 - first.d3)
    cdef lanemask vast = less(1e4 * (y + 1.0), a)
    return choose(vast, log_rising_series(y, v), g) if any_lane(vast) else g
