"""What a change to a policy folder means."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from casemate.base.kernels import MINIMAL
from casemate.base.text import printable
from casemate.crypto.apikeys import ApiKey, KeyStore
from casemate.crypto.sealing import fingerprint, read_public_key
from casemate.crypto.secrets import SecretStore
from casemate.evidence.grants import Grants
from casemate.evidence.settings import Difference, Effect, differences
from casemate.evidence.wording import listed
from casemate.policy.compiled import Tenant
from casemate.policy.explain import describe_kernel
from casemate.policy.load import Policy
from casemate.policy.packages import ProfileGates, get_settings
from casemate.policy.problems import count

# GitHub takes 65,536 characters in a comment.
MAX_MARKDOWN = 60_000
MARKS = {Effect.widens: "+", Effect.narrows: "-", Effect.neither: "~"}


@dataclass(frozen=True)
class Change:
    effect: Effect
    text: str
    # The file and line: in the new policy if it widens, and in the old if it narrows.
    origin: str | None = None

    def __str__(self) -> str:
        where = f" ({self.origin})" if self.origin else ""
        return printable(f"{MARKS[self.effect]} {self.text}{where}")


def compare(old: Policy, new: Policy, old_folder: Path, new_folder: Path) -> list[Change]:
    """Those that widen come first."""
    changes = list(_about("org", differences(old.org, new.org)))
    for name, before, after in _pairs(old.tenants, new.tenants):
        changes += _tenant(name, before, after)
        if after:
            changes += _keys(name, old_folder, new_folder)
            changes += _secrets(name, old_folder, new_folder)
    order = list(Effect)
    return sorted(dict.fromkeys(changes), key=lambda change: order.index(change.effect))


def verdict(changes: Iterable[Change]) -> str:
    effects = [change.effect for change in changes]
    if Effect.widens in effects:
        return f"This widens access in {count(effects.count(Effect.widens), 'way')}."
    return "This only narrows access." if Effect.narrows in effects else "Access is unchanged."


def markdown(changes: list[Change]) -> str:
    """In a code block, where no name can become markup, a link or a mention."""
    lines, room = [], MAX_MARKDOWN
    for line in map(str, changes):
        if (room := room - len(line) - 1) < 0:
            break
        lines.append(line)
    text = f"### Casemate: {verdict(changes)}\n"
    if lines:
        text += "\n".join(["", "```diff", *lines, "```", ""])
    if left := len(changes) - len(lines):
        text += f"\nRun `casemate diff` to see {count(left, 'more change')}.\n"
    return text


def _pairs[T](
    old: Mapping[str, T], new: Mapping[str, T]
) -> Iterator[tuple[str, T | None, T | None]]:
    return ((name, old.get(name), new.get(name)) for name in sorted({*old, *new}))


def _about(subject: str, found: Iterable[Difference]) -> Iterator[Change]:
    return (Change(effect, f"{subject}: {text}") for effect, text in found)


def _existence(subject: str, kind: str, old: object, new: object) -> Iterator[Change]:
    if not old:
        yield Change(Effect.widens, f"{subject} is a new {kind}")
    elif not new:
        yield Change(Effect.narrows, f"the {kind} {subject} is gone")


def _tenant(name: str, old: Tenant | None, new: Tenant | None) -> Iterator[Change]:
    yield from _existence(name, "tenant", old, new)
    for profile, before, after in _pairs(old.profiles if old else {}, new.profiles if new else {}):
        subject = f"{name}/{profile}"
        yield from _existence(subject, "profile", before, after)
        had = Grants(old, profile) if old and before else None
        has = Grants(new, profile) if new and after else None
        for rule, access in has.beyond(had) if has else ():
            yield Change(Effect.widens, f"{subject} can now {access}", rule.origin)
        for rule, access in had.beyond(has) if had else ():
            yield Change(Effect.narrows, f"{subject} can no longer {access}", rule.origin)
        for workspace in after.workspaces if after and not before else ():
            yield Change(Effect.widens, f"{subject} can now mount the workspace {workspace}")
        if after and not before and after.kernel != MINIMAL:
            yield Change(Effect.widens, f"{subject}: `kernel` is {describe_kernel(after.kernel)}")
        if before and after:
            yield from _about(subject, differences(before, after))
            gates = [
                {gate.label: get_settings(gate.index) for gate in ProfileGates(p.egress).foreign}
                for p in (before, after)
            ]
            for preset, was, now in _pairs(*gates):
                if was and now:
                    yield from _about(f"{subject}'s {preset}", differences(was, now, "packages."))
    if not new:
        return
    old = old or Tenant(version=1, name=name, guardrails=new.guardrails)
    yield from _about(name, differences(old, new))
    yield from _workspaces(name, old, new)
    for key, had_key, has_key in _pairs(old.credentials, new.credentials):
        if had_key and has_key:
            yield from _about(name, differences(had_key, has_key, f"credentials.{key}."))
        elif has_key and (issuer := has_key.issuer):
            where = listed([issuer.host, *has_key.issuer_networks])
            yield Change(Effect.widens, f"{name}'s new credential {key} gets its tokens at {where}")
        elif has_key:
            yield Change(Effect.neither, f"{name} has a new credential, {key}")
        else:
            yield Change(Effect.neither, f"{name} no longer has the credential {key}")


def _workspaces(tenant: str, old: Tenant, new: Tenant) -> Iterator[Change]:
    for name, before, after in _pairs(old.workspaces, new.workspaces):
        if before and after:
            yield from _about(tenant, differences(before, after, f"workspaces.{name}."))
            was, now = (each.checkpoints * each.save_every for each in (before, after))
            if now < was and after.save_every < before.save_every:
                text = f"{tenant}: the checkpoints of workspace {name} reach less far back"
                yield Change(Effect.widens, text)
        elif after:
            yield Change(Effect.neither, f"{tenant} has a new workspace, {name}")
        else:
            text = f"{tenant} no longer has the workspace {name}, whose files stay on its host"
            yield Change(Effect.neither, text)


def _keys(tenant: str, *folders: Path) -> Iterator[Change]:
    def read(folder: Path) -> dict[str, ApiKey]:
        return {key.name: key for key in KeyStore(folder, tenant).keys().values()}

    for name, old, new in _pairs(*map(read, folders)):
        subject = f"{tenant}/{name}"
        if old and new and old.sha256 == new.sha256:
            yield from _about(f"the API key {subject}", differences(old, new))
            continue
        if old:
            yield Change(Effect.narrows, f"the API key {subject} is revoked")
        if new:
            opens = "every profile" if new.profiles is None else listed(new.profiles or ["nothing"])
            ends = f"until {new.expires:%Y-%m-%d}" if new.expires else "for ever"
            yield Change(Effect.widens, f"{subject} is a new API key, which opens {opens} {ends}")


def _secrets(tenant: str, *folders: Path) -> Iterator[Change]:
    stores = [SecretStore(folder, tenant) for folder in folders]
    for name, old, new in _pairs(*(store.sealed() for store in stores)):
        if old != new:
            # A new value may open more, or be someone else's account.
            effect = Effect.widens if new else Effect.narrows
            how = "set" if not old else "replaced" if new else "removed"
            yield Change(effect, f"the secret {tenant}/{name} is {how}")
    paths = [store.public_key_path for store in stores]
    was, now = (fingerprint(read_public_key(path)) if path.exists() else None for path in paths)
    if now and was != now:
        yield Change(Effect.widens, f"{tenant}'s secrets will be sealed to a new key, {now}")
