"""Labels for exponentiated coefficients. Intercepts and thresholds are not ratios."""

from collections.abc import Iterable, Mapping

from panelglm._inference.intervals import Meaning


def scale_name(meanings: Mapping[str, Meaning]) -> str:
    ratios = [meaning for meaning in meanings.values() if meaning.is_ratio]
    return " or ".join(dict.fromkeys(map(str, ratios or meanings.values())))


def term_label(term: str, fits: Iterable[Mapping[str, Meaning]]) -> str:
    found = dict.fromkeys(meanings[term] for meanings in fits if term in meanings)
    baselines = [meaning.quantity for meaning in found if not meaning.is_ratio]
    return f"{term}: baseline {' or '.join(baselines)}" if baselines else term
