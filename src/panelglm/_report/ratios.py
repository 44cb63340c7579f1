"""Labels for exponentiated coefficients. Intercepts and thresholds are not ratios."""

from collections.abc import Iterable, Mapping

Meanings = Mapping[str, str]  # by coefficient: "odds ratio", "odds", "rate ratio" and so on


def scale_name(meanings: Meanings) -> str:
    ratios = [meaning for meaning in meanings.values() if meaning.endswith(" ratio")]
    return " or ".join(dict.fromkeys(ratios or meanings.values()))


def term_label(term: str, fits: Iterable[Meanings]) -> str:
    found = dict.fromkeys(meanings[term] for meanings in fits if term in meanings)
    baselines = [meaning for meaning in found if not meaning.endswith(" ratio")]
    return f"{term}: baseline {' or '.join(baselines)}" if baselines else term
