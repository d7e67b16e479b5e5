"""Classes of words and phrases that mean the same across languages. The fitted model decides what each is worth."""

from importlib.resources import files

from secure_memory.memory.search.terms import fold

# Stems and endings are filed under this many letters, so none may be shorter.
_KEY = 4
_Table = dict[str, list[tuple[str, int]]]


class Cues:
    """The classes of `cues.txt`, numbered in their order there."""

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
                    self._file(cue, len(self.names) - 1)

    def _file(self, cue: str, number: int) -> None:
        bare = cue.strip("*").replace("_", " ")
        if "_" in cue or "*" not in cue:
            table, key = self._by_word, bare.split()[0]
        elif len(bare) < _KEY:
            raise ValueError(f"The cue {cue} is too short to be found.")
        elif cue.startswith("*"):
            table, key = self._by_ending, bare[-_KEY:]
        else:
            table, key = self._by_stem, bare[:_KEY]
        table.setdefault(key, []).append((bare if cue.endswith("*") else bare + " ", number))

    def find(self, words: list[str], line: str) -> set[int]:
        """The classes present. `line` is the words with a space before, between and after them."""
        found = set()
        by_word, by_stem, by_ending = self._by_word.get, self._by_stem.get, self._by_ending.get
        start = 1
        for word in words:
            for cue, number in by_word(word, ()):
                if line.startswith(cue, start):
                    found.add(number)
            start += len(word) + 1
            if len(word) >= _KEY:
                for cue, number in by_stem(word[:_KEY], ()):
                    if word.startswith(cue):
                        found.add(number)
                for cue, number in by_ending(word[-_KEY:], ()):
                    if line.endswith(cue, 0, start):
                        found.add(number)
        return found
