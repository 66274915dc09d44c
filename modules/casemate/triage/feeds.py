"""Keeps copies of the kernel CNA's records, CISA's KEV catalogue and kernelCTF's entries."""

import contextlib
import fcntl
import http.client
import json
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.home import cache_dir
from casemate.triage import exploits, records

# By the variable that replaces each, for a mirror.
SOURCES = {
    "CASEMATE_CVE_RECORDS": "https://git.kernel.org/pub/scm/linux/security/vulns.git",
    "CASEMATE_CVE_KEV": (
        "https://www.cisa.gov/sites/default/files/feeds/known_exploited_vulnerabilities.json"
    ),
    "CASEMATE_CVE_KERNELCTF": "https://github.com/google/security-research.git",
}
# CISA's own copy, since cisa.gov answers 403 to many hosting networks.
KEV_FALLBACK_URL = "https://raw.githubusercontent.com/cisagov/kev-data/develop/known_exploited_vulnerabilities.json"
MAX_KEV = 64 << 20
GIT_SECONDS = 1800
_SUBMISSIONS = "pocs/linux/kernelctf/*/metadata.json"


def folder() -> Path:
    return cache_dir() / "cve"


def exploits_for(place: Path, warn: Callable[[str], None]) -> exploits.Exploits:
    """The lists that came with these records, or else the last that were fetched."""
    paths = []
    for name in (exploits.KEV, exploits.KERNELCTF):
        kept = folder() / name
        paths.append(records.beside(place, name) or (kept if kept.exists() else None))
        if not paths[-1]:
            warn(f"There is no {name}, so exploits are missed; run `casemate cve update`.")
    return exploits.Exploits.read(*paths)


def update(progress: Callable[[str], None]) -> dict[str, int]:
    """How many entries each now has. One that fails keeps its old copy, and holds up no other."""
    folder().mkdir(parents=True, exist_ok=True)
    counts, failures = {}, []
    steps = {"records": _records, "kev": _update_kev, "kernelctf": _kernelctf}
    with (folder() / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for (name, step), (variable, default) in zip(steps.items(), SOURCES.items(), strict=True):
            progress(f"fetching {name}")
            try:
                counts[name] = step(os.environ.get(variable) or default)
            except (CasemateError, OSError, subprocess.TimeoutExpired) as error:
                failures.append(f"{name} was not refreshed: {error}. {variable} names a mirror")
    if failures:
        raise CasemateError("\n".join(failures))
    return counts


def _records(url: str) -> int:
    wanted = ["/cve/published/*/*.json", "/cve/published/*/*.dyad", "/cve/rejected/*/*.json"]
    checkout = _mirror(url, folder() / "vulns", wanted, history=True)
    dates = records.dates_from_git(records.locate(checkout))
    rows = "".join(f"{name}\t{dates[name].isoformat()}\n" for name in sorted(dates))
    write_atomic(folder() / records.DATES, rows.encode())
    return sum(1 for _ in checkout.glob("cve/*/*/*.json"))


def _update_kev(url: str) -> int:
    # A machine that names its own mirror contacts no other source.
    urls = (url, KEV_FALLBACK_URL) if url == SOURCES["CASEMATE_CVE_KEV"] else (url,)
    failures = []
    for each in urls:
        try:
            return _download_kev(each)
        except (CasemateError, OSError) as error:
            failures.append(str(error))
    raise CasemateError("; from cisagov/kev-data: ".join(failures))


def _download_kev(url: str) -> int:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            catalogue = response.read(MAX_KEV)
        known = exploits.known_exploited(catalogue)
    except urllib.error.HTTPError as error:
        error.close()
        raise
    except (ValueError, TypeError, KeyError, AttributeError, http.client.HTTPException):
        known = set()
    if not known:
        raise CasemateError("what came is not the catalogue")
    write_atomic(folder() / exploits.KEV, catalogue)
    return len(known)


def _kernelctf(url: str) -> int:
    """Only the submissions' descriptions are checked out, and no exploit."""
    checkout = _mirror(url, folder() / "security-research", [f"/{_SUBMISSIONS}"], history=False)
    found = defaultdict(list)
    for path in sorted(checkout.glob(_SUBMISSIONS)):
        names, options = re.findall(records.CVE, path.parent.name), []
        # People write these by hand. The folder's name still says what was exploited.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            flaw = json.loads(path.read_bytes())["vulnerability"]
            names += re.findall(records.CVE, flaw["cve"])
            options = re.findall(r"CONFIG_\w+", str(flaw["requirements"]["kernel_config"]))
        for name in set(names):
            found[name].append({"kernel_config": options})
    if not found:
        raise CasemateError("the repository has no submissions")
    entries = [{"cve": name, "submissions": found[name]} for name in sorted(found)]
    write_atomic(folder() / exploits.KERNELCTF, json.dumps(entries).encode())
    return len(entries)


def _mirror(url: str, checkout: Path, patterns: Sequence[str], *, history: bool) -> Path:
    """The files that match, at the head of the default branch. Other files are not fetched."""
    if not shutil.which("git"):
        raise CasemateError("this needs git")

    def git(*arguments: str) -> None:
        # A link would let the repository name any file of this machine as a record.
        command = ["git", "-C", str(checkout), "-c", "core.symlinks=false", *arguments]
        done = subprocess.run(
            command,
            env={**os.environ, "GIT_TERMINAL_PROMPT": "0", "GIT_DIR": ".git"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=GIT_SECONDS,
        )
        if done.returncode:
            raise CasemateError(f"git {arguments[0]} failed: {done.stderr.strip()}")

    checkout.mkdir(exist_ok=True)
    git("init", "--quiet")
    git("config", "--", "remote.origin.url", url)
    git("sparse-checkout", "set", "--no-cone", *patterns)
    depth = [] if history else ["--depth=1"]
    git("fetch", "--quiet", "--filter=blob:none", *depth, "origin", "HEAD")
    git("checkout", "--quiet", "--force", "--detach", "FETCH_HEAD")
    return checkout
