"""Averages with their derivatives in the parameters: their differences, errors and table."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from panelglm._design import Floats, Ints
from panelglm._errors import listed
from panelglm._inference.intercept_errors import InterceptErrors
from panelglm._inference.populations import IndexLevels
from panelglm._inference.unit_errors import ShortPanelErrors, UnitSample
from panelglm._results.coefficients import contrast_columns
from panelglm._results.estimability import Doubt, warn_of_doubts
from panelglm._results.fitted import Fitted

_FLAT = (Doubt.ALIASED, Doubt.ABSORBED)
CANCELLED = 1e-7  # of the terms of a sum; what is left of one that is less than this is rounding
DRIFTING = 1e-6
VANISHED = 1e-290  # what the links leave of a zero, in rows whose intercept is infinite


class Quantities(NamedTuple):
    """The arrays begin with an axis of quantities. Levels are the outcome's, and groups of by=."""

    values: Floats  # levels by groups
    bias: Floats  # the same: about how far `Unmoved` rows take them from the truth
    gradient: Floats  # levels by groups by parameters
    doubts: Ints  # by groups
    # What may yet cancel in a difference. Along each flat direction: a sum and the size of its
    # terms, by groups. Along each path of separation: levels by groups.
    departures: Floats
    drift: Floats
    # With absorbed effects: how some averages move with each fitted row's intercept and then with
    # each of its absorbed slopes, the weight of each
    # average in each quantity by groups, and the rows' groups.
    moves: Floats | None
    mixture: Floats
    codes: Ints | None = None
    # In a short binary panel: some of its units, and what each average notes of their rows.
    sample: UnitSample | None = None
    probes: Floats | None = None
    slopes_doubt: float = 0.0  # a share of the slopes' effect that may be bias

    @classmethod
    def zeros(
        cls, count: int, levels: int, groups: int, parameters: int, rows: int | None
    ) -> "Quantities":
        shape = count, levels, groups
        mixed = 0 if rows is None else count
        return cls(
            np.zeros(shape),
            np.zeros(shape),
            np.zeros((*shape, parameters)),
            np.zeros((count, groups), np.intp),
            np.zeros((count, len(_FLAT), 2, groups)),
            np.zeros((count, 2, levels, groups)),
            None if rows is None else np.zeros((count, rows)),
            np.eye(count, mixed)[:, :, None].repeat(groups, axis=2),
        )

    @classmethod
    def joined(cls, parts: Sequence["Quantities"], places: Ints) -> "Quantities":
        """Their quantities in turn go to those places."""
        if len(parts) == 1:
            return parts[0]
        order, ends = places.argsort(), np.cumsum([0, *(own.mixture.shape[1] for own in parts)])
        padded = [
            own._replace(mixture=np.pad(own.mixture, [(0, 0), (first, ends[-1] - end), (0, 0)]))
            for own, first, end in zip(parts, ends, ends[1:], strict=False)
        ]
        fields: dict[str, Any] = {
            name: np.concatenate([getattr(own, name) for own in padded])[order]
            for name in (
                "values",
                "bias",
                "gradient",
                "doubts",
                "departures",
                "drift",
                "mixture",
            )
        }
        for name in ("moves", "probes"):
            if getattr(parts[0], name) is not None:
                fields[name] = np.vstack([getattr(own, name) for own in parts])
        return parts[0]._replace(**fields)

    def plus(self, other: "Quantities") -> "Quantities":
        """The same averages' sums over other rows. Neither may have absorbed effects."""
        summed: dict[str, Any] = {
            name: getattr(self, name) + getattr(other, name)
            for name in ("values", "bias", "gradient", "departures", "drift")
        }
        return self._replace(doubts=self.doubts | other.doubts, **summed)

    def mixed(self, weights: Floats) -> "Quantities":
        """Weighted means, a row of `weights` each, of quantities that have the same doubts."""
        first = np.zeros(len(weights), np.intp)
        return self._replace(
            values=np.tensordot(weights, self.values, 1),
            bias=np.tensordot(weights, self.bias, 1),
            gradient=np.tensordot(weights, self.gradient, 1),
            doubts=self.doubts[first],
            departures=self.departures[first],
            drift=self.drift[first],
            mixture=np.tensordot(weights, self.mixture, 1),
        )

    def departure(self, k: int, doubt: Doubt) -> Floats:
        return self.departures[k, _FLAT.index(doubt)]

    def differences(self, after: Sequence[int], before: Sequence[int]) -> "Quantities":
        """A position of -1 stands for zero."""

        def pair(own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            padded = np.concatenate([own, np.zeros_like(own[:1])])
            return padded[list(after)], padded[list(before)]

        (a, b), signs = pair(self.departures), np.array([[-1.0], [1.0]])
        with np.errstate(invalid="ignore"):
            return self._replace(
                values=np.subtract(*pair(self.values)),
                bias=np.subtract(*pair(self.bias)),
                gradient=np.subtract(*pair(self.gradient)),
                doubts=np.bitwise_or(*pair(self.doubts)),
                departures=a + signs * b,
                drift=np.subtract(*pair(self.drift)),
                mixture=np.subtract(*pair(self.mixture)),
            )

    def settled(self) -> "Quantities":
        """With whatever has not cancelled as a doubt, or as an infinite value."""
        doubts = self.doubts.copy()
        for k, doubt in enumerate(_FLAT):
            total, size = self.departures[:, k].swapaxes(0, 1)
            doubts[np.abs(total) > CANCELLED * size] |= doubt
        firm, loose = self.drift.swapaxes(0, 1)
        drifting = np.abs(firm + loose) > DRIFTING
        doubts[(drifting & (np.abs(loose) > DRIFTING)).any(axis=1)] |= Doubt.SEPARATED
        values = np.where(drifting, np.copysign(np.inf, firm + loose), self.values)
        return self._replace(
            values=values, doubts=doubts, departures=0 * self.departures, drift=0 * self.drift
        )

    def mapped(self, values: Floats, slopes: Floats) -> "Quantities":
        """A function of each settled value, from its values and derivatives."""
        return self._replace(
            values=values,
            bias=self.bias * _finite(slopes),
            gradient=self.gradient * slopes[..., None],
            mixture=self.mixture * slopes[:, :1],
        )


class Tabulated(NamedTuple):
    columns: dict[str, Floats]  # those of `tidy`, each as quantities by levels by groups
    doubts: Ints  # the same

    @classmethod
    def joined(cls, parts: Sequence["Tabulated"]) -> "Tabulated":
        columns = {
            name: np.vstack([own.columns[name] for own in parts]) for name in parts[0].columns
        }
        return cls(columns, np.vstack([own.doubts for own in parts]))


def tabulate(fitted: Fitted, found: Quantities, level: float, of_means: bool = False) -> Tabulated:
    found, count = found.settled(), len(fitted.estimates.values)
    values, gradient = found.values, _finite(found.gradient)
    doubts = np.broadcast_to(found.doubts[:, None], values.shape).copy()
    variances = fitted.estimates.covariance.variances(gradient.reshape(values.size, count))
    variances = variances.reshape(values.shape)
    if found.moves is not None:
        errors, mixture = InterceptErrors(fitted, of_means), _finite(found.mixture)
        short = ShortPanelErrors(found.sample, of_means) if found.sample else None
        for g in range(values.shape[-1]):
            moves = found.moves
            if found.codes is not None:
                moves = moves * np.resize(found.codes == g, moves.shape[1])
            own = gradient[:, 0, g], moves, mixture[..., g]
            variances[:, 0, g] = (
                short.squared(*own, g, found.probes) if short else errors.variances(*own)
            )
    se = np.sqrt(variances.clip(0))
    if fitted.estimates.direction is not None:  # every row that counts is at its limit
        doubts[se < 1e-12] |= Doubt.AT_LIMIT if of_means else Doubt.SEPARATED
    if (limits := (values != 0) & (np.abs(values) < VANISHED)).any():
        values, doubts = np.where(limits, 0.0, values), doubts | limits * Doubt.AT_LIMIT
    if found.slopes_doubt:
        se = np.hypot(se, found.slopes_doubt * gradient @ fitted.estimates.values)
    se = np.hypot(se, found.bias)
    values = np.where(doubts & ~Doubt.AT_LIMIT, np.nan, values)
    se[(doubts != 0) | ~np.isfinite(values) | ~np.isfinite(found.gradient).all(axis=-1)] = np.nan
    columns = contrast_columns(
        fitted, values.ravel(), gradient.reshape(values.size, count), level, se.ravel()
    )
    return Tabulated({name: own.reshape(values.shape) for name, own in columns.items()}, doubts)


def _finite(values: Floats) -> Floats:
    return np.nan_to_num(values, posinf=0.0, neginf=0.0)


def outcome_levels(fitted: Fitted) -> IndexLevels:
    levels = fitted.family.levels
    return (["level"], [(name,) for name in levels]) if levels else ([], [()])


def as_frame(parts: Sequence[Tabulated], levels: Sequence[IndexLevels], what: str) -> pd.DataFrame:
    """`parts` are by combination of at=. `levels` has the names and keys of the quantities, the
    outcome's levels, those combinations and the groups, which is the order of the rows."""

    def ordered(arrays: list[np.ndarray]) -> np.ndarray:
        return np.stack(arrays, axis=2).ravel()

    names = [name for own, _ in levels for name in own]
    keys = [sum(combination, ()) for combination in product(*(own for _, own in levels))]
    index = pd.MultiIndex.from_tuples(keys, names=names)
    columns = {name: ordered([part.columns[name] for part in parts]) for name in parts[0].columns}
    doubts = ordered([part.doubts for part in parts]) & ~Doubt.AT_LIMIT
    if doubts.any():
        width = len(levels[0][0])
        lost = dict.fromkeys(" ".join(map(str, keys[k][:width])) for k in np.flatnonzero(doubts))
        advice = " Average over other rows with where= or by=." * bool(
            (doubts & Doubt.ALIASED).any() and what == "margins"
        )
        warn_of_doubts(f"{what} of {listed(list(lost))}", int(np.bitwise_or.reduce(doubts)), advice)
    return pd.DataFrame(columns, index if len(names) > 1 else index.get_level_values(0))
