"""Reads a policy folder, and compiles it or says everything that is wrong with it."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from casemate.base.errors import CasemateError
from casemate.base.kernels import KERNELS, MINIMAL
from casemate.policy.checks import TenantChecks
from casemate.policy.compiled import Tenant
from casemate.policy.document import Document, read_text
from casemate.policy.hosts import DenyList
from casemate.policy.org import TENANT_NAME, Org
from casemate.policy.problems import Invalid, PolicyError, Problem, show, suggest
from casemate.policy.tenant import TenantFile

__all__ = ["Policy", "PolicyError", "load", "load_tenant"]

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Policy:
    org: Org
    tenants: dict[str, Tenant]

    @property
    def kernels(self) -> list[str]:
        """The names of the kernels that any tenant declares."""
        declared = {name for tenant in self.tenants.values() for name in tenant.kernels}
        return [name for name in KERNELS if name in declared] or [MINIMAL]

    def tenant(self, name: str) -> Tenant:
        if name not in self.tenants:
            hint = suggest(name, self.tenants, "add a file under tenants/")
            raise CasemateError(f"there is no tenant {show(name)}; {hint}")
        return self.tenants[name]


def load_org(folder: Path) -> Org:
    problems: list[Problem] = []
    org = _load_org(folder, problems)
    if problems:
        raise PolicyError(problems)
    return org


def load(folder: Path, only: str | None = None) -> Policy:
    """With `only`, no other tenant's file is read, unless there is no such tenant."""
    problems: list[Problem] = []
    org = _load_org(folder, problems)
    never = DenyList(org.guardrails.never_allow)
    tenants = {}
    own = list(_yaml_files(folder, "tenants", problems, only)) if only else []
    for name, file in own or _yaml_files(folder, "tenants", problems):
        try:
            name = TENANT_NAME.parse(name)
        except Invalid as error:
            problems.append(Problem(file, 1, error.cause, f"rename the file: {error.remedy}"))
        document = Document(folder, file, problems)
        if source := document.validate(TenantFile):
            for fault in TenantChecks(org, never, document, source).faults(name):
                document.report(*fault)
            for key, image in source.images.items():
                try:
                    image.sources(folder)
                except Invalid as error:
                    document.report(("images", key, "files"), error.cause, error.remedy)
            ca = _load_ca(folder, document, source.upstream.ca)
            if not problems:
                tenants[name] = _compile(name, org, document, source, ca)
    if problems:
        raise PolicyError(problems)
    return Policy(org, tenants)


def load_tenant(folder: Path, name: str) -> Tenant:
    return load(folder, name).tenant(name)


def load_tenants(folder: Path, only: str | None) -> dict[str, Tenant]:
    """The one that is named, or else all."""
    return {only: load_tenant(folder, only)} if only else load(folder).tenants


def _yaml_files(
    folder: Path, under: str, problems: list[Problem], stem: str = ""
) -> Iterator[tuple[str, str]]:
    """Each YAML file's stem and name. Hidden files, such as an editor's, are not policy."""
    seen: dict[str, str] = {}
    for path in sorted((folder / under).iterdir()) if (folder / under).is_dir() else ():
        wanted = path.stem == stem if stem else not path.name.startswith(".")
        if wanted and path.suffix.lower() in _SUFFIXES:
            file = path.relative_to(folder).as_posix()
            if (first := seen.setdefault(path.stem, file)) != file:
                problems.append(Problem(file, 1, f"{first} has the same name", "keep one of them"))
            yield path.stem, file


def _load_org(folder: Path, problems: list[Problem]) -> Org:
    """With faults, as much of org.yaml as can be relied on, so that tenants are still checked."""
    if not folder.is_dir():
        raise CasemateError(
            f"there is no policy folder at {folder}; give --policies DIR, or run `casemate init .`"
        )
    files = [file for _, file in _yaml_files(folder, "", problems, "org")]
    if not files:
        inner = (folder / "policies").is_dir()
        remedy = f"give --policies {folder / 'policies'}" if inner else "create it: `version: 1`"
        problems.append(Problem("org.yaml", 1, "the file is missing", remedy))
        org = Org(version=1)
    else:
        document = Document(folder, files[0], problems)
        org = document.validate(Org) or Org(version=1)
    if not problems:
        return org
    # A guardrail that did not load must not be reported as broken by every tenant.
    unknown: dict[str, Any] = {}
    if "max_lifetime" not in org.guardrails.model_fields_set:
        unknown["max_lifetime"] = sys.maxsize
    if files and not document.intact(("guardrails", "regions")):
        unknown["regions"] = None
    return org.model_copy(update={"guardrails": org.guardrails.model_copy(update=unknown)})


def _load_ca(folder: Path, document: Document, name: str | None) -> str | None:
    """The certificates alone, so that a private key in the same file goes no further."""
    if name is None:
        return None
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        if re.search(r"[\0\n]", name) or not _inside(folder, name):
            raise Invalid("it is outside the policy folder", "name a PEM file inside it")
        certificates = x509.load_pem_x509_certificates(read_text(folder / name).encode())
        return "".join(sorted({c.public_bytes(Encoding.PEM).decode() for c in certificates}))
    except Invalid as error:
        cause, remedy = error.cause, error.remedy
    except (ValueError, x509.InvalidVersion):
        cause, remedy = "it holds no valid PEM certificate", "save the roots in PEM form"
    document.report(("upstream", "ca"), cause, remedy)
    return None


def _inside(folder: Path, name: str) -> bool:
    return Path(os.path.realpath(folder / name)).is_relative_to(folder.resolve())


def _compile(name: str, org: Org, document: Document, source: TenantFile, ca: str | None) -> Tenant:
    profiles = {}
    for key, profile in source.profiles.items():
        egress = tuple(
            rule.model_copy(
                update={
                    "file": document.file,
                    "line": document.line(("profiles", key, "egress", number)),
                }
            )
            for number, rule in enumerate(profile.egress)
        )
        lifetime = min(profile.lifetime, org.guardrails.max_lifetime)
        profiles[key] = profile.model_copy(update={"egress": egress, "lifetime": lifetime})
    upstream = source.upstream.model_copy(update={"ca": ca})
    # Every part is valid already.
    parts: dict[str, Any] = dict(source) | {"profiles": profiles, "upstream": upstream}
    return Tenant.model_construct(name=name, guardrails=org.guardrails, **parts)
