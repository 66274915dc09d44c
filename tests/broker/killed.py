"""Run by test_spend.py in an empty network namespace: the broker's processes are killed."""

import contextlib
import http.client
import json
import os
import signal
import socket
import ssl
import sys
from pathlib import Path

from casemate.crypto.x509 import Authority
from tests.rigs.broker import IDENTITY, RedirectedHost, eventually
from tests.rigs.upstream import Upstream


def start_call():
    """It could cost 0.4 USD, and is never answered."""
    trust = ssl.create_default_context(cadata=host.call("authority")["certificate"])
    client = http.client.HTTPSConnection("api.test")
    raw = socket.create_connection((host.address("api.test"), 443), 20)
    client.sock = trust.wrap_socket(raw, server_hostname="api.test")
    client.request("POST", "/v1/messages", json.dumps({"model": "mock", "max_tokens": 400}))
    return client


def attach_idle(sandbox):
    """Returns the process that took it."""
    tcp, udp = socket.create_server(("127.0.0.1", 0)), socket.socket(type=socket.SOCK_DGRAM)
    link = f"socket:[{os.fstat(tcp.fileno()).st_ino}]"
    host.call("attach", {**IDENTITY, "id": sandbox}, [tcp, udp])
    for pid in host.pids():
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if str(fd.readlink()) == link:
                    return pid
    raise AssertionError("no process has the socket")


authority = Authority.create("Mock upstreams")
with (
    contextlib.closing(RedirectedHost(Path(sys.argv[1]), authority.certificate_pem)) as host,
    Upstream("api.test", authority=authority, port=443) as api,
):
    prices = {"mock": {"input": "0 USD", "output": "1000 USD"}}
    host.publish(
        {"host": "api.test", "credential": "llm", "networks": ["127.0.0.1"]},
        credentials={"llm": {"preset": "anthropic", "host": "api.test", "prices": prices}},
        secrets={"llm": "sk-canary-0123456789"},
        addresses={"api.test": "127.0.0.1"},
        limits={"spend": "1 USD"},
    )
    api.routes["/v1/messages"] = lambda seen, peer: None
    for killed in (1, -1):
        host.start("broker")
        first, second = attach_idle("sandbox2"), attach_idle("sandbox3")
        assert (first != second) == (len(os.sched_getaffinity(0)) > 1)
        host.call("copy", {"source": "sandbox3", "target": "sandbox4", "share_budget": True})
        assert attach_idle("sandbox4") == second
        synced = host.call("sync", {"sandboxes": ["sandbox2", "sandbox3"], "keep": ["sandbox1"]})
        assert synced == {"attached": ["sandbox2", "sandbox3"]}
        host.call("detach", {"id": "sandbox3"})
        host.attach()
        calls, client = len(api.requests), start_call()
        eventually(lambda calls=calls: len(api.requests) > calls)
        os.kill(host.pids()[killed], signal.SIGKILL)
        host.processes.pop("broker").wait(20)
    host.start("broker")
    host.attach()
    # Both reservations are still spent, so the third call's limit is lowered.
    client = start_call()
    eventually(lambda: len(api.requests) == 3 and api.requests[2].complete)
    assert json.loads(api.requests[2].body)["max_tokens"] in range(64, 101)
