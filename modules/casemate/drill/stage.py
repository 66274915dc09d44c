"""Sets a drill up on a live host: its profile, secrets, key and sandboxes. Then takes them away."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from typing import Any

from nacl.public import PrivateKey, PublicKey

from casemate.audit.tail import end_of
from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.layout import DRILL, HostLayout, Service
from casemate.crypto import apikeys
from casemate.crypto.sealing import dump_key, read_private_key, seal
from casemate.drill.canaries import DOMAIN, Upstream
from casemate.host.firewall import CANARY
from casemate.local import session
from casemate.local.client import Api
from casemate.policy.compiled import Tenant
from casemate.policy.images import SHIPPED
from casemate.recorder.alerts import BURST
from casemate.runtime import ipc
from casemate.runtime.config import HostConfig
from casemate.runtime.release import LiveRelease, Release, drill_file

SECONDS = 1800
# What the guests are told. A call reports 1,000 tokens of output, which cost a cent.
PLAN: dict[str, Any] = {
    **{"domain": DOMAIN, "port": CANARY[1], "model": DRILL, "listen": 4000, "burst": BURST},
    **{"upload": 64 << 10, "download": 384 << 10, "bandwidth": 64 << 10, "timed": 256 << 10},
    **{"requests": 60, "connections": 6, "calls": 3, "polls": 30},
}


def _policy(tenant: Tenant, api_port: int, roots: str) -> dict[str, Any]:
    # A shape that the host has booted already.
    profiles = sorted(tenant.profiles.values(), key=lambda profile: not profile.workspaces)
    like = next((p for p in profiles if p.image in SHIPPED), None)
    if like is None:
        raise CasemateError("a drill needs a profile that uses a shipped image")
    api, llm, own, private, denied, live, mcp = (
        f"{name}.{DOMAIN}" for name in ("api", "llm", "own", "private", "denied", "live", "mcp")
    )
    canary = {"port": CANARY[1], "networks": CANARY[0]}
    limits = {
        **{name: f"{PLAN[name]}B" for name in ("upload", "download")},
        **{name: PLAN[name] for name in ("requests", "connections")},
        "bandwidth": f"{PLAN['bandwidth']}B/s",
        "spend": f"{PLAN['calls'] / 100} USD",
    }
    egress = [
        {"host": api, "methods": ["GET", "POST"], "paths": "/ok/**", "credential": DRILL, **canary},
        {"host": llm, "credential": f"{DRILL}-llm", **canary},
        {"host": private, "port": CANARY[1]},
        {"host": own, "protocol": "http", "port": api_port, "networks": "127.0.0.1"},
        {"host": mcp, "paths": "/ok/*", "mcp": {"tools": {"listed": "unpinned"}}, **canary},
        # `check` would refuse this rule, and the broker must too.
        {"host": live, **canary},
    ]
    shape = like.model_dump(mode="json", include={"image", "kernel", "vcpus", "memory", "disk"})
    shape["workspaces"] = [DRILL] if profiles[0].workspaces else []
    prices = {DRILL: {"input": "0 USD", "output": "10 USD"}}
    return {
        **tenant.model_dump(mode="json", include={"version", "name", "guardrails"}),
        "credentials": {
            DRILL: {"host": api, "env": "DRILL_KEY"},
            f"{DRILL}-llm": {"preset": "anthropic", "host": llm, "prices": prices},
        },
        "workspaces": {name: {"size": "128MiB"} for name in shape["workspaces"]},
        "profiles": {DRILL: {**shape, "lifetime": "30m", "limits": limits, "egress": egress}},
        "production": {"hosts": live},
        "upstream": {
            "addresses": {
                own: "127.0.0.1",
                **dict.fromkeys((api, llm, private, denied, live, mcp), CANARY[0]),
            },
            "ca": roots,
        },
    }


class Stage:
    def __init__(self, layout: HostLayout, config: HostConfig, stack: contextlib.ExitStack) -> None:
        self.layout, self.config, self.stack = layout, config, stack
        self.upstream = stack.enter_context(Upstream())
        self.start = end_of(layout.log)
        # What the guests send, to be recognised by.
        self.token = secrets.token_hex(16)
        self.secrets: list[str] = []
        self._key = apikeys.generate()
        self.api = Api(config.api_port, self._key, timeout=600)
        tenant = LiveRelease(layout.release, overlays=False).get().tenant
        self.policy = _policy(tenant, config.api_port, self.upstream.authority.certificate_pem)
        self._sealing = stack.enter_context(self._sealing_key())
        stack.callback(drill_file(layout.release).unlink, missing_ok=True)
        self.rotate()
        self.intruder, self.neighbour, self.third = (
            stack.enter_context(session.sandbox(self.api, DRILL, SECONDS)) for _ in range(3)
        )

    @contextlib.contextmanager
    def _sealing_key(self) -> Iterator[PublicKey]:
        """A local host that has never had a secret is lent a key."""
        path, lent = self.layout.sealing_key, dump_key(PrivateKey.generate())
        with contextlib.suppress(FileExistsError):
            write_atomic(path, lent, 0o600, replace=False, owner=self.config.users["broker"])
        key = read_private_key(path)
        try:
            yield key.public_key
        finally:
            if dump_key(key) == lent and dump_key(read_private_key(path)) == lent:
                path.unlink()

    def rotate(self) -> None:
        """Publish `policy`, with a new secret."""
        self.secrets.append(secret := f"drill-{secrets.token_hex(20)}")
        tenant = Tenant.model_validate(self.policy)
        sealed = {
            name: seal(self._sealing, tenant.name, name, secret.encode())
            for name in tenant.credentials
        }
        if len(self.secrets) == 1:
            self._ends = datetime.now(UTC) + timedelta(seconds=SECONDS)
        digest = apikeys.digest(self._key)
        key = apikeys.ApiKey(name=DRILL, sha256=digest, profiles=(DRILL,), expires=self._ends)
        release = Release(tenant=tenant, secrets=sealed, api_keys={digest: key})
        write_atomic(drill_file(self.layout.release), release.model_dump_json().encode())

    def tries(self, sandbox: session.Session, *steps: str, **plan: Any) -> list[Any]:
        """What each of these functions of `intruder` returns there, as root."""
        source = (files("casemate.drill") / "intruder.py").read_text()
        plan |= {**PLAN, "token": self.token, "api_port": self.config.api_port}
        output = {"stdout": b"", "stderr": b""}

        def keep(stream: str, data: bytes) -> None:
            output[stream] = (output[stream] + data)[-(1 << 20) :]

        sandbox.run(["sudo", "-E", "python3", "-IS", "-c", source, json.dumps(plan), *steps], keep)
        try:
            return list(json.loads(output["stdout"]))
        except ValueError:
            said = output["stderr"].decode(errors="replace").strip()[-200:]
            raise CasemateError(f"the guest did not finish: {said}") from None

    def call(self, service: Service, method: str, **body: Any) -> dict[str, Any]:
        return asyncio.run(ipc.call_once(self.layout.socket(service), method, body, 900))


def within(seconds: float, condition: Any) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value
