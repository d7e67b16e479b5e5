"""Classes of words and phrases that mean the same across languages. The fitted model decides what each is worth."""

from importlib.resources import files
from itertools import chain
from operator import itemgetter

from secure_memory.memory.search.terms import fold

# Stems and endings are filed under this many letters, so none may be shorter.
_KEY = 4
_STEM, _ENDING = itemgetter(slice(_KEY)), itemgetter(slice(-_KEY, None))
_Table = dict[str, list[tuple[str, str]]]


class Cues:
    """The classes of `cues.txt`."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._by_word: _Table = {}
        self._by_stem: _Table = {}
        self._by_ending: _Table = {}
        for line in files(__package__).joinpath("cues.txt").read_text("utf-8").splitlines():
            if line.startswith("["):
                self.names.append(line.strip("[]"))
            elif not line.startswith("#"):
                for cue in fold(line).split():
                    self._file(cue, self.names[-1])

    def _file(self, cue: str, name: str) -> None:
        bare = cue.strip("*").replace("_", " ")
        if "_" in cue or "*" not in cue:
            table, key = self._by_word, bare.split()[0]
        elif len(bare) < _KEY:
            raise ValueError(f"The cue {cue} is too short to be found.")
        elif cue.startswith("*"):
            table, key = self._by_ending, bare[-_KEY:]
        else:
            table, key = self._by_stem, bare[:_KEY]
        start = "" if cue.startswith("*") else " "
        end = "" if cue.endswith("*") else " "
        table.setdefault(key, []).append((start + bare + end, name))

    def find(self, words: list[str], line: str) -> set[str]:
        """The classes of the cues that begin in `words`. `line` is the text's words, each between spaces."""
        candidates = chain(
            *filter(None, map(self._by_word.get, words)),
            *filter(None, map(self._by_stem.get, map(_STEM, words))),
            *filter(None, map(self._by_ending.get, map(_ENDING, words))),
        )
        return {name for cue, name in candidates if cue in line}
