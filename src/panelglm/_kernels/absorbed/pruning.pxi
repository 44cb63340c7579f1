# Passes over the codes of factors, which find the levels and rows that say nothing.

def present_levels(codes, Py_ssize_t count, kept=None):
    """Which of `count` levels the kept rows have. Other codes are passed over."""
    cdef Py_ssize_t n = len(codes), i
    cdef const Py_ssize_t* code = ints(codes, n)
    cdef const unsigned char* keep = NULL
    if kept is not None:
        keep = <unsigned char*>data_of(kept, cnp.NPY_BOOL, n)
    result = np.zeros(count, bool)
    cdef unsigned char* present = <unsigned char*>data_of(result, cnp.NPY_BOOL, count)
    cdef Py_ssize_t first = 0, seen = 0  # all the levels before `seen` are present
    with nogil:
        while first < n and seen < count:
            for i in range(first, min(first + 4096, n)):
                if <size_t>code[i] < <size_t>count and (keep == NULL or keep[i]):
                    present[code[i]] = True
            while seen < count and present[seen]:
                seen += 1
            first += 4096
    return result


def level_ranges(values, weights, codes, Py_ssize_t count):
    """Each level's least value and greatest, over its rows of positive weight."""
    cdef Py_ssize_t n = len(values), i, level
    cdef const double* v = floats(values, n)
    cdef const double* w = floats(weights, n) if weights is not None else NULL
    cdef const Py_ssize_t* code = ints(codes, n)
    result = np.empty((2, count))
    result[0], result[1] = INFINITY, -INFINITY
    cdef double* low = floats(result, 2 * count)
    cdef double* high = low + count
    with nogil:
        for i in range(n):
            level = code[i]
            if w == NULL or w[i] > 0.0:
                low[level], high[level] = min(low[level], v[i]), max(high[level], v[i])
    return result


def drop_singletons(codes, counts, kept, repeated):
    """Clear in `kept` each row that is its level's only one, until none is. A `repeated` row is not.

    `codes` and `counts` are by factor. A level's last row is the exclusive or of all that it has left.
    """
    cdef Py_ssize_t n = len(kept), factors = len(codes), i, k, at, size = 0
    cdef unsigned char* keep = <unsigned char*>data_of(kept, cnp.NPY_BOOL, n)
    cdef const unsigned char* twice = NULL
    if repeated is not None:
        twice = <unsigned char*>data_of(repeated, cnp.NPY_BOOL, n)
    cdef vector[const Py_ssize_t*] code
    cdef vector[Py_ssize_t] first, pending, rows, last
    for k in range(factors):
        code.push_back(ints(codes[k], n))
        first.push_back(size)
        size += counts[k]
    rows.resize(size)
    last.resize(size)
    with nogil:
        for k in range(factors):
            for i in range(n):
                if keep[i]:
                    at = first[k] + code[k][i]
                    rows[at], last[at] = rows[at] + (1 + twice[i] if twice else 1), last[at] ^ i
        for at in range(size):
            if rows[at] == 1:
                pending.push_back(last[at])
        while not pending.empty():
            i = pending.back()
            pending.pop_back()
            for k in range(factors if keep[i] else 0):
                at = first[k] + code[k][i]
                rows[at], last[at] = rows[at] - 1, last[at] ^ i
                if rows[at] == 1:
                    pending.push_back(last[at])
            keep[i] = False


cdef inline int root_of(int* parent, int v) noexcept nogil:
    while parent[v] != v:
        parent[v] = parent[parent[v]]
        v = parent[v]
    return v


def tied_levels(ours, Py_ssize_t first, theirs, Py_ssize_t count, sides, live):
    """Classes of two factors' `count` levels, of which the second's start at `first`.

    A live row of side zero ties its two levels, and so do successive ones of opposite sides that have
    the same levels. Also returns the live rows that join two classes.
    """
    cdef Py_ssize_t n = len(live), i, last = 0
    cdef (const Py_ssize_t*) a = ints(ours, n), b = ints(theirs, n)
    cdef const double* side = floats(sides, n)
    cdef const unsigned char* alive = <unsigned char*>data_of(live, cnp.NPY_BOOL, n)
    classes, across = np.arange(count, dtype=np.intc), np.empty(n, bool)
    cdef int* parent = <int*>data_of(classes, cnp.NPY_INT, count)
    cdef unsigned char* joins = <unsigned char*>data_of(across, cnp.NPY_BOOL, n)
    cdef int u, v
    cdef bint tied
    with nogil:
        while last < n - 1 and not alive[last]:
            last += 1
        for i in range(n):
            tied = (side[i] == 0.0) | ((side[i] != side[last]) & (a[i] == a[last]) & (b[i] == b[last]))
            if (parent[a[i]] != parent[first + b[i]]) & tied & alive[i]:
                u, v = root_of(parent, a[i]), root_of(parent, first + b[i])
                parent[min(u, v)] = parent[a[i]] = parent[first + b[i]] = max(u, v)
            last = i if alive[i] else last
        for i in range(count - 1, -1, -1):
            parent[i] = parent[parent[i]]
        for i in range(n):
            joins[i] = alive[i] & (parent[a[i]] != parent[first + b[i]])
    return classes, across
