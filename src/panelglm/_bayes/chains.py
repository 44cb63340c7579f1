"""Running nutpie's NUTS on a whitened density."""

import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from panelglm._design import Floats
from panelglm._errors import ModelError
from panelglm._extras import require
from panelglm._kernels import core

STATISTICS = ("diverging", "maxdepth_reached", "depth", "n_steps", "step_size", "energy", "logp")


class ChainSettings(NamedTuple):
    chains: int
    draws: int
    tune: int
    target_accept: float
    cores: int


def bayes_module(name: str) -> ModuleType:
    with warnings.catch_warnings():  # ArviZ announces its next version on import
        warnings.filterwarnings("ignore", r"\s*ArviZ", FutureWarning)
        return require(name, "bayes")


def run_chains(
    make_density: Callable[[], core.Mapped], size: int, settings: ChainSettings, seed: int
) -> tuple[Floats, dict[str, Any]]:
    """The draws, as chains by draws by `size`, and the sampler's statistics for each."""
    from tqdm.auto import tqdm

    nutpie, pyfunc = bayes_module("nutpie"), bayes_module("nutpie.compiled_pyfunc")
    tally = core.Tally()

    def start(seed: int) -> Floats:
        """Wider than the posterior, for R-hat's sake; or far nearer, if those are refused."""
        generator = np.random.default_rng(seed)
        return generator.uniform(-2, 2, size) * generator.choice([1.0, 1e-3], p=[0.95, 0.05])

    model = pyfunc.from_pyfunc(
        size,
        lambda: partial(core.value_and_gradient, make_density()),
        lambda *seeds: tally,
        [np.dtype(float)],
        [(size,)],
        ["z"],
        make_initial_point_fn=start,
    )
    sampler = nutpie.sample(
        model,
        **settings._asdict(),
        seed=seed,
        save_warmup=False,
        progress_bar=False,
        blocking=False,
    )
    total, trace = settings.chains * (settings.tune + settings.draws), None
    with tqdm(
        total=total, desc="Sampling", unit=" draws", delay=1, leave=False, disable=None
    ) as bar:
        while trace is None:
            try:
                trace = sampler.wait(timeout=0.2)
            except TimeoutError:
                bar.update(tally.count - bar.n)
            except KeyboardInterrupt:
                sampler.cancel()
                raise
            except RuntimeError as error:
                raise ModelError(
                    f"The sampler stopped ({str(error).splitlines()[0]}); try tighter priors, or a "
                    "link under which every mean is valid."
                ) from error
    statistics = {name: trace["sample_stats"][name].to_numpy() for name in STATISTICS}
    return trace["posterior"]["z"].to_numpy(), statistics
