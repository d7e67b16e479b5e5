"""Claude Code's hooks: restore the context at the start, recall for a prompt, and archive what was said."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from secure_memory import formats
from secure_memory._base import inputs
from secure_memory.errors import InvalidInput, LimitExceeded, MessageConflict, SpecialCategoryRefused, UnreadableFile
from secure_memory.integrations.provider.window import SHOWN_HITS, Window, quoted_hits, shortened
from secure_memory.integrations.wire.calls import AnyMemory
from secure_memory.language import languages, terms
from secure_memory.memory.archive import id_beside
from secure_memory.memory.context.quoting import as_block
from secure_memory.records import NewMessage

# How long the hook of each event may run. Nobody waits for the last one.
SECONDS = {"SessionStart": 15, "UserPromptSubmit": 10, "PreCompact": 45, "SessionEnd": 300}
# From 10,000 on, Claude Code shows the model only a preview. It counts in UTF-16.
_MOST_UNITS = 9900
_BATCH_MESSAGES, _QUERY_CHARS = 500, 2000
# A prompt of such words alone would only bring up every earlier "ok, go on".
_ASKING_NOTHING = languages.EVERY_STOP_WORD | set(
    """ok okay yes yep sure good great thanks thank please continue proceed go ahead danke bitte weiter oui merci
    gracias vale ano diky""".split()
)
_OURS = " claude-code hook "


def read_event(data: bytes) -> dict[str, Any]:
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict) or not isinstance(event.get("hook_event_name"), str):
        raise InvalidInput("Stdin must hold a hook's event: a JSON object with `hook_event_name`.")
    return event


def restore(memory: AnyMemory, event: dict[str, Any]) -> dict[str, Any]:
    """What a SessionStart hook prints."""
    return _printed(event, _context(memory, event))


def answer(memory: AnyMemory, event: dict[str, Any]) -> dict[str, Any]:
    """What a UserPromptSubmit hook prints. It stays in the window, so it is only what the window lacks."""
    window, prompt = Window(), inputs.check_text(event.get("prompt"), "prompt", most=sys.maxsize, blank=True)
    query = shortened(window.add({"role": "user", "content": prompt}), _QUERY_CHARS)
    if set(terms.words_of(terms.fold(query))) <= _ASKING_NOTHING:
        return {}
    lines = _since_compaction(_transcript(event))
    for line in lines:
        window.add(line, f"{line.get('sessionId')}/{line.get('uuid')}")
    if not lines:
        # The transcript is begun only with the first prompt, when the model has the start's context already.
        window.add_quoted(_context(memory, event).split("\n"))
    hits = quoted_hits(window.recall(memory.recall, query, SHOWN_HITS))
    return _printed(event, as_block(["## For this question", *hits])) if hits else {}


def _printed(event: dict[str, Any], text: str) -> dict[str, Any]:
    return {"hookSpecificOutput": {"hookEventName": event["hook_event_name"], "additionalContext": text}}


def _context(memory: AnyMemory, event: dict[str, Any]) -> str:
    session, chars = inputs.check_id(event.get("session_id"), "session id"), _MOST_UNITS
    while True:
        text = memory.context(session, max_chars=chars).text
        units = len(text.encode("utf-16-le", "surrogatepass")) // 2
        if units <= _MOST_UNITS:
            return text
        chars = len(text) * _MOST_UNITS // units


def _transcript(event: dict[str, Any]) -> Path:
    return Path(inputs.check_text(event.get("transcript_path"), "transcript's path")).expanduser()


def _since_compaction(path: Path) -> list[dict[str, Any]]:
    """The lines that the model still sees, what hooks gave it included. What cannot be read costs only a repeat."""
    lines: list[dict[str, Any]] = []
    with suppress(OSError), path.open("rb") as file:
        for data in file:
            with suppress(ValueError, RecursionError):
                match json.loads(data):
                    case {"isSidechain": True}:
                        pass
                    case {"subtype": "compact_boundary"} | {"isCompactSummary": True} as line:
                        lines = [line]
                    case {"type": "user" | "assistant" | "attachment"} as line:
                        lines.append(line)
    return lines


def archive(memory: AnyMemory, event: dict[str, Any]) -> None:
    """Add what is new in the transcript and its subagents'. All that can be stored is, before any fault is raised."""
    path = _transcript(event)
    faults: list[Exception] = []
    # The main transcript comes last, so that its turns are the session's latest.
    for file in [*sorted((path.parent / path.stem / "subagents").rglob("agent-*.jsonl")), path]:
        for (session, _), run in groupby(enumerate(_read(file, faults)), _batch_of):
            faults += _store(memory, session, [found.message for _, found in run])
    # An embedded vault has no other chance to write summaries and entries.
    memory.flush()
    if faults:
        raise faults[0]


def _read(path: Path, faults: list[Exception]) -> Iterator[formats.Found]:
    # A session in which nothing was said has no transcript.
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        if not path.is_file():
            raise UnreadableFile("The transcript is not a regular file.")
        yield from (found for found in formats.read_file(path) if isinstance(found, formats.Found))
    except (UnreadableFile, LimitExceeded) as error:
        # The file is named after the session.
        faults.append(type(error)(str(error).replace(path.name, "The transcript")))


def _batch_of(numbered: tuple[int, formats.Found]) -> tuple[str, int]:
    return numbered[1].session, numbered[0] // _BATCH_MESSAGES


def _store(memory: AnyMemory, session: str, batch: list[NewMessage]) -> list[Exception]:
    """A refusal takes its whole batch with it, so halve the batch until the message is found."""
    try:
        memory.add_many(session, batch)
    except (MessageConflict, SpecialCategoryRefused, LimitExceeded) as refusal:
        if half := len(batch) // 2:
            return _store(memory, session, batch[:half]) + _store(memory, session, batch[half:])
        [message] = batch
        if not isinstance(refusal, MessageConflict):
            return [type(refusal)(f"A message was left out, and the others were archived: {refusal}")]
        # The id that `import` gives, so that importing the same transcript adds nothing.
        taken = str(message.id)
        return _store(memory, session, [replace(message, id=id_beside(taken, taken, session, message.raw))])
    return []


def merge(settings: dict[str, Any], hook: list[str]) -> None:
    """Put our hooks into Claude Code's settings, in the place of any earlier ones of ours."""
    events = settings.setdefault("hooks", {})
    for event, seconds in SECONDS.items():
        groups = events.setdefault(event, []) if isinstance(events, dict) else None
        if not isinstance(groups, list):
            raise UnreadableFile(f"`hooks` must be an object, and `hooks.{event}` a list.")
        command = shlex.join([*hook, f"--timeout-seconds={seconds}"])
        if event == "SessionEnd":
            # Claude Code allows it 1.5 seconds, which starting Python can use up.
            command = f'event=$(cat); printf %s "$event" | nohup {command} >/dev/null 2>&1 &'
        else:
            # Exit 2 would block the user, and is what a version without this command would give.
            command += " || exit 1"
        earlier = [found for group in groups for found in _hooks_of(group) if _OURS in str(found.get("command"))]
        for found in earlier:
            found["command"] = command
        if not earlier:
            groups.append({"hooks": [{"type": "command", "command": command}]})


def _hooks_of(group: object) -> list[dict[str, Any]]:
    hooks = group.get("hooks") if isinstance(group, dict) else None
    return [hook for hook in hooks if isinstance(hook, dict)] if isinstance(hooks, list) else []
