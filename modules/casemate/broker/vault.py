"""Opens secrets, and remembers every one that an upstream may have seen and could repeat."""

import contextlib
import mmap
import os
import time
from collections.abc import Iterable
from pathlib import Path

from nacl.public import PrivateKey

from casemate.base.errors import CasemateError
from casemate.broker.messages import Refusal
from casemate.broker.oauth2 import parse_refresh_secret
from casemate.broker.scrub import Scrubber
from casemate.broker.store import Sent, Store
from casemate.crypto.keyfiles import AWS_KEY
from casemate.crypto.sealing import read_private_key, seal, unseal
from casemate.crypto.secrets import check_value
from casemate.policy.hosts import covering
from casemate.runtime.release import Release

# How long a secret is searched for after it has left the policy. It may well still be valid.
RETIRED_TIME = 30 * 86400
_RENOTE_TIME = 3600
# Memory that the broker's processes share, since they fork after this import. A process changes it
# after it stores a secret and before it sends one, so the others reload before their next search.
_SHARED_VERSION = mmap.mmap(-1, 8)


class Vault:
    def __init__(self, store: Store, key_path: Path, tenant: str) -> None:
        self._store = store
        self._key_path = key_path
        self._tenant = tenant
        self._current: list[Sent] = []
        self._noted = 0.0
        self._version = b""
        # Until when each is searched for. The store shares them with the other workers.
        self._sent: dict[Sent, float] = {}
        self._values: dict[tuple[str, str], bytes] = {}
        self._patterns: set[str] = set()
        self._scrubbers: dict[frozenset[str], Scrubber] = {}
        self._applied: list[Sent] = []
        self._aws_names: set[str] = set()

    def _key(self) -> PrivateKey:
        try:
            return read_private_key(self._key_path)
        except OSError:
            raise CasemateError("this host has no sealing key") from None

    def _value(self, name: str, sealed: str) -> bytes:
        if (name, sealed) not in self._values:
            value = unseal(self._key(), self._tenant, name, sealed)
            # Anyone with the public key can seal a value, not only `secret set`.
            check_value(value)
            self._values[name, sealed] = value
        return self._values[name, sealed]

    def open(self, name: str, sealed: str) -> bytes:
        """A secret of the present release. Replies are searched for it from now on."""
        value = self._value(name, sealed)
        self.refresh()
        return value

    def adopt(self, release: Release) -> None:
        self._current = []
        for name, credential in release.tenant.credentials.items():
            # A private key only signs, and goes nowhere.
            if name in release.secrets and credential.kind not in ("gcp", "github_app"):
                hosts = [credential.issuer.host] if credential.issuer else []
                self._current.append(
                    Sent(name, release.secrets[name], " ".join([*credential.hosts, *hosts]))
                )
            elif name in release.secrets:
                self._current.append(Sent(name, "", " ".join(credential.hosts)))
        self._aws_names = {name for name, each in release.tenant.credentials.items() if each.aws}
        self._noted = 0
        self.refresh()
        self._update_scrubbers()

    def remember(self, name: str, hosts: Iterable[str], token: bytes, until: float) -> None:
        self._note(Sent(name, self.seal_token(name, token), " ".join(hosts)), until)
        self.refresh()

    def seal_token(self, name: str, token: bytes) -> str:
        return seal(self._key().public_key, self._tenant, name, token)

    def _note(self, sent: Sent, until: float) -> None:
        """Raises `Refusal` if the other processes cannot be told."""
        self._sent[sent] = until
        self._store.note_sent(sent, until)
        _SHARED_VERSION[:] = os.urandom(len(_SHARED_VERSION))

    def _sync(self) -> None:
        if _SHARED_VERSION[:] != self._version:
            self.refresh()

    def refresh(self) -> None:
        now = time.time()
        if now - self._noted > _RENOTE_TIME:
            self._noted = now
            for sent in self._current:
                # On a full disk, the other processes find it in the release.
                with contextlib.suppress(Refusal):
                    self._note(sent, now + RETIRED_TIME + _RENOTE_TIME)
        self._version = _SHARED_VERSION[:]
        current_names = {sent.name for sent in self._current}
        for grant in self._store.list_grants():
            # A refresh token stays valid however long it is unused.
            if grant.name in current_names or grant.expires_at + RETIRED_TIME > now:
                self._sent[Sent(grant.name, grant.refresh_token, grant.hosts)] = now + _RENOTE_TIME
        known = self._store.sent() | self._sent
        self._sent = {sent: until for sent, until in known.items() if until > now}
        self._patterns = {pattern for sent in self._sent for pattern in sent.hosts.split()}
        for sent in self._sent:
            # What cannot be opened has not been sent.
            with contextlib.suppress(CasemateError):
                if sent.sealed:
                    self._value(sent.name, sent.sealed)
        opened = [sent for sent in self._sent if sent[:2] in self._values]
        if opened != self._applied:
            self._applied = opened
            self._values = {sent[:2]: self._values[sent[:2]] for sent in opened}
            self._update_scrubbers()

    def _update_scrubbers(self) -> None:
        for patterns, scrubber in self._scrubbers.items():
            self._load_secrets(scrubber, patterns)

    def _load_secrets(self, scrubber: Scrubber, patterns: frozenset[str]) -> None:
        secrets, has_sent_secret = set(), False
        for sent in self._applied:
            if not patterns.isdisjoint(sent.hosts.split()):
                secrets.add(value := self._values[sent[:2]])
                secrets.update(filter(None, parse_refresh_secret(value) or ()))
                if parts := AWS_KEY.fullmatch(value):
                    secrets.update(filter(None, parts.groups()[1:]))
                # SigV4 never sends the secret key, and a session token is useless without it.
                has_sent_secret |= not (sent.name in self._aws_names and parts)
        scrubber.search_for(secrets, has_sent_secret=has_sent_secret or not secrets)

    def scrubber(self, host: str) -> Scrubber | None:
        """For any host that a secret is or was bound to. It stays up to date."""
        patterns = frozenset(self._patterns.intersection(covering(host)))
        if patterns and patterns not in self._scrubbers:
            self._scrubbers[patterns] = Scrubber((), self._sync)
            self._load_secrets(self._scrubbers[patterns], patterns)
        return self._scrubbers.get(patterns)
