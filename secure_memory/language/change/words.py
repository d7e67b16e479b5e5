"""What needs no installed model: a small vector for a statement's topic, and a linear model of the cues of change.

Both are fitted by tests/language/change/fit_change_words.py.
"""

import re
from collections.abc import Sized
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain, combinations, pairwise, product
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from secure_memory.language import date_tokens, languages, names, terms
from secure_memory.language.importance.features import features_of
from secure_memory.language.importance.lasting import use_of
from secure_memory.language.importance.named import named_features
from secure_memory.language.scratch import noted

TOPIC_ROWS, TOPIC_SIZE, CUE_ROWS = 2**14, 128, 2**16
# Enough of a word to stand for its other forms, in any of our languages.
_STEM_LETTERS = 5
_REACH, _USUAL_ROWS, _LONGEST_BARE_CHANGE = 30, 80, 160
_CODE = re.compile(r"[A-Z]+[-_/]?\d{2}[A-Z\d_/-]*")
_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_FIGURE = re.compile(rf"(?P<sign>[$€£])?(?P<number>{_NUMBER.pattern}) ?(?P<unit>[%$€£]|[^\W\d]+)?")
_NEGATION = re.compile(
    r"\b(?:not?|never|nicht|kein\w*|nie|ne|pas|jamais|nunca|nikdy)\b|(?<=can)(?:not|['’]t)|(?<!ca)n['’]t\b"
)
# How Czech negates a verb. Other words that begin so lose it in both statements alike.
_NEGATING_PREFIX = re.compile(r"\bne(?=\w\w)")
# For folded text. How much each counts is fitted.
_SIGNS = {
    name: re.compile(rf"\b(?:{pattern})\b", re.VERBOSE)
    for name, pattern in {
        "own change": r"""(?:i|we)(?:.ve|.m|.re|\ have|\ am)?(?:\ just|\ finally|\ recently)?
            \ (?:now|moved|switched|changed|quit|left|sold|stopped|cancell?ed|dropped|gave\ up|no\ longer)
            |umgezogen|gewechselt|gekundigt|verkauft|demenage\w*|demissionne|vendu|mude|mudado|cambie|vendi
            |prestehoval\w*|prodal\w*""",
        "change": r"moved|switched|changed|instead|stattdessen|geandert|desormais|cambiado|zmenil\w*",
        "now": r"now|jetzt|inzwischen|maintenant|ahora|ted|nyni",
        "end": r"no\ longer|any\ ?more|nicht\ mehr|kein\w*\ \w+\ mehr|ne\ \w+\ plus|ya\ no|uz\ ne\w+",
        "addition": r"also|too|as\ well|another|second|auch|zusatzlich|aussi|en\ plus|tambien|ademas|take|taky|navic",
        "supposing": r"if|might|would|could|thinking|maybe|wenn|falls|vielleicht|si|peut.etre|quizas?|kdyby\w*|mozna",
        "for a while": r"""this\ week\w*|until|while|today|tonight|diese\ woche|bis|cette\ semaine|esta\ semana
            |hasta|tento\ tyden""",
        "another": r"(?:my|meine?|mon|ma|mi|muj|moje)\ \w+\ (?:has|just|is|hat|ist|a|est|ha|se)|he|she|his|her|their",
    }.items()
}
# What takes back the last thing said, without naming it.
_TAKING_BACK = re.compile(
    r"""(?x)\W*(?:\w+\W+){0,2}(?:(?:scrap|scratch|forget|ignore|cancel)\ that|change\ of\ plans?|on\ second\ thoughts?
    |vergiss\ das|vergessen\ sie\ das|plananderung|oublie\w*\ ca|changement\ de\ plan|olvida\w*\ eso|cambio\ de\ plan\w*
    |zapomen\w*\ na\ to|zmena\ planu)\b"""
)
_NEW = re.compile(r"\b(?:new|neue\w?|nouve(?:au|l|lle)|nuev[oa]|nov[yae])\b")
_DENYING = re.compile(r"\b(?:not|nicht|statt|pas|non|no|ne|nikoli\w?|instead of) (\w+)\W*$")


class Weights(NamedTuple):
    topics: NDArray[np.float32]
    cues: NDArray[np.float32]


@noted
def content_words(text: str) -> set[str]:
    words = terms.words_of(terms.fold(text))
    language = languages.guess(words)
    kept = [word for word in words if word not in languages.STOP_WORDS[language]]
    return {stem[:_STEM_LETTERS] for stem in terms.stems(kept, language)}


@noted
def values_in(text: str) -> set[str]:
    """The words of its names and numbers."""
    return content_words(" ".join([*names.names(text), *_NUMBER.findall(text)]))


def topic_rows(text: str) -> list[int]:
    stems = content_words(text) | {"0" for stem in content_words(text) if stem.isdigit()}
    return sorted(crc32(stem.encode()) % TOPIC_ROWS for stem in stems)


def topic_of(text: str) -> NDArray[np.float32]:
    """Of length 1, and close for statements about the same thing, such as a job and a first day at work."""
    vector: NDArray[np.float32] = shipped_weights().topics[topic_rows(text)].sum(0)
    return vector / (np.linalg.norm(vector) or np.float32(1))


def cue_rows(earlier: str, later: str) -> list[int]:
    """The later statement's words and pairs of words, and what it shares with the earlier."""
    old, new = content_words(earlier), content_words(later)
    words, stems, signs, own_rows = _cues_of(later)
    # Seen this way, "no longer X" and "X, too" are the same whatever X is.
    shapes = ["=" if stem in old else "+" if stem in new else word for word, stem in zip(words, stems, strict=True)]
    old_values, new_values = values_in(earlier), values_in(later)
    numbers = [set(_NUMBER.findall(text)) for text in (earlier, later)]
    compared = [
        f"shared {round(4 * len(old & new) / max(1, min(len(old), len(new))))}",
        f"values {bool(old_values - new)} {bool(new_values - old)} {bool(old_values & new)}",
        f"numbers {bool(numbers[0] - numbers[1])} {bool(numbers[1] - numbers[0])}",
        f"beside them {min(3, len(_beside(earlier, numbers[1]) & _beside(later, numbers[0])))}",
        f"lengths {min(3, len(old) // 4)} {min(3, len(new) // 4)}",
        f"in common {min(5, len(old & new))}",
    ]
    grams = [*map("|".join, pairwise(["^", *shapes, "$"]))]
    return sorted(own_rows.union(_rows(grams), _rows_of_comparison(tuple(compared), signs)))


@noted
def _cues_of(later: str) -> tuple[list[str], list[str], tuple[str, ...], set[int]]:
    """What does not depend on the earlier statement: words, stems, signs and their rows."""
    folded = terms.fold(later)
    words = terms.words_of(folded)
    stems = [stem[:_STEM_LETTERS] for stem in terms.stems(words, languages.guess(words))]
    words = ["0" if word.isdigit() else word for word in words]
    grams = [*words, *[f"{word[:4]}~" for word in words], *map(" ".join, pairwise(["^", *words, "$"])), "always"]
    # Classes of words carry over to wordings and languages of which there are few examples.
    grams += [f"class {row}" for row in features_of(later, "user").named] + [f"use {use_of(later).likeliest}"]
    signs = [f"sign {name}" for name, pattern in _SIGNS.items() if pattern.search(folded)] or ["no sign"]
    return words, stems, tuple(signs), _rows(grams)


@lru_cache(4096)
def _rows_of_comparison(compared: tuple[str, ...], signs: tuple[str, ...]) -> set[int]:
    """These hold no word of the text."""
    grams = [*compared, *map("&".join, [*combinations(compared, 2), *product(signs, [*signs, *compared])])]
    return _rows(grams + [f"{sign} {n}" for sign in signs for n in range(4)])


def _rows(grams: list[str]) -> set[int]:
    return {row % CUE_ROWS for row in map(crc32, map(str.encode, grams))}


def value_of_each(rows: Sized) -> float:
    """Otherwise a long statement would seem the surer for its length alone."""
    return float((_USUAL_ROWS / len(rows)) ** 0.75)


def _beside(text: str, known: set[str]) -> set[str]:
    """The words around each number that the other statement lacks: what is counted."""
    numbers = [number for number in _NUMBER.finditer(text) if number[0] not in known]
    if not numbers:
        return set()
    around = " ".join(text[max(0, number.start() - _REACH) : number.end() + _REACH] for number in numbers)
    return {word for word in content_words(around) & content_words(text) if not word.isdigit()}


def chances(earlier: str, later: str) -> NDArray[np.float32]:
    """For two statements on one topic: how likely the later is to replace, end and correct the earlier."""
    rows = cue_rows(earlier, later)
    logits = shipped_weights().cues.take(rows, 0).sum(0) * value_of_each(rows)
    odds = np.exp(logits - logits.max())
    return np.asarray(odds[1:] / odds.sum())


@noted
def announces_a_change(text: str) -> bool:
    folded = terms.fold(text)
    return any(_SIGNS[name].search(folded) for name in ("own change", "change", "end"))


def gives_a_new_value(earlier: str, later: str) -> bool:
    """Whether two short statements have different names or numbers, and otherwise much the same words or a "now"."""
    if len(later) > _LONGEST_BARE_CHANGE or not swaps_a_value(earlier, later):
        return False
    old, new = (content_words(text) - values_in(text) for text in (earlier, later))
    is_alike = (
        2 * len(old & new) >= max(len(old), len(new)) or _SIGNS["now"].search(terms.fold(later)) or refers_back(later)
    )
    return bool(is_alike)


def swaps_a_value(earlier: str, later: str) -> bool:
    """Whether each has a name that the other lacks, or each a number."""
    lost, gained = values_in(earlier) - content_words(later), values_in(later) - content_words(earlier)
    return not set(map(str.isdigit, lost)).isdisjoint(map(str.isdigit, gained))


def restates_a_figure(earlier: str, later: str) -> bool:
    """Whether each has a number that the other lacks, in the same unit: "3 offers", and then "5 offers"."""

    def figures(text: str) -> set[tuple[str, str]]:
        found = ((one["number"], one["sign"] or one["unit"] or "") for one in _FIGURE.finditer(text))
        return {(number, word) for number, unit in found for word in (content_words(unit) if unit.isalpha() else unit)}

    old, new = figures(earlier), figures(later)
    return not {unit for _, unit in old - new}.isdisjoint(unit for _, unit in new - old)


def takes_back(text: str) -> bool:
    return bool(_TAKING_BACK.match(terms.fold(text)))


@noted
def refers_back(text: str) -> bool:
    """Whether it seems to take back or correct something."""
    is_correction = named_features().names.index("correction") in features_of(text, "user").named
    return is_correction or takes_back(text) or bool(_denied(text))


def corrects_a_value(earlier: str, later: str) -> bool:
    """As in "28, not 82", after a statement that has the 82 and lacks the 28."""
    denied, old, new = _denied(later), content_words(earlier), values_in(later)
    return bool(denied and content_words(denied) & new & old and new - old)


@noted
def _denied(text: str) -> str:
    return found[1] if (found := _DENYING.search(terms.fold(text))) else ""


def differ_in_a_value_alone(one: str, other: str) -> bool:
    """Whether they say the same but for a name, a number or a negation."""
    (frame, claim), (other_frame, counterclaim) = _frame(one), _frame(other)
    return bool(frame) and frame == other_frame and claim != counterclaim


def number_different_things(earlier: str, later: str) -> bool:
    """As two invoices do: each has a code of letters and digits that the other lacks, and no change is announced."""
    old, new = ({name for name in names.identifiers(text) if _CODE.fullmatch(name)} for text in (earlier, later))
    return bool(old - new and new - old) and not _signals_a_change(later)


def measure_different_things(earlier: str, later: str) -> bool:
    """As a rent and a salary do: they lead up to different numbers alike, but for a word or two of their subject."""
    old, new = _up_to_a_figure(earlier, later), _up_to_a_figure(later, earlier)
    if not (old and new and old[-1] == new[-1]) or _signals_a_change(later):
        return False

    def names_its_own(own: set[str], text: str, other: str) -> bool:
        """Neither a date nor "new" names a thing."""
        folded = terms.fold(text)
        tokens = (token for _, tokens in date_tokens.by_language(folded) for token in tokens)
        own -= {*_NEW.findall(folded), *(folded[one.start : one.end] for one in tokens if one.letter in "MmSWD")}
        return len(own) <= 2 and bool(content_words(" ".join(own)) & content_words(text) - content_words(other))

    return names_its_own({*old} - {*new}, earlier, later) and names_its_own({*new} - {*old}, later, earlier)


def _up_to_a_figure(text: str, other: str) -> list[str]:
    """The words ahead of the first number that the other lacks."""
    known = _NUMBER.findall(other)
    end = next((number.start() for number in _NUMBER.finditer(text) if number[0] not in known), 0)
    return terms.words_of(terms.fold(text[:end]))


def share_only_a_unit(earlier: str, later: str) -> bool:
    """Whether both give figures, and neither a word in common nor a sign of change says that those are of one thing."""
    figures = [[*_FIGURE.finditer(text)] for text in (earlier, later)]
    units = content_words(" ".join(figure["unit"] or "" for figure in chain(*figures)))
    return all(figures) and content_words(earlier) & content_words(later) <= units and not _signals_a_change(later)


def _signals_a_change(text: str) -> bool:
    return announces_a_change(text) or bool(_SIGNS["now"].search(terms.fold(text))) or refers_back(text)


def say_the_same(one: str, other: str) -> bool:
    """As far as words tell: they differ only in endings, order and small words."""
    return (
        content_words(one) == content_words(other)
        and _frame(one)[1] == _frame(other)[1]
        and not announces_a_change(other)
    )


@noted
def _frame(text: str) -> tuple[set[str], object]:
    # The first name may be whom the statement is about, so only the last is taken as its value.
    value = [*names.names(text)[-1:], *_NUMBER.findall(text)]
    folded, negations = _NEGATION.subn(" ", terms.fold(text))
    folded, prefixes = _NEGATING_PREFIX.subn("", folded)
    words = terms.words_of(folded)
    language = languages.guess(words)
    varying = set(terms.words_of(_NEGATING_PREFIX.sub("", terms.fold(" ".join(value)))))
    frame = [word for word in words if word not in varying and word not in languages.STOP_WORDS[language]]
    return set(terms.stems(frame, language)), (value, bool(negations), prefixes)


@cache
def shipped_weights() -> Weights:
    with files(__package__).joinpath("weights.npz").open("rb") as file:
        stored = np.load(file, allow_pickle=False)
        return Weights(stored["topics"].astype(np.float32), stored["cues"].astype(np.float32))
