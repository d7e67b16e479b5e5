"""A query as the phrases to look for. No character in it is ever syntax."""

import re
from dataclasses import dataclass

from secure_memory.memory.search import languages, terms

_MOST_PHRASES = 64
_UNSPACED = re.compile(f"[{terms.UNSPACED}]")
_UNSPACED_RUN = re.compile(f"[{terms.UNSPACED}]+")


@dataclass(frozen=True, slots=True)
class Phrase:
    """`terms` has, for each word, its stem in every language that the store holds."""

    words: tuple[str, ...]
    terms: list[list[int]]
    stem: str


def phrase_of(words: tuple[str, ...], store_languages: list[int]) -> Phrase:
    stems = [terms.stems(list(words), language) for language in store_languages or [languages.ENGLISH]]
    choices = [sorted(set(map(terms.term, spellings))) for spellings in zip(*stems, strict=True)]
    return Phrase(words, choices, "".join(words) if len(words) > 1 else min((stem[0] for stem in stems), key=len))


def parse(query: str, store_languages: list[int]) -> list[Phrase]:
    folded = terms.fold(query)
    words = [word for word in terms.words_of(folded) if not _UNSPACED.match(word)]
    language = languages.guess(words)
    stop_words = languages.STOP_WORDS[language if language in store_languages else languages.ENGLISH]
    phrases: list[tuple[str, ...]] = [(word,) for word in words if word not in stop_words]
    for run in _UNSPACED_RUN.findall(folded):
        phrases += [tuple(run[start : start + 2]) for start in range(max(1, len(run) - 1))]
    distinct = list(dict.fromkeys(phrases or [(word,) for word in words]))
    return [phrase_of(words, store_languages) for words in distinct[:_MOST_PHRASES]]
