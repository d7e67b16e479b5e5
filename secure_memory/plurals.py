"""Numbers in sentences."""

_MANY_OF = {"entry": "entries", "match": "matches", "person": "people", "summary": "summaries", "witness": "witnesses"}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else _MANY_OF.get(noun, noun + 's')}"
