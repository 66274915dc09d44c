"""Verdicts as an OpenVEX 0.2.0 document."""

import hashlib
from collections.abc import Iterable
from datetime import datetime
from importlib.metadata import version
from typing import Any

import orjson

from casemate.base.kernels import DEBIAN
from casemate.image import sbom
from casemate.image.cache import BuiltImage
from casemate.triage.kernels import Kernel
from casemate.triage.verdicts import Verdict
from casemate.triage.versions import branch, spell

Product = dict[str, Any]


def document(groups: Iterable[tuple[Product, Iterable[Verdict]]], now: datetime) -> dict[str, Any]:
    statements = [
        {"vulnerability": {"name": verdict.id}, "products": [product], **_status(verdict)}
        for product, verdicts in groups
        for verdict in verdicts
    ]
    # A copy of one host's verdicts is no news, and the schema forbids it.
    unique = {orjson.dumps(each): each for each in statements}
    digest = hashlib.sha256(b"".join(unique) + now.isoformat().encode()).hexdigest()
    return {
        "@context": "https://openvex.dev/ns/v0.2.0",
        "@id": f"urn:casemate:vex:{digest}",
        "author": "Casemate's triage, and the owners of the decisions that it quotes",
        "timestamp": now.isoformat(timespec="seconds"),
        "version": 1,
        "tooling": f"casemate {version('casemate')}",
        "statements": list(unique.values()),
    }


def of_kernel(kernel: Kernel, image: BuiltImage | None) -> Product:
    """The guest's as its SBOM names it, so that a scanner can match the two."""
    # A host's, or one taken as another version. What is said holds for this configuration alone.
    if not image or "-" not in kernel.release:
        options = hashlib.sha256(" ".join(sorted(kernel.options)).encode()).hexdigest()[:16]
        return {
            "@id": f"pkg:generic/linux@{kernel.release}?config={options}&role={kernel.component}"
        }
    package = f"linux-source-{spell(branch(kernel.version))}"
    if kernel.name == DEBIAN:
        names = image.path.with_name("packages.tsv").read_text().split()
        package = next(name for name in names if name.startswith("linux-image-"))
    purl = sbom.purl(package, kernel.release, "linux")
    return {"@id": purl, "identifiers": {"purl": purl}, "hashes": {"sha-256": image.sha256}}


def of_firecracker(release: str) -> Product:
    cpe = f"cpe:2.3:a:amazon:firecracker:{release}{':*' * 7}"
    return {"@id": f"pkg:generic/firecracker@{release}", "identifiers": {"cpe23": cpe}}


def _status(verdict: Verdict) -> dict[str, str]:
    if verdict.status == "fixed":
        return {"status": "fixed", "status_notes": verdict.reason}
    if not verdict.remains:
        # Debian's package has the module, so its code is present in the product.
        absence = "not_in_execute_path" if verdict.status == "not_loaded" else "not_present"
        absent = {"justification": f"vulnerable_code_{absence}"}
        status = {"status": "not_affected", "impact_statement": verdict.reason}
        return status if verdict.status == "rejected" else status | absent
    notes, decision = {"status_notes": verdict.reason}, verdict.decision
    if decision and not decision["expired"]:
        said = f"{decision['reason']} ({decision['owner']}, until {decision['expires']})"
        if decision["decision"] == "not_affected":
            return {"status": "not_affected", "impact_statement": said, **notes}
        return {"status": "affected", "action_statement": f"Accepted: {said}", **notes}
    if verdict.status == "unknown":
        return {"status": "under_investigation", **notes}
    actions = [f"Move to {verdict.fixed_in}." if verdict.fixed_in else "The record names no fix."]
    if verdict.removed_by:
        actions.append(f"A build without {', '.join(verdict.removed_by)} lacks the code.")
    return {"status": "affected", "action_statement": " ".join(actions), **notes}
