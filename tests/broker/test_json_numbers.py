"""`parse_json` keeps every number's value, and otherwise agrees with orjson."""

import json
from decimal import Decimal

import orjson
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from casemate.broker.json_text import MAX_NUMBERS, parse_json
from casemate.broker.mcp_replies import compute_pin, pin_of

QUICK = settings(derandomize=True, deadline=None, max_examples=100, database=None)
LITERALS = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "-"]),
    st.integers(0, 10**30) | st.integers(2**63 - 2, 2**63 + 2) | st.integers(2**64 - 2, 2**64 + 2),
    st.just("") | st.text("0123456789", min_size=1, max_size=25).map(".{}".format),
    st.just("") | st.integers(-400, 270).map("e{}".format),
)
DOCUMENT = b'{"a":[1,-2.50e3,123456789012345678901234567890],"b":"\\ud83d\\ude00\xc3\xa9","c":null}'


def parse_exactly(data):
    return json.loads(data, parse_int=Decimal, parse_float=Decimal)


@QUICK
@given(LITERALS)
@example("1e400")
@example("9" * 5000)
def test_a_number_keeps_its_value(literal):
    assert parse_exactly(orjson.dumps(parse_json(literal.encode()))) == Decimal(literal)


@QUICK
@given(LITERALS)
@example("-0")
@example("-0.0")
def test_a_pin_of_rounded_numbers_still_matches(literal):
    tool = b'{"name":"a","maximum":%b}' % literal.encode()
    rounded_pin = pin_of(orjson.loads(tool))
    assert compute_pin(parse_json(tool), rounded_pin) == rounded_pin


@pytest.mark.parametrize(
    "data",
    [
        b"NaN",
        b"[-Infinity]",
        b"01",
        b"1.",
        b'"\xff"',
        b'"\n"',
        b"\xef\xbb\xbf1",
        b"",
        "1".encode("utf-16"),
    ],
)
def test_invalid_json_is_refused(data):
    with pytest.raises(ValueError):
        parse_json(data)


def test_the_count_of_numbers_is_limited():
    assert len(parse_json(b"[%b0]" % (b"0," * (MAX_NUMBERS - 1)))) == MAX_NUMBERS
    with pytest.raises(ValueError, match="numbers"):
        parse_json(b"[%b0.5]" % (b"0," * MAX_NUMBERS))


@QUICK
@given(st.integers(0, len(DOCUMENT)), st.binary(max_size=3), st.integers(0, 3))
def test_a_mutated_document_is_refused_or_keeps_its_value(index, insertion, deletion_length):
    data = DOCUMENT[:index] + insertion + DOCUMENT[index + deletion_length :]
    try:
        serialized = orjson.dumps(parse_json(data))
    except (ValueError, TypeError):
        with pytest.raises(ValueError):
            orjson.loads(data)
    else:
        assert parse_exactly(serialized) == parse_exactly(data)
