"""Compares every key of a policy but its rules. A key that is not listed here widens."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any

from pydantic import BaseModel

from casemate.base.kernels import MINIMAL
from casemate.evidence.wording import listed
from casemate.policy.explain import describe_kernel

MAX_VALUE = 200


class Effect(StrEnum):
    widens = "widens"
    narrows = "narrows"
    neither = "neither"


Difference = tuple[Effect, str]
_Judge = Callable[[str, Any, Any, Any, Any], Iterator[Difference]]


def _moved(effect: Effect, key: str, old: Any, new: Any) -> Difference:
    return effect, f"`{key}` goes from {_shown(old)} to {_shown(new)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{k}: {_shown(v)}" for k, v in value.items() if v not in (None, [], {}))
        text = f"{{{text}}}"
    elif isinstance(value, list):
        text = f"[{', '.join(map(_shown, value))}]"
    else:
        text = "unset" if value is None else str(value)
        text = text.lower() if isinstance(value, bool) else text
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]}..."


def _any_change(effect: Effect) -> _Judge:
    return lambda key, _, __, old, new: iter([_moved(effect, key, old, new)])


def _number(rise: Effect, fall: Effect) -> _Judge:
    """Unset is above every number."""

    def judge(key: str, old: Any, new: Any, *shown: Any) -> Iterator[Difference]:
        rose = new is None or (old is not None and new > old)
        yield _moved(rise if rose else fall, key, *shown)

    return judge


def _members(gain: Effect, loss: Effect) -> _Judge:
    """Unset has every member."""

    def judge(key: str, _: Any, __: Any, old: Any, new: Any) -> Iterator[Difference]:
        if old is None or new is None:
            yield _moved(gain if new is None else loss, key, old, new)
            return
        for effect, verb, these, those in ((gain, "gains", new, old), (loss, "loses", old, new)):
            known = set(map(str, those))
            if extra := [_shown(member) for member in these if str(member) not in known]:
                yield effect, f"`{key}` {verb} {listed(extra)}"

    return judge


def _roots(key: str, old: Any, new: Any, *_: Any) -> Iterator[Difference]:
    from cryptography import x509
    from cryptography.hazmat.primitives.hashes import SHA256

    names = [
        [
            f"{root.subject.rfc4514_string()} (SHA-256 {root.fingerprint(SHA256()).hex()})"
            for root in (x509.load_pem_x509_certificates(pem.encode()) if pem else ())
        ]
        for pem in (old, new)
    ]
    return _GRANTS(key, old, new, *names)


def _compare_kernels(key: str, old: str, new: str, *_: Any) -> Iterator[Difference]:
    effect = Effect.narrows if new == MINIMAL else Effect.widens
    yield effect, f"`{key}` goes from {old} to {describe_kernel(new)}"


def _ignore(*_: Any) -> Iterator[Difference]:
    return iter(())


_GRANTS = _members(Effect.widens, Effect.narrows)
_KINDS: dict[_Judge, str] = {
    _number(Effect.widens, Effect.narrows): """
        Limits.spend Limits.upload Limits.download Limits.bandwidth Limits.requests
        Limits.connections Profile.lifetime Quota.sandboxes Guardrails.max_lifetime
        Guardrails.max_paused Guardrails.patch_within ApiKey.expires Workspace.save_every
        Profile.production Proxy.cleartext_password
    """,
    # Of a switch, on is above off.
    _number(Effect.narrows, Effect.widens): """
        Guardrails.audit_retention Packages.min_age Workspace.checkpoints Workspace.history
        Profile.read_only Proxy.tls
    """,
    _GRANTS: """
        Guardrails.regions Org.release_keys Access.operators Access.auditors Api.consumers
        Hosts.networks Tenant.servers Credential.repositories Credential.branches
        Credential.provider_tools Credential.provider_fetch_hosts Credential.extra_fields
        Packages.allow Packages.exempt ApiKey.profiles Profile.aliases Profile.workspaces
    """,
    _members(Effect.narrows, Effect.widens): """
        Guardrails.never_allow Packages.deny Production.hosts Production.credentials
    """,
    _roots: "Upstream.ca",
    _compare_kernels: "Profile.kernel",
    _any_change(Effect.neither): """
        Profile.image Profile.vcpus Profile.memory Profile.disk Profile.warm
        Hosts.machine_type Hosts.count Hosts.disk Hosts.budget Credential.env Tenant.images
        ApiKey.by Workspace.size Hosts.etcd_generation
    """,
    # The caller compares these, or they repeat another key.
    _ignore: """
        Profile.egress Tenant.profiles Tenant.credentials Tenant.guardrails Tenant.image_env
        Tenant.workspaces
    """,
}
JUDGES = {name: judge for judge, names in _KINDS.items() for name in names.split()}
_UNKNOWN = _any_change(Effect.widens)


def differences(old: BaseModel, new: BaseModel, under: str = "") -> Iterator[Difference]:
    for name in type(new).model_fields:
        before, after, key = getattr(old, name), getattr(new, name), under + name
        judge = JUDGES.get(f"{type(new).__name__}.{name}")
        if judge is _ignore or before == after:
            continue
        if not judge and isinstance(before, BaseModel) and isinstance(after, BaseModel):
            yield from differences(before, after, f"{key}.")
            continue
        shown = [model.model_dump(mode="json", include={name})[name] for model in (old, new)]
        if isinstance(after, dict):
            for entry in sorted({*shown[0], *shown[1]}):
                if (was := shown[0].get(entry)) != (now := shown[1].get(entry)):
                    yield from (judge or _UNKNOWN)(f"{key}.{entry}", was, now, was, now)
        else:
            yield from (judge or _UNKNOWN)(key, before, after, *shown)
