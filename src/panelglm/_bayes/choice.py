"""Which prior each parameter gets: the one named for it, the one for "*", or its default."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple

from panelglm._bayes.parameters import Form, Quantity
from panelglm._bayes.priors import FLAT, Prior, parse_prior
from panelglm._errors import ModelError, listed
from panelglm._estimation.model import Model

REST = "*"
DEFAULT_LKJ = Prior("lkj", (2.0,))


class Choice(NamedTuple):
    priors: dict[str, Prior]
    remarks: dict[str, str]  # on the defaults in use
    centred: set[str]  # the defaults that hold with the columns at their means
    eta: float = 1.0  # of the LKJ prior

    def lines(self, parameters: list[Quantity]) -> dict[str, str]:
        positive = {p.name for p in parameters if p.form != Form.SUM}
        return {
            name: str(prior)
            + ", above zero" * (name in positive)
            + ", with the columns at their means" * (name in self.centred)
            + self.remarks.get(name, "")
            for name, prior in self.priors.items()
        }


def _read(priors: object, names: list[str]) -> dict[str, Prior]:
    if priors is None:
        return {}
    if not isinstance(priors, Mapping):
        raise ModelError('priors maps names to distributions, as in {"x": "normal(0, 2.5)"}.')
    for key in priors:
        if key != REST and key not in names:
            near = get_close_matches(str(key)[:200], names, 1)
            raise ModelError(
                f"There is no parameter {key!r:.200} to give a prior to; the names are "
                f'{listed(names, 20)}, and "*" for the rest.'
                + (f" Did you mean {near[0]!r}?" if near else "")
            )
    return {key: parse_prior(text, key) for key, text in priors.items()}


def _check_fits(parameter: Quantity, prior: Prior) -> None:
    if prior.name == "lkj":
        raise ModelError(
            f"lkj is a prior for correlations, not for {parameter.name!r}; give it to cor(group)."
        )
    if prior.name == "exponential" and parameter.form == Form.SUM:
        raise ModelError(
            f"{parameter.name!r} can be negative, so it cannot have an exponential prior; "
            "use normal, student_t or cauchy."
        )
    if prior == FLAT and parameter.levels_off:
        raise ModelError(
            f"A flat prior on {parameter.name!r} makes the posterior improper, because the "
            f'likelihood levels off in its tail; use one such as "{parameter.default}".'
        )


def choose_priors(model: Model, parameters: list[Quantity], priors: object) -> Choice:
    cor = [f"cor({c.group})" for c in model.parameters.covariances if len(c.cells) > len(c.labels)]
    given = _read(priors, [parameter.name for parameter in parameters] + cor)
    rest, chosen, remarks, centred = given.get(REST), {}, {}, set()
    lkj = given.get(cor[0], rest if rest == FLAT else None) if cor else None
    for parameter in parameters:
        name = parameter.name
        prior = given.get(name, None if rest == FLAT and parameter.levels_off else rest)
        if prior is None:
            remarks[name] = f" (default{': flat would be improper' * (rest == FLAT)})"
            prior = (parameter.uncentred if lkj else None) or parameter.default
            if parameter.centred is not None and not (lkj and parameter.uncentred):
                centred |= {name, *(cor if parameter.uncentred else ())}
        _check_fits(parameter, prior)
        if parameter.sums.any():  # an aliased coefficient is not sampled
            chosen[name] = prior
    for name in cor:
        if lkj is None:
            lkj, remarks[name] = DEFAULT_LKJ, " (default)"
        if lkj.name not in ("flat", "lkj"):
            raise ModelError(f'The prior of {name!r} must be "lkj(eta)" or "flat"; not "{lkj}".')
        chosen[name] = lkj
    return Choice(chosen, remarks, centred, lkj.arguments[0] if lkj and lkj.arguments else 1.0)
