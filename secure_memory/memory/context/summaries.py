"""Summaries: for each block of a session, its sentences that are worth keeping, each tied to its messages."""

from secure_memory import clock, inputs
from secure_memory.memory import archive
from secure_memory.records import Summary
from secure_memory.store.work import Work


def everything(work: Work) -> list[Summary]:
    rows = work.select("SELECT * FROM summaries ORDER BY id")
    work.release(row["id"] for row in rows)
    return [
        Summary(
            row["session"],
            "\n".join(sentence["text"] for sentence in inputs.decode_object(row["body"])["sentences"]),
            archive.ids_of(work, row["sources"]),
            clock.from_micros(row["stored_at"]),
        )
        for row in rows
    ]
