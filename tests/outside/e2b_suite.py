"""Runs E2B's own Python tests, unmodified, against a local host with no route out.

Usage, as root: python -m tests.outside.e2b_suite E2B_CHECKOUT [PYTEST ARGUMENTS]

The SDK is the installed one. It is given only a domain, a key and a certificate to trust.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import dns.message
import dns.rdatatype
import dns.rrset

from casemate.base.files import write_atomic
from casemate.base.home import cache_dir
from casemate.crypto.x509 import Authority
from tests.rigs.host import Host, eventually

DOMAIN, PORT = "sandboxes.test", 8443
POLICY = "version: 1\nprofiles:\n  base: {warm: 2, lifetime: 2h}\n"
FOLDERS = "sync/sandbox_sync sync/api_sync async/sandbox_async async/api_async shared/git"


def _resolve_all_to_loopback(directory):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("127.0.0.1", 53))

    def serve():
        while True:
            data, peer = sock.recvfrom(512)
            reply = dns.message.make_response(dns.message.from_wire(data), True)
            if (question := reply.question[0]).rdtype == dns.rdatatype.A:
                reply.answer.append(dns.rrset.from_text(question.name, 60, "IN", "A", "127.0.0.1"))
            sock.sendto(reply.to_wire(), peer)

    threading.Thread(target=serve, daemon=True).start()
    write_atomic(directory / "resolv.conf", b"nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--bind", directory / "resolv.conf", "/etc/resolv.conf"], check=True)


def _serve_tls(host, authority):
    """As a deployed host does."""
    config = host.config.model_copy(update={"tls_port": PORT})
    chain = authority.issue(f"*.{DOMAIN}")
    write_atomic(host.layout.api_certificate, chain, 0o600, owner=config.users["api"])
    write_atomic(host.layout.config, config.model_dump_json().encode())
    os.kill(pid := host.service_pid("api"), signal.SIGKILL)
    eventually(lambda: host.service_pid("api") != pid)
    host.wait_until_ready()


def main(checkout, *arguments):
    sdk = Path(checkout).resolve() / "packages/python-sdk"
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
    subprocess.run("mount --make-rprivate / && ip link set lo up", shell=True, check=True)
    with tempfile.TemporaryDirectory() as name:
        directory, authority = Path(name), Authority.create("E2B's tests")
        _resolve_all_to_loopback(directory)
        (directory / "ca.pem").write_text(authority.certificate_pem)
        host = Host(directory, POLICY)
        host.env["CASEMATE_CACHE"] = str(cache_dir())
        with host.serving():
            _serve_tls(host, authority)
            env = {
                "E2B_DOMAIN": f"{DOMAIN}:{PORT}",
                "E2B_API_KEY": host.key,
                "SSL_CERT_FILE": str(directory / "ca.pem"),
                "PYTHONPATH": str(Path(__file__).parent),
                "PATH": os.environ["PATH"],
            }
            argv = [sys.executable, "-B", "-P", "-m", "pytest", "-p", "e2b_selection"]
            argv += ["-p", "no:cacheprovider", *(f"tests/{each}" for each in FOLDERS.split())]
            return subprocess.run([*argv, *arguments], cwd=sdk, env=env).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
