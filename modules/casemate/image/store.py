"""A private Nix store, and sandboxed builds in it. It needs no /nix, daemon or root."""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from casemate.base.errors import CasemateError
from casemate.base.text import printable
from casemate.image.mirrors import VARIABLES, Mirrors
from casemate.image.pins import Lock, Pin, unpack_seed
from casemate.image.recipe import Recipe
from casemate.image.tools import Progress, ToolError, build_command, require, run

SETTINGS = """
experimental-features = nix-command flakes
sandbox = true
sandbox-fallback = false
sandbox-paths =
build-users-group =
builders =
substituters =
use-registries = false
eval-cache = false
keep-outputs = true
keep-derivations = true
max-jobs = 2
"""
SANDBOX_CHECK = "checks.x86_64-linux.sandbox"
HEARTBEAT_SECONDS = 15
PARALLEL_DOWNLOADS = 6
LINES_ON_FAILURE = 30
COLOUR = re.compile(r"\x1b\[[\d;]*m")

APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
APPARMOR_REMEDY = """\
AppArmor restricts user namespaces here. Allow them for Nix alone:
  echo 'abi <abi/4.0>, profile casemate-nix {nix} flags=(unconfined) {{ userns, }}' |
    sudo tee /etc/apparmor.d/casemate-nix
  sudo apparmor_parser -r /etc/apparmor.d/casemate-nix"""
GENERAL_REMEDY = """\
Builds need user and mount namespaces. Check that the sysctls user.max_user_namespaces and
kernel.unprivileged_userns_clone are not 0. A container has to be privileged."""


class Store:
    def __init__(self, root: Path, scratch: Path, progress: Progress) -> None:
        self._root = root
        self._scratch = scratch
        self._progress = progress
        self._env = {
            # The machine's own Nix settings play no part.
            "NIX_CONF_DIR": str(scratch),
            "NIX_USER_CONF_FILES": "",
            "NIX_CONFIG": f"{SETTINGS}cores = {os.cpu_count() or 1}",
            "XDG_CACHE_HOME": str(scratch),
            # The kernel's source is too large for a /tmp that is held in memory.
            "TMPDIR": str(scratch),
        } | dict.fromkeys(VARIABLES.values(), "")

    def build(self, recipe: Recipe, names: Sequence[str], donor: Path | None = None) -> list[Path]:
        """Each image's output. With no `names`, it only checks that builds can work.

        Packages that the store `donor` has are not downloaded again.
        """
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise CasemateError("images can only be built on x86-64 Linux")
        # A setgid bit, inherited from a shared home, would pass to every directory of an image.
        self._scratch.chmod(0o700)
        with tempfile.TemporaryDirectory() as flake:
            recipe.write(Path(flake))
            check, *images = (f"path:{quote(flake)}#{name}" for name in (SANDBOX_CHECK, *names))
            self._add_inputs(recipe, [check], donor)
            self._check_sandbox(check)
            if not images:
                return []
            self._add_inputs(recipe, images, donor)
            results = json.loads(self._nix_build("--json", "--print-build-logs", *images)[0])
        outputs = (self._root / result["outputs"]["out"].lstrip("/") for result in results)
        by_name = {output.name.partition("-")[2]: output for output in outputs}
        return [by_name[name] for name in names]

    def add(self, file: Path) -> None:
        """Make `file` the output of any fetch that has its name and digest."""
        self._nix_store("--add-fixed", "sha256", file)

    def collect_garbage(self, keep: Iterable[str]) -> None:
        """Delete all but these outputs and what it takes to build their next versions quickly."""
        roots = self._root / "nix/var/nix/gcroots/casemate"
        shutil.rmtree(roots, ignore_errors=True)
        roots.mkdir(parents=True)
        for output in keep:
            (roots / output).symlink_to(f"/nix/store/{output}")
        self._nix_store("--gc")

    def _check_sandbox(self, check: str) -> None:
        # Built anew each time: the machine's settings can have changed since it last passed.
        try:
            self._nix_build("--print-build-logs", check)
            self._nix_build("--print-build-logs", "--rebuild", check)
        except ToolError as error:
            restricted = APPARMOR_SWITCH.exists() and APPARMOR_SWITCH.read_text().strip() == "1"
            nix = Path(require("nix")).resolve()
            remedy = APPARMOR_REMEDY.format(nix=nix) if restricted else GENERAL_REMEDY
            raise CasemateError(f"Nix's sandbox does not work here.\n{error}\n{remedy}") from None

    def _add_inputs(self, recipe: Recipe, targets: Sequence[str], donor: Path | None) -> None:
        """Put in the store the pinned files that Nix would have to fetch, having no mirror."""
        plan = self._nix_build("--dry-run", *targets)[1]
        missing = set(re.findall(r"/nix/store/\w+-(\S+)\.drv$", plan, re.MULTILINE))
        locks = {n: Lock.parse(data) for n, data in recipe.matching("nix/locks/*.json").items()}
        seed = locks["seed"].packages["busybox-static"]
        if "seed" in missing:
            missing.add(seed.store_name)
        pins = {
            pin: lock.snapshot
            for lock in locks.values()
            for pin in lock.packages.values()
            if pin.store_name in missing
        }
        mirrors = Mirrors()

        def fetch(pin: Pin) -> Path:
            if donor and (held := next(donor.glob(f"nix/store/*-{pin.store_name}"), None)):
                return shutil.copyfile(held, directory / pin.store_name)
            return mirrors.download(pin, pins[pin], directory)

        with tempfile.TemporaryDirectory(dir=self._scratch) as downloads:
            directory = Path(downloads)
            with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
                for count, file in enumerate(pool.map(fetch, pins), 1):
                    # One at a time, so that a build that is stopped keeps what it had fetched.
                    self.add(file)
                    if count % 20 == 1 or count == len(pins):
                        self._progress(f"fetched {count} of {len(pins)} packages: {file.name}")
            if "seed" in missing:
                unpacked = unpack_seed(directory / seed.store_name, directory)
                self._nix_store("--add-fixed", "--recursive", "sha256", unpacked)

    def _nix_store(self, *args: str | Path) -> None:
        run("nix-store", "--store", self._root, *args, env=self._env)

    def _nix_build(self, *args: str) -> tuple[str, str]:
        """Run `nix build` with signs of life, and return its output and its log."""
        log = self._scratch / "log"
        nix_build = require("nix"), "build", "--store", self._root, "--no-link"
        command = build_command("nice", *nix_build, *args)
        started = time.monotonic()
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                command,
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            ) as nix,
        ):
            try:
                while True:
                    try:
                        output = nix.communicate(timeout=HEARTBEAT_SECONDS)[0]
                        break
                    except subprocess.TimeoutExpired:
                        minutes, seconds = divmod(int(time.monotonic() - started), 60)
                        doing = " ".join(_tail(_read(log), 1).split())[:100]
                        self._progress(f"{minutes}:{seconds:02} {doing}")
            finally:
                nix.terminate()
        if nix.returncode:
            raise ToolError(f"the build failed:\n{_failure(_read(log))}")
        return output, _read(log)


def _read(log: Path) -> str:
    return COLOUR.sub("", log.read_text(errors="replace"))


def _tail(text: str, count: int, prefix: str | tuple[str, ...] = "") -> str:
    lines = [line for line in text.splitlines() if line.startswith(prefix)]
    return "\n".join(map(printable, lines[-count:]))


def _failure(text: str) -> str:
    """The last words of the step that failed, which another step's may have buried."""
    failed = re.search(r"^error: builder for '/nix/store/\w+-(\S+)\.drv'", text, re.MULTILINE)
    return _tail(text, LINES_ON_FAILURE, (f"{failed[1]}> ", "error: ") if failed else "")
