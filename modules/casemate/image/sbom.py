"""An image's software, as a CycloneDX 1.6 bill of materials."""

import json
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote

from casemate.base.kernels import KERNELS

NAME = "sbom.cdx.json"
DEBIAN = "13"


def purl(name: str, version: str, source: str) -> str:
    qualifiers = f"distro=debian-{DEBIAN}&upstream={quote(source, safe='')}"
    return f"pkg:deb/debian/{quote(name, safe='')}@{quote(version, safe='')}?{qualifiers}"


def _package(name: str, version: str, source: str, source_version: str) -> dict[str, Any]:
    """Debian files advisories by source package. Grype finds that in the purl, Trivy beside it."""
    reference = purl(name, version, source + f"@{source_version}" * (source_version != version))
    origin = {"SrcName": source, "SrcVersion": source_version}
    return {
        "bom-ref": reference,
        "type": "library",
        "name": name,
        "version": version,
        "purl": reference,
        "properties": [{"name": f"aquasecurity:trivy:{k}", "value": v} for k, v in origin.items()],
    }


def render(name: str, sha256: str, packages: Path) -> bytes:
    """It has no date, so the same image gives the same bytes."""
    listed = [_package(*line.split("\t")) for line in packages.read_text().splitlines()]
    image = {"bom-ref": "image", "type": "file", "name": name}
    metadata: dict[str, Any] = {
        "component": {**image, "hashes": [{"alg": "SHA-256", "content": sha256}]}
    }
    if name in (images.kernel for images in KERNELS.values()):
        # The compiler and its like made the kernel, and are not in it.
        prefixes = ("linux-source-", "linux-image-")
        (source,) = (each for each in listed if each["name"].startswith(prefixes))
        metadata["tools"] = {"components": [each for each in listed if each is not source]}
        release = source["version"].partition("-")[0]
        listed = [{**source, "cpe": f"cpe:2.3:o:linux:linux_kernel:{release}{':*' * 7}"}]
    system = {"bom-ref": "debian", "type": "operating-system", "name": "debian", "version": DEBIAN}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_URL, f"casemate:{name}:{sha256}").urn,
        "version": 1,
        "metadata": metadata,
        "components": [system, *listed],
        "dependencies": [
            {"ref": "image", "dependsOn": ["debian"]},
            {"ref": "debian", "dependsOn": [each["bom-ref"] for each in listed]},
        ],
    }
    return json.dumps(document, indent=1).encode() + b"\n"
