"""Numbers in digits, and in the words of English, German, French, Spanish and Czech. All text here is folded."""

import re

from secure_memory.language import languages, terms

# `un`, `una` and `eine` are left out, since they are articles too.
_WORDS_BY_VALUE = """0 zero cero nula, 1 one eins uno jeden jedna jedno jednu, 2 two zwei deux dos dva dve dvou,
    3 three drei trois tres tri, 4 four vier quatre cuatro ctyri, 5 five funf cinq cinco peti, 6 six sechs seis sest,
    7 seven sieben sept siete sedm, 8 eight acht huit ocho osm, 9 nine neun neuf nueve devet,
    10 ten zehn dix diez deset, 11 eleven elf onze jedenact, 12 twelve zwolf douze doce dvanact,
    13 thirteen dreizehn treize trece trinact, 14 fourteen vierzehn quatorze catorce ctrnact,
    15 fifteen funfzehn quinze quince patnact, 16 sixteen sechzehn seize dieciseis sestnact,
    17 seventeen siebzehn diecisiete sedmnact, 18 eighteen achtzehn dieciocho osmnact,
    19 nineteen neunzehn diecinueve devatenact, 20 twenty zwanzig vingt vingts veinte dvacet,
    30 thirty dreissig trente treinta tricet, 40 forty vierzig quarante cuarenta ctyricet,
    50 fifty funfzig cinquante cincuenta padesat, 60 sixty sechzig soixante sesenta sedesat,
    70 seventy siebzig setenta sedmdesat, 80 eighty achtzig ochenta osmdesat, 90 ninety neunzig noventa devadesat,
    1/2 half halb halbe demi demie, 12 dozen dutzend douzaine docena tucet,
    1x once einmal jednou, 2x twice zweimal dvakrat, 3x thrice dreimal trikrat,
    100 hundred hundreds hundert cent cents cien ciento sto sta ste,
    1000 thousand thousands tausend tsd mille mil tisic tisice tisicu tis,
    1000000 million millions millionen mio millon millones milion miliony milionu,
    1000000000 milliard milliards milliarde milliarden mrd miliarda miliardy miliard mld"""
_VALUES = {word: value for value, *words in map(str.split, _WORDS_BY_VALUE.split(",")) for word in words}
# These stand for themselves. A billion, for one, differs between languages.
_COMPOUND = (
    r"(?:b|tr)ill?i?on(?:s|en|es|y|u)?|\w{0,20}(?:hundert|tausend)\w{0,30}|\w{3,6}und\w{3,4}(?:zig|ssig)"
    r"|veinti\w+|\w{3,6}[cn]ient[oa]s"
)
_WORD = rf"\b(?:{'|'.join(_VALUES)}|{_COMPOUND})\b"
DIGITS = r"(?:(?<![\w.])[-−])?(?:[1-9]\d{0,2}(?:[ \u00a0\u2009\u202f'’]\d{3}\b)++|(?<![\w.])\.\d+|\d+)(?:[.,:]\d+)*+"
_NUMBER = re.compile(rf"{DIGITS}|{_WORD}")

_ONLY_ENGLISH = languages.STOP_WORDS[languages.ENGLISH].difference(*languages.STOP_WORDS[1:])
_GROUPS = r"[-−]?[1-9]\d{0,2}"
_IN_ENGLISH = re.compile(rf"{_GROUPS}(,)\d{{3}}(?:,\d{{3}})*(?:\.\d+)?")
_ELSEWHERE = re.compile(rf"{_GROUPS}(\.)(?:000|\d{{3}}(?:\.\d{{3}})+)(?:,\d+)?")
_IN_DOUBT = re.compile(rf"{_GROUPS}([.,])(?:000|\d{{3}}(?:\1\d{{3}})+)")

_JOINT = r"\s*+(?:[-‐‑–—−~/*×+^]|\.\.+|\b(?:to|or|x|times|point|and a|bis|oder|komma|a|ou|o|y|az|nebo)\b)?\s*+"
_GOES_ON = re.compile(
    rf"{_JOINT}(?:\d|{_WORD})|[,:'’]\d|\s*[%‰]|\s+(?:k|m|mn|bn|set|per ?cent|pro[zc]ent\w*|pour cent|por ciento"
    r"|(?:or|oder|ou|o|nebo) (?:more|less|fewer|so|mehr|weniger|plus|moins|mas|menos|vice|mene))\b"
)
_LEADS_IN = re.compile(
    rf"(?:(?:\d|{_WORD}){_JOINT}|\d[,:'’]|[-−.]|[<>≤≥±]=? ?"
    r"|\b(?:minus|over|under|above|below|than|least|most|up to|uber|unter|mindestens|hochstens|plus de|moins de"
    r"|mas de|menos de|nad|pod) )\Z"
)
_ENDS_IN_ONE = re.compile(rf"(?:\d|{_WORD})\Z")
_NEAR_CHARS = 60


def fold(text: str) -> str:
    """Without its accent, the Czech five would be an English animal."""
    return terms.fold(re.sub(r"\b[Pp]ět\b", "5", text))


def grouping_in(folded: str) -> re.Pattern[str]:
    """Which numbers have a mark between their thousands. `3,125` has one only where the text is plainly English."""
    words = terms.words_of(folded)
    if languages.guess(words) != languages.ENGLISH:
        return _ELSEWHERE
    return _IN_DOUBT if _ONLY_ENGLISH.isdisjoint(words) else _IN_ENGLISH


def value_of(word: str, grouping: re.Pattern[str]) -> str | None:
    if not _NUMBER.fullmatch(word):
        return None
    if grouped := grouping.fullmatch(word):
        word = word.replace(grouped[1], "")
    return _VALUES.get(word) or re.sub(r"[\s'’]", "", word).replace("−", "-")


def values(folded: str) -> list[str]:
    grouping = grouping_in(folded)
    return [value_of(number, grouping) or number for number in _NUMBER.findall(folded)]


def is_cut(before: str, passage: str, after: str) -> bool:
    """Whether a number at either end of the passage is part of a larger one, a range or a bound."""
    return bool(
        (_NUMBER.match(passage) and _LEADS_IN.search(before[-_NEAR_CHARS:]))
        or (_ENDS_IN_ONE.search(passage[-_NEAR_CHARS:]) and _GOES_ON.match(after[:_NEAR_CHARS]))
    )
