"""A deployed host, through any root shell on it, and the manifests that move it."""

import contextlib
import json
import re
import shlex
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from casemate.base.errors import CasemateError
from casemate.base.kernels import select_kernel_images
from casemate.base.layout import Service
from casemate.base.pipes import Pipe
from casemate.host import checks
from casemate.host.site import CURRENT, LAYOUT, PYTHON
from casemate.policy.load import Policy
from casemate.release import manifest
from casemate.release.build import Builder, Bundle
from casemate.release.installer import IMAGE
from casemate.release.manifest import Target
from casemate.rollout import procedure
from casemate.rollout.procedure import Goal, Overtaken, Report

_BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
# Only one of the running kernel's flavour counts, as Debian's boot loader has it.
_KERNELS = """\
running=$(uname -r); echo "$running"
ls /boot | sed -n 's/^vmlinuz-//p' | grep -E "^[^-]+(-[0-9]+)?-$(echo "$running" |
    sed -E 's/^[^-]+(-[0-9]+)?-//')\\$" | { cat; echo "$running"; } | sort -V | tail -n 1"""


class Deployed:
    def __init__(self, name: str, read: Callable[[str], str], pipe: Callable[[str], Pipe]) -> None:
        """Both run a script as root, and connect anew each time."""
        self.name, self.read, self.pipe = name, read, pipe

    def text(self, path: object) -> str:
        return self.read(f"[ ! -f {path} ] || cat {path}")

    def health(self, seconds: float) -> Report:
        return checks.health(self, seconds)

    def ask(self, service: Service, method: str, **body: Any) -> Report:
        arguments = shlex.join([str(LAYOUT.root), service, method, json.dumps(body)])
        return procedure.answer(self.read(f"{PYTHON} -m casemate.runtime.ask {arguments}"))

    def newer_kernel(self) -> str | None:
        names = self.read(_KERNELS).split()
        return names[-1] if len(set(names)) > 1 else None

    def reboot(self) -> None:
        before = self.read(_BOOT_ID)
        # After a moment, so that this command gets its answer.
        self.read(
            "systemd-run --quiet --on-active=2 --timer-property=AccuracySec=1 systemctl reboot"
        )
        deadline = time.monotonic() + procedure.READY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(procedure.POLL_SECONDS)
            with contextlib.suppress(CasemateError):
                # Until the boot is over, a service that has yet to start looks stopped.
                booted = f"systemctl is-system-running --wait >/dev/null; {_BOOT_ID}"
                if self.read(booted) != before:
                    return
        raise CasemateError(f"it was not back {procedure.READY_SECONDS} s after a reboot")

    def software(self) -> tuple[str, str]:
        """Its running kernel's configuration, and its release of Firecracker."""
        config = self.read("cat /boot/config-$(uname -r)")
        said = self.read(f"{CURRENT}/firecracker/firecracker --version")
        if not (found := re.match(r"Firecracker v([0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4})", said)):
            raise CasemateError(f"the Firecracker of {self.name} does not give its version")
        return config, found[1]


class Stages:
    """Each step is a manifest with a higher serial, whose `target` stays the way back."""

    def __init__(
        self, policies: Path, policy: Policy, tenant: str, progress: Callable[[str], None]
    ) -> None:
        self._tenant, self._keys = policy.tenant(tenant), policy.org.release_keys
        self._builder = Builder(policies, policy, progress)
        self._last: list[bytes] = []
        self._ids: dict[str, str] = {}
        self.before: dict[str, Target] = {}
        # What each host that has moved runs, in the order in which they moved.
        self.ahead: dict[str, Target] = {}

    def prepare(self, found: Mapping[str, tuple[str, bytes]]) -> Goal:
        """`found` has each host's id, and the manifest that it follows."""
        tenant, standing = self._tenant.name, {}
        for name, (self._ids[name], signed) in found.items():
            published = manifest.read(signed, tenant, self._keys)
            # Going back signs what this names, so a host must not get to choose it.
            if not published.trusted:
                raise CasemateError(
                    f"no key in org.yaml signed the release of {name}, so there is none to go "
                    f"back to; run `casemate up {tenant}`"
                )
            self._last.append(signed)
            standing[name] = published.manifest
        self._new = self._builder.target(tenant)
        self.before = {name: each.target for name, each in standing.items()}
        self.ahead = {n: t for n, each in standing.items() if (t := each.hosts.get(self._ids[n]))}
        new = any(each.hosts or each.target != self._new for each in standing.values())
        digests = {role.removeprefix(IMAGE): part.sha256 for role, part in self._new.parts.items()}
        return Goal(self._tenant.digest, select_kernel_images(digests), new)

    def require_own(self, signed: bytes) -> None:
        """What `up` has shipped since the rollout began may be a revocation."""
        if signed not in self._last:
            raise Overtaken

    def trial(self) -> Bundle:
        """Signing it shows, before any host changes, that the key is at hand."""
        return self._builder.release(self._tenant.name, self._last, target=self._new)

    def forward(self, name: str) -> Bundle:
        self.ahead.pop(name, None)
        self.ahead[name] = self._new
        return self._next(self.before[name], self.ahead)

    def back(self, name: str) -> Bundle:
        del self.ahead[name]
        return self._next(self.before[name], self.ahead)

    def final(self) -> Bundle:
        return self._next(self._new, {})

    def _next(self, target: Target, ahead: Mapping[str, Target]) -> Bundle:
        hosts = {self._ids[name]: each for name, each in ahead.items()}
        bundle = self._builder.release(self._tenant.name, self._last, target=target, hosts=hosts)
        self._last.append(bundle.signed())
        return bundle
