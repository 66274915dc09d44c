"""Generates request bodies from the schemas of tests/rigs/sdk_schemas.py."""

import itertools
import random
import re
from dataclasses import dataclass

from tests.rigs.sdk_schemas import ARBITRARY_JSON, TEXT, Array, Choice, Constant, Map, Record

# Data that resembles provider-run tools and URL sources, in the syntax of every API.
LOOKALIKE_URL = "https://lookalike.test/a.png"
LOOKALIKE_KEYS = ("conversation", "url", "type", "tools", "mcp_servers", "image_url", "fileData")
LOOKALIKE_TEXTS = ("hello", LOOKALIKE_URL, "web_search", '{"type": "mcp_server"}', "mcp")
LOOKALIKE_VALUES = (
    {"type": "mcp_server"},
    {"type": "web_search_20250305", "name": "web_search"},
    {"type": "image", "source": {"type": "url", "url": LOOKALIKE_URL}},
    {"type": "input_file", "file_url": LOOKALIKE_URL, "image_url": LOOKALIKE_URL},
    {"type": "additional_tools", "tools": [{"type": "mcp", "server_url": LOOKALIKE_URL}]},
    {"type": "object", "properties": {"conversation": {"type": "string"}, "url": {}}},
    {"content": [{"type": "image_url", "image_url": {"url": LOOKALIKE_URL}}]},
    {"parts": [{"fileData": {"fileUri": LOOKALIKE_URL}}], "tools": [{"urlContext": {}}]},
    {"systemTool": {"name": "nova_grounding"}, "s3Location": {"uri": "s3://lookalike/a"}},
    {"mcp_servers": [{"type": "url", "url": LOOKALIKE_URL}], "previous_response_id": "resp_1"},
)
URL_KEY = re.compile(r"(^|_)(url|uri|endpoint)$|Ur[il](Prefix)?$")


@dataclass(frozen=True)
class Node:
    """An object in a generated body. `path` has the declared keys that lead to it."""

    type_name: str
    path: tuple[str, ...]
    value: dict


@dataclass(frozen=True)
class Request:
    body: dict
    nodes: list[Node]


def _is_plain(record, key):
    """Return whether the field is a scalar that is no URL and selects no behavior."""
    child = record.fields[key]
    if isinstance(child, Constant):
        return len(child.values) == 1 or key not in ("type", "execution", "role", "approve")
    return child is TEXT and not URL_KEY.search(key)


def list_routes(schema, ancestors=()):
    """Yield each sequence of decisions that leads from `schema` to a leaf.

    A decision is a tuple of a Record's keys, an option of a Choice, or a value of a Constant.
    """
    match schema:
        case Record() if schema in ancestors or not schema.fields:
            yield ()
        case Record():
            # One request has all of a nested object's plain values, to keep the count low.
            is_grouped = ancestors and not schema.is_tagged_union
            plain_keys = [key for key in schema.fields if is_grouped and _is_plain(schema, key)]
            if plain_keys:
                yield (tuple(plain_keys),)
            for key, child in schema.fields.items():
                if key not in plain_keys:
                    routes = list_routes(child, (*ancestors, schema))
                    yield from (((key,), *route) for route in routes)
        case Choice():
            for option in schema.options:
                yield from ((option, *route) for route in list_routes(option, ancestors))
        case Array(item=child) | Map(value=child):
            yield from list_routes(child, ancestors)
        case Constant():
            yield from ((value,) for value in schema.values)
        case _:
            yield ()


class RequestGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self._url_numbers = itertools.count()

    def generate_request(self, schema, route=(), optional_probability=0.0):
        """Return a request that has `route`, and each other optional key at that probability."""
        self._nodes, self._optional_probability = [], optional_probability
        return Request(self._generate(schema, route, ()), self._nodes)

    def _generate(self, schema, route, path):
        match schema:
            case Record():
                return self._generate_record(schema, route, path)
            case Choice():
                option = route[0] if route else self._choose_option(schema.options)
                return self._generate(option, route[1:], path)
            case Array():
                items = [self._generate(schema.item, route, path)]
                while self._is_included(path):
                    index = self.random.randint(0, len(items))
                    items.insert(index, self._generate(schema.item, (), path))
                return items
            case Map() if schema.value is ARBITRARY_JSON:
                return self.random.choice(LOOKALIKE_VALUES)
            case Map():
                key = self.random.choice(LOOKALIKE_KEYS)
                return {key: self._generate(schema.value, route, (*path, "*"))}
            case Constant():
                return route[0] if route else self.random.choice(schema.values)
            case _ if schema is ARBITRARY_JSON:
                return self.random.choice(LOOKALIKE_VALUES)
            case _ if path[-1] in ("data", "file_data"):
                return "aGk="
            case _ if URL_KEY.search(path[-1]):
                return f"https://fetched.test/{next(self._url_numbers)}"
            case _:
                return self.random.choice(LOOKALIKE_TEXTS)

    def _choose_option(self, options):
        # A request without optional parts has nothing but its route to test.
        if not self._optional_probability:
            return TEXT if TEXT in options else options[0]
        return self.random.choice(options)

    def _is_included(self, path):
        return len(path) < 10 and self.random.random() < self._optional_probability

    def _generate_record(self, record, route, path):
        routed_keys = route[0] if route else ()
        if record.is_tagged_union:
            keys = routed_keys or [self._choose_option(list(record.fields))]
        else:
            # Some SDK types leave the discriminator optional.
            required_keys = {*record.required_keys, *routed_keys, "type"}
            keys = [key for key in record.fields if key in required_keys or self._is_included(path)]
        value = {}
        self._nodes.append(Node(record.name, path, value))
        for key in keys:
            child_route = route[1:] if key in routed_keys else ()
            value[key] = self._generate(record.fields[key], child_route, (*path, key))
        return value
