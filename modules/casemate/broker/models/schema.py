"""The rules from which each provider's request schema is built.

A rule visits one JSON value and records in a `Classification` what the value asks of the
provider. A key or type that no rule names is unclassified. The position of a value decides its
meaning, so text, tool arguments and JSON Schemas are never interpreted.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from casemate.broker.models.images import count_png_patches
from casemate.policy.provider_access import normalize_tool_name

_MAX_REPORTED_PATHS = 100
_URL_SCHEME = re.compile(r"\s*(?!data:)[A-Za-z][A-Za-z0-9+.-]{0,30}:")


class Feature(StrEnum):
    # The input can fill the context window whatever the size of the request.
    EXPANDING_INPUT = auto()
    CACHE_WRITE = auto()
    CACHE_WRITE_1H = auto()
    CACHE_WRITE_12H = auto()
    # The model runs twice: to summarize, and to answer.
    COMPACTION = auto()
    # The unused part of a predicted output is billed as output.
    PREDICTION = auto()
    CONVERSATION_WRITE = auto()


@dataclass(slots=True)
class Classification:
    # Keys and types that the credential accepts without a rule.
    extra_fields: Collection[str] = ()
    provider_tools: set[str] = field(default_factory=set)
    fetch_urls: list[str] = field(default_factory=list)
    # JSON paths. Each ends with the key, or with `type=NAME`.
    unclassified: list[str] = field(default_factory=list)
    # The JSON paths of features whose cost has no upper bound.
    unpriced: list[str] = field(default_factory=list)
    features: set[Feature] = field(default_factory=set)
    # Stored responses, and items of their output, that are part of the input.
    response_ids: set[str] = field(default_factory=set)
    # Settings that select a price, such as `service_tier`.
    price_options: dict[str, str] = field(default_factory=dict)
    # For each image, its size in patches if that is known.
    image_patch_counts: list[int | None] = field(default_factory=list)
    image_bytes: int = 0
    # Tools that the client runs, and whose definitions the provider adds to the prompt.
    predefined_tool_count: int = 0


# A linked list of keys and indexes, formatted only when it is reported.
type Path = tuple[Path, str | int] | None
type Rule = Callable[[Any, Classification, Path], None]


def format_path(path: Path) -> str:
    steps = []
    while path:
        path, step = path
        steps.append(f"[{step}]" if isinstance(step, int) else f".{step[:80]}")
    return "".join(reversed(steps)).removeprefix(".")


def report_unclassified(result: Classification, path: Path) -> None:
    if len(result.unclassified) < _MAX_REPORTED_PATHS:
        result.unclassified.append(format_path(path))


def accept_data(value: Any, result: Classification, path: Path) -> None:
    """Accept any JSON: the provider gives it to the model as text."""


def accept_scalar(value: Any, result: Classification, path: Path) -> None:
    """Accept a scalar, or a list of scalars."""
    if any(isinstance(item, dict | list) for item in (value if type(value) is list else (value,))):
        report_unclassified(result, path)


def classify_url(value: Any, result: Classification, path: Path) -> None:
    if not isinstance(value, str):
        report_unclassified(result, path)
    elif not value.startswith("data:"):
        result.fetch_urls.append(value)
        result.features.add(Feature.EXPANDING_INPUT)


def classify_base64(value: Any, result: Classification, path: Path) -> None:
    """Some compatible servers fetch a URL that is given in place of the data."""
    if not isinstance(value, str) or _URL_SCHEME.match(value):
        classify_url(value, result, path)


def count_image(value: Any, result: Classification, path: Path) -> None:
    """An image is billed by its dimensions, and not by the length of its encoding."""
    encoded = value if isinstance(value, str) and value.isascii() else ""
    result.image_patch_counts.append(count_png_patches(encoded))
    result.image_bytes += len(encoded)


def count_predefined_tool(value: Any, result: Classification, path: Path) -> None:
    result.predefined_tool_count += 1


def mark_unpriced(value: Any, result: Classification, path: Path) -> None:
    if not result.unpriced:
        result.unpriced.append(format_path(path))


def record_response_id(value: Any, result: Classification, path: Path) -> None:
    if isinstance(value, str):
        result.response_ids.add(value)
    else:
        report_unclassified(result, path)


def record_named_tool(value: Any, result: Classification, path: Path) -> None:
    """The value is the name of a tool that the provider runs."""
    result.provider_tools.add(normalize_tool_name(str(value)))


def record_tool(name: str) -> Rule:
    return lambda value, result, path: result.provider_tools.add(name)


def record_feature(feature: Feature) -> Rule:
    return lambda value, result, path: result.features.add(feature)


def record_price_option(name: str) -> Rule:
    def visit(value: Any, result: Classification, path: Path) -> None:
        option = str(value)[:100].lower()
        # It is not known which of two values the provider would apply.
        if result.price_options.setdefault(name, option) != option:
            mark_unpriced(value, result, path)

    return visit


def combine_rules(*rules: Rule) -> Rule:
    def visit(value: Any, result: Classification, path: Path) -> None:
        for rule in rules:
            rule(value, result, path)

    return visit


def match_value(rules: Mapping[str, Rule], default: Rule | None = None) -> Rule:
    """Select a rule by a string value. With no `default`, any other value is unclassified."""

    def visit(value: Any, result: Classification, path: Path) -> None:
        if rule := (rules.get(value, default) if isinstance(value, str) else default):
            rule(value, result, path)
        elif str(value) not in result.extra_fields:
            report_unclassified(result, path)

    return visit


def allow_text(rule: Rule, text_rule: Rule = accept_data) -> Rule:
    """Accept a string as the short form of the value that `rule` visits."""
    return lambda value, result, path: (text_rule if type(value) is str else rule)(
        value, result, path
    )


class _Container:
    """Visits an object, or each object of a list."""

    def __call__(self, value: Any, result: Classification, path: Path) -> None:
        if type(value) is dict:
            self.visit_object(value, result, path)
        elif type(value) is list:
            for index, item in enumerate(value):
                if type(item) is dict:
                    self.visit_object(item, result, (path, index))
                else:
                    report_unclassified(result, (path, index))
        else:
            report_unclassified(result, path)

    def visit_object(self, value: dict[str, Any], result: Classification, path: Path) -> None:
        raise NotImplementedError


class Object(_Container):
    """An object with known keys. `scalars` and `data` are names separated by spaces."""

    def __init__(self, scalars: str = "", data: str = "", /, **rules: Rule) -> None:
        self.rules: dict[str, Rule] = {
            **dict.fromkeys(scalars.split(), accept_scalar),
            **dict.fromkeys(data.split(), accept_data),
            **rules,
        }

    def extend(self, scalars: str = "", data: str = "", /, **rules: Rule) -> "Object":
        return type(self)(**self.rules | Object(scalars, data, **rules).rules)

    def visit_object(self, value: dict[str, Any], result: Classification, path: Path) -> None:
        for key, item in value.items():
            # SDKs write absent values in both of these forms.
            if item is None or item == []:
                continue
            if rule := self.rules.get(key):
                rule(item, result, (path, key))
            elif key not in result.extra_fields:
                report_unclassified(result, (path, key))


class Union(_Container):
    """Objects that are told apart by `type`. A key of `variants` may hold several names."""

    def __init__(self, variants: Mapping[str, Rule], untyped: Rule | None = None) -> None:
        self.variants: dict[str, Rule] = {}
        self._untyped = untyped
        self.add_variants(variants)

    def add_variants(self, variants: Mapping[str, Rule]) -> None:
        self.variants |= {name: rule for names, rule in variants.items() for name in names.split()}

    def visit_object(self, value: dict[str, Any], result: Classification, path: Path) -> None:
        name = value.get("type")
        if rule := (self._untyped if name is None else self.variants.get(str(name))):
            rule(value, result, path)
        elif str(name) not in result.extra_fields:
            report_unclassified(result, (path, f"type={name}"))


record_expanding_input = record_feature(Feature.EXPANDING_INPUT)
