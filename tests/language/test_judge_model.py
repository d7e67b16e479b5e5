"""The change model finds what takes an anchor back in other sentences."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from secure_memory import judge
from secure_memory.errors import ModelUnavailable
from secure_memory.language import models

ANCHOR = "Use Adyen for payments"
FILLER = " ".join(f"Module m{number} has tests." for number in range(50))


class Model:
    """It sees a change wherever there is a veto."""

    def __init__(self):
        self.pairs = []

    def chances(self, earlier, later):
        self.pairs.append((earlier, later))
        if "crash" in later:
            raise ModelUnavailable("The model's output is not a number.")
        return np.array([0, "veto" in later, 0], np.float32)


@pytest.fixture
def model(monkeypatch):
    installed = Model()
    monkeypatch.setattr(models, "change_model", lambda: installed)
    return installed


@pytest.mark.parametrize(
    "summary",
    [
        f"{ANCHOR}. {FILLER} Legal vetoed Adyen.",
        f"{ANCHOR}. Then came a veto. {'Adyen sent payments. ' * 9}",
    ],
    ids=["far behind", "next"],
)
def test_the_closest_sentences_are_read(model, summary):
    [found] = judge([ANCHOR], summary).grades
    assert (found.verdict, found.reason) == ("lost", "denied")
    assert len(model.pairs) <= 3


def test_what_came_before_an_anchor_does_not_take_it_back(model):
    assert judge([ANCHOR], f"There was a veto on Adyen. {ANCHOR}.").verbatim == 1


def test_one_anchor_does_not_take_back_another(model):
    assert judge([ANCHOR, "Legal may veto payments"], f"{ANCHOR}. Legal may veto payments.").verbatim == 2


def test_the_work_is_bounded_and_shared_among_the_anchors(model):
    anchors = [f"Keep module k{number}" for number in range(10)]
    assert judge(anchors, f"{'. '.join(anchors)}. {FILLER}").verbatim == 10
    assert len(model.pairs) == 16
    assert {earlier for earlier, _ in model.pairs} == set(anchors)


def test_fewer_sentences_are_read_if_they_are_long(model):
    anchors = [f"Keep module k{number}" for number in range(10)]
    assert judge(anchors, f"{'. '.join(anchors)}. {FILLER.replace('tests', 'very ' * 200 + 'old tests')}").lost == 0
    assert len(model.pairs) == 4


def test_a_model_that_fails_on_a_pair_leaves_the_grades_of_the_words(model):
    found = judge([ANCHOR, "Call Bob"], f"{ANCHOR}. There was a crash.")
    assert (found.verbatim, found.lost, len(model.pairs)) == (1, 1, 1)


def test_a_model_that_cannot_be_loaded_leaves_the_grades_of_the_words(tmp_path, monkeypatch):
    (tmp_path / "change.json").write_text("broken")
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path))
    with pytest.raises(ModelUnavailable):
        models.change_model()
    assert judge([ANCHOR], f"{ANCHOR}. Bob went home.").verbatim == 1


def lost_by_label(name="judge_cases.tsv"):
    """The cases are invented and model-labelled: a label, an anchor and a summary on each line."""
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    cases = (line.replace("\\n", "\n").split("\t") for line in lines)
    return Counter(label for label, anchor, summary in cases if judge([anchor], summary).lost)


def assert_rates_are_met(*, revoked, held_out):
    lost = lost_by_label()
    assert lost["revoked"] >= revoked
    assert lost["narrowed"] >= 8
    assert lost["annotated"] == lost["kept"] == 0
    # Do not tune on these, or they no longer say how the judge does on new summaries.
    lost = lost_by_label("judge_held_out.tsv")
    assert lost["changed"] >= held_out
    assert lost["kept"] <= 2


def test_the_documented_rates_without_a_model():
    assert_rates_are_met(revoked=11, held_out=12)


@pytest.mark.models
def test_the_real_model_finds_distant_changes_at_the_documented_rates(tmp_path, monkeypatch):
    changed, kept = (f"{ANCHOR}. {FILLER} {last}" for last in ("Payments now go through Stripe.", "A payment failed."))
    assert judge([ANCHOR], changed).verbatim == 1
    monkeypatch.setenv("SECURE_MEMORY_MODELS", str(tmp_path))
    models.install()
    assert [judge([ANCHOR], summary).grades[0].reason for summary in (changed, kept)] == ["denied", None]
    assert_rates_are_met(revoked=17, held_out=15)
