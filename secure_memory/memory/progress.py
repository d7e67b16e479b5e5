"""How far the background has read a store's messages."""

from secure_memory._core.store import Work

# A new name has every store mined again, which suits an extractor that finds other entries.
_TASK = "statements"


def mined(work: Work) -> int:
    return int(work.values("SELECT coalesce(max(item), 0) FROM progress WHERE task = ?", (_TASK,)).fetchone()[0])


def set_mined(work: Work, item: int) -> None:
    work.put("progress", [{"task": _TASK, "item": item}])


def has_begun(work: Work) -> bool:
    return bool(work.values("SELECT 1 FROM progress WHERE task = ?", (_TASK,)).fetchone())


def is_by_earlier_version(work: Work) -> bool:
    """Whether another extractor has mined the store, and this one has not begun."""
    return bool(work.values("SELECT 1 FROM progress WHERE task = 'extraction'").fetchone()) and not has_begun(work)


def linking_task(*, by_words: bool, embedder: int) -> str:
    """A better judge, or another embedding model, reads the store again."""
    return f"changes by {'words' if by_words else 'model'} {embedder or ''}"


def linked(work: Work, task: str) -> int:
    """How far this task has come, or any that is at least as good."""
    pattern = task.replace("words", "*") + "*" * task.endswith(" ")
    return int(work.values("SELECT coalesce(max(item), 0) FROM progress WHERE task GLOB ?", (pattern,)).fetchone()[0])


def set_linked(work: Work, task: str, item: int) -> None:
    work.put("progress", [{"task": task, "item": item}])


def go_back_to(work: Work, item: int) -> None:
    """Have every task read the store again from an item on."""
    rows = work.select("SELECT task, ? AS item FROM progress WHERE item >= ?", (item - 1, item))
    work.put("progress", rows)
