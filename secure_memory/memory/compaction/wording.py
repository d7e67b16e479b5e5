"""What a sentence claims, as far as its words show, in English, German, French, Spanish and Czech."""

import re
from collections import Counter
from dataclasses import dataclass

from secure_memory.memory import names
from secure_memory.memory.compaction import numerals
from secure_memory.memory.search import languages, terms


def _any_of(patterns: str) -> re.Pattern[str]:
    """For folded text. A tilde stands for a space."""
    return re.compile(rf"\b(?:{'|'.join(patterns.split()).replace('~', ' ')})\b")


_NEGATION = _any_of(
    r"""not no never none nor neither nobody nothing cannot without \w+n['’]t dont avoid\w* forbid\w* prohibit\w* banned
    nicht nichts nie niemals niemand kein\w* ohne weder verboten (?:ne~|n['’])(?:[\w'’]+~){1,3}?(?:pas|plus|jamais|rien)
    ne pas jamais aucun\w* rien sans non ni interdit\w* nunca jamas ningun\w* nadie nada sin tampoco
    nikdy nikdo zadn\w+ bez neni nejsou nelze nesmi\w* nemus\w+ nebyl\w* nebud\w+ zakaz\w*
    instead~of rather~than (?:an)?statt au~lieu en~(?:vez|lugar)~de namisto"""
)
# Czech negates a verb with a prefix.
_CZECH_NEGATION = re.compile(r"\bne(?!bo\b|bot\b|del[eiu]\b|kter|kdo\b|kdy\b|kolik|co\b|ch|j|ed|w|xt|t\b)[a-z]{2,}")
_CZECH_LETTER = re.compile("[ěřůčšž]")
_REVOCATION = _any_of(
    r"""no~longer any~?more revok\w+ rescind\w* repeal\w* cancell?ed withdr[ae]wn? obsolete outdated deprecated
    supersed\w+ replaced overrid\w+ overruled lifted dropped removed retired abandoned scrapped waived suspended
    rejected reversed reverted expired void invalid false untrue wrong incorrect ignor\w+ disregard\w* formerly
    previously used~to (?:old|former)~rules? nicht~mehr aufgehoben widerrufen veraltet ungultig gestrichen verworfen
    ersetzt abgeschafft hinfallig entfallt falsch fruher annul[ée]\w* revoqu\w+ abrog\w+ caduc caduque abandonn\w+
    supprim\w+ remplace\w* faux n['’]\w+~plus ne~[\w'’]+~plus ya~no revoc\w+ anulad\w+ cancelad\w+ derogad\w+
    obsolet[oa]s? eliminad\w+ descartad\w+ sustituid\w+ fals[oa] neplat\w+ zrus\w+ odvolan\w* zastaral\w* nahrazen\w*
    (?:uz|jiz)~ne\w*"""
)
_EXCEPTION = _any_of("unless except excluding optional ausser sauf excepto salvo krome")
# These deny nothing: they insist.
_REMINDER = re.compile(
    r"(?:not|never|n['’]t) (?:to |be )?(?:forg[eo]t|los[et]|chang|drop|remov|ignor|break|violat)\w*"
    r"|nicht vergessen|vergiss nicht|n['’]oublie\w* pas|no olvid\w+|nezapomen\w*"
)
_NOT_SO = re.compile(r"(?:not|n['’]t) (?:appl|true|valid|the case|so\b)|(?:gilt|stimmt) nicht|pas vrai|no es cierto")
_POINTING_BACK = _any_of(
    "this that these those it which above rules? dies\\w* das regeln? ce cette cela regles? est[aeo] es[ao] reglas? "
    "to toto tohle pravidl\\w+"
)
_NUMBER = re.compile(r"(?:(?<![\w.])[-−])?\d+(?:[.,:]\d+)*[a-z]*|[%$€£<>≤≥]")
_NUMBER_WORD = _any_of(
    r"""six seven eight nine ten eleven twelve \w+teen twenty thirty forty fifty sixty seventy eighty ninety half
    hundreds? thousands? [mb]illion\w* zwanzig dreissig \w*hundert\w* \w*tausend\w* dix vingt trente cent mille veinte
    treinta cien\w* mil millon\w* dvacet tricet sto tisic\w* milion\w*"""
)
_THOUSANDS = re.compile(r"(?<=\d)[, ](?=\d{3}\b)")
_CLAUSE_BREAK = re.compile(r"[,;] |\b(?:but|and|aber|sondern|und|mais|et|pero|sino|ale)\b")

# Words in one group may stand for each other. Dropping or adding a group changes the claim.
_SAME = {
    "2": "two zwei deux dos dva dve",
    "3": "three drei trois tres tri",
    "4": "four vier quatre cuatro ctyri",
    "5": "five funf cinq cinco",
    ">": "over above more greater exceeding exceed exceeds uber mehr dessus superieur superieurs mas nad",
    "<": "under below less fewer unter weniger moins dessous menos pod",
    "before": "before prior vor avant antes pred",
    "after": "after nach apres despues",
    "only": "only nur seulement uniquement solo pouze jen",
    "or": "or oder ou nebo",
    "may": "may might peut peuvent puede pueden muze mohou kann konnen",
    "off": "off",
    "from": "from",
}
_GROUP_OF = {word: group for group, words in _SAME.items() for word in words.split()}
# A paraphrase must keep an obligation or a choice, by any of its words.
_STANCES = {
    "<must>": """must shall need needs needed require requires required muss mussen braucht brauchen benotigt benotigen
        erfordert erfordern notig doit doivent faut exige exigent necessite necessitent debe deben necesita necesitan
        requiere requieren musi vyzaduje vyzaduji potrebuje potrebuji""",
    "<chose>": "chose chosen choose decided picked selected",
}
_STANCE_OF = {word: stance for stance, words in _STANCES.items() for word in words.split()}
# Words that a paraphrase is free to change.
_LIGHT = frozenset().union(
    *languages.STOP_WORDS, "always every please allowed permitted immer darf durfen toujours siempre vzdy".split()
)


def negations(text: str) -> int:
    folded = _REMINDER.sub(" ", terms.fold(text))
    rest, count = _NEGATION.subn(" ", folded)
    is_czech = _CZECH_LETTER.search(text) or languages.NAMES[languages.guess(terms.words_of(folded))] == "czech"
    return count + (len(_CZECH_NEGATION.findall(rest)) if is_czech else 0)


def numbers(text: str) -> list[str]:
    """In their order, and in one spelling: `5,000` is `5000`, and `zwei` is `2`."""
    return numerals.values(numerals.fold(text))


def revocations(text: str) -> int:
    return len(_REVOCATION.findall(_REMINDER.sub(" ", terms.fold(text)))) + text.count("~~")


def denies(text: str) -> bool:
    return bool(negations(text) or revocations(text) or _EXCEPTION.search(terms.fold(text)))


def revokes_the_last(sentence: str) -> bool:
    """Such as `Revoked.` or `That rule no longer applies.`"""
    words = terms.words_of(terms.fold(sentence))
    if len(words) <= 2:
        return bool(revocations(sentence)) or words in (["no"], ["nein"], ["non"], ["ne"])
    is_about_it = _POINTING_BACK.search(" ".join(words[:4]))
    return bool(is_about_it and (revocations(sentence) or _NOT_SO.search(terms.fold(sentence))))


@dataclass(frozen=True, slots=True)
class Claim:
    """`exact` counts what no paraphrase may change, add or drop. `ordered` has the names, and the numbers."""

    stems: frozenset[str]
    negated: frozenset[str]
    exact: Counter[str]
    named: frozenset[str]
    tokens: frozenset[str]
    ordered: tuple[list[str], list[str]]

    @classmethod
    def of(cls, text: str, language: int) -> "Claim":
        folded = terms.fold(text)
        numbers = _NUMBER.findall(_THOUSANDS.sub("", folded))
        exact = Counter(numbers + [_GROUP_OF[word] for word in terms.words_of(folded) if word in _GROUP_OF])
        exact.update(_NUMBER_WORD.findall(folded))
        exact.update({"not": negations(text), "revoked": revocations(text), "but": len(_EXCEPTION.findall(folded))})
        denied = " ".join(clause for clause in _CLAUSE_BREAK.split(text) if negations(clause))
        capitalised = [terms.fold(word) for word in names.TOKEN.findall(text) if word[0].isupper()]
        # A name may be spelled like a function word, or differ from another only in its ending.
        named = [terms.fold(word) for name in names.names(text) for word in name.split()]
        named += [letter.lower() for letter in re.findall(r"(?<=\w )[A-HJ-Z]\b", text)]
        tokens = frozenset(names.TOKEN.findall(folded))
        ordered = [word for word in capitalised if word not in _LIGHT or word in named], numbers
        return cls(_stems(text, language), _stems(denied, language), +exact, frozenset(named), tokens, ordered)

    def difference(self, other: "Claim") -> str | None:
        """Why the other is not a paraphrase of this one."""
        if len(self.stems & other.stems) * 2 < len(self.stems) or not self.stems:
            return "missing"
        if self.exact["revoked"] != other.exact["revoked"] or self.exact["but"] != other.exact["but"]:
            return "denied"
        if self.exact["not"] != other.exact["not"] or self.negated & other.stems != other.negated & self.stems:
            return "negation_changed"
        is_reordered = any(_among(a, b) != _among(b, a) for a, b in zip(self.ordered, other.ordered, strict=True))
        is_same = self.exact == other.exact and self.stems <= other.stems and self.named <= other.tokens
        is_renamed = not other.named <= self.tokens
        return None if is_same and not is_reordered and not is_renamed else "changed"


def _stems(text: str, language: int) -> frozenset[str]:
    words = terms.words_of(_NEGATION.sub(_unless_a_verb, _THOUSANDS.sub("", terms.fold(text))))
    kept = [word for word in words if word not in _LIGHT and word not in _GROUP_OF and not word.isdigit()]
    return frozenset(terms.stems([_STANCE_OF.get(word, word) for word in kept], language))


def _unless_a_verb(negation: re.Match[str]) -> str:
    """French puts the verb between the two halves of its negation."""
    return " ".join(re.split("[ '’]", negation[0])[1:-1])


def _among(words: list[str], others: list[str]) -> list[str]:
    return [word for word in dict.fromkeys(words) if word in others]
