"""The part of a long text that shows why it was recalled."""

from secure_memory.memory.search.terms import fold

WHOLE_UP_TO = 2000
_WINDOW = 600


def excerpt(text: str, weighted_needles: dict[str, float]) -> str:
    if len(text) <= WHOLE_UP_TO:
        return text

    def weight(start: int) -> float:
        window = fold(text[start : start + _WINDOW])
        return sum(value for needle, value in weighted_needles.items() if needle in window)

    # Windows overlap, so that no match is lost on a boundary, and the margin keeps it off the excerpt's edge.
    best = max(range(0, len(text), _WINDOW // 2), key=weight)
    start, end = max(0, best - _WINDOW // 4), best + _WINDOW + _WINDOW // 4
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")
