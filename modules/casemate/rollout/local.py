"""A rollout on a local host. Its software is this installation's, and cannot go back."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.kernels import select_kernel_images
from casemate.base.layout import Service
from casemate.image.tenants import equip
from casemate.local import hosts, offer
from casemate.local.files import LocalLayout
from casemate.local.publish import publish, republish
from casemate.local.substitution import select_kernels
from casemate.policy.load import Policy
from casemate.rollout.procedure import Goal, Overtaken, Report, answer
from casemate.runtime.release import Artifact


class LocalFleet:
    """It is also its one host."""

    name = "local"

    def __init__(
        self, policies: Path, policy: Policy, tenant: str, progress: Callable[[str], None]
    ) -> None:
        self._policies, self._tenant, self._progress = policies, policy.tenant(tenant), progress
        self._layout = LocalLayout.of(tenant)
        self._moved, self._published = False, b""

    def hosts(self) -> list["LocalFleet"]:
        return [self]

    def prepare(self) -> Goal:
        if not (self._layout.running() and (settings := self._layout.settings())):
            name = self._tenant.name
            raise CasemateError(f"{name} has no running host; run `casemate up --local {name}`")
        kernels = select_kernels(self._policies, self._tenant)
        self._substituted = kernels != self._tenant.kernels
        self._tenant, built = equip(self._policies, self._tenant, self._progress, kernels=kernels)
        self._images = {name: Artifact(path=i.path, sha256=i.sha256) for name, i in built.items()}
        self._before = self._layout.release.read_bytes(), settings
        digests = {name: image.sha256 for name, image in built.items()}
        return Goal(self._tenant.digest, select_kernel_images(digests), new=True)

    def move(self, name: str) -> None:
        self._moved = True
        with hosts.exclusive():
            publish(self._policies, self._tenant, self._images, substitute_kernel=self._substituted)
            self._published = self._layout.release.read_bytes()
            hosts.start(self._layout, offer.make(self._progress, self._policies))

    def moved(self) -> list[str]:
        return [self.name] if self._moved else []

    def restore(self, name: str) -> None:
        with hosts.exclusive():
            settings = self._layout.settings()
            if settings and settings.digest not in (self._tenant.digest, self._before[1].digest):
                raise Overtaken
            standing = self._layout.release.read_bytes()
            write_atomic(self._layout.release, self._before[0])
            self._layout.save(self._before[1])
        # A key was revoked meanwhile, or a secret rotated.
        if self._published and standing != self._published:
            republish(self._policies, self._tenant.name)

    def finish(self) -> None:
        """There is no other host to follow."""

    def health(self, seconds: float) -> Report:
        return hosts.wait_until_ready(self._layout)

    def ask(self, service: Service, method: str, **body: Any) -> Report:
        return answer(hosts.ask(self._layout, service, method, json.dumps(body)))

    def newer_kernel(self) -> None:
        """This machine is its user's, and is never rebooted."""

    def reboot(self) -> None:
        raise CasemateError("a local host is never rebooted")
