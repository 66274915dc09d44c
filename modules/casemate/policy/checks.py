"""Checks that look at more than one value of a tenant, or at the guardrails."""

from collections.abc import Iterator

from casemate.base.kernels import DEBIAN, DEBIAN_MIN_MEMORY
from casemate.base.layout import DRILL
from casemate.policy.cloud_checks import cloud_faults
from casemate.policy.credentials import KINDS, Credential
from casemate.policy.document import Document, Place
from casemate.policy.egress import Rule
from casemate.policy.fleet_checks import fleet_faults
from casemate.policy.gate_checks import Fault, GateChecks
from casemate.policy.hosts import DenyList, covering
from casemate.policy.images import SHIPPED
from casemate.policy.issuers import split_url
from casemate.policy.org import Org
from casemate.policy.overlaps import conflicts
from casemate.policy.package_checks import PresetChecks
from casemate.policy.problems import show, suggest
from casemate.policy.tenant import TenantFile
from casemate.policy.units import format_duration, format_size
from casemate.policy.workspace_access import workspace_faults

DNS_PORT = 53

_MODEL_KEYS = ("prices", "provider_tools", "provider_fetch_hosts", "extra_fields")


class TenantChecks:
    """Invalid values are already reported and left out, so their absence is no second fault."""

    def __init__(self, org: Org, never: DenyList, document: Document, tenant: TenantFile) -> None:
        self._org = org
        self._never = never
        self._document = document
        self._tenant = tenant
        self._bound = {name: set(c.hosts) for name, c in tenant.credentials.items()}
        self._gates = GateChecks(document, tenant)

    def faults(self, name: str) -> Iterator[Fault]:
        yield from cloud_faults(self._org, name, self._tenant)
        yield from fleet_faults(self._document, self._tenant)
        for key, credential in self._tenant.credentials.items():
            place: Place = ("credentials", key)
            if not credential.hosts and self._document.intact(place):
                yield place, "the credential is bound to no host", "add `host` or `preset`"
            for host in credential.hosts:
                yield from _wildcard((*place, "host"), host)
            if self._document.intact(place):
                yield from self._kind(place, credential)
        yield from self._own_calls()
        yield from self._gates.marks()
        yield from workspace_faults(self._document, self._tenant)
        for section in ("credentials", "profiles", "workspaces"):
            for key in getattr(self._tenant, section):
                if key.startswith(DRILL):
                    yield (section, key), f"names that start with {DRILL} are taken", "rename it"
        for key in self._tenant.images:
            yield from self._image(key)
        taken = set(self._tenant.profiles)
        for key, profile in self._tenant.profiles.items():
            yield from self._profile(key)
            if profile.kernel == DEBIAN and profile.memory < DEBIAN_MIN_MEMORY:
                cause = f"Debian's kernel needs {format_size(DEBIAN_MIN_MEMORY)} of memory"
                yield ("profiles", key, "memory"), cause, "raise `memory`, or remove `kernel`"
            for alias in profile.aliases:
                if alias in taken:
                    cause = f"{alias} already names a profile"
                    yield ("profiles", key, "aliases"), cause, "give each name to one profile"
                taken.add(alias)

    def _kind(self, place: Place, credential: Credential) -> Iterator[Fault]:
        kinds = [key for key in KINDS if getattr(credential, key) is not None]
        for key in kinds[1:]:
            yield (*place, key), f"the credential has `{kinds[0]}` already", "keep one of them"
        written, github = self._document.written(place), credential.preset == "github"
        unused = {
            "header": credential.kind in ("query", "aws"),
            "format": credential.kind in ("query", "aws", "basic_user"),
            **dict.fromkeys(_MODEL_KEYS, not credential.metered),
            **dict.fromkeys(("repositories", "branches", "github_app"), not github),
            **dict.fromkeys(("basic_user", "query", "oauth2", "gcp", "aws"), github),
        }
        for key in (key for key in written if unused.get(key)):
            yield (*place, key), "it means nothing with this `preset` or kind", "remove it"
        for index, host in enumerate(credential.provider_fetch_hosts):
            yield from _wildcard((*place, "provider_fetch_hosts", index), host)
            if pattern := self._never.overlap(host):
                cause = f"`never_allow: {pattern}` forbids {host}"
                yield (*place, "provider_fetch_hosts", index), cause, "remove it"
        if github and not credential.repositories:
            yield place, "the github preset is held to repositories", "add `repositories`"
        if credential.aws and credential.aws.service in ("sts", "iam"):
            cause = "this service would hand a sandbox keys of its own"
            yield (*place, "aws", "service"), cause, "give each service that it needs a credential"
        if issuer := credential.issuer:
            if pattern := self._never.overlap(issuer.host):
                cause = f"its tokens come from a host that `never_allow: {pattern}` forbids"
                yield place, cause, "use another issuer"
            if "*" in issuer.host:
                yield (*place, "host"), "an app's tokens come from one host", "name the API's host"

    def _own_calls(self) -> Iterator[Fault]:
        if proxy := self._tenant.upstream.proxy:
            yield from self._plain(("upstream", "proxy"), proxy.credential, proxy.host, "proxy")
        if (alerts := self._tenant.alerts) and self._document.intact(("alerts",)):
            host, place = split_url(alerts.webhook).host, ("alerts", "webhook")
            yield from self._plain(("alerts",), alerts.credential, host, "webhook")
            if "{secret}" in alerts.webhook and not alerts.credential:
                yield place, "nothing fills in its {secret}", "add `credential`"
            if pattern := self._never.overlap(host):
                yield place, f"`never_allow: {pattern}` forbids its host", "use another"

    def _plain(self, place: Place, name: str | None, host: str, what: str) -> Iterator[Fault]:
        credential = self._tenant.credentials.get(name or "")
        bound = credential and credential.bound_to(host)
        if name and not (credential and bound and credential.kind in ("header", "basic_user")):
            cause = f"{name} is not a password or header that is bound to the {what}"
            remedy = f"declare it with `host: {host}`, and `basic_user` for a password"
            yield (*place, "credential"), cause, remedy

    def _image(self, name: str) -> Iterator[Fault]:
        image, place = self._tenant.images[name], ("images", name)
        if name in SHIPPED:
            yield place, f"{name} is the name of a shipped image", "give yours another name"
        if image.extends and image.oci:
            yield place, "an image has one origin", "keep either `extends` or `oci`"
        elif image.oci and image.packages:
            cause = "packages cannot be added to an OCI image"
            yield (*place, "packages"), cause, "install them where that image is built"
        elif not (image.extends or image.oci) and self._document.intact(place):
            yield place, "the image has no origin", "add `extends: python`, or `oci`"

    def _profile(self, name: str) -> Iterator[Fault]:
        profile, longest = self._tenant.profiles[name], self._org.guardrails.max_lifetime
        images = [*SHIPPED, *self._tenant.images]
        if profile.image not in images and self._images_intact():
            cause = f"unknown image {show(profile.image)}"
            yield ("profiles", name, "image"), cause, suggest(profile.image, images)
        if "lifetime" in profile.model_fields_set and profile.lifetime > longest:
            yield (
                ("profiles", name, "lifetime"),
                f"{format_duration(profile.lifetime)} is over the guardrail's `max_lifetime`",
                f"use at most {format_duration(longest)}",
            )
        preset_checks = PresetChecks(self._document, profile.egress)
        sound: list[tuple[Place, Rule]] = []
        for number, rule in enumerate(profile.egress):
            place: Place = ("profiles", name, "egress", number)
            faults = [
                *self._host(place, rule),
                *self._protocol(place, rule),
                *preset_checks.find_faults(place, rule),
                *self._credential(place, rule),
                *self._gates.rule(place, profile, rule),
            ]
            yield from faults
            if not faults and self._document.intact(place):
                sound.append((place, rule))
        for one, other, cause, remedy in conflicts([rule for _, rule in sound]):
            line = self._document.line(sound[min(one, other)][0])
            yield sound[max(one, other)][0], f"this rule and the one on line {line} {cause}", remedy

    def _host(self, place: Place, rule: Rule) -> Iterator[Fault]:
        yield from _wildcard((*place, "host"), rule.host)
        if pattern := self._never.overlap(rule.host):
            yield (
                (*place, "host"),
                f"{show(rule.host)} reaches what the guardrail `never_allow: {pattern}` forbids",
                "remove the rule, or name only hosts outside that pattern",
            )

    def _protocol(self, place: Place, rule: Rule) -> Iterator[Fault]:
        if rule.port == DNS_PORT:
            cause = "the broker answers port 53 itself, and no DNS query leaves a host"
            yield (*place, "port"), cause, "remove the rule; guests resolve names without one"
        if rule.passthrough and rule.protocol != "https":
            yield (*place, "passthrough"), "only https has TLS to leave unopened", "remove it"
        elif rule.passthrough:
            for key in ("methods", "paths", "preset", "credential"):
                if key in self._document.written(place):
                    cause = "with `passthrough` the broker sees no request, so it cannot apply this"
                    yield (*place, key), cause, f"remove `{key}` or `passthrough`"
        if rule.protocol != "tcp":
            return
        written = self._document.written(place)
        if "port" not in written:
            yield place, "a tcp rule has no default port", "add `port`"
        for key in ("methods", "paths", "preset"):
            if key in written:
                cause = "tcp is not inspected, so this would not be enforced"
                yield (*place, key), cause, f"remove `{key}`, or use https"

    def _credential(self, place: Place, rule: Rule) -> Iterator[Fault]:
        if not (name := rule.credential):
            return
        place = (*place, "credential")
        if rule.protocol not in ("https", "postgres"):
            how = "in clear text" if rule.protocol == "http" else "over raw tcp"
            yield place, f"a credential cannot be sent {how}", "use https, or remove `credential`"
        if "TRACE" in (rule.methods or ()):
            yield place, "TRACE would echo the credential", "remove TRACE from `methods`"
        declared = self._document.written(("credentials",))
        if name not in declared:
            if "credentials" in self._tenant.model_fields_set or not self._credentials_written():
                remedy = suggest(name, declared, "declare it under `credentials`")
                yield place, f"unknown credential {show(name)}", remedy
        elif (hosts := self._bound.get(name)) and hosts.isdisjoint(covering(rule.host)):
            bound = ", ".join(self._tenant.credentials[name].hosts[:5])
            yield (
                place,
                f"the credential {name} is bound to {bound}, and cannot go to {rule.host}",
                "use a credential of this host's own, or add the host to the credential's `host`",
            )

    def _images_intact(self) -> bool:
        return "images" not in self._document.written(()) or self._document.intact(("images",))

    def _credentials_written(self) -> bool:
        return "credentials" in self._document.written(())


def _wildcard(place: Place, pattern: str) -> Iterator[Fault]:
    if pattern.startswith("*"):
        from casemate.policy.suffixes import public_suffix_under

        if suffix := public_suffix_under(pattern):
            yield (
                place,
                f"{show(pattern)} covers the public suffix {suffix}, where anyone can get a name",
                "name the hosts, or put the wildcard under a domain with one owner",
            )
