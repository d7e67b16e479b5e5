"""What corrected entries take out of the summaries."""

import json

from secure_memory import inputs
from secure_memory.store.work import Work


class Corrections:
    """An entry that was a picked sentence takes out that sentence. Any other takes out all of its messages'."""

    def __init__(self, work: Work) -> None:
        rows = work.select(
            """SELECT * FROM entries WHERE status = 'corrected' OR instr(body, CAST('"corrects"' AS BLOB))"""
        )
        present = {row["entry_id"] for row in rows}
        self._quotes: list[tuple[str, int]] = []
        self._touched: set[int] = set()
        self._wholly: set[int] = set()
        for row in rows:
            body, sources = inputs.decode_object(row["body"]), json.loads(row["sources"])
            if "corrects" in body:
                # Once the wrong entry is forgotten, only its successor tells that something was wrong there.
                self._wholly.update(sources * (body["corrects"] not in present))
            elif row["status"] == "corrected" and row["derived"] and "evidence" not in body:
                self._quotes.append((body["text"], row["valid_until"]))
                self._touched.update(sources)
            elif row["status"] == "corrected":
                self._wholly.update(sources)

    def void(self, sentence: str, items: list[int], at: int, *, is_picked: bool) -> bool:
        """Whoever says the same again after the correction means it."""
        is_touched = not self._touched.isdisjoint(items)
        is_quoted = any(quote in sentence and (is_touched or at <= until) for quote, until in self._quotes)
        return is_quoted or (is_touched and not is_picked) or not self._wholly.isdisjoint(items)
