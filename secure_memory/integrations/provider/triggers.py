"""When to recall without being asked, and what for."""

import re
import threading
from dataclasses import dataclass
from typing import Any

from secure_memory.integrations.provider.window import shortened
from secure_memory.language import languages, names, reading, terms, tools
from secure_memory.language.sentences import sentences
from secure_memory.records import Hit

_READ_CHARS, _QUERY_CHARS, _MOST_NAMES, _MOST_REMEMBERED = 4000, 500, 16, 10_000


@dataclass(frozen=True, slots=True)
class Due:
    """A `topic` wants any hit. `names` want those that mention one, and say whether it surely is a name."""

    topic: str
    names: dict[str, bool]

    def mentioned_in(self, hit: Hit) -> bool:
        words = f" {names.key_of(hit.text)} "
        is_stated = hit.layer == "entries" and not hit.is_unconfirmed
        return any(
            f" {names.key_of(name)} " in words and (is_sure or is_stated or name in names.names(hit.text))
            for name, is_sure in self.names.items()
        )


class Triggers:
    def __init__(self, every_turns: int, after_tool_calls: int) -> None:
        self._every_turns, self._after_tool_calls = every_turns, after_tool_calls
        self._lock = threading.Lock()
        self._turns = self._tool_calls = 0
        # The user's latest own words.
        self.asked = self._topic = ""
        self._names: dict[str, bool] = {}
        # The names that were looked up for this window, oldest first.
        self._searched: dict[str, None] = {}

    def note(self, message: dict[str, Any], own: str) -> None:
        """Only the author's `own` words and the agent's calls steer recall; no tool, host or document does."""
        role = reading.role_of(message)
        calls = tools.calls_in(message) if role == "assistant" else []
        arguments = [reading.text_of({"arguments": call.arguments[:_READ_CHARS]}) for call in calls]
        said = shortened("\n".join([own, *arguments]), _READ_CHARS)
        touched = _names_in(said)
        with self._lock:
            self._names |= {name: is_sure for name, is_sure in touched.items() if name not in self._searched}
            self._names = dict(list(self._names.items())[-_MOST_NAMES:])
            self._tool_calls += len(calls)
            if role == "user" and own:
                self.asked, self._turns, self._tool_calls = shortened(own, _QUERY_CHARS), self._turns + 1, 0
                if self._every_turns and self._turns % self._every_turns == 0:
                    self._topic = self.asked
            elif self._after_tool_calls and self._tool_calls >= self._after_tool_calls:
                self._topic, self._tool_calls = f"{self.asked} {said[:_QUERY_CHARS]}", 0

    def due(self) -> Due:
        with self._lock:
            return Due(self._topic.strip(), dict(self._names))

    def settle(self, due: Due) -> None:
        """Until this is called, the recall stays due."""
        with self._lock:
            self._topic = "" if self._topic.strip() == due.topic else self._topic
            self._names = {name: is_sure for name, is_sure in self._names.items() if name not in due.names}
            self._searched = dict.fromkeys([*self._searched, *due.names][-_MOST_REMEMBERED:])

    def start_window(self) -> None:
        with self._lock:
            self._searched, self._names, self._topic = {}, {}, ""

    def clear(self) -> None:
        self.start_window()
        self.asked = ""


def _names_in(said: str) -> dict[str, bool]:
    """A sentence's first word may or may not be a name. A file is known by its last part, wherever it lies."""
    openers = (re.match(r"\w*", sentence) for sentence in sentences(said))
    found = {word[0]: False for word in openers if word and word[0].istitle()}
    found = {word: False for word in found if terms.fold(word) not in languages.EVERY_STOP_WORD}
    for name in names.names(said) + names.links(said):
        last = re.split(r"[/\\]", name)[-1]
        found[last if "." in last else name] = True
    return found
