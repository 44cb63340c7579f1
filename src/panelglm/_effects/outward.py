"""Separation by any factors, slopes and regressors, among the rows that a fit leaves in doubt.

A row that keeps a residual at the maximum is not separated, so a direction of separation leaves all
such rows still. Random probes span the few directions that do, and a linear program searches them.
Everything here is on the sorted rows.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from panelglm._design import Floats, Mask
from panelglm._effects.projection import Projection
from panelglm._effects.rank import PROBES
from panelglm._effects.separated import Certificate, Move
from panelglm._estimation.bounds import MOST_MOVES, Bounds
from panelglm._kernels import core

MOST_ATTEMPTS = 12
UNMOVED = 1e-6  # by a probe, whose effects are near 1
FLAT = 1e-13  # of the squares that a direction had, before rows were set aside
MOST_FREE = 300  # directions of the other effects, among which the slopes' paths are bounded
MOST_MERGED = 600  # rows
FEW_DIRECTIONS, MOST_DIRECTIONS = 50, 1500  # in a linear program: during a search, and at its end


class Undecided(Exception):
    """The linear program is too large, or has failed."""


class Regression:
    """Least squares on the effects and the columns x, in some rows.

    A direction of x counts as flat by the `squares` that it has in more rows.
    """

    def __init__(
        self, projection: Projection, x: Floats, rows: Mask, squares: Floats | None = None
    ) -> None:
        self.projection, self.x, self.rows = projection, x, rows
        self.left, self.unknowns = projection.regress(list(x), rows.astype(float))
        products = self.left[:, rows] @ self.left[:, rows].T
        self.squares = products.diagonal() if squares is None else squares
        # What the effects leave of a column may be only rounding.
        scales = (self.squares + 1e-5 * np.count_nonzero(rows) + 1e-5) ** -0.5
        sizes, axes = np.linalg.eigh(products * np.outer(scales, scales))
        axes, firm = axes * scales[:, None], sizes > FLAT
        self.flat, self.inverse = axes[:, ~firm], axes[:, firm] / sizes[firm] @ axes[:, firm].T

    def on(self, rows: Mask) -> "Regression":
        return Regression(self.projection, self.x, rows, self.squares)

    def _solve(self, etas: Sequence[Floats]) -> tuple[Floats, Floats, Floats]:
        left, unknowns = self.projection.regress(etas, self.rows.astype(float))
        slopes, own = np.zeros((len(left), len(self.x))), self.left[:, self.rows].T
        for _ in range(2):  # where few rows barely fix x, one solve leaves an error like a move
            step = left[:, self.rows] @ own @ self.inverse
            slopes, left = slopes + step, left - step @ self.left
        return slopes, unknowns - slopes @ self.unknowns, left

    def fitted(self, eta: Floats, size: int) -> Move:
        """The move, in that many params, that comes nearest to eta in these rows."""
        (slopes,), (unknowns,), (left,) = self._solve([eta])
        # Groups with none of these rows stay put, though the projection centres them too.
        first = self.projection.first
        centre = core.standardise([eta], True)[0][0]
        left += centre * (np.bincount(first.codes, self.rows, first.levels) == 0)[first.codes]
        return Move(np.pad(slopes, (0, size - len(slopes))), unknowns, eta - left)

    def probes(self, wanted: Mask, count: int = PROBES) -> Iterator[Floats]:
        """Random directions that leave these rows still, as their moves in the wanted ones."""
        rng, projection = np.random.default_rng(0), self.projection
        while True:
            etas = rng.normal(size=(count, len(self.x))) @ self.x
            for eta, factor in product(etas, [projection.first, *projection.factors]):
                for column in (1.0, *factor.columns):
                    eta += rng.normal(size=factor.levels)[factor.codes] * column
            yield self._solve(list(etas))[2][:, wanted]

    def frees(self, others: Mask) -> Mask:
        """Those of the other rows that can move while these stay still."""
        free = others.copy()
        free[others] = np.abs(next(self.probes(others, 2))).max(axis=0) > UNMOVED
        return free


def certify(
    live: Regression,
    still: Regression,
    guesses: Iterator[Move],
    sides: Floats,
    most: int,
    size: int,
) -> Certificate | None:
    """Some live rows that are separated. None proves that none is, if no still one is.

    A guess at the direction nearly always serves, and costs least where many rows are separated.
    """
    if not (free := still.frees(live.rows & ~still.rows)).any():
        return None
    for guess in guesses:
        if (found := _from_guess(still, guess, sides, live.rows)) is not None:
            return found
    basis, eta = _span(still.probes(free), most), 0 * sides
    eta[free] = sides[free] * _most_outward(basis * sides[free], 0.0)
    if not eta.any():
        return None
    move = live.fitted(eta, size)
    if (sides * move.eta)[eta != 0].min() <= 0:  # the program has followed rounding in a probe
        raise Undecided
    return Certificate(eta != 0, move)


def merged(
    every: Regression, sides: Floats, certificates: list[Certificate], size: int
) -> list[Certificate]:
    """With one for as many of the last as a small program takes, whose moves are most alike."""
    counts = np.cumsum([np.count_nonzero(own.rows) for own in reversed(certificates)])
    first = len(certificates) - np.count_nonzero(counts <= MOST_MERGED)
    if len(certificates) - first < 2:
        return certificates
    earlier, rows = (
        np.any([own.rows for own in part], axis=0)
        for part in (certificates[:first], certificates[first:])
    )
    before, eta = every.on(every.rows & ~earlier), 0 * sides
    try:
        basis = _span(before.on(before.rows & ~rows).probes(rows), MOST_DIRECTIONS)
        eta[rows] = sides[rows] * _most_outward(basis * sides[rows], 1.0)
    except Undecided:
        return certificates
    return [*certificates[:first], Certificate(rows, before.fitted(eta, size))]


def bounds(
    projection: Projection, x: Floats, still: Mask, rows: Mask, sides: Floats
) -> Bounds | None:
    """That these separated rows put on the columns x, and on the effects that `still` leaves free.

    None if those are too many.
    """
    first, count = projection.first, int(np.count_nonzero(rows))
    if (room := MOST_MOVES // count - len(x)) < 0:
        return None
    codes = first.codes[rows]
    free = (np.bincount(first.codes, still, first.levels) == 0)[codes]
    sizes = np.bincount(codes)[codes]

    def within(moves: Floats) -> Floats:
        return moves - np.array([np.bincount(codes, own)[codes] for own in moves]) * free / sizes

    moves = within(projection.regress(list(x), still.astype(float))[0][:, rows])
    if projection.factors or projection.design.slopes:
        probes = map(within, Regression(projection, x[:0], still).probes(rows))
        try:
            others = _span(probes, min(room, MOST_FREE, 4 * MOST_MOVES // len(rows)))
        except Undecided:
            return None
        moves = np.vstack([moves, others * count**0.5])
    return Bounds(moves * sides, np.where(free, 2 * codes + (sides > 0), -1))


def _from_guess(still: Regression, guess: Move, sides: Floats, live: Mask) -> Certificate | None:
    """Rows that it does not move outward, once it leaves the others still, must stay still too."""
    for _ in range(MOST_ATTEMPTS):
        move = guess.plus(-1.0, still.fitted(guess.eta, len(guess.params)))
        outward = live & ~still.rows & (sides * move.eta > 1e-2)
        if not outward.any():
            break
        if (
            np.abs(move.eta[live & ~outward]).max(initial=0.0)
            < 1e-9 * (sides * move.eta)[outward].min()
        ):
            move.params[len(still.x) :] = 0.0
            return Certificate(outward, move)
        if np.array_equal(still.rows, live & ~outward):
            break
        still = still.on(live & ~outward)
    return None


def _span(probes: Iterator[Floats], most: int) -> Floats:
    """Nearly orthonormal rows. It grows a block at a time, so that Ctrl-C is answered."""
    found = [next(probes)]
    basis = found[0][:0]
    while True:
        left = found[-1]
        for _ in range(2):
            left = left - left @ basis.T @ basis
        _, lengths, axes = np.linalg.svd(left, full_matrices=False)
        basis = np.vstack([basis, axes[lengths > UNMOVED]])
        if len(basis) <= PROBES * len(found) - 3:
            break
        if len(basis) > most or basis.size > 5000 * most:
            raise Undecided
        found.append(next(probes))
    # The last axes came from little that was new, so the probes to spare restore their digits.
    whole = np.vstack(found)
    q, r = np.linalg.qr(whole @ basis.T)
    return np.asarray(np.linalg.solve(r, q.T @ whole))


def _most_outward(basis: Floats, least: float) -> Floats:
    """A combination of these moves that is nowhere under `least`, and is zero only if all such are.

    With a variable for each of some rows' own moves, the program's matrix is sparse.
    """
    from scipy import linalg, optimize, sparse

    count, rows = basis.shape
    pivots = linalg.qr(basis, mode="r", pivoting=True)[1][:count]
    moves = np.linalg.solve(basis[:, pivots], basis).T
    moves = sparse.csr_array(moves * (np.abs(moves) > 1e-9))
    # Each row gains its move, up to 1. Long moves cost a little, since they would magnify rounding.
    best = optimize.linprog(
        np.repeat([1e-4, -1.0], [count, rows]),
        sparse.hstack([-moves, sparse.identity(rows)]),
        np.zeros(rows),
        bounds=[(0, None)] * count + [(least, 1)] * rows,
    )
    if not best.success:
        raise Undecided
    outward = moves @ best.x[:count]
    return outward * (outward > 1e-4)
