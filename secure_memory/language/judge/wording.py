"""Words that negate, revoke or narrow a statement, in English, German, French, Spanish and Czech.

No list can hold every such word, so do not add to them. `is_qualified` and the change model stand in for the rest.
"""

import re

from secure_memory.language import languages, terms
from secure_memory.language.judge import numerals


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
    supprim\w+ remplace\w* faux n['’~]\w+~plus ne~[\w'’]+~plus ya~no revoc\w+ anulad\w+ cancelad\w+ derogad\w+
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
# Nor do these: they uphold a rule, say how it was copied, or say that work is still open.
_REASSURING = _any_of(
    r"""(?:not|never|\w+n['’]t|without|no)~(?:to~|be~)?(?:paraphras|modif|edit|alter|reword|omit|chang|relax)\w*
    (?:supersedes|overrides|replaced)(?=~(?:the|an?|all|any|earlier)\b) until~further~notice bis~auf~weiteres
    not~(?:yet~)?(?:done|started|finished|completed?) to~be~(?:done|finished|completed) noch~nicht~erledigt"""
)
_NOT_REVOKED = re.compile(
    r"\b(?:not|cannot|never|none|\w+n['’]t|nicht|nie|pas|no|nebyl\w*) "
    rf"(?:(?:yet|ever|to|be|been|was|were|ete|ha|sido|fue) )*(?!any){_REVOCATION.pattern}"
)
_RULES = r"""\w*rules? polic(?:y|ies) decisions? requirements? constraints? instructions? guidelines? preferences?
    \w*regeln? vorgaben? anweisung\w* entscheidung\w* regles? consignes? contraintes? reglas? normas? decisiones
    restricciones instrucciones pravid\w+ pokyny? rozhodnuti"""
_NAMES_RULES = _any_of(_RULES)
_NAMES_ITEMS = _any_of(
    rf"""{_RULES} following these this below what things? items? ideas? options? proposals? suggestions? plans?
    approach\w* claims? folgende\w* suivante?s? siguientes? nasledujici"""
)
# In `the expired token`, it is the token that has expired.
_OF_ANOTHER_THING = re.compile(rf"\b(?:the|an?) {_REVOCATION.pattern} (?!{_NAMES_ITEMS.pattern}|ones?\b)(?=\w)")
_SHORT_WORDS = 3
_DONE = _any_of(r"done completed finished closed resolved erledigt fertig termine\w* fait hecho completad\w+ hotovo")
_REFUSAL = _any_of(
    r"""refus\w+ declin\w+ disallow\w* denied den(?:y|ies) oppos\w+ discourag\w+ unless except excluding optional
    ablehn\w+ (?:ver)?weiger\w+ untersagt ausser sauf niega\w* negamos prohib\w+ excepto salvo odmit\w+ krome"""
)
_HEDGES = r"""if whether only rarely seldom sometimes occasionally usually often maybe perhaps
    falls wenn nur selten manchmal vielleicht si seulement uniquement rarement parfois solo raramente a~veces quizas
    pokud jen pouze zridka obcas nekdy"""
_STOPPING = r"stop\w* ceas\w+ quit against aufhor\w+ arret\w+ cess\w+ evit\w+ vermeid\w+ deja\w*~de presta\w+"
_NARROWS_BEFORE = _any_of(rf"{_HEDGES} {_STOPPING} (?:some|few|most|might|could)(?=\W*\Z) hardly almost consider\w*")
_NARROWS_ITEMS = re.compile(rf"\A\W*{_any_of(_HEDGES).pattern}|{_any_of(_STOPPING).pattern}")
_NARROWS_AFTER = _any_of(rf"{_HEDGES} when until provided as~long~as solange bis lorsque quand cuando hasta kdyz dokud")
_AMENDED = _any_of(
    r"""(?:raised|lowered|increased|reduced|changed|updated)~(?:it~)?to now~\d+
    erhoht gesenkt geandert porte~a cambiad\w+ zmenen\w*"""
)
# An infinitive is only as true as the word before it, and far more words undo it than uphold it.
_INFINITIVE = re.compile(r"(\w+) to\W*\Z")
_UPHOLDING = _any_of(
    r"""needs? needed has have had is was are want\w* agreed decided chose remember sure going plans? promised committed
    asked told instructed wishes prefers? required us me you agent assistant still rule next"""
)
# Where a passage's own clause ends, and a remark begins: a reason, a source, another cell or another clause.
_REMARK = re.compile(
    r"(?=[;,(\[|—]|:\s|\s[-–]\s)(?!, not \d)| (?=and (?:the|we|I|he|she|they)\b)"
    r"|\b(?=(?:because|since|so|to avoid|instead of|rather than|weil|statt|parce|au lieu|porque|en lugar|protoze)\b)"
)
_TURN = re.compile(
    r"[;|]|, (?:and|but|so|und|aber|et|mais|y|pero|ale)\b| and (?=agreed|decided|chose)"
    r"|\b(?:After|Since|Because|Although|Though) [^,]*+,"
)
_NOT_SO = _any_of(
    r"""(?:not|never|\w+n['’]t)~(?:yet~|be~|been~)?(?:appl\w+|true|valid|the~case|so|hold|active|binding|current|needed)
    (?:not|never|\w+n['’]t)~(?:yet~|be~|been~)?(?:required|want|wanted|enforced|adopted|accepted|approved|agreed|allowed)
    not~(?:in~(?:force|effect)|(?:a~)?rules?|any~?more|correct|have~(?:the|an?)) no~such
    (?:do~not|don['’]t|not~to)~(?:follow|do) inactive (?:gilt|gelten|stimmt)~nicht nicht~(?:gelten|gilt|gultig)
    pas~(?:vrai|valable\w*) appliquent?~pas no~(?:es~cierto|(?:se~)?aplican?)"""
)
_EXCEPTION = re.compile(
    r"(?:unless|except|ausser|sauf|excepto|salvo|krome|(?:only|not) (?:if|when|on|for|in|at|during|always))\b"
)
_LINKS = "and|but|however|now|later|since|update|actually|status|user|und|aber|jetzt|et|mais|y|pero|a|ale"
_VERBS = "is|was|are|were|has|have|had|been|got|does|do|did|ist|war|wurde|gilt|stimmt|est|ete|es|fue|ha|je|byl[ao]?"
_POINTING_BACK = re.compile(
    rf"(?:(?:{_LINKS}) )*+(?:(?:this|that|these|those|it|which|das|dies|ce|c|cela|ceci|esto|eso|to|toto|tohle) "
    rf"(?:{_VERBS}|s|we|no|not|\w+n t|n|ne\w*|ya|uz|jiz)|{_VERBS}|no longer|ya no|uz|jiz)\b"
    rf"|(?:\w+ ){{0,3}}(?:above\b|tasks?\b|{_NAMES_RULES.pattern})|(?:\w+ ){{1,3}}(?:this|that|it)\Z"
)
_OPENING_LINKS = re.compile(rf"(?:(?:{_LINKS})\b ?)*+")
_REVOKING_REMARK = re.compile(
    rf"\A(?:{_REVOCATION.pattern}(?! (?:the|an?)\b)|{_NOT_SO.pattern})"
    rf"|(?:{_REVOCATION.pattern}|{_NOT_SO.pattern}) (?:this|it)\b"
)
_OPENS_WITH_STATUS = re.compile(rf"\W*(?:no longer|not|{_REVOCATION.pattern} (?:by|on|in|after|since|as))\b")
_NEW_CLAUSE = re.compile(r";|,? ?(?:and|so|since|as|because|und|denn|weil|et|car|y|a)\b")
_ONLY_IF = _any_of(r"only~(?:if|when|on|during) (?:appl\w+|valid)~only only~appl\w+")
# As in `Notes (not complete)`.
_GLOSS = re.compile(r"\([^()]*\)|, not \w+")
_NO = ("no", "never", "nein", "non", "ne")
# A bracket, a table cell, or the tail behind a dash or a colon.
_ATTACHED = re.compile(r"""[ \t*_`"'”’.]*+(?:\s*+[(\[（]([^)\]）]*+).?|(?:[—–|:：→]|(?<= )-++>? )([^(\[|—\n]*+))""")
_OWN_SUBJECT = re.compile(
    rf"(?:i|we|you|he|she|they|(?:the|our|his|her|their) \w+|(?:\w+ ){{1,4}}(?:{_VERBS})) \w"
    rf"|\w+ (?!(?:{'|'.join(sorted(languages.EVERY_STOP_WORD))})\b)\w+ (?:the|an?|no) "
)
# What a remark without a subject may say. A word that is missing here costs a false alarm, and hides no loss.
REASON = _any_of(
    "because so to~avoid instead~of rather~than e~g reason why evidence verify owner weil parce porque protoze"
)
_AGREED = (
    r"agreed confirm(?:ed|e|ad[oa]) approved decided requested asked pinned vereinbart bestatigt demande potvrzeno"
)
_SOURCE = _any_of(rf"(?:as~)?(?:{'|'.join(_AGREED.split())}|set)~(?:by|with|on|in|von|par|por) see per source due von")
_HARMLESS = _any_of(
    rf"""{_RULES} {_AGREED} {_DONE.pattern} still always yes none ninguna aucune~derogation active appl(?:y|ies)
    remains? in~(?:force|effect|progress) open pending important critical mandatory required (?:high~)?priority verbatim
    unchanged please do yet the an? and as this it earlier guidance user [^\W\d]*+\d\w*"""
)


def negations(text: str) -> int:
    folded = _INSISTING.sub(" ", terms.fold(text))
    rest, count = _NEGATION.subn(" ", folded)
    is_czech = _CZECH_LETTER.search(text) or languages.NAMES[languages.guess(terms.words_of(folded))] == "czech"
    return count + (len(_CZECH_NEGATION.findall(rest)) if is_czech else 0)


def numbers(text: str) -> list[str]:
    """In their order, and in one spelling: `5,000` is `5000`, and `zwei` is `2`."""
    return numerals.values(numerals.fold(text))


def says_done(heading: str, after: str) -> bool:
    return bool(_DONE.search(_plain(heading)) or _DONE.match(_unlinked(_plain(after))))


def is_revoked(heading: str, before: str, after: str, following: str) -> bool:
    """Whether a passage is taken back by its heading, the rest of its sentence, or the sentence that follows."""
    label, _, lead = _TURN.split(before)[-1].rpartition(": ")
    clause, *remarks = _REMARK.split(after)
    near = " . ".join([_about_items(heading), _about_items(f"{label}:"), _plain(lead), _plain(clause)])
    return (
        "~~" in heading + label + lead + clause
        or bool(_REVOCATION.search(near))
        or any(map(_remark_revokes, [*before.split("|")[:-1], *remarks]))
        or _unlinked(_plain(following)) in _NO
        or _takes_back(following)
    )


def is_denied(heading: str, before: str, passage: str, after: str) -> bool:
    """Whether a passage is negated, refused, asked or made conditional by its heading or the rest of its sentence."""
    label, _, lead = _TURN.split(before)[-1].rpartition(": ")
    clause, *remarks = _REMARK.split(after)
    if _heading_denies(heading, passage) or _heading_denies(f"{label}:", passage):
        return True
    if _REFUSAL.search(near := _plain(f"{lead} . {clause}")) or _is_negated(near, lead + clause):
        return True
    if _is_name(words := passage.split()):
        return False
    lead, remark = _plain(lead), _plain("".join(remarks[:1]))
    verb = None if words[0].lower() in ("the", "a", "an") or words[0][0].isdigit() else _INFINITIVE.search(lead[-60:])
    return bool(
        (verb and not _UPHOLDING.fullmatch(verb[1]))
        or _NARROWS_BEFORE.search(lead)
        or _NARROWS_AFTER.search(_plain(clause))
        or _AMENDED.search(_plain(clause))
        or after.lstrip("*\"'”’ ").startswith("?")
        or (not _NEW_CLAUSE.match(remark) and _remark_narrows(remark))
    )


def is_qualified(before: str, passage: str, after: str, following: str) -> bool:
    """Whether unknown words hang directly on a passage. Without a subject of their own, they are about the passage."""
    words, clause = passage.split(), _REMARK.split(after)[0].partition("\n")[0]
    after += following if following.startswith("(") and "\n" not in after else ""
    remarks, at = [], 0
    while len(words) > 1 and (found := _ATTACHED.match(after, at)):
        remarks.append(found[1] or found[2] or "")
        at = found.end()
    # Words that run on are mere prose in the middle of a sentence, a unit after a number, or a verb or a purpose.
    is_statement = not (_is_name(words) or re.search(r"[^\W\d]", before) or words[-1][-1].isdigit())
    if is_statement and not re.match(rf"\W*(?:{_VERBS}|{_LINKS}|to)\b", terms.fold(clause)):
        remarks.append(clause)
    return not all(map(_is_harmless, remarks))


def _is_harmless(remark: str) -> bool:
    # Before a verb, `user` is a subject and no mere link.
    whole = _unlinked(re.sub(r"\A\W*user ", "she ", terms.fold(remark)))
    if REASON.match(whole) or (_OWN_SUBJECT.match(whole) and not _POINTING_BACK.match(whole)):
        return True
    parts = (_unlinked(_plain(part)) for part in re.split(r"[,;] ", remark))
    return all((_SOURCE.match(part) and not negations(part)) or not _HARMLESS.sub("", part).strip() for part in parts)


def _is_name(words: list[str]) -> bool:
    """A name or an identifier states nothing that could be narrowed."""
    return len(words) == 1 or all(word.istitle() for word in words)


def _about_items(heading: str) -> str:
    """What a heading says of the items below it. A long one that does not mention them only gives their topic."""
    plain = _OF_ANOTHER_THING.sub(" ", _plain(heading))
    words = re.findall(r"\w[\w'’]*", plain)
    if len(words) <= _SHORT_WORDS or _NAMES_ITEMS.search(plain) or _OPENS_WITH_STATUS.match(plain):
        return plain
    # Its end may lead into them, as in `The user told us not to:`.
    return " ".join(words[-_SHORT_WORDS - 1 :]) if plain.rstrip("* ").endswith(":") else ""


def _heading_denies(heading: str, passage: str) -> bool:
    about = _about_items(heading)
    if _NOT_SO.search(about) or _ONLY_IF.search(about):
        return True
    # A `not` above rules nearly always insists on them, and above a prohibition it repeats it.
    if _NAMES_RULES.search(about):
        return bool(_REFUSAL.search(about))
    if _NARROWS_ITEMS.search(about) or _REFUSAL.search(about):
        return True
    return not negations(passage) and _is_negated(_about_items(_GLOSS.sub("", heading)), heading)


def _is_negated(plain: str, typed: str) -> bool:
    """Czech is known by its accents, which the plain text has lost."""
    return negations(" ".join([plain, *_CZECH_LETTER.findall(typed)[:1]])) > 0


def _remark_revokes(remark: str) -> bool:
    """Such as `(dropped on Monday)` or `not enforced`, but not `(Stripe was dropped)`."""
    return bool(_REVOKING_REMARK.search(_unlinked(_plain(remark)))) or _takes_back(remark)


def _remark_narrows(plain: str) -> bool:
    words = _unlinked(plain)
    opens = _NARROWS_AFTER.match(words) or _REFUSAL.match(words) or _AMENDED.search(plain)
    return bool(opens) or words in _NO or (words.endswith(" only") and "verbatim" not in words)


def _takes_back(sentence: str) -> bool:
    """Such as `Revoked.` or `That rule no longer applies.`, but not `That card expired.`"""
    folded = _OF_ANOTHER_THING.sub("the ", _plain(sentence))
    words = _unlinked(folded)
    if _EXCEPTION.match(words) or _REVOCATION.fullmatch(words):
        return True
    return bool(_POINTING_BACK.match(words) and any(said.search(folded) for said in (_REVOCATION, _NOT_SO, _AMENDED)))


def _unlinked(folded: str) -> str:
    return _OPENING_LINKS.sub("", " ".join(terms.words_of(folded)), count=1)


def _plain(text: str) -> str:
    return _NOT_REVOKED.sub(" ", _REASSURING.sub(" ", _INSISTING.sub(" ", terms.fold(text))))
