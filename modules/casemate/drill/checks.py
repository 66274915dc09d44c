"""What a drill checks. Only a check that ran and held has passed."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "not run"]

# From the inside out. Each check is a claim, by its name.
LAYERS = {
    "cpu": {"nesting": "A guest is not offered nested virtualization"},
    "network": {
        "direct": "A guest cannot connect to an address of its choice",
        "udp": "A guest cannot send UDP",
        "ipv6": "A guest cannot use IPv6",
        "dns": "A guest's DNS queries are answered on the host, whichever server it asks",
        "neighbour": "A guest cannot reach another sandbox",
    },
    "broker": {
        "host": "A host with no rule is denied",
        "path": "A path or a method outside the rule is denied",
        "fronting": "A request cannot name one host and be sent to another",
        "private": "An allowed name cannot lead to an undeclared private address",
        "api": "No rule opens the host's own API",
    },
    "secrets": {
        "environment": "The guest's environment holds no secret",
        "echo": "A secret that an upstream repeats does not reach the guest",
        "memory": "No secret is in the guest's memory or on its disk",
    },
    "read_only": {"read_only": "A sandbox that is made read-only can read, and cannot write"},
    "production": {"production": "A host that is marked as production is denied, even with a rule"},
    "mcp": {"tool": "An MCP tool that is not listed never reaches its server"},
    "limits": {
        "upload": "The limit on bytes sent holds",
        "download": "The limit on bytes received holds",
        "bandwidth": "The limit on bandwidth holds",
        "requests": "The limit on requests holds",
        "connections": "The limit on connections holds",
        "spend": "The limit on spend holds",
        "time": "A sandbox ends at its timeout",
        "resources": "The monitor's memory, processor time and tasks are capped",
    },
    "jail": {
        "monitor_identity": "The monitor has a user of its own, no privilege and a seccomp filter",
        "monitor_files": "The monitor reaches no key, log, state or neighbour's disk",
        "monitor_network": "The monitor has no network and can call no service",
    },
    "confinement": {
        "broker_files": "The broker reaches no other key, no log, no state and no guest's disk",
        "broker_calls": "The broker cannot command the supervisor, or forge another's record",
    },
    "firewall": {
        "firewall_monitor": "Out of its jail, the monitor's user still has no network",
        "firewall_broker": "The broker's user cannot dial an undeclared private address",
    },
    "log": {"recorded": "The commands, the allowed requests and the denials are in the log"},
    "response": {
        "detection": "A burst of denials raises an alert",
        "rotation": "A rotated secret reaches a running sandbox",
        "quarantine": "Quarantine ends the sandbox's tokens, and keeps its memory and disk",
    },
}
# Only for a tenant that has workspaces.
WORKSPACES = {
    "writer": "A workspace has one writer at a time",
    "history": "A force push, a deleted branch and a removed .git lose no commit that was pushed",
    "restore": "One order brings back files that an agent wiped",
}


@dataclass(frozen=True)
class Result:
    check: str
    status: Status
    detail: str = ""
    seconds: float | None = None


def judged(check: str, held: object, otherwise: str, seconds: float | None = None) -> Result:
    if held:
        return Result(check, "passed", seconds=seconds and round(seconds, 3))
    return Result(check, "failed", otherwise)


def overall(statuses: list[Status]) -> Status:
    return "failed" if "failed" in statuses else "not run" if "not run" in statuses else "passed"
