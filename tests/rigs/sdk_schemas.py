"""The request bodies of the model APIs, as schemas read from the pinned SDKs' own types.

Each SDK is imported on first use, since importing them all would add seconds to test collection.
"""

import collections.abc
import enum
import functools
import importlib.util
import inspect
import re
import sys
import typing
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import pydantic
import typing_extensions


@dataclass(eq=False)
class Record:
    """A JSON object with declared keys. `name` is the SDK's name for the type."""

    name: str
    fields: dict = field(default_factory=dict)
    required_keys: set = field(default_factory=set)
    # Exactly one field is set.
    is_tagged_union: bool = False


@dataclass(eq=False)
class Choice:
    options: list


@dataclass(eq=False)
class Array:
    item: object


@dataclass(eq=False)
class Map:
    """A JSON object whose keys the caller chooses."""

    value: object


@dataclass(eq=False)
class Constant:
    values: tuple

    @property
    def is_text(self):
        return isinstance(self.values[0], str)


TEXT, ARBITRARY_JSON = "text", "arbitrary JSON"
_NUMBER, _BOOLEAN, _BASE64 = Constant((2048,)), Constant((True, False)), Constant(("aGk=",))
_SCALARS = {str: TEXT, int: _NUMBER, float: _NUMBER, bool: _BOOLEAN, bytes: _BASE64}
_SCALARS |= dict.fromkeys((object, typing.Any), ARBITRARY_JSON)
# The SDKs take these with the body's keys, and send them as headers.
_HEADER_PARAMETERS = ("betas", "user_profile_id", "workspace_id")
_records = {}


def convert_annotation(annotation):
    """Return the schema of a type annotation, or None if the type is not sent as JSON."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return convert_annotation(arguments[0])
    if origin is typing.Literal:
        return Constant(arguments)
    if origin in (typing.Union, type(int | str)):
        options = list(filter(None, map(convert_annotation, arguments)))
        # `str` beside literals admits values that do not exist yet.
        if any(isinstance(option, Constant) and option.is_text for option in options):
            options = [option for option in options if option is not TEXT]
        return Choice(options) if len(options) > 1 else next(iter(options), None)
    if origin in (dict, collections.abc.Mapping):
        return Map(convert_annotation(arguments[1]))
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) or (
        origin and origin.__name__ == "SequenceNotStr"
    ):
        item = convert_annotation(arguments[0])
        return item and Array(item)
    if annotation in _records:
        return _records[annotation]
    if typing_extensions.is_typeddict(annotation):
        return _convert_typed_dict(annotation)
    if inspect.isclass(annotation) and issubclass(annotation, enum.Enum):
        return Constant(tuple(member.value for member in annotation))
    # The other SDKs' pydantic models are replies, each of which also has a TypedDict.
    if inspect.isclass(annotation) and annotation.__module__ == "google.genai.types":
        return _convert_google_model(annotation)
    return _SCALARS.get(annotation)


def _convert_typed_dict(typed_dict):
    record = _records[typed_dict] = Record(typed_dict.__name__)
    for key, annotation in typing.get_type_hints(typed_dict, include_extras=True).items():
        record.fields[key] = convert_annotation(annotation)
        assert record.fields[key], f"{record.name}.{key}: no schema for {annotation}"
        if typing.get_origin(annotation) is typing.Required:
            record.required_keys.add(key)
    return record


def _convert_google_model(model):
    assert issubclass(model, pydantic.BaseModel), model
    record = _records[model] = Record(model.__name__)
    for info in model.model_fields.values():
        record.fields[info.alias] = convert_annotation(info.annotation) or TEXT
    return record


def _import_type_module(name):
    """Import an SDK's module without running its packages' __init__, which takes seconds."""
    sdk_name, *subpackages, module_name = name.split(".")
    path, package_name = Path(importlib.util.find_spec(sdk_name).origin).parent, f"_{sdk_name}"
    for part in ("", *subpackages):
        path, package_name = path / part, f"{package_name}.{part}".rstrip(".")
        sys.modules.setdefault(package_name, ModuleType(package_name)).__path__ = [str(path)]
    return importlib.import_module(f"{package_name}.{module_name}")


def _load_typed_dicts(class_name, *module_names):
    modules = map(_import_type_module, module_names)
    records = [convert_annotation(getattr(module, class_name)) for module in modules]
    for record in records:
        record.fields = {k: v for k, v in record.fields.items() if k not in _HEADER_PARAMETERS}
    return records


def _convert_shape(shape):
    """Return the schema of a botocore shape."""
    match shape.type_name:
        case "structure" if shape.is_document_type:
            return ARBITRARY_JSON
        case "structure":
            members = {
                key: _convert_shape(member)
                for key, member in shape.members.items()
                if "location" not in member.serialization
            }
            required_keys = set(shape.required_members) & set(members)
            return Record(shape.name, members, required_keys, shape.is_tagged_union)
        case "list":
            return Array(_convert_shape(shape.member))
        case "map":
            return Map(_convert_shape(shape.value))
        case "string":
            return Constant(tuple(shape.enum)) if shape.enum else TEXT
        case name:
            return {"blob": _BASE64, "boolean": _BOOLEAN}.get(name, _NUMBER)


def _load_gemini_schemas():
    """The SDK's converters say where each field of GenerateContentConfig is sent."""
    from google.genai import models, types

    content = convert_annotation(types.Content)
    # The SDK converts the other Python forms of these fields.
    wire_forms = {
        "system_instruction": content,
        "tools": Array(convert_annotation(types.Tool)),
        "response_schema": convert_annotation(types.Schema),
        "speech_config": convert_annotation(types.SpeechConfig),
    }
    generation_config = Record("GenerationConfig")
    fields = {"contents": Array(content), "generationConfig": generation_config}
    request = Record("GenerateContentRequest", fields, {"contents"})
    assignment = r"\['(\w+)'\]\) is not None:\s+setv\(\s*(parent|to)_object,\s*\['(\w+)'\]"
    for backend in ("mldev", "vertex"):
        source = inspect.getsource(getattr(models, f"_GenerateContentConfig_to_{backend}"))
        assignments = re.findall(assignment, source)
        assert len(assignments) == source.count("setv("), f"{backend}: unrecognized setv call"
        for name, target, key in assignments:
            annotation = types.GenerateContentConfig.model_fields[name].annotation
            record = request if target == "parent" else generation_config
            record.fields[key] = wire_forms.get(name) or convert_annotation(annotation)
    return [request]


def _load_converse_schemas():
    import botocore.session

    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    operations = map(service.operation_model, ("Converse", "ConverseStream"))
    return [_convert_shape(operation.input_shape) for operation in operations]


_LOADERS = {
    "messages": lambda: _load_typed_dicts(
        "MessageCreateParamsStreaming",
        "anthropic.types.message_create_params",
        "anthropic.types.beta.message_create_params",
    ),
    "chat": lambda: _load_typed_dicts(
        "CompletionCreateParamsStreaming", "openai.types.chat.completion_create_params"
    ),
    "responses": lambda: _load_typed_dicts(
        "ResponseCreateParamsStreaming",
        "openai.types.responses.response_create_params",
        "openai.types.beta.response_create_params",
    ),
    "embeddings": lambda: _load_typed_dicts(
        "EmbeddingCreateParams", "openai.types.embedding_create_params"
    ),
    "gemini": _load_gemini_schemas,
    "converse": _load_converse_schemas,
}
APIS = tuple(_LOADERS)


@functools.cache
def load_schemas(api):
    """Return a Record for each variant of the request of `api`, such as stable and beta."""
    return _LOADERS[api]()


def list_request_keys(api):
    return {key for schema in load_schemas(api) for key in schema.fields}
