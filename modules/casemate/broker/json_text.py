"""Parses JSON that will be serialized again, with no change to the value of any number."""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Never

import orjson

# Each number is parsed in Python, while other sandboxes wait for the event loop.
MAX_NUMBERS = 500_000
# Every integer literal of this length fits in the 64 bits that orjson serializes.
_MAX_NATIVE_INTEGER_LENGTH = 18


def _parse_integer(literal: str) -> int | orjson.Fragment:
    return int(literal) if len(literal) <= _MAX_NATIVE_INTEGER_LENGTH else orjson.Fragment(literal)


def _parse_float(literal: str) -> float | orjson.Fragment:
    number = float(literal)
    shortest = repr(number)
    is_exact = shortest == literal or Decimal(shortest) == Decimal(literal)
    return number if is_exact else orjson.Fragment(literal)


def _reject_constant(literal: str) -> Never:
    raise ValueError(f"{literal} is not a JSON value")


def parse_json(data: bytes | bytearray) -> Any:
    """Parse UTF-8 `data`, or raise `ValueError`.

    A number that a 64-bit type cannot hold becomes an `orjson.Fragment` of its literal, which
    `orjson.dumps` writes back unchanged.
    """
    remaining = iter(range(MAX_NUMBERS))

    def limit_calls(parse: Callable[[str], Any]) -> Callable[[str], Any]:
        def parse_number(literal: str) -> Any:
            if next(remaining, None) is None:
                raise ValueError(f"the JSON has over {MAX_NUMBERS} numbers")
            return parse(literal)

        return parse_number

    try:
        return json.loads(
            data.decode(),
            parse_int=limit_calls(_parse_integer),
            parse_float=limit_calls(_parse_float),
            parse_constant=_reject_constant,
        )
    except (RecursionError, ArithmeticError) as error:
        raise ValueError("the JSON's nesting depth or an exponent is too large") from error
