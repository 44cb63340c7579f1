"""How many replicates, and from which seed."""

from typing import Any

import numpy as np

from panelglm._errors import ModelError
from panelglm._options import is_count

MOST_REPLICATES = 1_000_000


def check_replicates(name: str, count: Any, least: int = 1) -> int:
    if not (is_count(count) and least <= count <= MOST_REPLICATES):
        raise ModelError(
            f"{name} must be a whole number from {least} to {MOST_REPLICATES:,}, not {count!r}."
        )
    return int(count)


def check_seed(seed: Any) -> None:
    whole = isinstance(seed, int | np.integer) and seed >= 0
    if not (whole or seed is None or isinstance(seed, np.random.Generator)):
        raise ModelError(
            f"seed must be a whole number of zero or more, or a NumPy generator; not {seed!r}."
        )


def seed_sequence(seed: Any) -> np.random.SeedSequence:
    check_seed(seed)
    if isinstance(seed, np.random.Generator):
        seed = seed.integers(2**63)
    return np.random.SeedSequence(None if seed is None else int(seed))
