"""The deploy's pyinfra operations. Each looks in one round trip, and repairs what differs."""

import json
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from shlex import join
from typing import Any

from pyinfra.api.command import FileUploadCommand, PyinfraCommand, StringCommand
from pyinfra.api.operation import operation

from casemate.base.errors import CasemateError
from casemate.host import units
from casemate.host.link import Link
from casemate.host.needs import ENVIRONMENT, Need
from casemate.host.site import CURRENT, LAYOUT, PREFIX, TRANSFER
from casemate.host.state import Desired
from casemate.release.build import Bundle, installer_source

Report = Callable[[str], None]
Commands = Generator[PyinfraCommand]
# The operator's own installer goes on standard input, so nothing altered on the host judges itself.
_INSTALLER = "python3 -I -"
_UPLOAD = TRANSFER / "release"
_ALTERED = "altered release files"


@operation()
def converge(link: Link, needs: Sequence[Need], report: Report) -> Commands:
    for sighting in link.survey(needs):
        need = sighting.need
        if sighting.due:
            yield StringCommand(need.command, _stdin=need.content, _sudo=link.sudo)
            report(need.name)
        elif not sighting.met:
            link.host.log(f"not applied: {need.name}: {sighting.obstacle}")


def altered(link: Link) -> list[str]:
    """The installed files and trees that are not as they were signed."""
    if not link.read(f"[ ! -e {CURRENT} ] || echo installed"):
        return []
    _, output = link.attempt(f"{_INSTALLER} --check", installer_source())
    try:
        return list(json.loads(output.stdout)["altered"])
    except ValueError:
        cause = output.stderr.rpartition("\n")[2].removeprefix("casemate: ") or "no answer"
        raise CasemateError(f"the installed release could not be checked: {cause}") from None


def _stored(link: Link, path: Path) -> dict[str, Any]:
    """Empty if it is damaged too. The installer's check reports that."""
    try:
        return {**json.loads(link.text(path))}
    except (ValueError, TypeError):
        return {}


def release_changes(link: Link, desired: Desired, bundle: Bundle) -> list[str]:
    """What an install would put right."""
    changes = []
    if sorted(_stored(link, PREFIX / "trust.json").get("keys", ())) != sorted(bundle.keys):
        changes.append("trusted release keys")
    installed = f"{link.text(CURRENT / 'manifest.json')}\n".encode()
    linked = link.read(f"readlink {LAYOUT.release} || :") == f"{CURRENT}/release.json"
    if installed != bundle.standing or not linked:
        before = _stored(link, CURRENT / "parts.json")
        target = bundle.manifest.hosts.get(desired.host_id, bundle.manifest.target)
        new = [role for role, part in target.parts.items() if before.get(role) != part.sha256]
        changes.append(f"release {bundle.manifest.serial} ({', '.join(sorted(new)) or 'manifest'})")
    if altered(link):
        changes.append(_ALTERED)
    return changes


@operation()
def release(link: Link, desired: Desired, bundle: Bundle, report: Report) -> Commands:
    def as_root(script: str, stdin: str = "") -> StringCommand:
        return StringCommand(f"{ENVIRONMENT}; {script}", _stdin=stdin, _sudo=link.sudo)

    if not (changes := release_changes(link, desired, bundle)):
        return
    repair = _ALTERED in changes
    yield as_root(link.make_transfer(_UPLOAD))
    signed = bundle.signed().decode()
    yield StringCommand(f"mkdir {_UPLOAD}/parts && cat > {_UPLOAD}/manifest.json", _stdin=signed)
    listing = "sha256sum * | awk '$1 == $2 {print $1}'" if repair else "ls"
    held = link.read(f"cd {PREFIX}/parts || exit 0; {listing}").split()
    for digest, path in bundle.parts.items():
        if digest not in held:
            yield FileUploadCommand(str(path), str(_UPLOAD / "parts" / digest))
    options = [f"--tenant={desired.tenant.name}", f"--host={desired.host_id}"]
    options += [f"--key={key}" for key in bundle.keys]
    if repair:
        options.append("--repair")
        yield as_root(Need("", ":", "", ":", restarts=tuple(units.daemons(desired.site))).command)
    install = f"{_INSTALLER} {_UPLOAD} {join(options)} && rm -r {_UPLOAD}"
    yield as_root(install, installer_source())
    for name in changes:
        report(name)
