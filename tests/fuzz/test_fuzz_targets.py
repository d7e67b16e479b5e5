"""Keeps the fuzz targets in step with the parsers, without atheris."""

from contextlib import suppress

import pytest
from fuzz_targets import TARGETS, Material


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    return Material(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_damaged_ones_raise_only_documented_errors(material, name):
    target = TARGETS[name](material)
    for seed in target.seeds:
        target.run(seed)
        for place in range(0, len(seed), len(seed) // 25 + 1):
            for damaged in (seed[:place], seed[:place] + bytes([seed[place] ^ 0x81]) + seed[place + 1 :]):
                with suppress(*target.errors):
                    target.run(damaged)
