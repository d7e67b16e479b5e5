from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_memory.errors import InvalidInput
from secure_memory.formats.times import read_time

SPELLINGS = {
    "2026-12-25T14:30:00+00:00": [
        "2026-12-25T14:30:00Z",
        "2026-12-25t14:30:00z",
        " 2026-12-25 14:30 ",
        "20261225T143000Z",
        "2026-W52-5T14:30",
        "2026-12-25 14:30:00 UTC",
        "2026-12-25 14:30:00 +0000 UTC",
        "2026/12/25 14:30",
        "25/12/2026 14:30",
        "25.12.2026, 14:30",
        "12/25/2026 2:30 PM",
        "12/25/2026, 2:30\u202fp.m.",
        "Fri, 25 Dec 2026 14:30:00 GMT",
        "Fri, 25 Dec 2026 14:30:00 -0000",
        "Fri Dec 25 14:30:00 2026",
        "Friday, December 25th, 2026 at 2:30pm",
        "2:30 pm on 25 December, 2026",
        1798209000,
        1798209000.0,
        "1798209000",
        1798209000_000,
        1798209000_000_000,
        1798209000_000_000_000,
    ],
    "2026-12-25T14:30:00.123000+00:00": [1798209000.123, 1798209000123, "1798209000.123", "25/12/2026 14:30:00.123"],
    "2026-12-25T14:30:00.123456+00:00": ["2026-12-25T14:30:00.123456789Z", "2026-12-25 14:30:00,1234567 Z"],
    "2026-12-25T14:30:00+05:30": [
        "2026-12-25T14:30+0530",
        "2026-12-25 14:30:00 +05:30",
        "2026-12-25T14:30+05:30[Asia/Kolkata]",
        "Fri Dec 25 2026 14:30:00 GMT+0530 (India Standard Time)",
    ],
    "2026-12-25T14:30:00-05:00": ["Fri, 25 Dec 2026 14:30:00 EST", "25 Dec 2026 14:30 -0500"],
    "2026-04-03T00:00:00+00:00": ["2026-04-03", "20260403", "2026-4-3", "3-Apr-2026", "April 3, 2026 12 AM"],
    "2026-09-09T12:00:00+00:00": ["09/09/2026 12:00 PM", "Sept. 9, 2026 12:00"],
}


@pytest.mark.parametrize(("value", "meaning"), [(v, meaning) for meaning, each in SPELLINGS.items() for v in each])
def test_each_spelling_gives_the_right_time_and_zone(value, meaning):
    assert read_time(value).isoformat() == meaning


@pytest.mark.parametrize("value", ["03/04/2026", "3-4-2026 10:00", "03.04.2026", "12/1/2026 3 PM"])
def test_day_and_month_are_never_guessed(value):
    with pytest.raises(InvalidInput, match="ambiguous"):
        read_time(value)


@pytest.mark.parametrize(
    "value",
    [
        *["yesterday", "14:30", "May 2026", "25 Dec", "25/12/26", "2026-02-30", "13/13/2026", "2026-12-25 25:00"],
        *["2026-03-01+02:00", "2026-12-25 14:30 CST", "2026-12-25 14:30 +25:00", "2026-12-25 14:30 PM"],
        *["202612251430", "0001-01-01", "9999-12-31", "2026-1-99999999999999999999", "2026-12-25 14:30 or so"],
        *[20260403, 46000.5, -1, 10**400, float("inf"), True, [], {"seconds": 1798209000}],
    ],
)
def test_what_is_not_clearly_a_time_is_refused(value):
    with pytest.raises(InvalidInput):
        read_time(value)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"-/:.,+ TZ²٣\0", "2026", "12", "25", "3", "0", "may", "pm", "9" * 12])).map("".join))
def test_any_text_gives_a_zoned_time_or_a_named_error(text):
    try:
        moment = read_time(text)
    except InvalidInput:
        return
    assert isinstance(moment, datetime) and moment.utcoffset() is not None
