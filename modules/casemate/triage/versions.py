"""Kernel versions, and what a record's ranges say of one."""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from casemate.base.errors import CasemateError

Status = Literal[
    "rejected", "fixed", "never_introduced", "not_compiled", "not_loaded", "affected", "unknown"
]
# Always four numbers, so that 6.12 and 6.12.0 are the same.
Version = tuple[int, ...]

ZERO: Version = (0, 0, 0, 0)
_NUMBERS = r"[0-9]{1,9}(?:\.[0-9]{1,9}){0,3}"


class Range(NamedTuple):
    start: Version
    # The first version outside it.
    end: Version
    affected: bool
    # Whether it runs from a fix to the end of its branch, or of all history.
    fix: bool


class Standing(NamedTuple):
    status: Status
    reason: str
    # The next release that has the fix, on this branch or else in the mainline.
    fixed_in: Version | None = None
    since: Version = ZERO


@lru_cache(maxsize=8192)
def parse(text: str) -> Version:
    if not re.fullmatch(_NUMBERS, text):
        raise ValueError(f"{text[:40]!r} is not a version")
    return (*map(int, text.split(".")), *ZERO)[:4]


@lru_cache(maxsize=8192)
def after(text: str) -> Version:
    """What follows an inclusive bound, which may be `6.12.*` or `*`."""
    if text == "*":
        return (sys.maxsize,)
    if text.endswith(".*"):
        return (*parse(text[:-2])[: text.count(".")], sys.maxsize)
    return (*parse(text), 1)


def upstream(release: str) -> Version:
    """From 6.12.30, or from a name such as 6.12.30-1 or 6.12.30+deb13-amd64."""
    found = re.fullmatch(rf"v?(?=[0-9]+\.)({_NUMBERS})(?![-~]rc)(?:[-+~][!-~]*)?", release.strip())
    if not found:
        raise CasemateError(f"{release[:40]!r} is not a kernel release, such as 6.12.30")
    return parse(found[1])


@lru_cache(maxsize=8192)
def spell(version: Version) -> str:
    length = 4 if any(version[3:]) else 3 if any(version[2:]) else 2
    return ".".join(map(str, version[:length]))


def branch(version: Version) -> Version:
    return version[:3] if version[:2] == (2, 6) else version[:2]


def unfixed(start: Version, fixes: Iterable[Version]) -> Range:
    """A flaw that came to a stable branch lasts until one of `fixes` on that branch."""
    ends = (fix for fix in fixes if fix >= start and branch(fix) == branch(start))
    return Range(start, min(ends, default=(*branch(start), sys.maxsize)), True, False)


def standing(ranges: Sequence[Range], affected_by_default: bool, version: Version) -> Standing:
    """Ranges overlap, so their order of precedence matters."""
    covering = [each for each in ranges if each.start <= version < each.end]
    fix = max((each.start for each in covering if each.fix), default=None)
    begun = max((each.start for each in covering if each.affected), default=None)
    if fix and not (begun and begun > fix):
        later = _next_fix(ranges, version)
        if later and branch(later) == branch(version):
            reason = f"{spell(fix)} has one fix, and {spell(later)} has another"
            return Standing("affected", reason, later, fix)
        return Standing("fixed", f"fixed in {spell(fix)}")
    if begun is None:
        if covering and covering[0].start != ZERO:
            return Standing("fixed", f"fixed in {spell(covering[0].start)}")
        if covering or not affected_by_default:
            return _outside(ranges, version)
    later = _next_fix(ranges, version)
    clean = sorted(each for each in ranges if not each.affected and not each.fix)
    if begun is None:
        if any(a.end > b.start for a, b in pairwise(clean)):
            return Standing("unknown", "the record has a fix before the flaw", later)
        begun = max((each.end for each in clean if each.end <= version), default=ZERO)
    since = f"present since {spell(begun)}" if begun != ZERO else "present from an unknown release"
    return Standing("affected", since, later, begun)


def _outside(ranges: Sequence[Range], version: Version) -> Standing:
    ended = [each.end for each in ranges if each.affected and each.end <= version]
    if here := [end for end in ended if branch(end) == branch(version) and _is_stable(end)]:
        return Standing("fixed", f"fixed in {spell(max(here))}")
    starts = [each.start if each.affected else each.end for each in ranges if not each.fix]
    if later := [start for start in starts if start > version]:
        return Standing("never_introduced", f"introduced later, in {spell(min(later))}")
    return Standing("never_introduced", f"no release up to {spell(version)} on its branch has it")


def _is_stable(version: Version) -> bool:
    return len(version) == len(ZERO) and any(version[2:]) and version[-1] != sys.maxsize


def _next_fix(ranges: Sequence[Range], version: Version) -> Version | None:
    # A range that ends where its branch does has no fix.
    fixes = [each.end for each in ranges if each.affected and _is_stable(each.end)]
    fixes += [each.start for each in ranges if not each.affected]
    usable = (f for f in fixes if f > version and (branch(f) == branch(version) or not any(f[2:])))
    return min(usable, default=None)
