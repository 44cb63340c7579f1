# One factor is integrated by quadrature, at given values v of the other factors' effects. This adds what
# Laplace's method over v needs. docs/derivations.md derives it, in the names used here.
#
# A group's Hessian in its rows' eta is H = diag(mean_d2) + the sum of weight[r] parts[r] parts[r]'. The
# parts are the centred score at each node, and then one link for each of the group's own effects.

cdef struct Span:
    # One group of a bundle: the distance between its rows, and how many there are; then its outer effects'
    # first place in the pattern, their number, and the vectors that they fill.
    Py_ssize_t step, rows, first, count, vectors


cdef class CrossedSum(GroupedSum):
    """The first entries are `outer_cells`, the other factors' cells, each as (slot, key or -1 for ones).

    A slot is one of a row's outer effects. Their entries are columns of ones, which give way to the
    cell's column times the slot's v. The keys are the pattern's `places`, and then those columns.
    """

    cdef SparseFactor pattern
    cdef readonly Py_ssize_t outer_count
    cdef Py_ssize_t slots, rank, outer_size
    cdef (Py_ssize_t*) outer_slot, outer_key
    cdef const double* v
    cdef (double*) matrix, slope, cross, direct  # see `assemble` and `sweep`
    cdef double* fixed  # the entries' params, with zero for the outer cells
    cdef (Py_ssize_t*) place, effect  # by slot and row: in its group's column of the pattern, and in v
    cdef vec** outer_column
    cdef (vec*) outer_x, z  # by cell, its entry's column; by slot, the column of Z L
    cdef (vec*) weight, parts, mean_d2, mean_root, whitened  # the last is root' L' z, by effect and row
    cdef (vec*) collapsed, solved, line  # for one group, over its outer effects
    cdef (vec*) moved, leverage, outer_spread, change, small

    def cross_with(self, SparseFactor pattern not None, outer_cells):
        cdef Py_ssize_t j, s = self.capacity, d = self.d, widest = 1, predictors = self.family.predictors
        if self.node_count < 2 or pattern.first != self.bundles.units or self.group_weights:
            raise ValueError("crossing needs several nodes, no group weights, and these groups' pattern")
        self.pattern, self.slots, self.outer_count = pattern, pattern.effects.depth - 1, len(outer_cells)
        self.outer_size, self.rank = pattern.size - pattern.first, self.node_count + d
        self.outer_slot = self.copy_indices([cell[0] for cell in outer_cells])
        self.outer_key = self.copy_indices([cell[1] for cell in outer_cells])
        self.fixed, self.outer_column = self.doubles(self.size), self.pointers(self.outer_count)
        self.place, self.effect = self.indices(self.slots * s * LANES), self.indices(self.slots * s * LANES)
        self.outer_x, self.z = self.vectors(self.outer_count * s), self.vectors(self.slots * s)
        self.weight, self.parts = self.vectors(self.rank), self.vectors(self.rank * s)
        self.mean_d2, self.whitened = self.vectors(s), self.vectors(d * s)
        self.mean_root = self.vectors(d * d)
        for j in range(pattern.first):
            widest = max(widest, (pattern.start[j + 1] - pattern.start[j]) // LANES + 1)
        self.collapsed, self.line = self.vectors(self.rank * widest), self.vectors(widest)
        self.solved = self.vectors(self.rank * widest)
        self.moved = self.vectors((self.rank + 1 + self.slots) * s)
        self.leverage = self.moved + self.rank * s
        self.outer_spread = self.leverage + s
        self.change, self.small = self.vectors(predictors * s), self.vectors(self.node_count + 4 * d)
        self.node_stride = s * (predictors + pair(predictors, 0) + third_count(self.family))
        self.at_node.d1 = self.vectors(self.node_count * self.node_stride)
        self.at_node.d2 = self.at_node.d1 + predictors * s
        self.at_node.d3 = self.at_node.d2 + pair(predictors, 0) * s

    def assemble(self, params, v, values):
        """Set values to -Z'HZ. Return the sum's value, and its gradient in v."""
        values.fill(0.0)
        slope = np.zeros(self.outer_size)
        self.v, self.slope = floats(v, self.outer_size), floats(slope, self.outer_size)
        self.matrix = self.pattern.stored(values)
        try:
            return self.evaluate(params, GRADIENT)[0], slope
        finally:
            self.v = NULL

    def sweep(self, params, v, inverse, bint by_group=False):
        """Given the inverse of K = I - Z'HZ, differentiate at fixed v.

        Returns the gradient of the sum less log det(K) / 2, perhaps by group; the sum's information; the
        gradient in v of -log det(K) / 2; and the derivatives in the params of the sum's gradient in v.
        """
        slope, cross = np.zeros(self.outer_size), np.zeros((self.outer_size, self.size))
        direct = np.zeros((self.bundles.units, self.outer_count))
        self.v, self.slope = floats(v, self.outer_size), floats(slope, self.outer_size)
        self.cross, self.direct = floats(cross, cross.size), floats(direct, direct.size)
        self.matrix = self.pattern.stored(inverse)
        if by_group:
            scores = np.zeros((self.bundles.units, self.size))
            self.scores = floats(scores, scores.size)
        try:
            _, gradient, information = self.evaluate(params, OBSERVED)
        finally:
            self.v = self.scores = NULL
        if by_group:
            scores[:, : self.outer_count] += direct
            return scores, information, slope, cross
        gradient[: self.outer_count] += direct.sum(axis=0)
        return gradient, information, slope, cross

    cdef void bind(
        self, vec* block, Py_ssize_t stride, Py_ssize_t n, const double* params, vec* eta
    ) noexcept nogil:
        cdef Py_ssize_t a, c, i, at, s = self.capacity, count = self.outer_count if self.v else 0
        cdef vec* keys = block + (self.source.columns + 2) * stride
        copy(self.fixed, params, self.size)
        clear(self.fixed, count)
        GroupedSum.bind(self, block, stride, n, self.fixed, eta)
        for a in range(self.slots if self.v else 0):
            fill(self.z + a * s, n, 0.0)
            for i in range(n * LANES):
                at = self.place[a * s * LANES + i] = <Py_ssize_t>(<double*>(keys + a * stride))[i]
                self.effect[a * s * LANES + i] = self.pattern.below[at] - self.pattern.first
        for c in range(count):
            a, at = self.outer_slot[c], self.outer_key[c]
            self.outer_column[c] = self.ones if at < 0 else keys + at * stride
            self.x[c] = self.outer_x + c * s
            for i in range(n):
                self.x[c][i] = self.outer_column[c][i] * gather(self.v, self.effect + (a * s + i) * LANES)
            add_scaled(eta, params[c], self.x[c], n)
            add_scaled(self.z + a * s, params[c], self.outer_column[c], n)

    cdef void add_chunk(self, int order, double* out) noexcept nogil:
        cdef RowBlock r = self.rows
        if order > GRADIENT:
            GroupedSum.add_chunk(self, order, out)
        else:  # `assemble` needs no gradient in the params
            r.eta = self.base
            fill(r.value, r.n, 0.0)
            add_eta_free_terms(self.family, &r)
            out[0] += lane_sum(total(r.value, r.n))

    cdef void hand_outwards(self, const Bundle* b, RowBlock* mean, vec value, int order) noexcept nogil:
        cdef Py_ssize_t lane, k, s = self.capacity
        cdef const vec* spread
        if self.v == NULL:
            return
        self.set_parts(b)
        if order == GRADIENT:
            self.collect(b, mean.d1, self.slope, 1)
            for lane in range(b.count):
                self.add_block(b, lane)
            return
        for k in range(self.rank + 1 + self.slots):  # `leverage` and `outer_spread` follow
            fill(self.moved + k * s, b.length, 0.0)
        for lane in range(b.count):
            self.apply_inverse(b, lane)
        for k in range(self.outer_count):
            spread = self.outer_spread + self.outer_slot[k] * s
            value = lane_dot(spread, self.outer_column[k] + b.at, b.length)
            self.scatter(b, across(b, value), self.direct + k, self.outer_count)
        self.add_cross(b, mean)
        self.differentiate_block(b, mean)
        self.collect(b, self.change, self.slope, 1)
        for k in range(self.family.predictors):
            add_scaled(mean.d1 + k * s, 1.0, self.change + k * s, b.length)

    cdef inline void collect_slot(
        self, const Bundle* b, Py_ssize_t a, const vec* column, const vec* v, double* out, Py_ssize_t stride
    ) noexcept nogil:
        cdef const Py_ssize_t* effect = self.effect + (a * self.capacity + b.at) * LANES
        cdef Py_ssize_t i
        for i in range(b.length * LANES):
            out[effect[i] * stride] += (<double*>(column + b.at))[i] * (<double*>v)[i]

    cdef void collect(self, const Bundle* b, const vec* v, double* out, Py_ssize_t stride) noexcept nogil:
        """out += Z'v."""
        cdef Py_ssize_t a
        for a in range(self.slots):
            self.collect_slot(b, a, self.z + a * self.capacity, v, out, stride)

    cdef inline const vec* at(self, const vec* derivative, Py_ssize_t node, const Bundle* b) noexcept nogil:
        return derivative + node * self.node_stride + b.at

    cdef void set_parts(self, const Bundle* b) noexcept nogil:
        cdef Py_ssize_t a, c, q, i, d = self.d, n = b.length, s = self.capacity, nodes = self.node_count
        cdef vec* links = self.parts + nodes * s
        cdef vec* part
        cdef const vec* d1
        cdef vec pulled
        fill(self.weight + nodes, d, 1.0)
        fill(self.mean_d2, n, 0.0)
        for q in range(nodes):  # the derivatives at a node that weighs nothing may be huge
            self.weight[q] = where(less(self.node_weight[q], 1e-100), 0.0, self.node_weight[q])
            add_scaled(self.mean_d2, self.weight[q], self.at(self.at_node.d2, q, b), n)
        for a in range(d):
            for c in range(d):
                self.spread[a * d + c] = self.effect_sum(self.times_column(self.mean_d2, a, b), c, b)
        self.set_root(d, self.spread, self.mean_root)
        small_product(self.work, self.factor, False, self.mean_root, False, d)
        for a in range(d):
            fill(self.whitened + a * s, n, 0.0)
            for c in range(d):
                add_scaled(self.whitened + a * s, self.work[c * d + a], self.column_of(c, b), n)
            multiply(links + a * s, self.whitened + a * s, self.mean_d2, n)
        fill(self.term, n, 0.0)
        for q in range(nodes):
            small_apply(self.small, self.mean_root, True, self.node_g + q * d, d)
            part, d1, pulled = self.parts + q * s, self.at(self.at_node.d1, q, b), self.small[0]
            for i in range(n):
                part[i] = d1[i] + pulled * links[i]
            for a in range(1, d):
                add_scaled(part, self.small[a], links + a * s, n)
            add_scaled(self.term, self.weight[q], part, n)
        for q in range(nodes):
            add_scaled(self.parts + q * s, -1.0, self.term, n)

    cdef inline Span span_of(self, const Bundle* b, Py_ssize_t lane) noexcept nogil:
        cdef Py_ssize_t unit = self.bundles.unit[b.first + lane], first = self.pattern.start[unit] + 1
        cdef Py_ssize_t count = self.pattern.start[unit + 1] - first, step = 1 if b.wide else LANES
        return Span(step, self.bundles.size_of(b.first + lane), first, count, (count - 1) // LANES + 1)

    cdef inline void collapse(self, const Bundle* b, Py_ssize_t lane, Span g) noexcept nogil:
        """collapsed[r] = Z' parts[r], over the outer effects that one group meets."""
        cdef Py_ssize_t a, r, i, t, s = self.capacity * LANES, width = g.vectors * LANES
        cdef const double* parts = <double*>self.parts
        cdef double* target
        cdef double z
        fill(self.collapsed, self.rank * g.vectors, 0.0)
        for t in range(g.rows):
            i = lane + t * g.step
            for a in range(self.slots):
                z = (<double*>(self.z + b.at))[a * s + i]
                target = <double*>self.collapsed + self.place[a * s + b.at * LANES + i] - g.first
                for r in range(self.rank):
                    target[r * width] += z * parts[r * s + i]

    cdef void add_block(self, const Bundle* b, Py_ssize_t lane) noexcept nogil:
        """matrix -= Z'HZ, for one group."""
        cdef Span g = self.span_of(b, lane)
        cdef Py_ssize_t a, c, r, i, t, at, s = self.capacity * LANES
        cdef const Py_ssize_t* below = self.pattern.below.data() + g.first
        cdef const Py_ssize_t* place = self.place + b.at * LANES
        cdef const double* z = <double*>(self.z + b.at)
        cdef double* column
        cdef vec own
        self.collapse(b, lane, g)
        for r in range(self.rank):
            for t in range(r * g.vectors, (r + 1) * g.vectors):
                self.solved[t] = self.collapsed[t] * (<double*>(self.weight + r))[lane]
        for c in range(g.count):
            for t in range(c // LANES, g.vectors):
                own = 0.0
                for r in range(self.rank):
                    at = r * g.vectors
                    own = own + (<double*>(self.solved + at))[c] * self.collapsed[at + t]
                self.line[t] = own
            if below[c] >= self.pattern.split:
                column = self.matrix + self.pattern.dense_origin(below[c])
                for a in range(c, g.count):
                    column[below[a]] -= (<double*>self.line)[a]
            else:
                for a in range(c, g.count):
                    self.matrix[self.pattern.find(below[a], below[c])] -= (<double*>self.line)[a]
        for t in range(g.rows):
            i = lane + t * g.step
            for a in range(self.slots):
                for c in range(a + 1):
                    at = self.position(place[a * s + i], place[c * s + i])
                    self.matrix[at] -= (<double*>self.mean_d2)[i] * z[a * s + i] * z[c * s + i]

    cdef inline Py_ssize_t position(self, Py_ssize_t a, Py_ssize_t c) noexcept nogil:
        """In the matrix, of the element for two places in a group's column."""
        return self.pattern.find(self.pattern.below[max(a, c)], self.pattern.below[min(a, c)])

    cdef void apply_inverse(self, const Bundle* b, Py_ssize_t lane) noexcept nogil:
        """With M = Z inverse Z': moved = M parts, leverage = diag(M), outer_spread = H Z inverse."""
        cdef Span g = self.span_of(b, lane)
        cdef Py_ssize_t a, c, r, i, t, s = self.capacity * LANES, width = g.vectors * LANES
        cdef const Py_ssize_t* place = self.place + b.at * LANES
        cdef const double* z = <double*>(self.z + b.at)
        cdef const double* parts = <double*>self.parts
        cdef const double* solved
        cdef double own, here
        self.collapse(b, lane, g)
        fill(self.solved, self.rank * g.vectors, 0.0)
        self.line[g.vectors - 1] = 0.0
        for c in range(g.count):
            for a in range(g.count):
                (<double*>self.line)[a] = self.matrix[self.position(g.first + a, g.first + c)]
            for r in range(self.rank):
                own = (<double*>self.collapsed)[r * width + c]
                add_scaled(self.solved + r * g.vectors, own, self.line, g.vectors)
        for t in range(g.rows):
            i = lane + t * g.step
            for a in range(self.slots):
                own, here = 0.0, z[a * s + i]
                for c in range(self.slots):
                    own += self.matrix[self.position(place[a * s + i], place[c * s + i])] * z[c * s + i]
                (<double*>self.leverage)[i] += here * own
                own *= (<double*>self.mean_d2)[i]
                solved = <double*>self.solved + place[a * s + i] - g.first
                for r in range(self.rank):
                    (<double*>self.moved)[r * s + i] += here * solved[r * width]
                    own += (<double*>(self.weight + r))[lane] * parts[r * s + i] * solved[r * width]
                (<double*>self.outer_spread)[a * s + i] = own

    cdef void add_cross(self, const Bundle* b, const RowBlock* mean) noexcept nogil:
        """cross += the derivatives of Z' d1 in the params."""
        cdef Py_ssize_t j, k, r, n = b.length, s = self.capacity, entries = self.source.entries
        cdef Py_ssize_t first = self.queued - self.rank
        for j in range(self.size):
            if j < entries:
                multiply(self.term, mean.d2 + pair(self.source.predictor[j], 0) * s, self.x[j] + b.at, n)
            else:
                k = self.cell_column[j - entries] * pair(self.family.predictors, 0)
                multiply(self.term, self.moments + k * s, self.column_of(self.cell_row[j - entries], b), n)
            for r in range(self.rank):
                add_scaled(self.term, self.weight[r] * self.queue[j][first + r], self.parts + r * s, n)
            self.collect(b, self.term, self.cross + j, self.size)
        for j in range(self.outer_count):
            self.collect_slot(b, self.outer_slot[j], self.outer_column[j], mean.d1, self.cross + j, self.size)

    cdef void differentiate_block(self, const Bundle* b, const RowBlock* mean) noexcept nogil:
        """The derivatives of tr(M H) / 2: in the predictors to `change`, in the cells to `mean_score`."""
        cdef Py_ssize_t a, c, k, q, d = self.d, n = b.length, s = self.capacity, nodes = self.node_count
        cdef vec* links = self.parts + nodes * s
        cdef vec* phi = self.small
        cdef vec* tilt = self.small + nodes
        cdef vec* rest = tilt + d  # what the rule leaves of the derivative in u, which is zero if it is exact
        cdef vec centre = 0.0
        for a in range(d):
            for c in range(d):
                self.spread[a * d + c] = across(b, lane_dot(links + a * s, self.moved + (nodes + c) * s, n))
        # The leverages become those of A M A', and the links' rows of `moved` become link M A'.
        for a in range(d):
            add_product(self.leverage, 1.0, self.whitened + a * s, self.moved + (nodes + a) * s, n)
            for c in range(d):
                add_scaled(self.moved + (nodes + a) * s, self.spread[a * d + c], self.whitened + c * s, n)
            add_product(self.leverage, 1.0, self.whitened + a * s, self.moved + (nodes + a) * s, n)
        for k in range(self.cell_count):
            for c in range(d):
                multiply(self.term, self.mean_d2, self.moved + (nodes + c) * s, n)
                self.mean_score[k] = self.mean_score[k] + (
                    self.mean_root[self.cell_column[k] * d + c]
                    * self.effect_sum(self.term, self.cell_row[k], b)
                )
        for q in range(nodes):
            phi[q] = across(b, (
                lane_dot(self.at(self.at_node.d2, q, b), self.leverage, n)
                + lane_dot(self.parts + q * s, self.moved + q * s, n)
            ))
            centre = centre + self.weight[q] * phi[q]
        for k in range(self.family.predictors):
            fill(self.change + k * s, n, 0.0)
        fill(rest, d, 0.0)
        for q in range(nodes):
            self.add_node_change(b, q, 0.5 * self.weight[q] * (phi[q] - centre))
        small_apply(tilt, self.mean_root, True, rest, d)
        for a in range(d):
            for k in range(self.family.predictors):
                add_product(self.change + k * s, tilt[a], self.whitened + a * s, mean.d2 + pair(k, 0) * s, n)
            for k in range(self.cell_count):
                c = (self.source.entries + k) * d + a
                self.mean_score[k] = self.mean_score[k] + tilt[a] * self.link[c]

    cdef inline void add_node_change(self, const Bundle* b, Py_ssize_t q, vec excess) noexcept nogil:
        """`excess` is half the node's weight times its centred phi."""
        cdef Py_ssize_t a, c, k, i, d = self.d, n = b.length, s = self.capacity, nodes = self.node_count
        cdef vec* tilt = self.small + nodes
        cdef vec* rest = tilt + d
        cdef vec* shift = tilt + 2 * d  # the weight times P M s
        cdef vec* by_effect = tilt + 3 * d
        cdef vec* moved = self.moved + q * s
        cdef (const vec*) d1, d2, d3
        cdef vec weight = self.weight[q], half = 0.5 * weight
        for a in range(d):
            tilt[a] = across(b, lane_dot(self.parts + (nodes + a) * s, moved, n))
        for a in range(d):
            add_scaled(moved, tilt[a], self.whitened + a * s, n)
        small_apply(shift, self.mean_root, False, tilt, d)
        scale_by(shift, weight, d)
        for k in range(self.family.predictors - 1, -1, -1):  # which leaves eta's own in `term` and d1
            d1, d2 = self.at(self.at_node.d1 + k * s, q, b), self.at(self.at_node.d2 + pair(k, 0) * s, q, b)
            d3 = self.at(self.at_node.d3 + k * s, q, b)
            for i in range(n):
                self.term[i] = half * d3[i] * self.leverage[i] + weight * d2[i] * moved[i] + excess * d1[i]
                self.change[k * s + i] = self.change[k * s + i] + self.term[i]
        for a in range(d):
            by_effect[a] = self.effect_sum(self.term, a, b)
        for k in range(self.cell_count):
            a, c = self.cell_row[k], self.cell_column[k]
            self.mean_score[k] = self.mean_score[k] + (
                by_effect[a] * self.node_u[q * d + c] + self.effect_sum(d1, a, b) * shift[c]
            )
        small_apply(tilt, self.factor, True, by_effect, d)
        for a in range(d):
            rest[a] = rest[a] + tilt[a] - shift[a] - excess * self.node_u[q * d + a]
