"""Writes the lock files from Debian's signed indexes: `python -m casemate.image.resolve nix`."""

import os
import re
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterable
from pathlib import Path

from debian.deb822 import Deb822

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.image.mirrors import Mirrors
from casemate.image.pins import Lock, Pin, unpack_seed
from casemate.image.tools import Progress, run

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# The locks that omit their packages' dependencies.
WITHOUT_DEPENDENCIES = ("agent", "kernel-debian")
KERNEL_METAPACKAGE = "linux-image-cloud-amd64"


class Index:
    """Debian's package indexes, in a private apt state on which nothing is installed."""

    def __init__(self, directory: Path, mirrors: Mirrors, keyring: Path = KEYRING) -> None:
        if not keyring.exists():
            raise CasemateError(f"{keyring} is missing: install debian-archive-keyring")
        main, security = mirrors.of("main")[0], mirrors.of("security")[0]
        suites = {SUITE: main, f"{SUITE}-updates": main, f"{SUITE}-security": security}
        sources = directory / "sources.list"
        sources.write_text(
            "".join(f"deb [signed-by={keyring}] {url} {s} main\n" for s, url in suites.items())
        )
        (directory / "lists/partial").mkdir(parents=True)
        (directory / "empty").mkdir()
        settings = {
            "Dir::State": directory,
            "Dir::State::status": os.devnull,
            "Dir::Cache": directory,
            "Dir::Etc::SourceList": sources,
            "Dir::Etc::SourceParts": directory / "empty",
            "Dir::Etc::Preferences": os.devnull,
            "Dir::Etc::PreferencesParts": directory / "empty",
            "APT::Architecture": "amd64",
            "APT::Architectures": "amd64",
            # Or a misspelt name with a dot or a plus would be read as a regular expression.
            "APT::Cmd::Pattern-Only": "true",
            "APT::Default-Release": "",
            "APT::Install-Recommends": "false",
            "APT::Install-Suggests": "false",
            "Acquire::AllowInsecureRepositories": "false",
            "Acquire::Languages": "none",
        }
        # Read after the machine's settings: its proxies apply, and its hooks do not run.
        config = directory / "apt.conf"
        config.write_text(
            "#clear APT::Update;\n#clear Acquire::IndexTargets::deb::DEP-11;\n"
            + "".join(f'{name} "{value}";\n' for name, value in settings.items())
        )
        self._config = f"--config-file={config}"
        self.snapshot = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        run("apt-get", self._config, "update", "--error-on=any")

    def resolve(self, wanted: list[str], *, alone: bool = False) -> Lock:
        """Pin the newest version of each package and, unless `alone`, of all that it needs."""
        plan = run("apt-get", self._config, "--simulate", "install", "--", *wanted)
        versions = dict(re.findall(r"^Inst (\S+) \((\S+)", plan, re.MULTILINE))
        # Each lock key, and the package that it pins.
        packages = {name: name for name in versions if not alone or name in wanted}
        if alone and KERNEL_METAPACKAGE in wanted:
            # An image package's name changes with each upload. Only the unsigned one is built
            # from the source package `linux`, under which advisories are filed.
            (signed,) = (name for name in versions if re.match(r"linux-image-\d", name))
            packages[KERNEL_METAPACKAGE] = f"{signed}-unsigned"
        chosen = (f"{package}={versions[name]}" for name, package in packages.items())
        records = run("apt-cache", self._config, "show", *chosen)
        by_package = {
            record["Package"]: Pin(record["Filename"], record["Version"], record["SHA256"])
            for record in Deb822.iter_paragraphs(records, use_apt_pkg=False)
        }
        pins = {name: by_package[package] for name, package in packages.items()}
        return Lock(self.snapshot, dict(sorted(pins.items())))


def wanted_packages(nix: Path) -> dict[str, list[str]]:
    """What each lock file must cover."""
    wanted: dict[str, list[str]] = tomllib.loads((nix / "packages.toml").read_text())
    common = ["?essential", *wanted.pop("root", [])]
    for path in sorted(nix.glob("roots/*.toml")):
        wanted[f"root-{path.stem}"] = common + tomllib.loads(path.read_text())["packages"]
    return wanted


def update_locks(nix: Path, names: Iterable[str], progress: Progress) -> None:
    """Move the named locks, or with no names all of them, to Debian's newest versions."""
    wanted = wanted_packages(nix)
    names = list(names) or list(wanted)
    if unknown := sorted(set(names) - set(wanted)):
        raise CasemateError(f"there is no lock {unknown[0]!r}; there are {', '.join(wanted)}")
    mirrors = Mirrors()
    with tempfile.TemporaryDirectory() as scratch:
        progress("reading Debian's indexes")
        index = Index(Path(scratch), mirrors)
        locks = {
            name: index.resolve(wanted[name], alone=name in WITHOUT_DEPENDENCIES) for name in names
        }
        if seed := locks.get("seed"):
            deb = mirrors.download(seed.packages["busybox-static"], seed.snapshot, Path(scratch))
            digest = run("nix-hash", "--type", "sha256", unpack_seed(deb, Path(scratch)))
            write_atomic(nix / "locks/seed.sha256", digest.strip().encode())
    for name, lock in locks.items():
        path = nix / f"locks/{name}.json"
        if not path.exists() or Lock.parse(path.read_bytes()).packages != lock.packages:
            write_atomic(path, lock.render())
            progress(f"{path}: {len(lock.packages)} packages")


if __name__ == "__main__":
    update_locks(Path(sys.argv[1]), sys.argv[2:], print)
