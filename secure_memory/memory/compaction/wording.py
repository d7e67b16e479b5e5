"""Words that negate, revoke or narrow a statement, in English, German, French, Spanish and Czech."""

import re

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
    previously(?!~(?:agreed|stated|established|set|pinned|given|mentioned|decided|made|defined|discussed|noted))
    used~to (?:old|former)~rules? nicht~mehr aufgehoben widerrufen veraltet ungultig gestrichen verworfen
    ersetzt abgeschafft hinfallig entfallt fruher(?!~vereinbart)
    falsch annul[ée]\w* revoqu\w+ abrog\w+ caduc caduque abandonn\w+
    supprim\w+ remplace\w* faux n['’]\w+~plus ne~[\w'’]+~plus ya~no revoc\w+ anulad\w+ cancelad\w+ derogad\w+
    obsolet[oa]s? eliminad\w+ descartad\w+ sustituid\w+ fals[oa] neplat\w+ zrus\w+ odvolan\w* zastaral\w* nahrazen\w*
    (?:uz|jiz)~ne\w* scratch~that discarded ruled~out abgelehnt rejete\w* rechazad\w+ zamitnut\w*"""
)
# These deny nothing: they insist.
_INSISTING = _any_of(
    r"""(?:not|cannot|never|\w+n['’]t)~(?:to~|be~)?(?:forg[eo]t|los[et]|chang|drop|remov|ignor|break|broken|violat)\w*
    (?:non|not|no|nicht)[-~](?:nego[tc]iable|verhandelbar|optional)\w* no~matter do['’]?s~and~don['’]?ts
    (?:no|without|ohne|keine|sans|aucune|sin|bez|zadne)~(?:any~)?(?:excep[tc]ion|ausnahme|vyjim|excuse)\w*
    without~fail nicht~vergessen vergiss~nicht n['’]oublie\w*~pas no~olvid\w+ nezapomen\w*"""
)
# What is said of open work, and what heads a list of rules that are negative themselves.
_STILL_OPEN = _any_of(r"not~(?:yet~)?(?:done|started|finished|completed?) to~be~\w+ noch~nicht~erledigt")
_PROHIBITING = _any_of(r"avoid forbidden prohibited banned don['’]?ts verboten interdit\w* zakaz\w*")
_DONE = _any_of(r"done completed finished closed resolved erledigt fertig termine\w* fait hecho completad\w+ hotovo")
_REFUSAL = _any_of(
    r"""refus\w+ declin\w+ disallow\w* denied den(?:y|ies) oppos\w+ discourag\w+ unless except excluding optional
    ablehn\w+ (?:ver)?weiger\w+ untersagt ausser sauf niega\w* negamos prohib\w+ excepto salvo odmit\w+ krome"""
)
_HEDGES = r"""if whether only rarely seldom sometimes occasionally usually often maybe perhaps
    falls wenn nur selten manchmal vielleicht si seulement uniquement rarement parfois solo raramente a~veces quizas
    pokud jen pouze zridka obcas nekdy"""
_NARROWS_BEFORE = _any_of(
    rf"""{_HEDGES} (?:some|few|most|might|could)(?=\W*\Z) hardly almost stop\w* ceas\w+ quit against consider\w*
    aufhor\w+ arret\w+ cess\w+ evit\w+ vermeid\w+ deja\w*~de presta\w+"""
)
_NARROWS_AFTER = _any_of(rf"{_HEDGES} when until provided as~long~as solange bis lorsque quand cuando hasta kdyz dokud")
_AMENDED = _any_of(
    r"""(?:raised|lowered|increased|reduced|changed|updated)~to erhoht gesenkt geandert porte~a cambiad\w+ zmenen\w*"""
)
# An infinitive is only as true as the word before it, and far more words undo it than uphold it.
_INFINITIVE = re.compile(r"(\w+) to\W*\Z")
_UPHOLDING = _any_of(
    r"""needs? needed has have had is was are want\w* agreed decided chose remember sure going plans? promised committed
    asked told instructed wishes prefers? required us me you agent assistant still rule next"""
)
_ASIDE = re.compile(
    r";| (?=and (?:the|we|I|he|she|they)\b)"
    r"|, (?=(?:and|so|since|as|und|denn|et|car|y|a)\b)|\b(?=(?:because|weil|parce|porque|protoze)\b)"
)
_TURN = re.compile(r";|, (?:and|but|so|und|aber|et|mais|y|pero|ale)\b")
_NOT_SO = _any_of(
    r"""(?:not|\w+n['’]t)~(?:appl\w+|true|valid|the~case|so|hold) (?:gilt|stimmt)~nicht pas~vrai no~es~cierto"""
)
_LINKS = "and|but|however|now|later|since|update|actually|und|aber|jetzt|et|mais|y|pero|a|ale"
_VERBS = "is|was|are|were|has|have|had|been|got|does|do|did|ist|war|wurde|gilt|stimmt|est|ete|es|fue|ha|je|byl[ao]?"
_POINTING_BACK = re.compile(
    rf"(?:(?:{_LINKS}) )*+(?:(?:this|that|these|those|it|which|das|dies|ce|c|cela|ceci|esto|eso|to|toto|tohle) "
    rf"(?:{_VERBS}|s|no|not|\w+n t|n|ne\w*|ya|uz|jiz)|{_VERBS}|no longer|ya no|uz|jiz)\b"
    r"|(?:\w+ ){0,3}(?:above|rules?|polic(?:y|ies)|decisions?|requirements?|constraints?|instructions?|tasks?"
    r"|regeln?|entscheidung|regles?|reglas?|pravidl\w+|rozhodnuti)\b|(?:\w+ ){1,3}(?:this|that|it)\Z"
)
_OPENING_LINKS = re.compile(rf"(?:(?:{_LINKS})\b ?)*+")


def negations(text: str) -> int:
    folded = _plain(text)
    rest, count = _NEGATION.subn(" ", folded)
    is_czech = _CZECH_LETTER.search(text) or languages.NAMES[languages.guess(terms.words_of(folded))] == "czech"
    return count + (len(_CZECH_NEGATION.findall(rest)) if is_czech else 0)


def numbers(text: str) -> list[str]:
    """In their order, and in one spelling: `5,000` is `5000`, and `zwei` is `2`."""
    return numerals.values(numerals.fold(text))


def says_done(heading: str) -> bool:
    return bool(_DONE.search(_STILL_OPEN.sub(" ", _plain(heading))))


def is_revoked(heading: str, before: str, after: str, following: str) -> bool:
    """Whether a passage is taken back by its heading, the rest of its sentence, or the sentence that follows."""
    after, *asides = _ASIDE.split(after)
    near = " . ".join([heading, _TURN.split(before)[-1], after])
    return "~~" in near or bool(_REVOCATION.search(_plain(near))) or any(map(_takes_back, [*asides, following]))


def is_denied(heading: str, before: str, passage: str, after: str) -> bool:
    """Whether a passage is negated, refused, asked or made conditional by its heading or the rest of its sentence."""
    before, after = _TURN.split(before)[-1], _ASIDE.split(after)[0]
    if negations(passage):
        heading = _PROHIBITING.sub(" ", terms.fold(heading))
    status = _STILL_OPEN.sub(" ", after) if after.lstrip().startswith(tuple("(:-–—")) else after
    near = " . ".join([_STILL_OPEN.sub(" ", heading.lower()), before, status])
    if negations(near) or _REFUSAL.search(_plain(near)):
        return True
    words = passage.split()
    # A name or an identifier states nothing that could be narrowed.
    if len(words) == 1 or all(word.istitle() for word in words):
        return False
    heading, before, after = _plain(heading), _plain(before), _plain(after)
    verb = None if words[0].lower() in ("the", "a", "an") or words[0][0].isdigit() else _INFINITIVE.search(before[-60:])
    clause, _, rest = after.partition(", ")
    return bool(
        (verb and not _UPHOLDING.fullmatch(verb[1]))
        or _NARROWS_BEFORE.search(heading)
        or _NARROWS_BEFORE.search(before)
        or _NARROWS_AFTER.search(clause)
        or _NARROWS_AFTER.match(_unlinked(rest))
        or _AMENDED.search(after)
        or after.lstrip("*\"'”’ ").startswith("?")
    )


def _takes_back(sentence: str) -> bool:
    """Such as `Revoked.` or `That rule no longer applies.`, but not `That card expired.`"""
    folded = _plain(sentence)
    words = _unlinked(folded)
    if words in ("no", "nein", "non", "ne") or re.match(r"(?:unless|except|ausser|sauf|excepto|salvo|krome)\b", words):
        return True
    if _REVOCATION.fullmatch(words) or re.match(r"only (?:if|when|on|for|in)\b", words):
        return True
    return bool(_POINTING_BACK.match(words) and any(said.search(folded) for said in (_REVOCATION, _NOT_SO, _AMENDED)))


def _unlinked(folded: str) -> str:
    return _OPENING_LINKS.sub("", " ".join(terms.words_of(folded)), count=1)


def _plain(text: str) -> str:
    return _INSISTING.sub(" ", terms.fold(text))
