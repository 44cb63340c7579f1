"""What summaries, tables and plots all say of a fit, in words. None of it needs the rows."""

from collections.abc import Iterable, Mapping

from panelglm._inference.intervals import Meaning
from panelglm._results.fitted import Fitted


def covariance_name(fitted: Fitted, counted: bool = True) -> str:
    return fitted.estimates.covariance.describe(counted) or "model-based"


def likelihood_name(fitted: Fitted) -> str:
    own = fitted.effects.likelihood_name(fitted.family)
    return "REML log-likelihood" if fitted.restricted else own


def scale_name(meanings: Mapping[str, Meaning]) -> str:
    ratios = [meaning for meaning in meanings.values() if meaning.is_ratio]
    return " or ".join(dict.fromkeys(map(str, ratios or meanings.values())))


def baseline_tag(term: str, fits: Iterable[Mapping[str, Meaning]]) -> str:
    """To follow an exponentiated coefficient's name. Intercepts and thresholds are not ratios."""
    found = dict.fromkeys(meanings[term] for meanings in fits if term in meanings)
    baselines = [meaning.quantity for meaning in found if not meaning.is_ratio]
    return f": baseline {' or '.join(baselines)}" if baselines else ""
