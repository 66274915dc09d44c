"""One policy file: read, validated against its model, and able to say where each value is."""

import stat
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from casemate.policy.egress import FROM_YAML
from casemate.policy.problems import Invalid, Problem, show, suggest
from casemate.policy.reader import Mapping, Sequence, read_yaml

Place = tuple[str | int, ...]

MAX_FILE = 8 * 2**20
MAX_PROBLEMS = 1000
_SECRET_KEYS = {"secret", "value", "token", "key", "api_key", "password"}


def read_text(path: Path) -> str:
    """Raises `Invalid` or `UnicodeDecodeError`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Invalid("it is not a regular file", "put a file in its place")
        with path.open("rb") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise Invalid(f"it cannot be read: {error.strerror}", "check its name and mode") from error
    if len(data) > MAX_FILE:
        raise Invalid(f"it is over {MAX_FILE >> 20} MiB", "split it")
    return data.decode("utf-8-sig")


class Document:
    def __init__(self, folder: Path, file: str, problems: list[Problem]) -> None:
        self.file = file
        self._problems = problems
        self._damaged: set[int] = set()
        self._root: Mapping | None = None
        try:
            self._root = read_yaml(file, read_text(folder / file), problems)
        except Invalid as error:
            self.report((), error.cause, error.remedy)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            cause = "the file is not UTF-8; it may be UTF-16 or a Windows code page"
            problems.append(Problem(file, line, cause, "save it as UTF-8"))

    def _walk(self, place: Place) -> tuple[list[tuple[Any, Any]], int]:
        """Each container and key on the way to `place`, as far as it exists, and the last line."""
        steps: list[tuple[Any, Any]] = []
        node: Any = self._root
        line = 1
        for key in place:
            listed = isinstance(node, Sequence) and isinstance(key, int)
            if not listed and not (isinstance(node, Mapping) and key in node):
                break
            steps.append((node, key))
            line, node = node.lines[key], node[key]
        return steps, line

    def _node(self, place: Place) -> Any:
        steps, _ = self._walk(place)
        if len(steps) < len(place):
            return None
        return steps[-1][0][steps[-1][1]] if steps else self._root

    def line(self, place: Place) -> int:
        return self._walk(place)[1]

    def written(self, place: Place) -> dict[str, int]:
        """The keys that the file has at `place`, valid or not."""
        node = self._node(place)
        return node.lines if isinstance(node, Mapping) else {}

    def intact(self, place: Place) -> bool:
        """Whether nothing at or under `place` was left out as invalid."""
        return not self._damaged or id(self._node(place)) not in self._damaged

    def report(self, place: Place, cause: str, remedy: str) -> None:
        steps, line = self._walk(place)
        where = "".join(f".{key[:64]}" for _, key in steps if isinstance(key, str))[1:]
        self._problems.append(
            Problem(self.file, line, f"{where}: {cause}" if where else cause, remedy)
        )

    def validate[M: BaseModel](self, model: type[M]) -> M | None:
        """Report what is invalid, and return the rest so that it can be checked further."""
        first = True
        while self._root is not None:
            try:
                return model.model_validate(self._root, context=FROM_YAML)
            except ValidationError as failure:
                errors = failure.errors(include_url=False)
            if first:
                for error in errors[:MAX_PROBLEMS]:
                    self._explain(model, error)
                if len(errors) > MAX_PROBLEMS:
                    more = f"{len(errors) - MAX_PROBLEMS} more problems are not shown"
                    self.report((), more, "fix these first")
                    break
            first = False
            if not self._prune([error["loc"] for error in errors]):
                break
        return None

    def _explain(self, model: type[BaseModel], error: ErrorDetails) -> None:
        place, kind = error["loc"], error["type"]
        raised = error.get("ctx", {}).get("error")
        if kind == "extra_forbidden":
            key = str(place[-1])
            remedy = suggest(key, _keys_at(model, place[:-1]))
            if place[0] == "credentials" and key in _SECRET_KEYS:
                remedy = "keep secrets out of the policy: store it with `casemate secret set`"
            cause = "unknown key"
        elif kind == "missing":
            unknown = self.written(place[:-1]).keys() - {"<<", *_keys_at(model, place[:-1])}
            if get_close_matches(str(place[-1]), unknown, cutoff=0.75):
                return  # It is there, misspelt, and reported as unknown.
            cause = f"the key {show(str(place[-1]))} is missing"
            remedy = "add `version: 1`" if place == ("version",) else "add it"
        elif isinstance(fault := error["input"], Invalid) or isinstance(fault := raised, Invalid):
            cause, remedy = fault.cause, fault.remedy
        elif kind == "tuple_type":
            cause, remedy = "expected a list", "start each item with a dash, as in `- host: NAME`"
        elif kind in ("model_type", "dict_type"):
            keys = _keys_at(model, place)
            cause = "expected keys with values"
            example = "host" if "host" in keys else next(iter(keys), "NAME")
            remedy = f"write `{example}: ...`, with a space after the colon"
        else:
            cause, remedy = error["msg"].lower(), "correct the value"
        self.report(place, cause, remedy)

    def _prune(self, places: list[Place]) -> bool:
        """Remove the values at these places. False if there is no going on without them."""
        assert self._root is not None
        doomed: dict[int, tuple[Any, set[Any]]] = {}
        for place in places:
            steps, _ = self._walk(place)
            if place == ("version",):
                if isinstance(self._root.get("version"), int) and self._root["version"] > 1:
                    return False
                self._root["version"], self._root.lines["version"] = 1, 1
                continue
            if not steps:
                return False
            self._damaged.update(id(node) for node, _ in steps)
            node, key = steps[-1]
            doomed.setdefault(id(node), (node, set()))[1].add(key)
        for node, keys in doomed.values():
            for key in sorted(keys, reverse=True):
                del node[key]
                if isinstance(node, Sequence):
                    del node.lines[key]
        return True


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def _keys_at(model: type[BaseModel], place: Place) -> list[str]:
    """The keys that may be written at `place`, or none if the user chooses them."""
    steps = iter(place)
    for step in steps:
        annotation = model.model_fields[str(step)].annotation
        inner = _model_in(annotation)
        holds_many = getattr(annotation, "__origin__", None) in (dict, tuple)
        if inner is None or (holds_many and next(steps, None) is None):
            return []
        model = inner
    return [key for key in model.model_fields if key not in ("file", "line")]
