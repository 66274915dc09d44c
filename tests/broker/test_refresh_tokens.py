"""The refresh token grant, against an issuer that rotates tokens and detects their reuse."""

import asyncio
import base64
import contextlib
import json
import os
import threading
import time
from urllib.parse import parse_qs

import pytest

from casemate.broker.service import Broker
from casemate.broker.store import Store, Unsaved
from casemate.broker.vault import Vault
from casemate.policy.load import PolicyError
from tests.rigs.broker import PATIENCE, eventually
from tests.rigs.upstream import reply

FIRST_TOKEN = "refresh-token-number-0"
CLIENT_SECRET = "canary client+secret"
RESOURCE = "https://api.test/mcp"
OAUTH2 = {"token_url": "https://other.test/token", "client_id": "me", "resource": RESOURCE}


class RotatingIssuer:
    def __init__(self):
        self.count, self.is_revoked, self.requests = 0, False, []
        self.may_reply = threading.Event()
        self.may_reply.set()

    def __call__(self, seen, peer):
        self.requests.append(seen)
        form = parse_qs(seen.body.decode())
        self.is_revoked |= form["refresh_token"] != [f"refresh-token-number-{self.count}"]
        is_valid = (form["grant_type"], form["resource"]) == (["refresh_token"], [RESOURCE])
        if self.is_revoked or not is_valid:
            return peer.sendall(reply(b'{"error": "invalid_grant"}', "400 Bad Request"))
        self.count += 1
        tokens = {
            f"{kind}_token": f"{kind}-token-number-{self.count}" for kind in ("access", "refresh")
        }
        self.may_reply.wait(PATIENCE)
        return peer.sendall(reply(json.dumps(tokens | {"expires_in": 600}).encode()))


@pytest.fixture
def issuer(api):
    api.routes["/token"] = RotatingIssuer()
    return api.routes["/token"]


@pytest.fixture
def advance_clock(monkeypatch):
    def advance(seconds):
        get_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_time() + seconds)

    return advance


def publish_grant(host, secret=FIRST_TOKEN, settings=None, **more):
    oauth2 = OAUTH2 | {"grant": "refresh_token"} | (settings or {})
    return host.publish(
        {"host": "api.test", "credential": "key"},
        credentials={"key": {"host": "api.test", "oauth2": oauth2}},
        secrets={"key": secret},
        **more,
    )


def fetch_token_number(guest, api):
    response = guest.fetch()
    assert response.status == 200, response.data
    return int(api.requests[-1].header("authorization").removeprefix("Bearer access-token-number-"))


def restart_broker(host):
    host.stop("broker")
    host.start("broker")
    return host.guest()


def test_rotation_survives_restarts_and_a_resealed_secret(host, guest, api, issuer, advance_clock):
    publish_grant(host)
    assert fetch_token_number(guest, api) == 1
    guest = restart_broker(host)
    assert fetch_token_number(guest, api) == 1
    advance_clock(500)
    publish_grant(host)
    assert fetch_token_number(guest, api) == 2
    publish_grant(host, settings={"scopes": "read"})
    assert fetch_token_number(guest, api) == 3
    assert issuer.requests[0].header("authorization") is None
    assert b"client_id=me" in issuer.requests[0].body
    assert len(host.records(mints="key", grant="refresh_token", resource=[RESOURCE])) == 3
    for path in host.layout.state("broker").iterdir():
        assert b"token-number" not in path.read_bytes()


def test_a_new_refresh_token_replaces_a_revoked_grant(host, guest, api, issuer):
    publish_grant(host, "revoked-refresh-token")
    assert b"invalid_grant); an operator must rotate" in guest.fetch().data
    issuer.is_revoked = False
    publish_grant(host)
    assert fetch_token_number(guest, api) == 1


def test_every_part_of_a_grant_is_masked(host, guest, api, issuer, advance_clock):
    publish_grant(host, json.dumps({"refresh_token": FIRST_TOKEN, "client_secret": CLIENT_SECRET}))
    guest.fetch()
    basic = base64.b64decode(issuer.requests[0].header("authorization").removeprefix("Basic "))
    assert basic == b"me:canary+client%2Bsecret"
    advance_clock(90 * 86400)
    host.stop("broker")
    host.start("broker")
    scrubber = host.broker._vault.scrubber("api.test")
    for secret in (FIRST_TOKEN, "refresh-token-number-1", CLIENT_SECRET):
        assert scrubber.clean(secret.encode()) == b"*" * len(secret)


def test_a_rotation_is_stored_after_its_sandbox_has_ended(host, guest, api, issuer):
    publish_grant(host)
    issuer.may_reply.clear()
    guest.http().request("GET", "/")
    eventually(lambda: issuer.count)
    host.call("detach", {"id": guest.id})
    issuer.may_reply.set()
    assert fetch_token_number(host.guest("sandbox2"), api) == 1


def test_a_rotation_survives_a_full_disk(host, guest, api, issuer, advance_clock, monkeypatch):
    publish_grant(host)
    save_grant = Store.save_grant

    def fail_after_rotation(store, grant):
        if issuer.count:
            raise Unsaved("the disk is full")
        save_grant(store, grant)

    monkeypatch.setattr(Store, "save_grant", fail_after_rotation)
    assert b"the disk is full" in guest.fetch().data
    monkeypatch.setattr(Store, "save_grant", save_grant)
    advance_clock(5)
    assert fetch_token_number(guest, api) == 2


def test_processes_share_one_refresh(host, api, issuer):
    """A second `Broker` has its own database connection and file locks, as a process does."""
    publish_grant(host)
    host.guest()

    async def get_tokens():
        second = Broker(host.layout, host.config, host.network)
        sandbox = host.broker._sandboxes["sandbox1"]
        with contextlib.closing(second._shared.store):
            return await asyncio.gather(
                *(
                    shared.tokens.get("key", shared.rulebook(), sandbox.upstreams, sandbox.ledger)
                    for shared in (host.broker._shared, second._shared)
                )
            )

    assert host._run(get_tokens()) == [b"access-token-number-1"] * 2
    assert len(issuer.requests) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_another_process_masks_a_token_at_once(host, tmp_path):
    def open_vault():
        return Vault(Store(tmp_path / "shared.db"), host.layout.sealing_key, "acme")

    # No other thread may hold a lock of SQLite at the fork.
    host.stop("broker")
    vault = open_vault()
    vault.adopt(publish_grant(host))
    scrubber = vault.scrubber("api.test")
    if (pid := os.fork()) == 0:
        try:
            open_vault().remember("key", ["api.test"], b"minted-token", time.time() + 60)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert scrubber.clean(b"minted-token") == b"*" * 12


def test_client_credentials_name_each_resource_as_written(host, guest, api):
    resources = ["https://API.test", "urn:example:b"]
    publish_grant(host, settings={"grant": "client_credentials", "resource": resources})
    api.routes["/token"] = lambda _, peer: peer.sendall(reply(b'{"access_token": "minted-token"}'))
    assert guest.fetch().status == 200
    form = parse_qs(api.requests[0].body.decode())
    assert form == {"grant_type": ["client_credentials"], "resource": resources}


def test_check_refuses_a_fragment_and_a_rotating_token_on_several_hosts(host):
    with pytest.raises(PolicyError, match="no fragment"):
        publish_grant(host, settings={"resource": "https://api.test/#a"})
    servers = [{"address": "10.0.0.1"}, {"address": "10.0.0.2"}]
    with pytest.raises(PolicyError, match="reusable_refresh_token"):
        publish_grant(host, servers=servers)
