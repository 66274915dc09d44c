"""Request paths and the globs over them. A path is judged as it is, and never rewritten."""

import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote, unquote, unquote_to_bytes

from casemate.policy.problems import MAX_SHOWN, Invalid, show

Segments = list[str]

MAX_GLOB = 1024
MAX_GLOB_SEGMENTS = 32
_TARGET = re.compile(r"(/[!\"$->@-\[\]-~]*)(?:\?[^\x00-\x20\x7f#]*)?")
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})")
# Controls, and the overlong UTF-8 for dot, slash and backslash that some servers still decode.
_BAD_BYTES = re.compile(r"[\x00-\x1f\x7f]|\xc0[\xae\xaf]|\xc1\x9c")
_SEPARATOR = re.compile(r"[/\\]")
_PARAMETERS = re.compile(r"[;?#].*")


def _decode(text: str) -> str:
    return unquote(text, "latin-1")


def _lax(decoded: str) -> Segments:
    return [_PARAMETERS.sub("", part).strip(" ") for part in _SEPARATOR.split(decoded[1:])]


def show_path(target: str) -> str:
    """A target for a reason, which the audit log keeps.

    The query is left out, and no segment is split: the recorder cannot recognise half a secret.
    """
    path = target.partition("?")[0]
    if len(path) > MAX_SHOWN:
        path = path[: path.rfind("/", 0, MAX_SHOWN - len("...")) + 1] + "..."
    return show(path)


def read_path(target: str) -> tuple[Segments, Segments]:
    """A raw request target's path, as a strict server reads it and as a lax one does.

    A lax server decodes twice, splits at encoded slashes and drops `;parameters`. A rule must
    allow both readings. Raises `Invalid` if either could step out of the path that was checked.
    """
    if not (match := _TARGET.fullmatch(target)):
        raise Invalid(
            f"the request target {show_path(target)} is malformed",
            "start it with a slash, and percent-encode spaces, backslashes, # and non-ASCII text",
        )
    path = match[1]
    strict = lax = path[1:].split("/")
    if "%" in path or ";" in path:
        decoded = _decode(_decode(path))
        if _BAD_ESCAPE.search(path) or _BAD_BYTES.search(decoded) or _decode(decoded) != decoded:
            raise Invalid(
                f"the path {show_path(path)} has an unsafe percent-escape",
                "encode it once, write a percent sign as %25, and leave out control characters",
            )
        strict = [_decode(segment) for segment in strict]
        lax = _lax(decoded)
    if "." in lax or ".." in lax:
        raise Invalid(f"the path {show_path(path)} has a dot segment", "write it without . and ..")
    return strict, lax


def cut_short(target: str) -> Segments | None:
    """A third reading, by a server that decodes first and then finds a query or a fragment."""
    path, *rest = re.split("[?#]", _decode(_decode(target.partition("?")[0])), maxsplit=1)
    return _lax(path) if rest else None


def path_glob(text: str) -> str:
    """The canonical form of an entry of a rule's `paths`."""
    if "://" in text:
        raise Invalid("this is a URL, not a path", "keep only the path, such as '/v1/**'")
    if not text.startswith("/"):
        raise Invalid(f"{show(text)} does not start with a slash", f"write {show('/' + text)}")
    if len(unquote_to_bytes(text)) > MAX_GLOB or text.count("/") > MAX_GLOB_SEGMENTS:
        raise Invalid(
            f"the path is over {MAX_GLOB} bytes or {MAX_GLOB_SEGMENTS} segments", "shorten it"
        )
    if found := re.search(r"[?#{}\[\]\\]|%(?:25)?2[aA]", text):
        raise Invalid(
            f"{show(text)} holds {show(found[0])}, which means nothing in a path rule",
            "the only wildcards are * and **, and the query string is not matched",
        )
    segments, _ = read_path(quote(text, safe="/%*"))
    if any(segment != "**" and segment.count("*") > 1 for segment in segments):
        raise Invalid(
            f"{show(text)} has more than one * in a segment",
            "use one * in a segment, or ** as a whole segment, as in '/v1/**'",
        )
    return "".join("/" + quote(s, safe="*@:+,=;!$&'()", encoding="latin-1") for s in segments)


class PathIndex[T]:
    """A trie of globs, walked one segment at a time with no backtracking."""

    __slots__ = ("below", "deep", "here", "literal", "loops", "starred")

    def __init__(self, loops: bool = False) -> None:
        self.here: list[T] = []
        self.below: list[T] = []  # Globs that end in /** here.
        self.literal: dict[str, PathIndex[T]] = {}
        # By the lengths of the text around the star, and then by that text.
        self.starred: dict[tuple[int, int], dict[tuple[str, str], PathIndex[T]]] = {}
        self.deep: PathIndex[T] | None = None  # After an inner **, which `loops` on any segment.
        self.loops = loops

    def add(self, glob: Segments, value: T) -> None:
        node = self
        open_ended = glob[-1] == "**"
        for segment in glob[:-1] if open_ended else glob:
            if segment == "**":
                if not node.loops:
                    node.deep = node = node.deep or PathIndex(loops=True)
            elif "*" in segment:
                head, _, tail = segment.partition("*")
                shape = node.starred.setdefault((len(head), len(tail)), {})
                node = shape.setdefault((head, tail), PathIndex())
            else:
                node = node.literal.setdefault(segment, PathIndex())
        (node.below if open_ended else node.here).append(value)

    def _after(self, segment: str) -> Iterator["PathIndex[T]"]:
        if self.loops:
            yield self
        if node := self.literal.get(segment):
            yield node
        size = len(segment)
        for (head, tail), nodes in self.starred.items():
            fits = size >= max(head + tail, 1)
            if fits and (node := nodes.get((segment[:head], segment[size - tail :]))):
                yield node

    def match(self, path: Segments) -> list[T]:
        found: list[T] = []
        node: PathIndex[T] | None = self
        for at, segment in enumerate(path):
            assert node
            if node.deep or len(node.starred) > 1 or (node.starred and segment in node.literal):
                return found + node._match_all(path[at:])
            # There is one way on at most.
            found += node.below
            plain = node.literal.get(segment)
            if not plain and segment and (alone := node.starred.get((0, 0))):
                plain = alone["", ""]
            if not (node := plain or next(node._after(segment), None)):
                return found
        return found + node.here if node else found

    def covering(self, glob: Segments) -> set[T]:
        """The values whose globs match every path that this glob does."""
        # No glob holds a NUL, so only a star can match it.
        return set(self._match_all([None if s == "**" else s.replace("*", "\0") for s in glob]))

    def _match_all(self, path: Sequence[str | None]) -> list[T]:
        """None stands for any number of segments."""
        found: list[T] = []
        nodes, passed = {self}, set()
        for segment in path:
            nodes.update([node.deep for node in nodes if node.deep])
            passed |= nodes
            if segment is None:
                nodes = {node for node in nodes if node.loops}
            else:
                nodes = {after for node in nodes for after in node._after(segment)}
            if not nodes:
                break
        for node in passed:
            found += node.below
        for node in nodes:
            found += node.here
        return found

    def _beside(self, segment: str) -> Iterator["PathIndex[T]"]:
        """The nodes one step on that share some segment with this segment of a glob."""
        if "*" not in segment:
            yield from self._after(segment)
            return
        head, _, tail = segment.replace("**", "*").partition("*")
        if self.loops:
            yield self
        for text, node in self.literal.items():
            fits = len(text) >= max(len(head + tail), segment != "**")
            if fits and text.startswith(head) and text.endswith(tail):
                yield node
        for nodes in self.starred.values():
            for (start, end), node in nodes.items():
                if (start.startswith(head) or head.startswith(start)) and (
                    end.endswith(tail) or tail.endswith(end)
                ):
                    yield node

    def overlapping(self, glob: Segments, spend: Callable[[int], None]) -> Iterator[T]:
        """The values whose globs share a path with this glob.

        A wildcard is compared with every branch beside it, so `spend` hears of each step's cost.
        """
        pending, seen = [(self, 0)], set()
        while pending:
            node, at = state = pending.pop()
            if state in seen:
                continue
            seen.add(state)
            spend(1 + len(node.starred))
            if at == len(glob):
                yield from node.here
                continue
            yield from node.below
            if "*" in glob[at]:
                spend(len(node.literal) + sum(map(len, node.starred.values())))
            if node.deep:
                pending.append((node.deep, at))
            for after in node._beside(glob[at]):
                pending.append((after, at + 1))
                if glob[at] == "**":
                    pending.append((after, at))
            if glob[at] == "**" and at + 1 < len(glob):
                pending.append((node, at + 1))
