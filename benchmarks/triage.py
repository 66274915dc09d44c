"""Times `casemate cve triage` beside Bootlin's sbom-cve-check, and sorts their disagreements.

Usage: python -m benchmarks.triage CHECKOUT [--peer PATH] [--kernel-version V] [--rounds N]

CHECKOUT holds the kernel CNA's `cve/published`. The peer gets the same records in the layout that
it reads, and the same list of compiled files in an SPDX document. Both write every verdict as JSON.
The peer keeps its index from an untimed first run. Casemate keeps nothing between runs.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from casemate.image import build
from casemate.triage import records


def write_database(published, folder):
    for path in published.glob("*/*.json"):
        _, year, number = path.stem.split("-")
        (place := folder / "cves" / year / f"{number[:-3]}xxx").mkdir(parents=True, exist_ok=True)
        (place / path.name).write_bytes(path.read_bytes())
    git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "records", "--allow-empty"], check=True)


def write_sbom(sources, version, folder):
    """In the form that Yocto gives, which is the one that the peer reads."""
    cpe = {
        "referenceType": "http://spdx.org/rdf/references/cpe23Type",
        "referenceLocator": f"cpe:2.3:o:linux:linux_kernel:{version}:*:*:*:*:*:*:*",
    }
    package = {"name": "linux", "versionInfo": version}
    recipe = {
        "documentNamespace": "kernel",
        "packages": [{**package, "SPDXID": "SPDXRef-Recipe-linux", "externalRefs": [cpe]}],
        "files": [{"fileName": name, "fileTypes": ["SOURCE"]} for name in sources],
    }
    built = {"externalDocumentRefs": [{"spdxDocument": "kernel"}], "packages": [package]}
    folder.mkdir()
    (folder / "recipe-linux.spdx.json").write_text(json.dumps(recipe))
    (folder / "linux.spdx.json").write_text(json.dumps(built))


def timed(command, output):
    """Seconds on the processor, and on the clock."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    with output.open("wb") as file:
        done = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, text=True)
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(after[:2]) - sum(before[:2]), time.monotonic() - start


def compare(ours, theirs):
    (package,) = theirs["package"]
    said = {i["id"]: f"{i['status']} ({i['detail'].partition(':')[0]})" for i in package["issue"]}
    pairs = defaultdict(list)
    for verdict in ours:
        if verdict["status"] != "rejected":
            pairs[verdict["status"], said.get(verdict["id"], "not listed")].append(verdict["id"])
    for (mine, other), names in sorted(pairs.items()):
        print(f"{mine:17} {other:42} {len(names):6}  {' '.join(sorted(names)[:3])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--peer", default="sbom-cve-check")
    parser.add_argument("--kernel-version", default="6.12.30")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder for the inputs and outputs")
    arguments = parser.parse_args()
    version, place = arguments.kernel_version, records.locate(arguments.checkout)
    image = build.build_kernel("minimal", print, None)["kernel"].path
    sources = image.with_name("sources").read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        (work := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        write_database(place / "published", work / "database")
        write_sbom(sources, version, work / "sbom")
        os.environ["SBOM_CVE_CHECK_DATABASES_DIR"] = str(work)
        peer = [arguments.peer, "--ignore-default-config", "--offline-mode"]
        peer += ["--disable-auto-updates", "--add-db", "cve-db-cvelist", work / "database"]
        peer += ["--sbom-type=spdx2", "-S", work / "sbom", "-f", "yocto-cve-check-manifest"]
        peer += ["-o", work / "peer.json"]
        ours = [sys.executable, "-m", "casemate", "cve", "triage", "--json"]
        ours += ["--records", place, "--kernel", "minimal", "--kernel-version", version]
        commands = {"sbom-cve-check": peer, "casemate": ours}
        first = {name: timed(command, work / name) for name, command in commands.items()}
        times = defaultdict(list)
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                times[name].append(timed(command, work / name))
        medians = {n: [*map(statistics.median, zip(*t, strict=True))] for n, t in times.items()}
        for name, (cpu, wall) in medians.items():
            print(
                f"{name:15} {cpu:6.2f} s CPU {wall:6.2f} s wall; first {first[name][0]:.2f} s CPU"
            )
        cpu, wall = (a / b for a, b in zip(*medians.values(), strict=True))
        print(f"{'ratio':15} {cpu:6.1f}       {wall:6.1f}\n")
        compare(*(json.loads((work / name).read_bytes()) for name in ("casemate", "peer.json")))


if __name__ == "__main__":
    main()
