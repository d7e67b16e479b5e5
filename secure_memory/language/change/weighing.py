"""How likely a change is, given all that is known of two statements. The judges see only their words.

The weights are fitted by tests/language/change/fit_change_weights.py.
"""

import json
from functools import cache
from importlib.resources import files
from math import exp, log
from typing import Literal, NamedTuple

from secure_memory.language.change import words

# What the weights were fitted with: topics alone, an embedding model too, or the change model as well.
Means = Literal["topics", "meaning", "model"]


class Pair(NamedTuple):
    """`later` may be a whole short message, of which `statement` is the part that is closest to the earlier.

    `crowding` is how close many other statements are too, and `behind` how much closer the closest is.
    `refers_back` is set if the later takes back or corrects something, and the earlier was said last before it.
    `is_at_once` says that both are from one sitting, in which people go on with a story and seldom imply a change.
    """

    earlier: str
    later: str
    statement: str
    closeness: float
    crowding: float = 0
    behind: float = 0
    by_meaning: bool = False
    refers_back: bool = False
    is_at_once: bool = False
    lasting: tuple[float, float] = (1, 1)
    items: tuple[int, ...] = ()


def evidence(pair: Pair, by_cues: float) -> dict[str, float]:
    earlier, later = pair.earlier, pair.statement
    old, new = words.content_words(earlier), words.content_words(later)
    return {
        "always": 1,
        "cues": log_odds(by_cues),
        "closeness": pair.closeness,
        "shared words": len(old & new) / max(1, len(old)),
        "new words": len(new - old) / max(1, len(new)),
        "crowding": pair.crowding,
        # What is taken back is known by its place, not by its words.
        "behind": 0 if pair.refers_back else pair.behind,
        "at once": pair.is_at_once,
        "earlier lasts": pair.lasting[0],
        "later lasts": pair.lasting[1],
        "earlier length": log(len(earlier) / 60),
        "later length": log(len(pair.later) / 60),
        "announced": words.announces_a_change(later),
        "swaps a value": words.swaps_a_value(earlier, later),
        "gives a new value": words.gives_a_new_value(earlier, later),
    }


def log_odds(chance: float) -> float:
    return log((chance + 0.002) / (1.002 - chance))


def chance(found: dict[str, float], means: Means) -> float:
    return 1 / (1 + exp(-sum(weight * found[name] for name, weight in shipped_weights()[means].items())))


@cache
def shipped_weights() -> dict[Means, dict[str, float]]:
    return dict(json.loads(files(__package__).joinpath("weights.json").read_bytes()))
