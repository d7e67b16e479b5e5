"""Finding a statement in other words. They must say the same in the same order, since order is meaning."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from secure_memory.language import languages, terms
from secure_memory.language.judge import numerals

_LETTER = rf"[^\W_{terms.UNSPACED}]"
_TOKEN = re.compile(
    r"(?i:(?P<not>\b(?:(?:do|does|must|shall|should)(?:n['’]t|\s+not|\s+never)|never|not)\b(?!\s+(?:always|all)\b)))"
    rf"|{numerals.DIGITS}(?![-_/@]?{_LETTER})"
    rf"|(?:(?<!\S)--?)?{_LETTER}+(?:[-_./:@\\]{{1,3}}{_LETTER}+)*+(?:\+\+|#)?"
    r"|[!<>=]=+|[-=]>|[^\s.,;:!?\"'()*`‐‑–—\-«»„“”‘’¿¡…。，、！？]"
)
# Words in one group may stand for each other.
_SAME = {
    "not": "nicht nie niemals pas jamais nunca",
    "ne": "n",
    ">": "over above exceeding uber nad",
    "<": "under below unter pod",
    "%": "percent prozent procent",
    "only": "solely nur seulement uniquement solo solamente pouze jen",
    "<may>": "may can peut peuvent puede pueden muze mohou kann konnen",
    "<must>": "must shall muss mussen doit doivent debe deben musi",
    "<need>": """need needs needed require requires required braucht brauchen benotigt benotigen erfordert erfordern
        exige exigent necessite necessitent necesita necesitan requiere requieren
        vyzaduje vyzaduji potrebuje potrebuji""",
    "<chose>": "chose chosen picked selected",
}
_GROUP_OF = {word: group for group, words in _SAME.items() for word in words.split()}
_COPULAS = frozenset("is are was were be been".split())
# Articles, copulas and filler, which a paraphrase may change, add or drop.
_LIGHT = frozenset("a an the its our s please just really simply".split()) | _COPULAS
_LIGHT_ABROAD = _LIGHT.union(
    """der die das den dem des ein eine einen einem einer ist sind bitte le la les l un une est sont
    el los las una es son je jsou prosim""".split()
) - {"a", "an", "was"}
# A paraphrase may add these, but not drop them.
_EMPHASIS = frozenset("always still also immer stets toujours siempre vzdy".split())
_UNSTEMMED = frozenset({*_SAME, *_EMPHASIS, *languages.EVERY_STOP_WORD})
_FRONTED = frozenset("for in on at before after during if when".split())


class _Word(NamedTuple):
    key: str
    typed: str
    start: int
    end: int


class Reader(NamedTuple):
    """Reads any text by the language and the number format of one statement."""

    language: int
    grouping: re.Pattern[str]

    def words(self, text: str) -> list[_Word]:
        light = _LIGHT if self.language == languages.ENGLISH else _LIGHT_ABROAD
        found, previous = [], ""
        for token in _TOKEN.finditer(text):
            # A capital letter by itself, as in `plan A`, is a name.
            is_letter = token[0] == "A" and text[max(0, token.start() - 2) : token.start()].strip().isalnum()
            parts = ["not"] if token["not"] else token[0].split("-")
            for typed in parts if all(map(str.isalpha, parts)) else [token[0]]:
                if is_letter or (numerals.fold(typed) not in light or (len(typed) > 1 and typed.isupper())):
                    # Who `is owed` does not owe.
                    is_passive = previous in _COPULAS and typed.endswith("ed") and typed not in _GROUP_OF
                    found.append(_Word(self._key(typed) + "<passive>" * is_passive, typed, *token.span()))
                previous = typed
        return found

    def _key(self, typed: str) -> str:
        # Bits and bytes differ only in case.
        if re.fullmatch(r"\d*[kKMGT]i?[bB]", typed):
            return typed
        word = numerals.fold(typed)
        word = numerals.value_of(word, self.grouping) or _GROUP_OF.get(word, word)
        return terms.stems([word], self.language)[0] if word.isalpha() and word not in _UNSTEMMED else word


class Statement:
    def __init__(self, text: str) -> None:
        folded = numerals.fold(text)
        self.reader = Reader(languages.guess(terms.words_of(folded)), numerals.grouping_in(folded))
        self._words = self.reader.words(text)
        self._active = _active(self._words, text)
        self.keys = [word.key for word in self._words]

    def places_in(self, text: str) -> Iterator[tuple[int, int]]:
        added = _EMPHASIS.difference(self.keys)
        read = self.reader.words(text)
        # In `not always`, the second word is no emphasis.
        words = [word for at, word in enumerate(read) if word.key not in added or (at and read[at - 1].key == "not")]
        keys, length = [word.key for word in words], len(self.keys)
        for at, key in enumerate(keys):
            if key == self.keys[0] and _is_same(self._words, run := words[at : at + length]):
                # The parts of a compound, such as `Anna-Lena`, share their place.
                neighbours = {word.start for word in words[at - 1 : at] + words[at + length : at + length + 1]}
                if neighbours.isdisjoint((run[0].start, run[-1].start)):
                    yield run[0].start, run[-1].end
        if self._active and keys != self.keys and _is_same(self._active, _active(words, text)):
            yield words[0].start, words[-1].end

    def is_contradicted_by(self, text: str) -> bool:
        """Whether the text is this statement with a `not` added or dropped, and nothing else."""
        keys = [word.key for word in self.reader.words(text)]
        ours, theirs = ([key for key in each if key not in ("not", "ne", "no")] for each in (self.keys, keys))
        return ours == theirs and (len(ours) == len(self.keys)) != (len(theirs) == len(keys))


def _is_same(ours: list[_Word], theirs: list[_Word]) -> bool:
    """Two names may share a stem, so what both write with a capital may differ only as a plural does."""
    return len(ours) == len(theirs) and all(
        a.key == b.key and (not (a.typed.istitle() and b.typed.istitle()) or _singular(a) == _singular(b))
        for a, b in zip(ours, theirs, strict=True)
    )


def _singular(word: _Word) -> str:
    return re.sub(r"(?:s|(?<=ung)en|(?<=e)n)\Z", "", terms.fold(word.typed))


def _active(words: list[_Word], text: str) -> list[_Word]:
    """Undoes the English changes of order that keep the meaning: `For A, B`, `B is required for A`, `B was chosen`."""
    if words and words[0].key in _FRONTED and (comma := text.find(", ", words[0].end)) > 0:
        words = sorted(words, key=lambda word: word.start < comma)
    words = [word for word in words if word.key != "we"]
    for at, word in enumerate(words):
        if word.typed in ("required", "needed") and [after.key for after in words[at + 1 : at + 2]] == ["for"]:
            return [*words[at + 2 :], word, *words[:at]]
        if word.key == "<chose>" and text[: word.start].endswith(("was ", "were ")):
            return [word, *words[:at], *words[at + 1 :]]
    return words
