"""Turns one more clone of a snapshot into a sandbox of its own."""

import contextlib
import fcntl
import itertools
import json
import pwd
import re
import socket
import struct
import time
from pathlib import Path
from typing import Any

from casemate.guest import contract, nss, truststore

RNDADDENTROPY, RNDRESEEDCRNG = 0x40085203, 0x5207
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# Tools that ship their own roots read one of these.
BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"),
    *("AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
    "HTTPLIB2_CA_CERTS",
)
JAVA_BUNDLE = "/etc/ssl/casemate-java.p12"
_JAVA_OPTION = f"-Djavax.net.ssl.trustStore={JAVA_BUNDLE}"
# Here, update-ca-certificates keeps it in the bundle.
AUTHORITY = "/usr/local/share/ca-certificates/casemate.crt"
# The caller's variables, for a sandbox that boots again from its files.
VARIABLES = Path("/etc/casemate-env.json")


def set_clock(seconds: float) -> None:
    time.clock_settime(time.CLOCK_REALTIME, seconds)


def _write(path: str, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


class Identity:
    def __init__(self, *, new_disk: bool) -> None:
        self._new_disk = new_disk
        self._given: dict[str, str] = {}
        self._chosen: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._chosen = dict(json.loads(VARIABLES.read_bytes()))
        # Read before the snapshot, so that no clone has to.
        self._roots = b""
        self._nss_paths: list[Path] = []
        if new_disk:
            with contextlib.suppress(OSError):
                self._roots = truststore.entries(Path(BUNDLE).read_bytes())
            for user_name in (contract.DEFAULT_USER, "root"):
                with contextlib.suppress(KeyError):
                    self._nss_paths += nss.create_database_files(pwd.getpwnam(user_name))

    @property
    def env(self) -> dict[str, str]:
        """What every command starts with."""
        env = {**dict.fromkeys(BUNDLE_VARIABLES, BUNDLE), **self._given, **self._chosen}
        # Of two options that set one property, the later wins.
        env["JAVA_TOOL_OPTIONS"] = f"{_JAVA_OPTION} {env.get('JAVA_TOOL_OPTIONS', '')}".rstrip()
        return env

    def choose(self, env: dict[str, str]) -> None:
        self._chosen |= env
        VARIABLES.touch(0o600)
        VARIABLES.write_text(json.dumps(self._chosen))

    def assume(self, request: dict[str, Any]) -> None:
        """Take on entropy, time and a name; and the first time, trust and files."""
        seed = bytes.fromhex(request["entropy"])
        with Path("/dev/urandom").open("wb", buffering=0) as pool:
            fcntl.ioctl(pool, RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
            fcntl.ioctl(pool, RNDRESEEDCRNG)
        set_clock(request["time"])
        socket.sethostname(name := request["hostname"])
        self._given = request["env"]
        if self._new_disk:
            self._furnish(request, name)
            self._new_disk = False
            return
        # The files are the sandbox's by now. Whatever it did to them, it must start.
        with contextlib.suppress(OSError, ValueError):
            for path, line in (("/etc/hostname", ""), ("/etc/hosts", "127.0.1.1 ")):
                if Path(path).is_file() and name not in (text := Path(path).read_text()):
                    _write(path, re.sub(rf"(?m)^{re.escape(line)}.+", line + name, text, count=1))

    def _furnish(self, request: dict[str, Any], name: str) -> None:
        files = {
            "/etc/hostname": f"{name}\n",
            "/etc/hosts": f"127.0.0.1 localhost\n127.0.1.1 {name}\n",
            AUTHORITY: request["authority"],
            **request["files"],
        }
        for path, text in files.items():
            _write(path, text)
        with Path(BUNDLE).open("ab") as bundle:
            bundle.write(authority := request["authority"].encode())
        Path(JAVA_BUNDLE).write_bytes(truststore.store(self._roots, truststore.entries(authority)))
        for certificate in itertools.islice(truststore.parse_certificates(authority), 1):
            database = nss.build_certificate_database(certificate)
            for nss_path in self._nss_paths:
                # Truncation would make ext4 flush the file when it is closed.
                with nss_path.open("r+b") as file:
                    file.write(database)
