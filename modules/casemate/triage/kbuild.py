"""Which options a source file is built under, by the kernel's Makefiles.

This is no `make`. A condition that it does not understand counts as met, so it errs towards
saying that a file is built.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

# The options that must all be on for one rule to build a file, the most particular first.
Route = tuple[str, ...]

_HEADER = re.compile(r"(?m)^==> (?:\./)?(.*) <==$")
_OPTION = r"\$\(CONFIG_(\w+)(?::m=y)?\)"
_ASSIGNMENT = re.compile(r"([^=\s][^=]*?)\s*[:+?]?=(.*)")
_LIST = re.compile(rf"([\w-]+?)-(?:y|m|objs|{_OPTION}|\$\(subst m,y,{_OPTION}\))")
_CONDITIONS = (
    re.compile(r"ifdef\s+CONFIG_(\w+)"),
    re.compile(rf"ifeq\s*\({_OPTION},\s*[ym]\)"),
    re.compile(rf"ifneq\s*\({_OPTION},\s*\)"),
)
MAX_DEPTH = 32
MAX_ROUTES = 64
# A pseudo-option, on each route that ends in a module that is never loaded.
UNLOADED = "(unloaded)"
_SELECTOR = re.compile(r"obj-\$\(CONFIG_(\w+)\)")


@dataclass(frozen=True)
class Modules:
    """A kernel's loadable modules, each as its object's path, such as fs/erofs/erofs.o."""

    loadable: set[str]
    loaded: set[str]
    # The options that are set to `m`.
    options: set[str]

    @cached_property
    def _loaded_directories(self) -> set[str]:
        return {str(parent) for path in self.loaded for parent in PurePosixPath(path).parents}

    def is_unloaded(self, variable: str, target: str) -> bool:
        """Return whether listing `target` in `variable` builds only modules that never load."""
        if target.endswith(".o"):
            is_module = variable.startswith("obj-") and target in self.loadable
            return is_module and target not in self.loaded
        # Kbuild links nothing into vmlinux from a directory that it enters through obj-m.
        selector = _SELECTOR.fullmatch(variable)
        is_modular = bool(selector and selector[1] in self.options)
        return is_modular and target not in self._loaded_directories


class Kbuild:
    def __init__(
        self, makefiles: str, within: Container[str] | None = None, modules: Modules | None = None
    ) -> None:
        """`makefiles` is as `tail -v` joins them. With `within`, only those folders are read."""
        # For each object or folder: what lists it, that list's folder, and under which options.
        self._rules: dict[str, list[tuple[str, str, Route]]] = defaultdict(list)
        self._known: dict[str, list[Route]] = {"": [()]}
        pieces = _HEADER.split(makefiles)
        for path, text in zip(pieces[1::2], pieces[2::2], strict=True):
            folder = posixpath.dirname(path)
            if within is None or folder in within:
                for target, variable, owner, options in _rules(text):
                    whole = posixpath.join(folder, f"{owner}.o")
                    place = posixpath.normpath(posixpath.join(folder, target))
                    if modules and modules.is_unloaded(variable, place):
                        options += (UNLOADED,)
                    self._rules[place].append((whole, folder, options))

    def has_rule(self, source: str) -> bool:
        return _object(source) in self._rules

    def routes(self, source: str) -> list[Route]:
        """A file that no rule names, such as a header, goes with its folder."""
        return self._routes(_object(source), 0)

    def _routes(self, target: str, depth: int) -> list[Route]:
        if target not in self._known:
            # This also ends a loop.
            self._known[target] = [()]
            if depth > MAX_DEPTH:
                return [()]
            rules = self._rules.get(target) or [("", posixpath.dirname(target), ())]
            routes = []
            for whole, folder, options in rules:
                above = whole if whole != target and whole in self._rules else folder
                routes += [options + rest for rest in self._routes(above, depth + 1)]
            routes = list(dict.fromkeys(routes))
            self._known[target] = routes if len(routes) <= MAX_ROUTES else [()]
        return self._known[target]


def _object(source: str) -> str:
    return re.sub(r"\.(?:c|S|rs)$", ".o", source)


def _rules(text: str) -> Iterator[tuple[str, str, str, Route]]:
    """Yield each listed object or directory, its variable, that list's name, and its options."""
    conditions: list[str | None] = []
    for line in text.replace("\\\n", " ").split("\n"):
        line = line.partition("#")[0].strip()
        if line.startswith(("ifdef", "ifndef", "ifeq", "ifneq")):
            found = next(filter(None, (each.fullmatch(line) for each in _CONDITIONS)), None)
            conditions.append(found[1] if found else None)
        elif line.startswith("else") and conditions:
            conditions[-1] = None
        elif line.startswith("endif") and conditions:
            conditions.pop()
        elif assignment := _ASSIGNMENT.fullmatch(line):
            listed = _LIST.fullmatch(assignment[1])
            own = listed and (listed[2] or listed[3])
            options = tuple(each for each in (own, *reversed(conditions)) if each)
            for word in assignment[2].split():
                if word.endswith((".o", "/")) and "$" not in word:
                    yield word, assignment[1], listed[1] if listed else "", options
