"""What a linear model's errors add to its normal equations, through the lagged response.

With a(L) z = B z + e for the series z, a column C z moves with the errors by A = C (a(L) - B)^-1.
Least squares beside effects with orthonormal columns u then leaves the column's moment a mean of
sum(g w var(e)), where g = -u A'(w u). docs/derivations.md has more.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from panelglm._design import Floats, Grouping, Ints
from panelglm._effects.absorbed_likelihood import AbsorbedLikelihood
from panelglm._errors import DataError, ModelError
from panelglm._estimation.lagged import strands
from panelglm._estimation.orthonormal import orthonormal_effects
from panelglm._families.base import level_sums
from panelglm._formula.values import rank
from panelglm._options import PRECISION
from panelglm._rows import Rows

LONGEST_GAP = 100  # in multiples of the longest lag; little of an error is left after it
MOST_CELLS = 2**28


def lay_out(rows: Rows, unit: Grouping, lags: set[int]) -> tuple[Ints, Ints, int]:
    """Each row's place once the strands lie end to end, with places for the periods in their gaps.

    Also the strand at each place (-1 between strands), and how many periods a place stands for.
    """
    assert rows.design.lagged_response is not None
    codes, times = strands(rows, unit)[0], rows.design.lagged_response.times
    step = int(np.gcd.reduce(list(lags))) or 1
    if step > 1:  # periods that no lag connects are strands of their own
        codes, times = rank(codes * step + times % step)[0], times // step
    depth, (periods, distinct) = max(lags) // step, rank(times)
    order = np.argsort(codes * len(distinct) + periods, kind="stable")
    new = np.diff(codes[order], prepend=-1) != 0
    advance = np.where(
        new, depth + 1, np.diff(times[order], prepend=0).clip(1, LONGEST_GAP * depth)
    )
    if advance.sum() * (depth + 1) > MOST_CELLS:
        raise (ModelError if rows.starts is None else DataError)(  # a stack's fits then try alone
            f"Correcting lags of up to {max(lags):,} periods over {advance.sum():,} would take "
            "over 2 GB; on a panel this long, use bias_correction=False."
        )
    places = np.empty(len(codes), np.intp)
    places[order] = np.cumsum(advance) - 1
    owners = np.where(new, -1, codes[order]).repeat(advance)
    owners[places] = codes
    return places, owners, step


def _by_level(grouping: Grouping, values: Floats) -> Floats:
    """For each row, its level's sum."""
    return level_sums(grouping, values)[grouping.codes]


def products(a: Floats, b: Floats, starts: Ints | None) -> Floats:
    """a @ b.T, or that of each stacked fit's part of the last axis."""
    if starts is None:
        return a @ b.T
    return np.add.reduceat(a[:, None] * b, starts[:-1], axis=-1).transpose(2, 0, 1)


def less_effects(likelihood: AbsorbedLikelihood, x: Floats, weights: Floats | None) -> Floats:
    """Of columns by rows. The sweep would give all stacked fits one origin and scale."""
    if likelihood.rows.starts is None:
        return likelihood.projection.residuals(x, weights)
    unit, weights = likelihood.groups.grouping, np.ones(len(x.T)) if weights is None else weights
    return x - np.array([_by_level(unit, own * weights) for own in x]) / _by_level(unit, weights)


class ErrorVariances:
    """Each row's weight times its error's variance, as a quadratic form in the residuals.

    From three rows a level, the mean of (e_t - e_s)(e_t - e_r) over other rows s and r is unbiased
    whatever the variances are. With two rows, or with slopes, those of a level are taken as equal.
    """

    def __init__(self, rows: Rows, unit: Grouping, weights: Floats, basis: list[Floats]) -> None:
        self.unit, self.weights, self.squares = unit, weights, weights**2
        self.width, self.weighted = (
            1 + len(rows.design.slope_columns(unit.name)),
            rows.weights is not None,
        )
        basis = basis[: self.width]
        # Where a level has one variance, these are in proportion to the rows' own.
        ratios = np.ones(len(weights)) if rows.weight_type == PRECISION else weights
        left = _by_level(unit, ratios * (1 - weights * sum(u**2 for u in basis)))
        self.equal = ratios / np.where(left > 1e-8 * ratios, left, np.inf)
        total, squares = _by_level(unit, weights), _by_level(unit, self.squares)
        pairs = (total - weights) ** 2 - (squares - self.squares)
        self.free = (pairs > 1e-8 * total**2) & (len(basis) == 1)
        self.shared, self.own = weights / np.where(self.free, pairs, np.inf), total**2 - squares

    def __call__(self, a: Floats, b: Floats, equal: bool) -> Floats:
        """The symmetric bilinear form, of columns whose weighted mean is zero in each level."""
        unit, product = self.unit, a * b
        pooled = _by_level(unit, self.weights * product)
        if equal:
            return self.equal * pooled
        if not self.weighted:
            own = self.own * product - pooled
        else:
            first, second = (_by_level(unit, self.squares * column) for column in (a, b))
            own = self.own * product + a * second + b * first
            own -= _by_level(unit, self.squares * product)
        return np.where(self.free, self.shared * own, self.equal * pooled)


class Feedback:
    """Of the columns `names`, beside the effects of `unit`. It is not changed once made."""

    def __init__(self, rows: Rows, unit: Grouping, names: Sequence[str]) -> None:
        lagged = rows.design.lagged_response
        assert lagged is not None
        assert lagged.slopes is not None
        slopes = {key: own for key, own in lagged.slopes.items() if key[0] in ("", *names)}
        lags = {lag for _, lag in slopes}
        self.places, owners, step = lay_out(rows, unit, lags)
        # Each stacked fit's first place, and then their number.
        self.starts = None
        if rows.starts is not None:
            self.starts = np.append(0, rows.reduce(self.places, np.maximum) + 1)
        self.size, self.depth, inside = len(owners), max(lags) // step, owners >= 0
        by_row = owners[self.places]
        counts = np.bincount(by_row)
        # In a gap, whatever multiplies the lag is taken at its mean in the strand.
        self.operators: dict[str, dict[int, Floats]] = {name: {} for name in ("", *names)}
        for (name, lag), values in slopes.items():
            own = np.append(np.bincount(by_row, values) / counts, 0.0)[owners]
            own[self.places] = values
            self.operators[name][lag // step] = own
        self.left = self.operators.pop("")
        self.left[0] = np.where(inside, self.left[0], 1.0)
        weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
        design = rows.design
        outer = [own for own in design.absorbed if design.slopes and unit.lies_within(own)]
        outer = sorted((own for own in outer if own is not unit), key=lambda own: -own.count)
        self.basis = orthonormal_effects(design, [unit, *outer], weights)
        self.variances = ErrorVariances(rows, unit, weights, self.basis)
        # C'(w u), for each effect and each column.
        self.sources = [np.array(list(self._back(self._spread(weights * u)))) for u in self.basis]

    def _spread(self, values: Floats) -> Floats:
        spread = np.zeros(self.size)
        spread[self.places] = values
        return spread

    def _back(self, values: Floats) -> Iterator[Floats]:
        """C' values, for each column."""
        for operator in self.operators.values():
            total = np.zeros(self.size)
            for lag, slope in operator.items():
                total[:-lag] += (slope * values)[lag:]
            yield total

    def _forward(self, values: Floats) -> Iterator[Floats]:
        """C values, for each column."""
        for operator in self.operators.values():
            total = np.zeros(self.size)
            for lag, slope in operator.items():
                total[lag:] += slope[lag:] * values[:-lag]
            yield total

    def _band(self, coefficients: Floats) -> Floats:
        """a(L) - B, as LAPACK holds a lower triangular band."""
        band = np.zeros((self.depth + 1, self.size), order="F")
        if self.starts is not None:
            coefficients = coefficients.T.repeat(np.diff(self.starts), axis=1)
        for operator, factor in zip(
            [self.left, *self.operators.values()], [1.0, *-coefficients], strict=True
        ):
            for lag, slope in operator.items():
                band[lag, : self.size - lag] += (factor * slope)[lag:]
        return band

    def shares(self, coefficients: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """g, as columns by rows; and the derivatives of g @ variances in the coefficients."""
        from scipy.linalg.lapack import dtbtrs

        band, count = self._band(coefficients), coefficients.shape[-1]
        shares, slopes = np.zeros((count, len(variances))), np.zeros((*coefficients.shape, count))
        for u, sources in zip(self.basis, self.sources, strict=True):
            reach = dtbtrs(band, sources.T, "L", "T")[0].T
            shares -= u * reach.take(self.places, axis=1)
            ahead = dtbtrs(band, self._spread(u * variances), "L", "N")[0]
            slopes -= products(reach, np.array(list(self._forward(ahead))), self.starts)
        return shares, slopes

    def transfers(self, coefficients: Floats, variances: Floats) -> Floats:
        """What a row's mean score has beyond its share, because it is made with a residual.

        These add up to zero in a level, but not in a period, by which errors may be clustered.
        """
        from scipy.linalg.lapack import dtbtrs

        band, unit, weights = self._band(coefficients), self.variances.unit, self.variances.weights
        total = np.zeros((len(self.operators), len(weights)))
        own = self.basis[: self.variances.width]
        for u in own:
            ahead = dtbtrs(band, self._spread(u * variances), "L", "N")[0]
            for row, moved in zip(total, self._forward(ahead), strict=True):
                x = moved[self.places]
                row -= weights * u * (x - sum(v * _by_level(unit, weights * v * x) for v in own))
        return total
