"""The kinds of value in a policy. Each reads its own JSON form, so one model serves both."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import CoreSchema, core_schema

from casemate.policy import addresses, hosts, paths, units
from casemate.policy.problems import Invalid, show, suggest

# Not `type` statements: pydantic would give each alias its own definition in the JSON Schemas.
T = TypeVar("T")

MAX_TEXT = 4096
# RFC 9110 less CONNECT, then PATCH, QUERY, PURGE and WebDAV's.
METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY", "PURGE"),
    *("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH"),
)
# Stands for a key with no value. Unlike None it fits no type, so it never means "no limit".
BLANK = Invalid("no value is given", "give one, or remove the line to get the default")


class BareWord(Invalid):
    """A word that YAML takes for true or false. Only a `Switch` accepts one."""

    def __init__(self, word: str, meaning: bool) -> None:
        super().__init__(
            f"YAML reads the bare word `{word}` as {str(meaning).lower()}",
            f'write "{word}" in quotes if you mean the text, or remove the key to get its default',
        )
        self.meaning = meaning


class Model(BaseModel, frozen=True, extra="forbid", defer_build=True):
    pass


@dataclass(frozen=True, eq=False)
class Text:
    """Annotates a value that is written as one piece of text."""

    parse: Callable[[str], Any]
    write: Callable[[Any], str | int] = str
    schema: dict[str, Any] | None = None
    # For the policy reference.
    takes: str = "text"

    def _validate(self, value: object) -> Any:
        if isinstance(value, (list, dict)):
            raise Invalid(
                f"expected one value, not a {'list' if isinstance(value, list) else 'mapping'}",
                "give one value, in quotes if it has brackets, braces or a colon",
            )
        if type(value) not in (str, int):
            raise Invalid(f"expected text, not {str(value).lower()}", "put it in quotes")
        if len(text := str(value).strip()) > MAX_TEXT:
            raise Invalid(f"the value is over {MAX_TEXT} characters", "shorten it")
        return self.parse(text)

    def __get_pydantic_core_schema__(self, _: Any, __: GetCoreSchemaHandler) -> CoreSchema:
        write = core_schema.plain_serializer_function_ser_schema(self.write)
        return core_schema.no_info_plain_validator_function(self._validate, serialization=write)

    def __get_pydantic_json_schema__(self, _: Any, __: GetJsonSchemaHandler) -> dict[str, Any]:
        return dict(self.schema or {"type": ["string", "integer"]})


def matching(pattern: str, what: str, remedy: str, fold: Callable[[str], str] = str) -> Text:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise Invalid(f"{show(text)} is not {what}", remedy)
        return fold(text)

    schema = {"type": ["string", "integer"], "pattern": rf"^\s*(?:{pattern})\s*$"}
    return Text(parse, schema=schema, takes=what.replace("a valid ", "a "))


def one_of(what: str, known: Collection[str]) -> Text:
    """One of some words, in any letter case."""
    folded = {word.lower(): word for word in known}

    def parse(text: str) -> str:
        if text.lower() not in folded:
            several = re.search(r"\w[, ]+\w", text)
            remedy = "for several, write a list: [A, B]" if several else suggest(text, known)
            raise Invalid(f"unknown {what} {show(text)}", remedy)
        return folded[text.lower()]

    any_case = re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", "|".join(folded))
    spelled = {"type": "string", "pattern": rf"^\s*(?:{any_case})\s*$"}
    takes = ", ".join(f"`{word}`" for word in known)
    return Text(parse, schema={"anyOf": [{"enum": list(known)}, spelled]}, takes=takes)


def whole(low: int, high: int) -> Text:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or not low <= int(text) <= high:
            wanted = f"a whole number from {low} to {high}" if low < high else str(low)
            raise Invalid(f"{show(text)} is not {wanted}", f"write {wanted}")
        return int(text)

    number = {"type": "integer", "minimum": low, "maximum": high}
    quoted = {"type": "string", "pattern": r"^\s*[0-9]+\s*$"}
    return Text(parse, int, {"anyOf": [number, quoted]}, f"{low:,} to {high:,}")


def amount(
    read: Callable[[str], Any], write: Callable[[Any], str], low: str, high: str, step: str = ""
) -> Text:
    least, most, unit = read(low), read(high), step and read(step)

    def parse(text: str) -> Any:
        value = read(text)
        if not least <= value <= most:
            raise Invalid(f"{show(text)} is out of range", f"use from {low} to {high}")
        if unit and value % unit:
            raise Invalid(
                f"{show(text)} is not a multiple of {step}", f"write {write(value - value % unit)}"
            )
        return value

    schema = {"type": "string", "pattern": r"[0-9].*[^0-9.]|[$dD]\s*[0-9]"}
    return Text(parse, write, schema, f"{low} to {high}" + f", by {step}" * bool(step))


@dataclass(frozen=True)
class _Several:
    """Annotates a set of values: a list in any order, or one value alone."""

    may_be_empty: bool

    def _listed(self, value: object) -> object:
        if value is BLANK or value in ([], ()):
            if not self.may_be_empty:
                raise Invalid("the list is empty", "list at least one, or remove the key")
            return ()
        return value if isinstance(value, list | tuple) else [value]

    def __get_pydantic_core_schema__(self, kind: Any, inner: GetCoreSchemaHandler) -> CoreSchema:
        ordered = core_schema.no_info_after_validator_function(
            lambda values: tuple(sorted(set(values), key=str)), inner(kind)
        )
        return core_schema.no_info_before_validator_function(self._listed, ordered)

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, inner: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        schema = inner(core)
        if self.may_be_empty:
            return {"anyOf": [schema, schema["items"], {"type": "null"}]}
        return {"anyOf": [schema | {"minItems": 1}, schema["items"]]}


@dataclass(frozen=True)
class MayBeBlank:
    """Annotates a section that means the same left blank as left out."""

    empty: Callable[[], object] = dict

    def __get_pydantic_core_schema__(self, kind: Any, inner: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(
            lambda value: self.empty() if value is BLANK else value, inner(kind)
        )

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, inner: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return {"anyOf": [inner(core), {"type": "null"}]}


def _distinct(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    result = validate(value)
    if isinstance(value, dict) and len(result) < len(value):
        raise Invalid("one name is given twice, in different spellings", "keep one of them")
    return result


Distinct = WrapValidator(_distinct)


def _known_version(version: int) -> int:
    if version != 1:
        raise Invalid(
            f"this release reads version 1, not {version}",
            "write `version: 1`, or upgrade Casemate",
        )
    return version


def _switch(value: object) -> bool:
    if isinstance(value, BareWord):
        return value.meaning
    if not isinstance(value, bool):
        raise Invalid("this is a switch", "write true or false")
    return value


OneOrMore = Annotated[tuple[T, ...], _Several(may_be_empty=False)]
AnyNumber = Annotated[tuple[T, ...], _Several(may_be_empty=True)]
Section = Annotated[T, MayBeBlank()]

Switch = Annotated[bool, BeforeValidator(_switch)]
Version = Annotated[int, replace(whole(0, 999), takes="1"), AfterValidator(_known_version)]
Name = Annotated[
    str,
    matching(
        r"[a-z0-9][a-z0-9_.-]{0,62}",
        "a valid name",
        "use up to 63 lower-case letters, digits, dots, hyphens and underscores",
    ),
]
Host = Annotated[str, Text(hosts.typed_host, takes="a host name")]
HostPattern = Annotated[
    str, Text(hosts.host_pattern, schema={"type": "string"}, takes="a host or a pattern")
]
PathGlob = Annotated[
    str, Text(paths.path_glob, schema={"type": "string", "pattern": r"^\s*/"}, takes="a glob")
]
Method = Annotated[str, one_of("method", METHODS)]
Address = Annotated[addresses.Address, Text(addresses.parse_address, takes="an address")]
Network = Annotated[addresses.Network, Text(addresses.parse_network, takes="an address range")]
Region = Annotated[
    str, matching(r"[a-zA-Z]+-[a-zA-Z]+[0-9]+", "a region", "write it like us-central1", str.lower)
]
Duration = Annotated[int, amount(units.parse_duration, units.format_duration, "1s", "36500d")]
Size = Annotated[int, amount(units.parse_size, units.format_size, "0B", "1024TiB")]
MachineSize = Annotated[int, amount(units.parse_size, units.format_size, "128MiB", "64TiB", "1MiB")]
Rate = Annotated[int, amount(units.parse_rate, units.format_rate, "8kbit/s", "1000Gbit/s")]
Money = Annotated[Decimal, amount(units.parse_money, units.format_money, "0 USD", "1000000 USD")]


def get_keyword(data: dict[str, Any], key: str, default: str = "") -> str:
    """Return the normalized value of `key` in input that has not been validated yet."""
    value = data.get(key, default)
    return value.strip().lower() if isinstance(value, str) else default
