"""`casemate image`: the guest kernels and disks."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from casemate.base.errors import CasemateError, Finding
from casemate.base.kernels import KERNELS, MINIMAL
from casemate.cli.common import (
    Json,
    Policies,
    note,
    policies_dir,
    print_json,
    print_table,
    say,
    split_target,
)

if TYPE_CHECKING:
    from casemate.image.declared import Declared
    from casemate.image.locks import ImageLock

app = typer.Typer(help="Build the guest kernels and disks, and check that they are reproducible.")

Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[IMAGE]...",
        show_default=False,
        help="kernel, kernel-debian, agent, a shipped root or TENANT/NAME. Default: all.",
    ),
]
# By the name of its image.
KERNEL_NAMES = {images.kernel: name for name, images in KERNELS.items()}
BASE = (*KERNEL_NAMES, "agent")
FIRECRACKER = "firecracker"
NOT_REPRODUCIBLE = "no: an OCI image"


def _chosen(
    context: typer.Context, policies: Policies, names: list[str] | None
) -> tuple[list[str], list["Declared"]]:
    """The shipped roots and the declared images that were asked for."""
    from casemate.image.recipe import Recipe

    shipped = [name for name in names if "/" not in name] if names else Recipe.read().roots()
    roots = [name for name in shipped if name not in BASE]
    folder = policies_dir(context, policies)
    if shipped == names or not (names or policies or folder.exists()):
        return roots, []
    from casemate.image.declared import declared_by
    from casemate.policy.load import load
    from casemate.policy.problems import show, suggest

    policy = load(folder)
    known = {d.title: d for tenant in policy.tenants.values() for d in declared_by(folder, tenant)}
    titles = [name for name in names if "/" in name] if names else list(known)
    for title in titles:
        policy.tenant(split_target(title, "IMAGE")[0])
        if title not in known:
            hint = suggest(title, known, "declare it under `images`")
            raise CasemateError(f"the policy has no image {show(title)}; {hint}")
    return roots, [known[title] for title in dict.fromkeys(titles)]


def _select_kernels(names: list[str] | None) -> list[str]:
    """All by default, and none for declared images alone. Otherwise those named, or the minimal."""
    if not names:
        return list(KERNELS)
    if all("/" in name for name in names):
        return []
    return [KERNEL_NAMES[name] for name in names if name in KERNEL_NAMES] or [MINIMAL]


@app.command()
def build(
    context: typer.Context, names: Names = None, policies: Policies = None, json: Json = False
) -> None:
    """Build the kernels, the agent's disk and the roots, where they have changed.

    Example: casemate image build python research/tools
    """
    from casemate.image.build import build

    roots, declared = _chosen(context, policies, names)
    kernels = _select_kernels(names)
    images = build(roots, note, policies_dir(context, policies), kernels) if kernels else {}
    if declared:
        from casemate.image.tenants import build_declared

        images |= {each.title: build_declared(each, note) for each in declared}
    foreign = {each.title for each in declared if each.image.oci}
    if json:
        print_json(
            {
                name: {"path": str(i.path), "sha256": i.sha256, "reproducible": name not in foreign}
                for name, i in images.items()
            }
        )
    else:
        print_table(
            ("image", "MiB", "reproducible", "sha256", "path"),
            (
                (n, round(i.path.stat().st_size / 2**20), _says(n, foreign), i.sha256, i.path)
                for n, i in images.items()
            ),
        )


@app.command()
def verify(
    context: typer.Context, names: Names = None, policies: Policies = None, json: Json = False
) -> None:
    """Rebuild the images from nothing, and compare them with those in use. Exits 1 if any differs.

    An OCI image is only fetched and converted again, and is reported as not reproducible.

    Example: casemate image verify --json
    """
    from casemate.base.home import cache_dir
    from casemate.image.build import verify
    from casemate.image.tenants import verify_declared

    roots, declared = _chosen(context, policies, names)
    folder = policies_dir(context, policies)
    kernels = _select_kernels(names)
    results = verify(roots, note, folder, kernels) if kernels else {}
    results |= {each.title: verify_declared(each, note) for each in declared}
    foreign = {each.title for each in declared if each.image.oci}
    if json:
        print_json(
            {
                name: {"same": r.same, "reproducible": r.same and name not in foreign, **vars(r)}
                for name, r in results.items()
            }
        )
    else:
        print_table(
            ("image", "rebuilt", "reproducible", "sha256"),
            (
                (name, "same", _says(name, foreign), r.sha256)
                if r.same
                else (name, f"DIFFERENT: {r.rebuilt_sha256}", "no", r.sha256)
                for name, r in results.items()
            ),
        )
    if different := [name for name, result in results.items() if not result.same]:
        raise Finding(
            f"{', '.join(different)} did not rebuild to the same bytes. Either the copy in "
            f"{cache_dir()} was altered, or the build is not reproducible. To tell which, move "
            "that directory away and verify again."
        )


@app.command()
def sbom(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="IMAGE", help="A name that `image build` lists.")],
    policies: Policies = None,
) -> None:
    """Print an image's bill of materials, as CycloneDX. The image is built if need be.

    Example: casemate image sbom python > python.cdx.json
    """
    from casemate.image.build import build
    from casemate.image.sbom import NAME
    from casemate.image.tenants import build_declared

    kernels = [kernel for kernel, images in KERNELS.items() if name in images.names]
    roots, declared = ([], []) if kernels else _chosen(context, policies, [name])
    if declared and declared[0].image.oci:
        raise CasemateError(f"{name} is an OCI image, which Casemate did not make; scan its source")
    if declared:
        image = build_declared(declared[0], note)
    else:
        images = build(roots, note, policies_dir(context, policies), kernels)
        image = images[name if kernels else _output(name)]
    print(image.path.with_name(NAME).read_text(), end="")


@app.command()
def update(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[IMAGE]...",
            show_default=False,
            help="As for `image build`, or firecracker. Default: all that the policy uses.",
        ),
    ] = None,
    policies: Policies = None,
    json: Json = False,
) -> None:
    """Pin images at Debian's newest versions, in the policy folder, and list the CVEs this closes.

    It also pins Firecracker's latest release.

    Example: casemate image update kernel research/tools
    """
    from casemate.cli.cve import describe_closed
    from casemate.firecracker.pin import LOCK_FILE
    from casemate.image.build import find_kernel
    from casemate.image.locks import update
    from casemate.image.recipe import MOVED
    from casemate.policy.problems import PolicyError, count
    from casemate.triage.closed import Closings

    folder = policies_dir(context, policies)
    locks = _locks(context, folder, names)
    is_firecracker_named = FIRECRACKER in (names or ())
    # Found first, since the old images are known by the pins that are about to move.
    kernel_closings = {}
    for image_name, kernel_name in KERNEL_NAMES.items():
        before = None
        with contextlib.suppress(PolicyError):
            before = find_kernel(kernel_name, folder)
        path = before[image_name].path if before else None
        kernel_closings[f"{MOVED}/{image_name}.lock"] = Closings(path, note, folder)
    closings, report = Closings(None, note), {}
    for file, move in update(locks, note) if locks else ():
        closed = kernel_closings.get(file, closings).of(move, kernel=file in kernel_closings)
        report[file] = {"changed": list(move.pins), "closes": [vars(each) for each in closed]}
        if not json:
            say(f"{folder / file}: {count(len(move.pins), 'pin')} changed")
            describe_closed(closed)
    error = None
    if is_firecracker_named or not names:
        report[LOCK_FILE], error = _update_firecracker(folder, quiet=json)
    if json:
        print_json(report)
    elif not report:
        note("There is nothing to pin: a declared image has a lock only if it has `packages`.")
    elif any(each["changed"] for each in report.values()):
        note("Commit the lock files, then run `casemate rollout TENANT` for each tenant.")
    if error and is_firecracker_named:
        raise error
    if error:
        note(f"Firecracker's pin was not updated: {error}")


def _update_firecracker(
    policy_directory: Path, *, quiet: bool
) -> tuple[dict[str, Any], CasemateError | None]:
    """Return the report's entry, and any error, which must not hide the Debian pins' report."""
    from casemate.firecracker.pin import LOCK_FILE, format_version
    from casemate.firecracker.update import update_pin

    try:
        old, new = (format_version(each.version) for each in update_pin(policy_directory, note))
    except CasemateError as error:
        return {"changed": [], "closes": [], "error": str(error)}, error
    if not quiet and old == new:
        say(f"Firecracker stays at {old}: there is no later release")
    elif not quiet:
        say(f"{policy_directory / LOCK_FILE}: Firecracker {old} -> {new}")
        note(
            f"Memory saved under {old} will not load: paused sandboxes will keep only their files."
        )
    return {"changed": [FIRECRACKER] if old != new else [], "closes": [], "version": new}, None


def _locks(context: typer.Context, folder: Path, names: list[str] | None) -> list["ImageLock"]:
    from casemate.image.locks import ShippedLock
    from casemate.image.recipe import Recipe
    from casemate.policy.load import load

    policy, recipe = load(folder), Recipe.read()
    tenants = policy.tenants.values()
    if names:
        if not (names := [name for name in names if name != FIRECRACKER]):
            return []
        shipped = [name for name in names if "/" not in name]
        recipe.image_names(set(shipped) - set(BASE))
    else:
        used = {p.image for t in tenants for p in t.profiles.values() if p.image not in t.images}
        used |= {i.extends or "" for t in tenants for i in t.images.values() if not i.packages}
        kernels = [KERNELS[name].kernel for name in policy.kernels]
        shipped = [*kernels, "agent", *sorted(used & set(recipe.roots()))]
    own = (each.lock for each in _chosen(context, folder, names)[1])
    return [*(ShippedLock(folder, _output(n)) for n in dict.fromkeys(shipped)), *filter(None, own)]


def _output(name: str) -> str:
    return name if name in BASE else f"root-{name}"


def _says(name: str, foreign: set[str]) -> str:
    return NOT_REPRODUCIBLE if name in foreign else "yes"
