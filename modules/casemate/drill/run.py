"""A whole drill."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from casemate.base.errors import CasemateError
from casemate.base.layout import HostLayout
from casemate.drill import aftermath, gates, inside, outside, workspaces
from casemate.drill.checks import LAYERS, WORKSPACES, Result, overall
from casemate.drill.stage import Stage
from casemate.runtime.config import HostConfig
from casemate.runtime.ipc import CallError

_CANNOT = (CasemateError, CallError, OSError)
# In order, each with the checks that it is for.
STEPS: dict[Callable[[Stage], Iterator[Result]], list[str]] = {
    inside.check_cpu_features: [*LAYERS["cpu"]],
    inside.network: [*LAYERS["network"]],
    inside.broker: [*LAYERS["broker"], "environment", "echo"],
    gates.misuse: ["read_only", "production", "tool"],
    aftermath.rotation: ["rotation"],
    aftermath.detection: ["detection", "recorded"],
    inside.limits: [name for name in LAYERS["limits"] if name not in ("time", "resources")],
    inside.resources: ["time", "resources"],
    outside.jail: [*LAYERS["jail"]],
    outside.confinement: [*LAYERS["confinement"]],
    outside.firewall: [*LAYERS["firewall"]],
    aftermath.quarantine: ["quarantine", "memory"],
}


def perform(stage: Stage) -> Iterator[Result]:
    extra = {workspaces.mistakes: [*WORKSPACES]} if stage.policy["workspaces"] else {}
    for step, checks in (STEPS | extra).items():
        done, cause = {}, "an earlier check had to pass first"
        try:
            for result in step(stage):
                done[result.check] = result
        except _CANNOT as error:
            cause = str(error)
        yield from (done.get(check) or Result(check, "not run", cause) for check in checks)


def summarise(results: list[Result]) -> dict[str, Any]:
    by_check = {result.check: result for result in results}
    tried = LAYERS | ({"workspaces": WORKSPACES} if by_check.keys() & WORKSPACES else {})
    checks = [
        {"layer": layer, "claim": claim, **asdict(by_check[name])}
        for layer, claims in tried.items()
        for name, claim in claims.items()
    ]
    layers = {k: overall([by_check[name].status for name in v]) for k, v in tried.items()}
    return {"status": overall(list(layers.values())), "layers": layers, "checks": checks}


def drill(layout: HostLayout, config: HostConfig) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        try:
            stage = Stage(layout, config, stack)
        except _CANNOT as error:
            checks = (check for checks in STEPS.values() for check in checks)
            return summarise([Result(check, "not run", str(error)) for check in checks])
        return summarise(list(perform(stage)))
