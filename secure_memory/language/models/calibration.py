"""Where a model's cosines lie. Unrelated texts score about 0.05 with one model and 0.75 with another."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# Each text answers its own question, and none of the others.
_PAIRS = {
    "When did she get her dog?": "We adopted a puppy from the shelter last spring, and he already sleeps on the sofa.",
    "Which payment provider did we choose?": "After the call we decided that Adyen will handle all card transactions.",
    "Why did the deployment fail?": "The release was rolled back because the database migration timed out.",
    "What is Tom allergic to?": "Please leave out the peanuts, they give me a rash and I can hardly breathe.",
    "Where does Maria live now?": "I finally moved to Lisbon! The flat is tiny, but it looks out on the river.",
    "What instrument does his son play?": "Our boy has been taking violin lessons, and his first concert is on Friday.",
    "How much was the car repair?": "The garage charged me 900 euros for new brakes and a clutch.",
    "Who signs off on contracts?": "Any agreement with a supplier needs approval from the head of legal.",
    "What sport does Anna do?": "I've been training for a marathon, so I run every morning before work.",
    "Which book did they recommend?": "You should really read Middlemarch, it's the best novel I know.",
    "How do I reset my password?": "Click the link on the sign-in page and we will e-mail you a new login code.",
    "What grows in their garden?": "The tomatoes and beans that we planted behind the house are coming up nicely.",
    "What did the doctor say about the knee?": "The scan showed a torn ligament, so I need surgery and physiotherapy.",
    "Where did they go on holiday?": "We just got back from two weeks of beaches and temples in Thailand.",
    "What is Omar studying?": "My chemistry degree is hard going, with three exams at the university this term.",
    "When is the tax return due?": "The accountant must file our income declaration by the end of July.",
}
# How far the floor lies on the way from an unrelated text to an answer. One or two unrelated texts in 100 pass it.
_SHARE = 0.75
_LEAST_GAP = 0.01


def measure(embed: Callable[..., NDArray[np.float32]]) -> dict[str, float]:
    """A model's floor and baseline, or nothing if it cannot tell these texts apart."""
    cosines = embed(list(_PAIRS), is_query=True) @ embed(list(_PAIRS.values())).T
    unrelated = cosines[~np.eye(len(_PAIRS), dtype=bool)]
    baseline = float(unrelated.mean())
    gap = float(cosines.diagonal().mean()) - baseline
    if gap < max(_LEAST_GAP, float(unrelated.std())):
        return {}
    return {"floor": round(baseline + _SHARE * gap, 3), "baseline": round(baseline, 3)}
