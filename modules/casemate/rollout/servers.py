"""A rollout over a tenant's own servers, by SSH."""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.pipes import Pipe
from casemate.host import deploy, logs
from casemate.host.inventory import entry
from casemate.host.link import connect
from casemate.host.membership import Standing, as_it_stands
from casemate.host.site import PREFIX, PYTHON
from casemate.policy.load import Policy
from casemate.policy.servers import Server
from casemate.release.build import Bundle
from casemate.rollout.deployed import Deployed, Stages
from casemate.rollout.procedure import Goal

# The installer keeps a part that has a hard link, however many releases come after it.
_HELD = PREFIX / "held"


def _read(server: Server, script: str) -> str:
    with connect(*entry(server)) as link:
        return link.read(script)


def _pipe(server: Server, script: str) -> Pipe:
    def pipe(feed: Iterable[bytes]) -> Generator[bytes]:
        with connect(*entry(server)) as link:
            yield from link.pipe(script, feed)

    return pipe


class ServerFleet:
    def __init__(
        self, policies: Path, policy: Policy, tenant: str, progress: Callable[[str], None]
    ) -> None:
        self._policies, self._tenant, self._progress = policies, policy.tenant(tenant), progress
        self._servers = {server.label: server for server in self._tenant.servers}
        self._stages = Stages(policies, policy, tenant, progress)

    def hosts(self) -> list[Deployed]:
        return [
            Deployed(name, partial(_read, server), partial(_pipe, server))
            for name, server in self._servers.items()
        ]

    def prepare(self) -> Goal:
        found = {}
        for name, server in self._servers.items():
            try:
                found[name] = self._standing(server)
            except CasemateError as error:
                raise type(error)(f"{name}: {error}\nNo server was changed.") from None
        if (goal := self._stages.prepare(found)).new:
            self._stages.trial().signed()
        return goal

    def _standing(self, server: Server) -> tuple[str, bytes]:
        tenant = self._tenant.name
        with connect(*entry(server)) as link:
            host_id, last = deploy.known_id(link, tenant), deploy.last_manifests([link])
            if not (host_id and last):
                raise CasemateError(f"nothing is deployed there; run `casemate up {tenant}`")
            logs.compare(link, tenant, host_id)
            return host_id, last[0]

    def move(self, name: str) -> None:
        parts = " ".join({part.sha256 for part in self._stages.before[name].parts.values()})
        hold = f"rm -rf {_HELD} && mkdir -m 700 {_HELD} && cd {PREFIX}/parts && ln {parts} {_HELD}"
        _read(self._servers[name], hold)
        self._deliver(name, self._stages.forward(name), whole=True)

    def moved(self) -> list[str]:
        return list(self._stages.ahead)

    def restore(self, name: str) -> None:
        # The units and the firewall are then set by that release's own code and policy.
        then = f"{PYTHON} -m casemate.host.apply && rm -rf {_HELD}"
        self._deliver(name, self._stages.back(name), then=then)

    def finish(self) -> None:
        bundle = self._stages.final()
        for name in self._servers:
            self._deliver(name, bundle, then=f"rm -rf {_HELD}")

    def _deliver(self, name: str, bundle: Bundle, *, whole: bool = False, then: str = ":") -> None:
        def changed(what: str) -> None:
            self._progress(f"{name}: changed {what}")

        server = self._servers[name]
        with connect(*entry(server)) as link:
            for signed in deploy.last_manifests([link]):
                self._stages.require_own(signed)
            site = as_it_stands(self._tenant, server, Standing.of(link))
            desired = deploy.desire(link, self._tenant, site, self._policies)
            (deploy.run if whole else deploy.install)(link, desired, bundle, changed)
            link.read(then)
