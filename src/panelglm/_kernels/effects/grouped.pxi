# One grouping factor: its effects are integrated out, or, without a prior, maximised out.
#
# The integral is adaptive Gauss-Hermite quadrature (Liu and Pierce 1994), with nodes at mode + root z.
# One node is the Laplace approximation. The gradient is exact for the rule, and the Hessian is Louis's
# (1982) for the integral. docs/derivations.md derives both, in the names used here.

cdef class GroupedSum(ModeSum):
    """The parameters are the entries and then the cells of L in `cells`, as (row, column).

    With no `nodes` the effects are fixed. `modes` is shared between threads, and updated.
    `group_weights` multiply each group's log-likelihood, after the integral is taken.
    """

    cdef Py_ssize_t cell_count, node_count
    cdef bint settling
    cdef vec* powers  # room for `base_means`, where they spare each node an exponential a row
    cdef bint proportional  # the effect multiplies all of a group's Poisson means by one number
    cdef bint concave  # the effect is a fixed intercept, in which the log-likelihood has one maximum
    cdef (Py_ssize_t*) cell_row, cell_column
    cdef (const double*) nodes, log_weights, group_weights
    cdef vec* whole_weights  # by row, its own times its group's
    cdef RowBlock at_mode, at_node
    cdef Point node
    cdef Py_ssize_t mean_count
    cdef vec* means  # one buffer for the posterior means, E[], below
    cdef (vec*) mean_g, mean_gz, mean_slope, mean_curvature
    # By cell (a, c): E[slope[a] u[c]], E[curvature[:, a] u[c]], and E[curvature[a, e] u[c] u[f]].
    cdef (vec*) mean_score, mean_cross, mean_cells
    cdef vec* moments  # E[d2 u[c]], by effect c, pair of predictors and row
    cdef (vec*) node_weight, node_u, node_g  # at each node: its share of the posterior, u and g
    cdef vec* node_rise  # and, if `proportional`, the share by which the means exceed those at the mode
    cdef Py_ssize_t node_stride  # between the nodes' derivatives in `at_node`; 0 keeps only the last
    cdef const double* shifts  # by predictor with effects and group, what is added to it; or NULL
    cdef (vec*) link, spread, pull, term  # scratch

    def __init__(
        self, Bundles bundles not None, modes, cells=(), nodes=None, log_weights=None,
        bint settling=False, group_weights=None,
    ):
        cdef Py_ssize_t d = bundles.source.effects, m = len(cells)
        self.cell_count, self.settling = m, settling
        cdef const KernelFamily* f = &bundles.source.family
        cdef bint intercept = d == 1 and bundles.source.column[bundles.source.entries] == -1
        cdef bint poisson = f.variance == MU and f.link == LOG
        self.proportional = intercept and poisson and m == 1
        self.concave = intercept and nodes is None and (
            poisson or f.variance == BERNOULLI and f.link in (LOGIT, PROBIT)
        )
        self.cell_row = self.copy_indices([cell[0] for cell in cells])
        self.cell_column = self.copy_indices([cell[1] for cell in cells])
        self.node_count = 1 if nodes is None else len(nodes)
        self.nodes = <double*>self.hold(nodes, cnp.NPY_DOUBLE, self.node_count * d)
        self.log_weights = <double*>self.hold(log_weights, cnp.NPY_DOUBLE, self.node_count)
        self.attach(bundles, bundles.source.entries + m, self.node_count + d)
        self.allocate_modes(d, nodes is not None, modes, 1)
        self.at_mode, self.at_node = self.new_rows(nodes is not None or self.concave), self.new_rows(False)
        self.node = self.new_point()
        self.mean_count = 2 * d + 2 * d * d + m * (1 + d + m)
        self.means = self.mean_g = self.vectors(self.mean_count)
        self.mean_gz = self.mean_g + d
        self.mean_score = self.mean_gz + d * d
        self.mean_curvature = self.mean_score + m
        self.mean_cross = self.mean_curvature + d * d
        self.mean_cells = self.mean_cross + m * d
        self.mean_slope = self.mean_cells + m * m
        self.moments = self.vectors(d * pair(self.family.predictors, 0) * self.capacity)
        self.node_weight = self.vectors((2 + 2 * d) * self.node_count)
        self.node_u = self.node_weight + self.node_count
        self.node_g = self.node_u + d * self.node_count
        self.node_rise = self.node_g + d * self.node_count
        self.link = self.vectors(d * (self.size + 1))
        self.spread = self.vectors(3 * d * d)
        self.pull = self.vectors(4 * d)
        self.term = self.vectors(self.capacity)
        if intercept and f.likelihood == NEGBIN and f.link == LOG and self.node_count > 1:
            self.powers = self.vectors(self.capacity)
        if group_weights is not None:
            self.group_weights = <double*>self.hold(group_weights, cnp.NPY_DOUBLE, len(modes))
            self.whole_weights = self.vectors(self.capacity)

    cdef void begin(self, const double* params) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.cell_count):
            self.factor[self.cell_row[k] * self.d + self.cell_column[k]] = params[self.source.entries + k]

    cdef void add_bundle(self, Py_ssize_t index, int order, double* out) noexcept nogil:
        if self.d == 1:  # as in `visit`
            self.add_bundle_in(1, self.bundles.bundle + index, order, out)
        elif self.d == 2:
            self.add_bundle_in(2, self.bundles.bundle + index, order, out)
        else:
            self.add_bundle_in(self.d, self.bundles.bundle + index, order, out)

    cdef inline void add_bundle_in(
        self, Py_ssize_t d, const Bundle* b, int order, double* out
    ) noexcept nogil:
        cdef Py_ssize_t a, k
        cdef RowBlock mode = self.enter(b), mean = window(self.rows, b)
        cdef vec weight = self.weight_of(b), live = live_lanes(b) * weight, value, volume = 1.0
        cdef vec largest = 0.0
        for k in range(b.length if self.powers else 0):
            self.powers[k] = vexp(self.base[b.at + k])
            largest = vmax(largest, vabs(self.base[b.at + k]))
        self.base_means = self.powers if all_lanes(less(largest, 100.0)) else NULL  # vexp has limits
        # With enough nodes (`settling`) the result hardly depends on the mode, so a rough one serves. With
        # few, the solver takes differences of the gradient, which need the mode to nearly full precision.
        if self.settling:
            value = 0.0 * self.find_mode(b, &mode, self.kept, 1e-22, 1e-6)
        elif self.prior:
            value = self.find_mode(b, &mode, self.kept, 1e-22, 1e-22)
        else:
            value = 0.0
            if not (d == 1 and self.concave and self.find_near_intercept(b, &mode)):
                value = self.find_mode(b, &mode, self.kept, 1e-14, 1e-40)
            if order == EXPECTED:
                self.visit(b, &mode, &self.mode, True)
                self.newton_step()
        value = 0.5 * value + self.mode.h[0] + self.integrate(d, b, &mode, &mean, order)
        self.base_means = NULL
        if self.prior:
            for a in range(d):
                volume = volume * self.root[a * d + a]
            value = value + vlog(volume)
        out[0] += lane_sum(live * value)
        self.follow_the_mode(d, b, &mode, &mean)
        if order > GRADIENT:
            self.add_curvature(d, b, &mean, live, out)
        self.hand_outwards(b, &mean, value, order)
        for k in range(self.cell_count):
            out[1 + self.source.entries + k] += lane_sum(live * self.mean_score[k])
            if self.scores:
                self.scatter(
                    b, weight * self.mean_score[k], self.scores + self.source.entries + k, self.size
                )
        if self.group_weights:
            a = self.family.predictors
            for k in range(a + (pair(a, 0) if order > GRADIENT else 0)):
                scale_by(mean.d1 + k * self.capacity, weight, b.length)  # d2 follows d1
            for k in range(b.length):
                self.whole_weights[b.at + k] = weight * mean.w[k]

    cdef bint find_near_intercept(self, const Bundle* b, RowBlock* r) noexcept nogil:
        """As `find_mode`, in about half the visits, by Halley's method. False if that does not arrive.

        The last step is so short that Taylor's series takes the rows along it.
        """
        cdef Py_ssize_t i, _attempt
        cdef Point* p = &self.mode
        cdef vec slope, bend, third, step
        p.u[0] = self.by_lane(b, self.kept, 1)
        for _attempt in range(6):
            self.visit_in(1, b, r, p, False)
            slope, bend = p.slope[0], vmax(-p.curvature[0], 1e-200)  # a lane may have no weight
            third = across(b, total(r.d3, b.length))
            step = slope / vmax(bend - 0.5 * slope * (third / bend), 0.5 * bend)
            p.u[0] = p.u[0] + vmax(vmin(step, self.reach), -self.reach)
            if all_lanes(less(vabs(step) + 0.0 * p.h[0], 1e-4)):
                break
        else:
            return False
        for i in range(b.length):
            r.d1[i] = r.d1[i] + step * (r.d2[i] + 0.5 * step * r.d3[i])
            r.d2[i] = r.d2[i] + step * r.d3[i]
        p.h[0] = p.h[0] + step * (slope + step * (step * third * (1.0 / 6.0) - 0.5 * bend))
        p.g[0] = p.slope[0] = slope + step * (0.5 * step * third - bend)
        p.b[0], p.curvature[0] = p.u[0], p.curvature[0] + step * third
        self.set_root(1, p.curvature, self.root)
        if self.remember:
            self.scatter(b, p.u[0], self.kept, 1)
        return True

    cdef inline RowBlock enter(self, const Bundle* b) noexcept nogil:
        """Add any shifts to the bundle's predictor, and return the rows for its search for modes."""
        cdef Py_ssize_t k
        cdef vec shift
        for k in range(self.movable() if self.shifts else 0):
            shift = self.by_lane(b, self.shifts + k * self.bundles.units, 1)
            add_scaled(self.base + k * self.capacity + b.at, shift, self.ones, b.length)
        self.at_mode.y, self.at_mode.w = self.rows.y, self.rows.w
        return window(self.at_mode, b)

    cdef inline Py_ssize_t movable(self) noexcept nogil:
        """How many of the first predictors carry effects."""
        return self.predictor_of(self.d - 1) + 1

    def shift_by(self, shifts):
        """From now on, add to each group's predictors what this array then holds for it."""
        self.shifts = <double*>self.hold(shifts, cnp.NPY_DOUBLE, self.movable() * self.bundles.units)

    cdef void hand_outwards(self, const Bundle* b, RowBlock* mean, vec value, int order) noexcept nogil:
        """Take from a finished bundle what an integral over further factors needs."""

    cdef inline vec weight_of(self, const Bundle* b) noexcept nogil:
        """In each lane, that of the group whose rows it holds."""
        return self.by_lane(b, self.group_weights, 1) if self.group_weights else splat(1.0)

    cdef void add_chunk(self, int order, double* out) noexcept nogil:
        cdef RowBlock r = self.rows
        r.eta = self.base
        if self.group_weights:
            r.w = self.whole_weights
        fill(r.value, r.n, 0.0)
        add_eta_free_terms(self.family, &r)
        self.add_rows(order, out)

    cdef inline vec integrate(
        self, Py_ssize_t d, const Bundle* b, RowBlock* mode, RowBlock* mean, int order
    ) noexcept nogil:
        """Fill in the posterior means. Returns the log of the rule's sum, relative to the mode."""
        cdef Py_ssize_t q, a, c, k, i, n = b.length, s = self.capacity
        cdef Py_ssize_t predictors = self.family.predictors, pairs = pair(predictors, 0)
        cdef Py_ssize_t moments = d * pairs if order > GRADIENT and self.cell_count else 0
        cdef const double* z
        cdef vec mass = 0.0, weight
        cdef RowBlock* at
        cdef Point* point
        if d == 1 and self.proportional and self.node_count > 1 and not self.node_stride:
            return self.integrate_proportional(b, mode, mean, order)
        fill(self.means, self.mean_count, 0.0)
        for k in range(predictors + (pairs if order > GRADIENT else 0)):
            fill(mean.d1 + k * s, n, 0.0)  # d2 follows d1
        for k in range(moments):
            fill(self.moments + k * s, n, 0.0)
        if self.node_count == 1:
            self.add_node(d, n, mode, &self.mode, 1.0, mean, order)
            return 0.0
        cdef RowBlock r = window(self.at_node, b)
        r.y, r.w = mode.y, mode.w
        self.copy_fixed_predictors(b, &r)
        for q in range(self.node_count):
            z = self.nodes + q * d
            for a in range(d):
                self.node.u[a] = self.mode.u[a]
                for c in range(a, d):
                    self.node.u[a] = self.node.u[a] + self.root[a * d + c] * z[c]
            # An odd rule's middle node is the mode, where the search for it has left the rows.
            if d == 1 and z[0] == 0.0 and not self.node_stride:
                at, point = mode, &self.mode
            else:
                at, point = &r, &self.node
                self.visit(b, at, point, False)
            weight = vexp(point.h[0] - self.mode.h[0] + self.log_weights[q])
            mass = mass + weight + 0.0 * point.h[0]  # a NaN must not be lost
            self.add_node(d, n, at, point, weight, mean, order)
            self.node_weight[q] = weight
            for a in range(d):
                self.node_u[q * d + a], self.node_g[q * d + a] = point.u[a], point.g[a]
                for c in range(d):
                    self.mean_gz[a * d + c] = self.mean_gz[a * d + c] + weight * point.g[a] * z[c]
            if order > GRADIENT:
                i = self.queued + q
                self.entry_dots(at.d1, b.at, n, self.queue[0] + i, self.queue_size)
                for k in range(self.source.entries if b.wide else 0):
                    self.queue[k][i] = across(b, self.queue[k][i])
                for k in range(self.cell_count):
                    self.queue[self.source.entries + k][i] = (
                        point.slope[self.cell_row[k]] * point.u[self.cell_column[k]]
                    )
            if self.node_stride:
                r.d1, r.d2, r.d3 = r.d1 + self.node_stride, r.d2 + self.node_stride, r.d3 + self.node_stride
        weight = 1.0 / mass
        scale_by(self.means, weight, self.mean_count)
        for k in range(predictors + (pairs if order > GRADIENT else 0)):
            scale_by(mean.d1 + k * s, weight, n)
        for k in range(moments):
            scale_by(self.moments + k * s, weight, n)
        scale_by(self.node_weight, weight, self.node_count)
        return vlog(mass)

    cdef vec integrate_proportional(
        self, const Bundle* b, const RowBlock* mode, RowBlock* mean, int order
    ) noexcept nogil:
        """The same without a pass over the rows, whose means all rise by one share from mode to node.

        Each exponential has a loop of its own, so that the nodes overlap.
        """
        cdef Py_ssize_t q, k, count = self.node_count
        cdef const double* z = self.nodes
        cdef vec sd = self.factor[0], root = self.root[0], centre = self.mode.u[0]
        cdef vec slope = self.mode.slope[0], curvature = self.mode.curvature[0]
        cdef (vec*) weight = self.node_weight, rise = self.node_rise, u = self.node_u, g = self.node_g
        cdef vec* score = self.queue[self.source.entries] + self.queued
        cdef vec power, move, height, own, mass = 0.0
        for q in range(count):
            own = reduced_expm1(sd * (root * z[q]), &power)
            rise[q] = power * own + (power - 1.0)
        for q in range(count):
            move = root * z[q]
            height = self.mode.g[0] * move + curvature * (rise[q] - sd * move) - 0.5 * move * move
            weight[q], u[q] = vexp(height + self.log_weights[q]), centre + move
            mass = mass + (weight[q] + 0.0 * height)  # a NaN must not be lost
        scale_by(weight, 1.0 / mass, count)
        cdef vec mean_g = 0.0, mean_gz = 0.0, mean_score = 0.0, mean_rise = 0.0, mean_u = 0.0, square = 0.0
        for q in range(count):
            own = slope + curvature * rise[q]
            g[q], score[q] = sd * own - u[q], own * u[q]
            mean_g, mean_gz = mean_g + weight[q] * g[q], mean_gz + weight[q] * g[q] * z[q]
            mean_score, mean_rise = mean_score + weight[q] * score[q], mean_rise + weight[q] * rise[q]
            own = weight[q] * (1.0 + rise[q]) * u[q]
            mean_u, square = mean_u + own, square + own * u[q]
        self.mean_g[0], self.mean_gz[0], self.mean_score[0] = mean_g, mean_gz, mean_score
        self.mean_slope[0] = slope + curvature * mean_rise
        self.mean_curvature[0] = curvature * (1.0 + mean_rise)
        self.mean_cross[0], self.mean_cells[0] = curvature * mean_u, curvature * square
        for k in range(b.length):
            own = mode.d2[k]
            mean.d1[k], mean.d2[k] = mode.d1[k] + mean_rise * own, (1.0 + mean_rise) * own
            self.moments[k] = mean_u * own
        if order > GRADIENT:
            self.entry_dots(mode.d2, b.at, b.length, self.lane_sums, 1)
            for k in range(self.source.entries):  # less the scores at the mode, since they are centred later
                own, score = across(b, self.lane_sums[k]), self.queue[k] + self.queued
                for q in range(count):
                    score[q] = rise[q] * own
        return vlog(mass)

    cdef inline void add_node(
        self, Py_ssize_t d, Py_ssize_t n, RowBlock* r, const Point* p, vec weight, RowBlock* mean, int order
    ) noexcept nogil:
        cdef Py_ssize_t a, k, j, m = min(self.cell_count, d * d), s = self.capacity
        cdef Py_ssize_t pairs = pair(self.family.predictors, 0)
        cdef vec share
        for k in range(self.family.predictors):
            add_scaled(mean.d1 + k * s, weight, r.d1 + k * s, n)
        add_scaled(self.mean_g, weight, p.g, d)
        for k in range(m):
            self.mean_score[k] = (
                self.mean_score[k] + weight * p.slope[self.cell_row[k]] * p.u[self.cell_column[k]]
            )
        if order == GRADIENT:
            return
        for k in range(pairs):
            add_scaled(mean.d2 + k * s, weight, r.d2 + k * s, n)
            for a in range(d if m else 0):
                add_scaled(self.moments + (a * pairs + k) * s, weight * p.u[a], r.d2 + k * s, n)
        add_scaled(self.mean_curvature, weight, p.curvature, d * d)
        add_scaled(self.mean_slope, weight, p.slope, d)
        for k in range(m):
            share = weight * p.u[self.cell_column[k]]
            add_scaled(self.mean_cross + k * d, share, p.curvature + self.cell_row[k] * d, d)
            for j in range(k + 1):
                self.mean_cells[k * m + j] = self.mean_cells[k * m + j] + (
                    share * p.u[self.cell_column[j]] * p.curvature[self.cell_row[k] * d + self.cell_row[j]]
                )

    cdef inline void follow_the_mode(
        self, Py_ssize_t d, const Bundle* b, RowBlock* mode, RowBlock* mean
    ) noexcept nogil:
        """Add the part of the gradient that arises because the nodes move with the parameters."""
        cdef Py_ssize_t a, c, k, n = b.length, s = self.capacity
        cdef Py_ssize_t predictors = self.family.predictors
        cdef vec* tau = self.pull
        cdef vec* v = self.pull + d
        cdef vec* shift = self.pull + 2 * d
        cdef vec* lb = self.spread
        cdef vec* variance = self.spread + d * d
        cdef vec* slb = self.spread + 2 * d * d
        cdef const vec* third
        cdef vec weight
        fill(tau, d, 0.0)
        if self.prior:
            # Step 1 of the derivation: B = root S root', left in `work`.
            small_product(self.other, self.mean_gz, True, self.root, False, d)
            for a in range(d):
                for c in range(a + 1):
                    self.work[a * d + c] = self.work[c * d + a] = (
                        0.5 * (self.other[a * d + c] + <double>(a == c))
                    )
            small_product(self.other, self.root, False, self.work, False, d)
            small_product(self.work, self.other, False, self.root, True, d)
            # Step 2: how the curvature at the mode changes, through L and through each row.
            small_product(lb, self.factor, False, self.work, False, d)
            small_product(variance, lb, False, self.factor, True, d)
            small_product(slb, self.mode.curvature, False, lb, False, d)
            for k in range(predictors):
                fill(self.term, n, 0.0)
                for a in range(d):
                    for c in range(a + 1):
                        third = mode.d3 + (self.pair_of(a, c) * predictors + k) * s
                        weight = variance[a * d + c] * (1.0 if a == c else 2.0)
                        add_product(
                            self.term, weight, self.times_column(third, a, b), self.column_of(c, b), n
                        )
                add_scaled(mean.d1 + k * s, 1.0, self.term, n)
                for a in range(d):
                    if self.predictor_of(a) == k:
                        tau[a] = self.effect_sum(self.term, a, b)
        # Step 3: how the mode moves.
        small_apply(v, self.factor, True, tau, d)
        add_scaled(v, 1.0, self.mean_g, d)
        small_apply(shift, self.root, True, v, d)
        small_apply(v, self.root, False, shift, d)
        small_apply(shift, self.factor, False, v, d)
        for a in range(d):
            for k in range(predictors):
                add_product(
                    mean.d1 + k * s, shift[a], mode.d2 + pair(self.predictor_of(a), k) * s,
                    self.column_of(a, b), n,
                )
            add_scaled(tau, shift[a], self.mode.curvature + a * d, d)
        for k in range(self.cell_count):
            a, c = self.cell_row[k], self.cell_column[k]
            self.mean_score[k] = self.mean_score[k] + (
                2.0 * slb[a * d + c] + self.mode.slope[a] * v[c] + tau[a] * self.mode.u[c]
            )

    cdef inline void add_curvature(
        self, Py_ssize_t d, const Bundle* b, RowBlock* mean, vec live, double* out
    ) noexcept nogil:
        """Add the Hessian E[h''] + link' link + Var[score], less X' E[d2] X, which `add_rows` adds."""
        cdef Py_ssize_t a, c, k, j, q, first, m = min(self.cell_count, d * d), s = self.capacity
        cdef Py_ssize_t entries = self.source.entries, size = self.size
        cdef Py_ssize_t nodes = self.node_count if self.node_count > 1 else 0
        cdef const Py_ssize_t* start = self.source.predictor_start
        cdef double* hessian = out + 1 + size
        cdef vec* link = self.link
        cdef vec* v = self.pull
        cdef vec* root = self.spread
        cdef vec* weight = self.queue_weight + self.queued
        cdef vec* score
        cdef const vec* node_g = self.node_g
        cdef vec own, centre, group_weight = self.weight_of(b)
        copy(weight, self.node_weight, nodes * LANES)
        for k in range(self.family.predictors):
            first = start[k]
            for a in range(d):
                lane_dots(
                    self.times_column(mean.d2 + pair(self.predictor_of(a), k) * s, a, b),
                    self.x + first, start[k + 1] - first, b.at, b.length, link + first * d + a, d,
                )
            for c in range(m):
                a = self.cell_row[c]
                j = self.cell_column[c] * pair(self.family.predictors, 0) + pair(self.predictor_of(a), k)
                lane_dots(
                    self.times_column(self.moments + j * s, a, b),
                    self.x + first, start[k + 1] - first, b.at, b.length, self.lane_sums, 1,
                )
                for j in range(start[k + 1] - first):
                    hessian[(entries + c) * size + first + j] += lane_sum(group_weight * self.lane_sums[j])
        for k in range(m):
            for j in range(k + 1):
                hessian[(entries + k) * size + entries + j] += lane_sum(live * self.mean_cells[k * m + j])
        # link[j] becomes root' E[d2 h / du d params_j], and is queued with the centred scores.
        self.set_root(d, self.mean_curvature, root)
        for j in range(size):
            for a in range(d):
                link[j * d + a] = (
                    across(b, link[j * d + a]) if j < entries else self.mean_cross[(j - entries) * d + a]
                )
            small_apply(v, self.factor, True, link + j * d, d)
            if j >= entries:
                c = self.cell_column[j - entries]
                v[c] = v[c] + self.mean_slope[self.cell_row[j - entries]]
            small_apply(link + j * d, root, True, v, d)
            for a in range(d):
                self.queue[j][self.queued + nodes + a] = link[j * d + a]
            if nodes:
                small_apply(v, root, False, link + j * d, d)
                score, centre = self.queue[j] + self.queued, 0.0
                for q in range(nodes):
                    own = score[q]
                    for a in range(d):
                        own = own + v[a] * node_g[q * d + a]
                    score[q], centre = own, centre + weight[q] * own
                for q in range(nodes):
                    score[q] = score[q] - centre
        fill(weight + nodes, d, 1.0)
        scale_by(weight, live, nodes + d)
        self.queued += nodes + d
