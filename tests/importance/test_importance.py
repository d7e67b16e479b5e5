import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fit_importance import fit, read
from hypothesis import given, settings
from hypothesis import strategies as st
from measure_importance import SHARED, classified, figures, shared_examples

from secure_memory import classify
from secure_memory.errors import InvalidInput
from secure_memory.memory.importance import classifier, features, special_category_of
from secure_memory.memory.importance.classifier import CLASSES, shipped_weights

TRAINING, HELD_OUT = read("training"), read("held_out")
FILLER = "Thanks, that sounds good. "
DIAGNOSIS = "My brother was diagnosed with leukaemia and is in hospital. "
DECISION = "We decided to move the archive to Tallinn. "
TARGETS = {
    "importance right": (0.8, 1),
    "high called low": (0, 0.05),
    "special found": (0.8, 1),
    "false alarms": (0, 0.1),
}
MISSED = pytest.mark.xfail(strict=True, reason="a known shortfall: see docs/importance.md")


@pytest.mark.parametrize("name", TARGETS)
def test_targets_on_the_held_out_set(name):
    least, most = TARGETS[name]
    assert least <= figures(classified(shipped_weights(), HELD_OUT))[name] <= most


@pytest.mark.skipif(not SHARED.exists(), reason="../shared/data is absent")
@pytest.mark.parametrize("name", [pytest.param(n, marks=MISSED if n == "special found" else ()) for n in TARGETS])
def test_targets_on_the_shared_set(name):
    least, most = TARGETS[name]
    assert least <= figures(classified(shipped_weights(), shared_examples()))[name] <= most


def test_no_measured_message_is_trained_on():
    measured = HELD_OUT + (shared_examples() if SHARED.exists() else [])
    assert not {example.text for example in measured} & {example.text for example in TRAINING}


def test_the_shipped_weights_are_what_the_script_gives():
    # Processors round sums differently, so the last bits may differ.
    np.testing.assert_allclose(shipped_weights(), fit(TRAINING), atol=0.01)


def test_every_named_feature_has_a_row_of_its_own():
    assert len(set(features.names())) == len(features.names()) <= features.NAMED


@pytest.mark.parametrize("kind", sorted({kind for _, kind in CLASSES}))
def test_each_kind_is_told_apart(kind):
    found = [classify(example.text, example.role).kind for example in HELD_OUT if example.kind == kind]
    assert found.count(kind) > len(found) / 2


@pytest.mark.parametrize("role", ["tool", "function", "", "USER", "anything else"])
def test_a_tool_never_has_a_users_authority(role):
    for example in HELD_OUT:
        found = classify(example.text, role)
        assert found.importance != "high"
        assert found.kind in ("fact", "lesson", "none")


def test_special_data_is_special_whoever_says_it():
    for example in HELD_OUT:
        verdicts = {classify(example.text, role).special_category for role in ("user", "assistant", "tool")}
        assert verdicts == {special_category_of(example.text)}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text(st.characters(exclude_categories=()), max_size=700), st.sampled_from(["user", "assistant", "tool"]))
def test_any_string_is_classified(text, role):
    found = classify(text, role)
    level = ("low", "medium", "high").index(found.importance)
    assert level / 3 - 1e-4 <= found.score <= (level + 1) / 3 + 1e-4
    assert (found.importance, found.kind) in CLASSES
    assert found.reasons
    assert set(found.reasons) <= {*features.names(), "wording", "no_words"}
    assert found.special_category is special_category_of(text)


@pytest.mark.parametrize("text", ["", " \n", "\ud800", "\x00", "?!", "👍", "\u0301" * 5000], ids=range(7))
def test_a_text_without_words_is_low(text):
    found = classify(text)
    assert (found.importance, found.kind, found.special_category) == ("low", "none", False)


@pytest.mark.parametrize("wrong", [None, b"bytes", 7, ["text"]])
def test_only_strings_are_accepted(wrong):
    for call in (classify, special_category_of, lambda role: classify("text", role)):
        with pytest.raises(InvalidInput):
            call(wrong)


def test_the_result_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        classify(DECISION).importance = "low"


def test_a_decision_is_found_among_small_talk():
    found = classify(f"{FILLER}{DECISION}Can you show me that again?")
    assert (found.importance, found.kind) == ("high", "decision")
    assert "decision" in found.reasons
    assert classify(FILLER * 50).importance == "low"


def test_both_ends_of_a_long_text_are_classified():
    assert classify(DECISION + FILLER * 1000).kind == "decision"
    assert classify(FILLER * 1000 + DECISION).kind == "decision"


@pytest.mark.parametrize("unit", ["x", "a. ", "\ufdfa", FILLER])
def test_the_work_for_a_huge_text_is_bounded(unit, monkeypatch):
    lengths = []

    def counted(text, speaker):
        lengths.append(len(text))
        return features.features_of(text, speaker)

    monkeypatch.setattr(classifier, "features_of", counted)
    classify(unit * (5_000_000 // len(unit)))
    assert 0 < sum(lengths) < 7000


def test_special_data_is_found_in_the_middle_of_a_long_text():
    assert not special_category_of(FILLER * 1000)
    assert special_category_of(FILLER * 500 + DIAGNOSIS + FILLER * 500)


def test_special_data_is_found_wherever_an_unpunctuated_text_is_cut():
    assert not special_category_of("and so on " * 100)
    for before in range(20, 70):
        assert special_category_of("and so on " * before + DIAGNOSIS.replace(".", "") + "and so on " * 40)


def test_threads_get_the_same_answers():
    texts = [example.text for example in HELD_OUT] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classify, texts)) == list(map(classify, texts))
