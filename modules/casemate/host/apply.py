"""Runs the deploy on this machine, which has a release installed. Run it after every install.

Example: /opt/casemate/current/bin/python -m casemate.host.apply --wait 600
"""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from casemate.base.errors import CasemateError
from casemate.base.text import printable
from casemate.host import deploy, health
from casemate.host.etcd import Alone
from casemate.host.link import Link, connect
from casemate.host.site import ETCD_SEED, LAYOUT, NODE, SITE, NodeSite, Site
from casemate.host.state import Desired
from casemate.runtime.release import LiveRelease


def _read[M: BaseModel](path: Path, model: type[M]) -> M:
    try:
        return model.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        raise CasemateError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _changed(change: str) -> None:
    print(f"changed: {change}", flush=True)


@contextlib.contextmanager
def this_host() -> Iterator[tuple[Link, Desired]]:
    """This machine, and what its own site file and release say that it should be."""
    site = _read(SITE, Site)
    tenant = LiveRelease(LAYOUT.release, overlays=False).get().tenant
    with connect("@local", {}) as link:
        yield link, deploy.desire(link, tenant, site)


def _apply_node() -> None:
    site = _read(NODE, NodeSite)
    with connect("@local", {}) as link:
        deploy.run(link, Alone(site.tenant, site.cluster, site.address, ETCD_SEED), None, _changed)


def _apply(*, dry: bool, wait: float | None, etcd: bool) -> None:
    if etcd:
        _apply_node()
        return
    with this_host() as (link, desired):
        if dry:
            for change in deploy.preview(link, desired, None):
                print(f"would change: {change}")
            return
        deploy.run(link, desired, None, _changed)
        for sighting in link.survey(desired.needs()):
            if not sighting.met:
                print(f"not applied: {sighting.need.name}: {sighting.obstacle or sighting.found}")
    if wait is not None and (report := asyncio.run(health.wait(wait)))["state"] != "ready":
        raise CasemateError(f"the host does not serve: {'; '.join(report['faults'])}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="casemate.host.apply", description=__doc__)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--dry", action="store_true", help="show the changes, and make none")
    kind.add_argument("--etcd", action="store_true", help="on a machine that is only an etcd node")
    parser.add_argument(
        "--wait", type=float, nargs="?", const=600, metavar="SECONDS", help="until the host serves"
    )
    try:
        _apply(**vars(parser.parse_args()))
    except (CasemateError, OSError) as error:
        print(*map(printable, f"casemate: {error}".split("\n")), sep="\n", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
