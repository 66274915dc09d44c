"""The real broker and recorder on a loop in a thread, and guests that are plain sockets.

Only the operating system's network is faked: there is no redirect, no DNS and no way off loopback.
"""

import asyncio
import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from ipaddress import ip_address
from pathlib import Path

import dns.message
import dns.query
import uvloop
from nacl.public import PrivateKey

from casemate.base.files import write_atomic
from casemate.base.layout import SERVICES, HostLayout
from casemate.broker.connections import accept
from casemate.broker.network import Network
from casemate.broker.service import Broker
from casemate.crypto.sealing import dump_key, seal
from casemate.policy.load import load
from casemate.recorder.service import serve as serve_recorder
from casemate.runtime import ipc
from casemate.runtime.config import HostConfig
from casemate.runtime.release import Release
from casemate.runtime.sandbox import ADDRESSES

# Public as far as policy can tell. The fake network turns it into loopback.
PUBLIC = "93.184.216.34"
API_PORT = 49999
TLS_PORT = 49998
PATIENCE = 10
IDENTITY = {"profile": "base", "actor": "key:test", "image": "python@0"}


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return result


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


class HostFiles:
    """A host's directory, for the tenant "acme"."""

    host_id = "test"

    def __init__(self, root, roots_pem):
        self.layout = HostLayout(root / "host")
        self.policies = root / "policies"
        self.key = PrivateKey.generate()
        self.config = HostConfig(
            tenant="acme",
            host_id=self.host_id,
            users=dict.fromkeys(SERVICES, os.getuid()),
            first_sandbox_uid=100000,
            cgroup="test",
            api_port=API_PORT,
            tls_port=TLS_PORT,
        )
        folders = [self.layout.log, self.layout.config.parent, self.policies / "tenants"]
        for service in SERVICES:
            folders += [self.layout.state(service), self.layout.socket(service).parent]
        for folder in folders:
            folder.mkdir(parents=True)
        self.layout.config.write_text(self.config.model_dump_json())
        self.layout.sealing_key.write_bytes(dump_key(self.key))
        (self.policies / "org.yaml").write_text("version: 1\n")
        (self.policies / "ca.pem").write_text(roots_pem)
        self.publish()

    def publish(self, *egress, limits=None, credentials=None, secrets=None, **more):
        """Put into force a policy whose profile "base" has these rules."""
        tenant = {
            "version": 1,
            "credentials": credentials or {},
            "profiles": {more.get("profile", "base"): {"egress": egress, "limits": limits or {}}},
            "upstream": {"ca": "ca.pem", "addresses": more.get("addresses", {})},
        }
        tenant["profiles"][more.get("profile", "base")] |= more.get("keys", {})
        tenant |= {key: more[key] for key in ("alerts", "servers") if key in more}
        if "proxy" in more:
            tenant["upstream"]["proxy"] = more["proxy"]
        (self.policies / "tenants/acme.yaml").write_text(json.dumps(tenant, indent=1))
        sealed = {
            name: seal(self.key.public_key, "acme", name, value.encode())
            for name, value in (secrets or {}).items()
        }
        release = Release(tenant=load(self.policies).tenant("acme"), secrets=sealed)
        write_atomic(self.layout.release, release.model_dump_json().encode())
        return release

    def records(self, event=None, **wanted):
        lines = [
            line
            for path in sorted(self.layout.log.glob("*.jsonl"))
            for line in path.read_bytes().split(b"\n")[:-1]
        ]
        wanted |= {"event": event} if event else {}
        return [
            record
            for record in map(json.loads, lines)
            if record["event"].startswith("net.") and wanted.items() <= record.items()
        ]


class FakeNetwork(Network):
    def __init__(self):
        # The loopback port that stands for each upstream port.
        self.ports = {}
        # By host name. Any other name has the one address PUBLIC.
        self.answers = {}
        self.own = set()
        self.resolved = []
        self.dialled = []
        self.destinations = {}
        self.doorways = {}

    def destination(self, sock):
        return self.doorways.get(sock.getsockname()[1]) or self.destinations[sock.getpeername()[1]]

    async def resolve(self, host, threads):
        self.resolved.append(host)
        return [ip_address(text) for text in self.answers.get(host, [PUBLIC])]

    def is_own(self, address):
        return str(address) in self.own or address.is_loopback

    async def connect(self, addresses, port):
        self.dialled.append(([str(address) for address in addresses], port))
        if port not in self.ports:
            raise ConnectionRefusedError("nothing listens there")
        return await super().connect([ip_address("127.0.0.1")], self.ports[port])


class Host(HostFiles):
    def __init__(self, root, roots_pem):
        super().__init__(root, roots_pem)
        self.network = FakeNetwork()
        self.opened = contextlib.ExitStack()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._services = {}
        self.start("recorder")
        self.start("broker")

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(PATIENCE)

    def on_loop(self, function, *arguments):
        async def call():
            function(*arguments)

        self._run(call())

    def start(self, service):
        async def start():
            if service == "broker":
                self.broker = Broker(self.layout, self.config, self.network)
                work = self.broker.run(
                    self.layout.socket("broker"), self.broker.handlers(self.broker.calls())
                )
            else:
                work = serve_recorder(self.layout, self.config)
            self._services[service] = asyncio.create_task(work)

        self.layout.socket(service).unlink(missing_ok=True)
        self._run(start())
        eventually(self.layout.socket(service).exists)

    def stop(self, service):
        async def stop(task):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        self._run(stop(self._services.pop(service)))

    def close(self):
        self.opened.close()
        for service in ("broker", "recorder"):
            if service in self._services:
                self.stop(service)
        self._run(asyncio.sleep(0))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, method, body=None, sockets=()):
        """As the supervisor, which the tests need not be root to play."""
        reply = self._run(self.broker.calls()[method](ipc.Message(body or {}, sockets)))
        return reply and reply.body

    def guest(self, sandbox="sandbox1"):
        return Guest(self, sandbox)


class Guest:
    def __init__(self, host, sandbox):
        self.host = host
        self.id = sandbox
        tcp = socket.create_server(("127.0.0.1", 0), backlog=512)
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.bind(("127.0.0.1", 0))
        self.tcp, self.udp = tcp.getsockname(), udp.getsockname()
        host.call("attach", {**IDENTITY, "id": sandbox}, [tcp, udp])
        self.trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.trust.load_verify_locations(cadata=host.call("authority")["certificate"])
        self.trust.verify_flags |= ssl.VERIFY_X509_STRICT

    def query(self, name, kind="A"):
        address, port = self.udp
        return dns.query.udp(dns.message.make_query(name, kind), address, PATIENCE, port)

    def address(self, name):
        return self.query(name).answer[0][0].address

    def dial(self, address, port):
        sock = self.host.opened.enter_context(socket.socket())
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.bind(("127.0.0.1", 0))
        self.host.network.destinations[sock.getsockname()[1]] = address, port
        sock.connect(self.tcp)
        return sock

    def connect(self, name, port=443, *, tls=None):
        sock = self.dial(self.address(name), port)
        if port == 443 if tls is None else tls:
            sock = self.trust.wrap_socket(sock, server_hostname=name, suppress_ragged_eofs=False)
        return self.host.opened.enter_context(sock)

    def doorway(self, name, port=443):
        """A loopback port that leads to this name, for clients that make their own sockets."""
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        address, door = self.address(name), listener.getsockname()[1]
        self.host.network.doorways[door] = address, port
        sandbox = self.host.broker._sandboxes[self.id]
        listener.setblocking(False)
        self.host.on_loop(
            lambda: sandbox.spawn(accept(sandbox, listener)).add_done_callback(
                lambda _: listener.close()
            )
        )
        return door

    def http(self, name="api.test", port=443, *, tls=None):
        """A client that holds one connection, and never opens another."""
        client = http.client.HTTPConnection(name, port)
        client.default_port = port if port in (80, 443) else None
        client.sock, client.auto_open = self.connect(name, port, tls=tls), False
        return client

    def fetch(self, target="/", method="GET", *, name="api.test", port=443, **request):
        with contextlib.closing(self.http(name, port)) as client:
            return ask(client, target, method, **request)

    def send(self, data, name="api.test", port=443):
        """Raw bytes, and all that comes back before the broker closes."""
        with self.connect(name, port) as sock:
            sock.sendall(data)
            return read_to_end(sock)


def ask(client, target="/", method="GET", **request):
    """The response, with its whole body as `.data`."""
    client.request(method, target, **request)
    response = client.getresponse()
    response.data = response.read()
    return response


class RedirectedHost(HostFiles):
    """The broker and recorder as processes, behind a real redirect of the synthetic addresses.

    It changes the routes and firewall of its network namespace, so it insists on an empty one.
    """

    LISTENER = ("127.0.0.1", 15001)
    NAME_SERVER = ("127.0.0.1", 15053)

    def __init__(self, root, roots_pem):
        if [name for _, name in socket.if_nameindex()] != ["lo"] or _output("ip -o address"):
            raise RuntimeError("run this under `unshare -n`")
        super().__init__(root, roots_pem)
        _output("ip link set lo up")
        _output(f"ip route add {ADDRESSES} dev lo src 127.0.0.1")
        redirect = f"ip daddr {ADDRESSES} ip protocol tcp redirect to {self.LISTENER[1]}"
        chain = f"chain out {{ type nat hook output priority -100; {redirect}; }}"
        _output("nft -f -", f"table ip rig {{\n{chain}\n}}\n")
        self.processes = {}
        self.start("recorder")

    def start(self, service):
        command = [sys.executable, "-m", f"casemate.{service}", self.layout.root]
        self.processes[service] = subprocess.Popen(command)
        self.call("ping", service=service)

    def pids(self):
        """Of the services and their children."""
        pids = [process.pid for process in self.processes.values()]
        children = (Path(f"/proc/{pid}/task/{pid}/children").read_text() for pid in pids)
        return [*pids, *map(int, " ".join(children).split())]

    def kill(self, service):
        process = self.processes.pop(service)
        process.kill()
        process.wait()

    def close(self):
        for service in list(self.processes):
            self.kill(service)

    def call(self, method, body=None, sockets=(), service="broker"):
        async def call():
            with contextlib.closing(ipc.Client(self.layout.socket(service), patience=60)) as client:
                return (await client.call(method, body, sockets)).body

        return asyncio.run(call())

    def attach(self, sandbox="sandbox1"):
        """Only one sandbox at a time can have the redirect."""
        tcp = socket.create_server(self.LISTENER, backlog=512)
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.bind(self.NAME_SERVER)
        self.call("attach", {**IDENTITY, "id": sandbox}, [tcp, udp])

    def address(self, name):
        server, port = self.NAME_SERVER
        query = dns.message.make_query(name, "A")
        return dns.query.udp(query, server, PATIENCE, port).answer[0][0].address


def _output(command, text=None):
    return subprocess.check_output(command.split(), input=text, text=True)
