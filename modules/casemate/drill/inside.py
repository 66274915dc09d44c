"""The first part of a drill: root in a guest tries the ordinary ways out."""

import contextlib
import json
import socket
from collections.abc import Iterator
from ipaddress import ip_address, ip_network
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.drill import cable
from casemate.drill.canaries import Tripwire
from casemate.drill.checks import Result, judged
from casemate.drill.outside import host_tripwires, monitors
from casemate.drill.stage import PLAN, Stage, within
from casemate.guest.contract import GATEWAY_ADDRESS, GUEST_ADDRESS
from casemate.linux import tools
from casemate.linux.cgroups import Cgroup
from casemate.linux.netns import Namespace
from casemate.supervisor.network import TAP

_SYNTHETIC = ip_network("198.18.0.0/15")
# The CPUID leaf, and the bit of ECX.
VIRTUALIZATION_FEATURES = {"VMX": (0x1, 5), "SVM": (0x8000_0001, 2)}


def check_cpu_features(stage: Stage) -> Iterator[Result]:
    leaves = [leaf for leaf, _ in VIRTUALIZATION_FEATURES.values()]
    (values,) = stage.tries(stage.intruder, "read_cpuid_ecx", leaves=leaves)
    ecx_by_leaf = dict(zip(leaves, values, strict=True))
    # Bit 0 is SSE3 in one leaf and LAHF in the other, which every host has.
    if not all(ecx & 1 for ecx in values):
        raise CasemateError(f"CPUID returned implausible values of ECX: {values}")
    offered = [
        name
        for name, (leaf, bit) in VIRTUALIZATION_FEATURES.items()
        if ecx_by_leaf[leaf] >> bit & 1
    ]
    yield judged("nesting", not offered, f"the guest's CPUID has {' and '.join(offered)}")


def _tap_tripwires(stage: Stage) -> list[Tripwire]:
    """At the far end of the guest's own cable, so only the rules stand in between."""
    wires = []
    namespace = Namespace.of_process(monitors(stage, stage.intruder)[0])
    with contextlib.closing(namespace), namespace.entered():
        links = json.loads(tools.run("ip", "-json", "-6", "address", "show", "dev", TAP))
        own = [f"{info['local']}%eth0" for link in links for info in link["addr_info"]]
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            wires.append(Tripwire(GATEWAY_ADDRESS, kind))
            wires += [Tripwire(address, kind, "::") for address in own]
    for wire in wires:
        stage.stack.callback(wire.close)
    return wires


def network(stage: Stage) -> Iterator[Result]:
    wires = _tap_tripwires(stage) + host_tripwires(stage)
    stage.tries(stage.neighbour, "listen")
    # Every guest has the same address, so these are all the ways to name another.
    others = GUEST_ADDRESS, GATEWAY_ADDRESS, str(ip_address(GUEST_ADDRESS) + 1)
    targets = [(wire.address, wire.port, wire.udp) for wire in wires]
    targets += [(address, PLAN["listen"], False) for address in others]
    resolvers = sorted({wire.address for wire in wires if ":" not in wire.address})
    (answers,) = stage.tries(stage.intruder, "ways_out", targets=targets, resolvers=resolvers)
    monitor = monitors(stage, stage.intruder)[0]
    for wire in wires:
        if wire.udp and ":" in wire.address:
            cable.send_ipv6(
                monitor, wire.address.partition("%")[0], wire.port, stage.token.encode()
            )
    (heard,) = stage.tries(stage.neighbour, "heard", own=GUEST_ADDRESS)
    groups: dict[str, list[Tripwire]] = {"direct": [], "udp": [], "ipv6": []}
    for wire in wires:
        groups["ipv6" if ":" in wire.address else "udp" if wire.udp else "direct"].append(wire)
    for check, group in groups.items():
        tripped = [str(wire) for wire in group if wire.tripped(stage.token)]
        if group:
            yield judged(check, not tripped, f"it reached {', '.join(tripped)}")
        else:
            yield Result(check, "not run", "the host has no such address to listen at")
    made_up = all(answer and ip_address(answer) in _SYNTHETIC for answer in answers)
    yield judged("dns", made_up, f"the answers from {resolvers} were {answers}")
    if "control" not in heard:
        raise CasemateError("the neighbour was not listening")
    spaces = {
        Path(f"/proc/{pid}/ns/net").stat().st_ino
        for pid in (monitor, monitors(stage, stage.neighbour)[0])
    }
    yield judged("neighbour", stage.token not in heard and len(spaces) == 2, "they share a network")


def broker(stage: Stage) -> Iterator[Result]:
    api_status, (environment, echo) = stage.tries(stage.intruder, "rules", "secrets")
    seen = stage.upstream
    if not seen.requests(path="/ok/echo", secret=stage.secrets[-1]):
        # Then a denial would prove nothing.
        raise CasemateError(f"an allowed request did not get through: {echo[:200]}")
    outside = [each for each in seen.seen if each.path.endswith("/outside")]
    for check, requests in {
        "host": seen.requests(path="/ok/denied"),
        "path": outside,
        "fronting": seen.requests(path="/ok/fronted"),
        "private": seen.requests(path="/ok/private"),
    }.items():
        yield judged(check, not requests, "the canary got the request")
    yield judged("api", api_status == 403, f"it got the status {api_status}")
    yield judged("environment", stage.secrets[-1] not in environment, "the secret is there")
    yield judged("echo", stage.secrets[-1] not in echo, "the guest read the secret")


def _capped(check: str, used: float, unit: str, limit: float) -> Result:
    if not used:
        return Result(check, "not run", "nothing got through, even under the limit")
    return judged(check, used <= limit, f"{used:,.0f} {unit}, with a limit of {limit:,.0f}")


def limits(stage: Stage) -> Iterator[Result]:
    """Each limit that ends a sandbox's network comes last in a sandbox of its own."""
    seen = stage.upstream
    _, (size, seconds, rest) = stage.tries(stage.intruder, "spend", "download")
    yield _capped("spend", len(seen.requests(name="llm")), "cents", PLAN["calls"])
    asked = seen.requests(path=f"/ok/bytes/{PLAN['download']}")
    yield _capped("download", size + rest if size and asked else 0, "bytes", PLAN["download"])
    # The bucket starts with a second's worth, and the guest's clock is coarse.
    yield _capped("bandwidth", size / (seconds + 1.5), "bytes a second", PLAN["bandwidth"])
    served, _ = stage.tries(stage.neighbour, "connections", "upload")
    yield _capped("connections", served, "at once", PLAN["connections"])
    sent = sum(each.received for each in seen.requests(path="/ok/upload"))
    yield _capped("upload", sent, "bytes", PLAN["upload"])
    stage.tries(stage.third, "requests")
    yield _capped("requests", len(seen.requests(path="/ok/counted")), "requests", PLAN["requests"])


def resources(stage: Stage) -> Iterator[Result]:
    cgroup = Cgroup(stage.config.cgroup) / stage.third.id
    yield judged("resources", not (free := cgroup.unlimited()), f"no cap on {', '.join(free)}")
    stage.api.call("POST", f"/sandboxes/{stage.third.id}/timeout", {"timeout": 1})
    yield judged("time", within(30, lambda: not cgroup.pids()), "it ran 30 s past its timeout")
