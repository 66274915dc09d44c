"""Short-lived tokens, minted from a credential's secret and shared until they near their end."""

import asyncio
import contextlib
import fcntl
import hashlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import orjson

from casemate.base.errors import CasemateError
from casemate.broker import caps
from casemate.broker.ledger import Ledger
from casemate.broker.messages import Fields, Refusal
from casemate.broker.oauth2 import build_token_request, parse_refresh_secret
from casemate.broker.rulebook import Rulebook, Site
from casemate.broker.store import Grant, Store
from casemate.broker.upstreams import Upstreams
from casemate.crypto.keyfiles import signing_key
from casemate.crypto.secrets import check_value
from casemate.policy.compiled import Credential
from casemate.policy.egress import endpoint

_GCP_LIFETIME = 900
# For an issuer that does not say.
_ASSUMED_LIFETIME = 300
# A token is replaced when this much of its life has passed.
_RENEW_AT = 0.75
_RETRY_TIME = 2.0
_LOCK_POLL_SECONDS = 0.02
# A token may outlast what its issuer said, so it is masked for this much longer.
_MASK_SECONDS = 3600
_REPLY_BYTES = 64 << 10
_JSON = (b"Content-Type", b"application/json")


class _Token(NamedTuple):
    value: bytes
    expires_at: float
    renew_at: float


@dataclass
class _Slot:
    # The sealed secret and the settings that the token came from.
    source: tuple[str, Credential]
    token: bytes = field(default=b"", repr=False)
    ends: float = 0
    # When to ask the issuer again, and why it last failed.
    due: float = 0
    fault: str = "the issuer's token had expired"
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Tokens:
    def __init__(self, store: Store, lock_directory: Path) -> None:
        self._store = store
        self._lock_directory = lock_directory
        self._slots: dict[str, _Slot] = {}
        self._refreshes: set[asyncio.Task[_Token]] = set()
        # By name and origin: a grant that the issuer rotated and that the disk did not accept.
        self._unsaved: dict[tuple[str, str], Grant] = {}

    async def get(
        self, name: str, rulebook: Rulebook, upstreams: Upstreams, ledger: Ledger
    ) -> bytes:
        source = rulebook.release.secrets[name], rulebook.tenant.credentials[name]
        slot = self._slots.get(name)
        if slot is None or slot.source != source:
            slot = self._slots[name] = _Slot(source)
        # While one request renews it, others go on with the token that there is.
        if not (slot.lock.locked() and time.time() < slot.ends):
            async with slot.lock:
                if time.time() >= slot.due:
                    try:
                        issuer = _Issuer(name, rulebook, upstreams, ledger)
                        slot.token, slot.ends, slot.due = await self._mint_token(issuer)
                    except (Refusal, CasemateError) as error:
                        slot.fault, slot.due = str(error), time.time() + _RETRY_TIME
        if time.time() >= slot.ends:
            raise Refusal(502, f"no token can be had for {name}: {slot.fault}")
        return slot.token

    async def wait_for_refreshes(self, timeout: float) -> None:
        if self._refreshes:
            await asyncio.wait(self._refreshes, timeout=timeout)

    async def _mint_token(self, issuer: "_Issuer") -> _Token:
        credential = issuer.credential
        if not (credential.oauth2 and credential.oauth2.grant == "refresh_token"):
            request = _application(credential, issuer.rulebook.secret(issuer.name))
            return issuer.accept_token(await issuer.post_request(*request))
        # If the guest's request is cancelled, the rotated refresh token must still be stored.
        task = asyncio.create_task(self._refresh_grant(issuer))
        self._refreshes.add(task)
        task.add_done_callback(self._forget_refresh)
        return await asyncio.shield(task)

    def _forget_refresh(self, task: asyncio.Task[_Token]) -> None:
        self._refreshes.discard(task)
        # Its caller may be gone. The next request repeats the failure and reports it.
        if not task.cancelled():
            task.exception()

    async def _refresh_grant(self, issuer: "_Issuer") -> _Token:
        name, client, vault = issuer.name, issuer.credential.oauth2, issuer.rulebook.vault
        assert client
        if not (secret := parse_refresh_secret(issuer.rulebook.secret(name))):
            raise Refusal(502, "its secret is JSON with no `refresh_token` string")
        key = name, hashlib.sha256(secret.refresh_token).hexdigest()
        hosts, settings = [*issuer.credential.hosts, issuer.site.host], client.model_dump_json()
        # An issuer may revoke the grant if two processes send the same refresh token.
        async with _lock_file(self._lock_directory / f"grant-{name}.lock"):
            stored = (each for each in self._store.list_grants() if each[:2] == key)
            grant = self._unsaved.get(key) or next(stored, None)
            grant = grant or Grant(*key, "", vault.seal_token(name, secret.refresh_token))
            # This fails on a full disk, before the refresh token is spent.
            self._save_grant(grant := grant._replace(hosts=" ".join(hosts)))
            if grant.settings == settings and time.time() < grant.renew_at:
                return _Token(vault.open(name, grant.access_token), *grant[-2:])
            refresh_token = vault.open(name, grant.refresh_token)
            reply = await issuer.post_request(
                *build_token_request(client, secret.client_secret, refresh_token)
            )
            if isinstance(rotated := reply.get("refresh_token"), str) and rotated:
                grant = grant._replace(refresh_token=vault.seal_token(name, rotated.encode()))
                self._unsaved[key] = grant
                self._save_grant(grant)
                vault.remember(name, hosts, rotated.encode(), time.time() + _MASK_SECONDS)
            token = issuer.accept_token(reply)
            access_token = vault.seal_token(name, token.value)
            self._save_grant(Grant(*grant[:4], access_token, settings, *token[1:]))
            return token

    def _save_grant(self, grant: Grant) -> None:
        self._store.save_grant(grant)
        self._unsaved.pop(grant[:2], None)


@contextlib.asynccontextmanager
async def _lock_file(path: Path) -> AsyncIterator[None]:
    """Excludes the broker's other processes. The holder's own timeouts bound the wait."""
    with path.open("a") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        yield


def _application(credential: Credential, secret: bytes) -> tuple[Fields, bytes]:
    """The fields and body that ask for a token."""
    if credential.oauth2:
        return build_token_request(credential.oauth2, secret)
    key, now = signing_key(secret), int(time.time())
    # The issuer's clock may be behind. GitHub takes ten minutes at most.
    claims: dict[str, object] = {"iat": now - 60, "exp": now + 480}
    body: dict[str, object] = {}
    if app := credential.github_app:
        claims["iss"] = app.id
        if not any("*" in name for name in credential.repositories):
            body["repositories"] = [name.partition("/")[2] for name in credential.repositories]
        if app.permissions:
            body["permissions"] = app.permissions
    elif credential.gcp and credential.issuer:
        claims |= {"iss": key.account, "sub": key.account}
        claims["aud"] = f"https://{credential.issuer.host}/"
        body = {"scope": credential.gcp.scopes, "lifetime": f"{_GCP_LIFETIME}s"}
    return [_JSON, (b"Authorization", b"Bearer " + key.jwt(claims))], orjson.dumps(body)


def _read_grant(reply: dict[str, object]) -> tuple[bytes, float]:
    match reply:
        case {"access_token": str(token)}:
            ends = time.time() + float(str(reply.get("expires_in") or _ASSUMED_LIFETIME))
        case {"accessToken": str(token), "expireTime": str(moment)} | {
            "token": str(token),
            "expires_at": str(moment),
        }:
            ends = datetime.fromisoformat(moment).timestamp()
        case _:
            raise ValueError
    check_value(token.encode())
    return token.encode(), ends


class _Issuer:
    """The token endpoint of the credential `name`, as one sandbox reaches it."""

    def __init__(self, name: str, rulebook: Rulebook, upstreams: Upstreams, ledger: Ledger) -> None:
        self.name = name
        self.rulebook = rulebook
        self.credential = rulebook.tenant.credentials[name]
        assert self.credential.issuer
        host, port, self._target = self.credential.issuer
        self.site = Site("https", host, port)
        self._upstreams = upstreams
        self._ledger = ledger
        # The issuer's words are left out, since they might repeat the secret.
        self._unusable = f"{host} gave no usable answer"

    async def post_request(self, fields: Fields, body: bytes) -> dict[str, object]:
        site, target = self.site, self._target
        facts = {**site._asdict(), "method": "POST", "target": target}
        grounds: dict[str, object] = {"verdict": "allow", "mints": self.name}
        if client := self.credential.oauth2:
            grounds |= {"grant": client.grant, "resource": list(client.resource)}
        # Other sandboxes may wait for this token, so this one's rate of records is not applied.
        await self._ledger.allow("net.request", facts, grounds, paced=False)
        route = self.rulebook.route(site, self.credential.issuer_networks)
        call, _ = await self._upstreams.dial(route, False)
        authority = endpoint(*site).partition("//")[2].encode()
        ours = [(b"Host", authority), (b"User-Agent", b"casemate"), (b"Accept", _JSON[1])]
        try:
            async with asyncio.timeout(caps.DIAL_TIME):
                call.begin("POST", target, [*ours, *fields], len(body))
                await call.send(body, [])
                status, reply = (await call.response()).status, b""
                while call.body.trailers is None and len(reply) < _REPLY_BYTES:
                    reply += await call.body.read()
            if status not in (200, 201):
                is_revoked = b'"invalid_grant"' in reply
                remedy = " (invalid_grant); an operator must rotate its secret" * is_revoked
                raise Refusal(502, f"{site.host} answered {status}{remedy}")
            return {**orjson.loads(reply)}
        except (OSError, ValueError, TypeError):
            raise Refusal(502, self._unusable) from None
        finally:
            call.close()

    def accept_token(self, reply: dict[str, object]) -> _Token:
        """Read the access token, and have every process mask it before it is used."""
        try:
            token, ends = _read_grant(reply)
        except (ValueError, CasemateError):
            raise Refusal(502, self._unusable) from None
        self.rulebook.vault.remember(self.name, self.credential.hosts, token, ends + _MASK_SECONDS)
        now = time.time()
        return _Token(token, ends, now + max((ends - now) * _RENEW_AT, _RETRY_TIME))
