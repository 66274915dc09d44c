"""`casemate cve`: which advisories apply to what was built."""

import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from casemate.base.errors import CasemateError, Finding
from casemate.base.kernels import KERNELS, MINIMAL
from casemate.cli.common import Json, Policies, note, policies_dir, print_json, print_table, say

if TYPE_CHECKING:
    from casemate.image.cache import BuiltImage
    from casemate.triage.closed import Closed
    from casemate.triage.kernels import Kernel
    from casemate.triage.verdicts import Verdict

app = typer.Typer(help="Judge kernel and Firecracker advisories against what was built.")

# A host's kernel leaves thousands.
MAX_ROWS = 50
OLD_DAYS = 14
_STEPS = {
    "rejected": "rejected",
    "fixed": "fixed",
    "never_introduced": "never introduced",
    "not_compiled": "not compiled",
    "not_loaded": "not loaded",
}
_NAMES = {"guest": "Guest kernel", "host": "Host kernel", "firecracker": "Firecracker"}


@app.command()
def update(as_json: Json = False) -> None:
    """Fetch the kernel CNA's records, CISA's KEV catalogue and kernelCTF's entries.

    Example: casemate cve update
    """
    from casemate.triage import feeds

    counts = feeds.update(note)
    if as_json:
        print_json({**counts, "path": str(feeds.folder())})
    else:
        say(
            "{records:,} records, {kev:,} known exploited, {kernelctf:,} from kernelCTF".format(
                **counts
            )
        )


@app.command()
def triage(
    context: typer.Context,
    place: Annotated[
        Path | None,
        typer.Option(
            "--records", metavar="DIR", help="A checkout or archive. Default: `cve update`'s."
        ),
    ] = None,
    requested_kernels: Annotated[
        list[str] | None,
        typer.Option(
            "--kernel", metavar="NAME", help="minimal or debian; repeat it. Default: the policy's."
        ),
    ] = None,
    kernel_version: Annotated[
        str | None, typer.Option(metavar="V", help="Take the kernel as V, with no backports.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(metavar="TENANT", help="Judge its hosts' kernels and Firecracker instead."),
    ] = None,
    host_config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Judge a host's /boot/config-* instead."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only what is new: 2026-08-01, or 7d.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="List all that remain.")] = False,
    as_vex: Annotated[bool, typer.Option("--openvex", help="Print OpenVEX.")] = False,
    as_json: Json = False,
    policies: Policies = None,
) -> None:
    """Judge each CVE against the guest kernels and Firecracker. Exits 1 if any is overdue.

    Examples:
      casemate cve triage --since 7d
      casemate cve triage --kernel minimal --kernel debian
      casemate cve triage --records vulns.tar.xz --kernel-version 6.12.30 --json
      casemate cve triage --host research
    """
    from casemate.audit.search import parse_time
    from casemate.firecracker.pin import format_version, read_effective_pin
    from casemate.policy.load import Policy, load, load_org
    from casemate.policy.org import Org
    from casemate.policy.units import format_duration
    from casemate.triage import decisions, feeds, firecracker, records, verdicts, versions

    if as_json and as_vex:
        raise CasemateError("give --json or --openvex, not both")
    if host and (host_config or kernel_version):
        raise CasemateError("--host reads the hosts; leave out --host-config and --kernel-version")
    if requested_kernels and (host or host_config):
        raise CasemateError("--kernel names a guest kernel; leave out --host and --host-config")
    if kernel_version is not None:
        versions.upstream(kernel_version)
    start, now = parse_time(since) if since else None, datetime.now(UTC)
    folder = policies_dir(context, policies)
    # It works with no policy too, but not on the defaults of one that was named wrongly.
    bare = folder == Path("policies") and not folder.exists()
    if bare or host or host_config:
        # The tenants' files only say which guest kernels to judge.
        policy = Policy(Org(version=1) if bare else load_org(folder), {})
    else:
        policy = load(folder)
    patch_within, declared = policy.org.guardrails.patch_within, policy.kernels
    kernel_names = _parse_kernel_names(requested_kernels) if requested_kernels else declared
    decided = decisions.read(folder)
    # Little of what follows is garbage, and looking for it takes much of the time.
    gc.disable()
    context.call_on_close(gc.enable)
    known = records.read(place := place or feeds.folder())
    exploits = feeds.exploits_for(place, note)
    images: dict[str, BuiltImage] = {}
    if host or host_config:
        kernels, monitors = _read_hosts(folder, kernel_version, host, host_config)
    else:
        kernels, images = _build_guests(folder, kernel_names, kernel_version)
        monitors = [] if kernel_version else [format_version(read_effective_pin(folder).version)]
    groups = [verdicts.judge(known, kernel, exploits) for kernel in kernels]
    groups += [firecracker.judge(release, exploits) for release in monitors]
    stale = [verdicts.staleness(known, kernel) for kernel in kernels]
    for warning in filter(None, [*stale, *map(firecracker.staleness, monitors)]):
        note(warning)
    if not known.published:
        note(
            "The records have no dates, so each counts as older than patch_within. Use "
            "`casemate cve update`, or a checkout with its whole history."
        )
    elif (age := (now - known.date).days) > OLD_DAYS:
        note(f"The newest record is {age:,} days old. Later flaws and fixes are missing.")
    for group in groups:
        decisions.apply(group, decided, patch_within=patch_within, now=now)
    held = {e.id for g in groups for e in g if e.exploited and e.decision and not e.overdue}
    for name in sorted(held):
        note(f"{name} is known to be exploited. Check that the decision on it allows for that.")
    overdue = Counter(_get_title(each) for group in groups for each in group if each.overdue)
    # A question about another version, or with no policy, says nothing of what runs.
    # One that leaves out a declared kernel would hide that kernel's latest result in the report.
    if not (kernel_version or host or host_config or bare) and {*declared} <= {*kernel_names}:
        _keep(groups, f"{known.date:%Y-%m-%d}", now)
    shown = [verdicts.ranked(e for e in g if e.is_since(start, known.date)) for g in groups]
    if as_vex:
        _print_vex(shown, images, kernels, monitors, now)
    elif as_json:
        _dump([each for group in shown for each in group])
    else:
        say(f"Records of {known.date:%Y-%m-%d}" + (f", from {start:%Y-%m-%d} on" if start else ""))
        for group in filter(None, shown):
            _print_group(group, every=every)
        if len(guests := [group for group in shown if group and group[0].kernel]) > 1:
            _print_comparison(guests)
    if overdue:
        counts = "; ".join(f"{title}: {number:,}" for title, number in overdue.items())
        raise Finding(
            f"{overdue.total():,} past patch_within ({format_duration(patch_within)}). {counts}. "
            "Run `casemate image update` and `casemate rollout`, or record a decision in "
            f"{folder / decisions.FILE}"
        )


def _parse_kernel_names(values: Sequence[str]) -> list[str]:
    from casemate.policy.problems import show, suggest

    requested = [value.strip().lower() for value in values]
    for name in requested:
        if name not in KERNELS:
            raise CasemateError(f"--kernel: unknown kernel {show(name)}; {suggest(name, KERNELS)}")
    return [name for name in KERNELS if name in requested]


def _get_title(verdict: "Verdict") -> str:
    kernel = f" ({verdict.kernel})" if verdict.kernel else ""
    return f"{_NAMES[verdict.component]} {verdict.release}{kernel}"


def _keep(groups: list[list["Verdict"]], records_date: str, now: datetime) -> None:
    from casemate.audit.format import timestamp
    from casemate.evidence import pack, triage_runs

    funnels = [
        pack.Funnel(
            component=_NAMES[group[0].component],
            kernel=group[0].kernel,
            release=group[0].release,
            counts=Counter[str](each.status for each in group),
            overdue=sum(each.overdue for each in group),
        )
        for group in filter(None, groups)
    ]
    triage_runs.keep(pack.Triage(time=timestamp(now), records_date=records_date, funnels=funnels))


def _build_guests(
    policies: Path, names: Sequence[str], version: str | None
) -> tuple[list["Kernel"], dict[str, "BuiltImage"]]:
    """Return the guest kernels to judge, and the image of each by its name."""
    from casemate.image import build
    from casemate.triage import kernels

    images = {n: build.build_kernel(n, note, policies)[KERNELS[n].kernel] for n in names}
    guests: list[Kernel] = []
    for name, image in images.items():
        if name == MINIMAL:
            guests.append(kernels.guest(image.path, version))
        else:
            source = build.build_kernel_source(note, policies)
            guests.append(kernels.read_prebuilt(image.path, source.path, version))
    return guests, images


def _read_hosts(
    policies: Path, version: str | None, tenant: str | None, config: Path | None
) -> tuple[list["Kernel"], list[str]]:
    """Return the host kernels to judge, and the releases of Firecracker."""
    from casemate.image import build
    from casemate.triage import kernels

    configs, monitors = [], []
    if config:
        with config.open(errors="replace") as file:
            configs = [file.read(8 << 20)]
    elif tenant:
        from casemate.cli.rollout import deployed_fleet

        found = [each.software() for each in deployed_fleet(policies, tenant).hosts()]
        configs, monitors = ([*dict.fromkeys(each)] for each in zip(*found, strict=True))
    source = build.build_kernel_source(note, policies)
    return [kernels.host(text, source.path, version) for text in configs], monitors


def _dump(value: object) -> None:
    import orjson

    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_INDENT_2) + b"\n")
    sys.stdout.flush()


def _print_vex(
    groups: list[list["Verdict"]],
    images: dict[str, "BuiltImage"],
    kernels: list["Kernel"],
    monitors: list[str],
    now: datetime,
) -> None:
    from casemate.triage import vex

    if not any(groups):
        note("There is nothing to state, and OpenVEX has no empty document.")
        return
    products = [vex.of_kernel(kernel, images.get(kernel.name or "")) for kernel in kernels]
    products += map(vex.of_firecracker, monitors)
    _dump(vex.document(zip(products, groups, strict=True), now))


def _print_group(group: list["Verdict"], *, every: bool) -> None:
    counts, left = Counter[str](each.status for each in group), len(group)
    say(f"\n{_get_title(group[0])}\n  {left:>7,}  CVEs")
    for status, words in _STEPS.items():
        if number := counts[status]:
            left -= number
            say(f"  {-number:>7,}  {words:<18}{left:>7,} left")
    say(f"  {left:>7,}  remain: {counts['affected']:,} affected, {counts['unknown']:,} unknown")
    remaining = [each for each in group if each.remains]
    rows = [each for n, each in enumerate(remaining) if every or n < MAX_ROWS]
    if rows:
        print()
        columns = "CVE", "STATUS", "RANK", "FIXED IN", "REMOVED WITH", "STATE", "FLAW AND REASON"
        print_table(columns, map(_row, rows))
    if hidden := remaining[len(rows) :]:
        late = sum(each.overdue for each in hidden)
        say(f"--all lists {len(hidden):,} more, of which {late:,} are overdue.")


def _print_comparison(groups: list[list["Verdict"]]) -> None:
    remaining = [[each for each in group if each.remains] for group in groups]
    kernel_counts = Counter(each.id for group in remaining for each in group)
    tests: dict[str, Callable[[Verdict], bool]] = {
        "remain": lambda _: True,
        "affected": lambda each: each.status == "affected",
        "unknown": lambda each: each.status == "unknown",
        "in this kernel only": lambda each: kernel_counts[each.id] == 1,
        "in KEV": lambda each: each.exploited,
        "in kernelCTF": lambda each: each.kernelctf,
        "overdue": lambda each: each.overdue,
    }
    rows = [
        [label, *(f"{sum(map(test, g)):,}" for g in remaining)] for label, test in tests.items()
    ]
    print()
    print_table(["GUEST KERNEL", *(f"{g[0].kernel} {g[0].release}" for g in groups)], rows)


def _row(verdict: "Verdict") -> Sequence[object]:
    marks = ["KEV"] * verdict.exploited + ["kernelCTF"] * verdict.kernelctf
    state = ["OVERDUE"] * verdict.overdue
    if made := verdict.decision:
        until = "expired" if made["expired"] else "until"
        state.append(f"{made['decision']} by {made['owner']}, {until} {made['expires']}")
    return (
        verdict.id,
        verdict.status + " (header only)" * verdict.weak,
        " ".join([*marks, str(verdict.score or "no score")]),
        verdict.fixed_in or "none",
        " ".join(verdict.removed_by) or "-",
        "; ".join(state) or ("fix at hand" if verdict.fix_at_hand else "no fix on this branch"),
        f"{verdict.title} ({verdict.reason})",
    )


def describe_closed(closed: Sequence["Closed"]) -> None:
    by_package = defaultdict(list)
    for each in closed:
        if each.applied:
            say(f"  closes {each.id}, which applied to this kernel: {each.title}")
        elif each.applied is None:
            by_package[each.package].append(each.id)
    for package, names in by_package.items():
        say(f"  closes in {package}: {' '.join(names)}")
    if others := sum(each.applied is False for each in closed):
        say(f"  closes {others:,} that did not apply to this kernel; --json lists them")
