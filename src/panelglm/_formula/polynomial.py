"""The orthonormal polynomials of poly(), by their three-term recurrence.

With x centred, q[0] = 1/b[0] and b[k+1] q[k+1] = (x - a[k]) q[k] - b[k] q[k-1].
The constants are stored as (centre, b[0], a[0], b[1], a[1], b[2], ...).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._design import Floats
from .._errors import DataError
from .quantiles import count_distinct
from .table import Table

MAX_DEGREE = 30


def orthogonal_constants(label: str, values: Floats, degree: int, table: Table) -> list[float]:
    combine: Callable[..., Any] = table.combine
    if (count := count_distinct(table, values, degree + 1)) <= degree:
        raise DataError(
            f"{label} needs more than {degree} distinct values, but has {count}; lower the degree."
        )
    total, rows = combine(np.array([values.sum(), len(values)]), sum)
    centre, norm = total / rows, np.sqrt(rows)
    constants = [centre, norm]
    x = values - centre
    previous, current = np.zeros(len(x)), np.full(len(x), 1 / norm)
    for _ in range(degree):
        shift = combine((x * current * current).sum(), sum)
        following = (x - shift) * current - norm * previous
        norm = np.sqrt(combine(np.square(following).sum(), sum))
        previous, current = current, following / norm
        constants += [shift, norm]
    return constants


def orthogonal_columns(values: Floats, constants: Floats) -> list[Floats]:
    x, shifts, norms = values - constants[0], constants[2::2], constants[1::2]
    columns: list[Floats] = [np.zeros(len(x)), np.full(len(x), 1 / norms[0])]
    for k, shift in enumerate(shifts):
        columns.append(((x - shift) * columns[-1] - norms[k] * columns[-2]) / norms[k + 1])
    return columns[2:]
