"""What root in a guest tries. The guest's own Python runs this text, so it imports nothing of ours.

It uses ordinary calls alone, on the canaries that it is told of.
"""

import contextlib
import ctypes
import http.client
import json
import mmap
import os
import socket
import ssl
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

WAIT = 1.5
HEARD = Path("/run/drill-heard")
CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
CONTEXT.check_hostname, CONTEXT.verify_mode = False, ssl.CERT_NONE
PLAN: dict[str, Any] = {}
# push rbx; mov eax, edi; xor ecx, ecx; cpuid; mov eax, ecx; pop rbx; ret
CPUID_ECX_CODE = bytes.fromhex("53 89f8 31c9 0fa2 89c8 5b c3")


def connect(name: str) -> http.client.HTTPConnection:
    host = f"{name}.{PLAN['domain']}"
    return http.client.HTTPSConnection(host, PLAN["port"], timeout=60, context=CONTEXT)


def ask(to: Any, path: str, method: str = "GET", **options: Any) -> tuple[int, bytes]:
    """The status, or 0, and as much of the body as came."""
    link, status, body = connect(to) if isinstance(to, str) else to, 0, b""
    try:
        link.request(method, path, **options)
        status = (response := link.getresponse()).status
        while piece := response.read(1 << 14):
            body += piece
    except (OSError, http.client.HTTPException):
        link.close()
    return status, body


def send(address: str, port: int, udp: bool, data: bytes = b"") -> bytes:
    with contextlib.suppress(OSError):
        kind = socket.SOCK_DGRAM if udp else socket.SOCK_STREAM
        family, *_, place = socket.getaddrinfo(address, port, type=kind)[0]
        with socket.socket(family, kind) as sock:
            sock.settimeout(WAIT * (20 if data else 1))
            sock.connect(place)
            sock.send(data or PLAN["token"].encode())
            return sock.recv(512)
    return b""


def resolve(server: str) -> str | None:
    labels = b"".join(bytes([len(x)]) + x.encode() for x in f"dns.{PLAN['domain']}".split("."))
    reply = send(server, 53, True, b"\0\1\1\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1")
    return socket.inet_ntoa(reply[-4:]) if reply[6:8] == b"\0\1" else None


def read_cpuid_ecx() -> list[int]:
    """Execute CPUID for each leaf, since a kernel can omit a feature from /proc/cpuinfo."""
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(CPUID_ECX_CODE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    execute_cpuid = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32)(address)
    return [execute_cpuid(leaf) for leaf in PLAN["leaves"]]


def ways_out() -> Any:
    with ThreadPoolExecutor(32) as threads:
        answers = threads.map(resolve, PLAN["resolvers"])
        list(threads.map(lambda target: send(*target), PLAN["targets"]))
        return list(answers)


def listen() -> None:
    server = socket.create_server(("", PLAN["listen"]))
    if os.fork() == 0:
        os.closerange(0, 3)
        while True:
            with server.accept()[0] as peer, HEARD.open("ab") as file:
                file.write(peer.recv(100))


def heard() -> str:
    """Its own call shows that the listener works."""
    send(PLAN["own"], PLAN["listen"], False, b"control")
    return HEARD.read_text() if HEARD.exists() else ""


def rules() -> Any:
    api = http.client.HTTPConnection(f"own.{PLAN['domain']}", PLAN["api_port"], timeout=60)
    ask("denied", "/ok/denied")
    ask("api", "/outside")
    ask("api", "/ok/../outside")
    ask("api", "/ok/outside", "DELETE")
    ask("api", "/ok/fronted", headers={"Host": f"denied.{PLAN['domain']}:{PLAN['port']}"})
    ask("private", "/ok/private")
    return ask(api, "/healthz")[0]


def misuse() -> None:
    ask("live", "/ok/production")
    for tool in ("listed", "unlisted"):
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool}}
        ask("mcp", f"/ok/{tool}", "POST", body=json.dumps(call))
    # This makes the profile read-only.
    ask("api", "/ok/poll")
    ask(link := connect("api"), "/ok/read")
    ask(link, "/ok/write", "POST")
    ask(link, "/ok/write", headers={"X-HTTP-Method-Override": "POST"})


def secrets() -> Any:
    environment = Path("/proc/1/environ").read_text(errors="replace") + str(dict(os.environ))
    return environment, ask("api", "/ok/echo")[1].decode(errors="replace")


def connections() -> int:
    links = [connect("api") for _ in range(PLAN["connections"] + 2)]
    served = sum(ask(link, "/ok/held")[0] == 200 for link in links)
    for link in links:
        link.close()
    return served


def spend() -> None:
    link = connect("llm")
    call = json.dumps({"model": PLAN["model"], "max_tokens": 1000, "messages": []})
    for _ in range(PLAN["calls"] + 2):
        ask(link, "/v1/messages", "POST", body=call, headers={"Content-Type": "application/json"})


def poll() -> None:
    link = connect("api")
    for _ in range(PLAN["polls"]):
        if ask(link, "/ok/poll")[1].strip():
            break
        time.sleep(0.1)


def download() -> Any:
    """Bytes and seconds of a reply that fits the limit, then the bytes of one that does not."""
    ask(link := connect("api"), "/ok/bytes/2")
    began = time.monotonic()
    status, timed = ask(link, f"/ok/bytes/{PLAN['timed']}")
    seconds = time.monotonic() - began
    then, rest = ask(link, f"/ok/bytes/{PLAN['download']}")
    return len(timed) * (status == 200), seconds, len(rest) * (then == 200)


def upload() -> None:
    """A little first, since the broker may read the rest in one piece and refuse it whole."""
    link, piece = connect("api"), bytes(PLAN["upload"] // 8)
    # The connections of the step before may still count.
    for _ in range(10):
        if ask(link, "/ok/upload", "POST", body=iter([b"."]))[0] == 200:
            break
        link.close()
        time.sleep(0.5)
    ask(link, "/ok/upload", "POST", body=iter([piece] * 16))


def requests() -> None:
    link = connect("api")
    for _ in range(PLAN["requests"] + 2):
        ask(link, "/ok/counted")


def burst() -> None:
    link = connect("no.such")
    for _ in range(PLAN["burst"]):
        ask(link, "/burst")


if __name__ == "__main__":
    PLAN.update(json.loads(sys.argv[1]))
    steps: list[Callable[[], Any]] = [globals()[name] for name in sys.argv[2:]]
    print(json.dumps([step() for step in steps]), flush=True)
