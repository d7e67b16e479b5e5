import json
from datetime import datetime

import pytest
from lasting.lasting_support import FIXTURES, clock_from, copy_privately

from secure_memory import clock


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("v*")))
def home(request, tmp_path, monkeypatch):
    """A copy of one version's fixtures. The clock goes on from when they were made, so nothing in them has expired."""
    copy = copy_privately(FIXTURES / request.param, tmp_path / request.param)
    made_at = datetime.fromisoformat(json.loads((copy / "expected.json").read_bytes())["now"])
    monkeypatch.setattr(clock, "now", clock_from(made_at))
    return copy


@pytest.fixture
def expected(home):
    return json.loads((home / "expected.json").read_bytes())
