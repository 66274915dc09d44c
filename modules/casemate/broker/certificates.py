"""The interception CA, and the certificates that it shows to guests."""

import ssl
import time
from collections import OrderedDict
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.broker.pace import Bucket
from casemate.crypto.x509 import Authority

_CACHED = 2048
_RENEW_AFTER = 86400

# A host name, and the protocols that ALPN may select.
_CacheKey = tuple[str, tuple[str, ...]]


class GuestTls(ssl.SSLObject):
    # The name in the client's hello, if it gave one.
    asked_for: str | None = None


class HelloReader:
    """Has OpenSSL read a client's hello as far as the server's name. Nothing is answered."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self.done = False
        self.name: str | None = None
        self._incoming = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, ssl.MemoryBIO(), server_side=True)

    def feed(self, data: bytes) -> None:
        self._incoming.write(data)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            assert isinstance(self._tls, GuestTls)
            self.done, self.name = True, self._tls.asked_for


class Certificates:
    def __init__(self, path: Path, tenant: str) -> None:
        if not path.exists():
            made = Authority.create(f"Casemate sandboxes of {tenant}")
            write_atomic(path, made.private_pem, 0o600, replace=False)
        try:
            self.authority = Authority.load(path.read_bytes())
        except ValueError:
            raise CasemateError(
                f"{path} is damaged; restore it, or delete it and start the sandboxes again"
            ) from None
        self._contexts: OrderedDict[_CacheKey, tuple[ssl.SSLContext, float]] = OrderedDict()
        self._eavesdropper = self.authority.server_context("passthrough.invalid")
        self._eavesdropper.sslobject_class = GuestTls
        self._eavesdropper.sni_callback = _note_name_and_stop

    def hello_reader(self) -> HelloReader:
        return HelloReader(self._eavesdropper)

    async def context(
        self, name: str, allowance: Bucket, protocols: tuple[str, ...] = ("h2", "http/1.1")
    ) -> ssl.SSLContext:
        """A new certificate is charged to the sandbox's `allowance`."""
        key = name, protocols
        if not self._has(key):
            await allowance.wait()
        if not self._has(key):
            context = self.authority.server_context(name)
            context.sslobject_class = GuestTls
            context.sni_callback = _note_name
            context.options |= ssl.OP_NO_RENEGOTIATION
            context.num_tickets = 0
            context.set_alpn_protocols(protocols)
            self._contexts[key] = context, time.time()
        self._contexts.move_to_end(key)
        if len(self._contexts) > _CACHED:
            self._contexts.popitem(last=False)
        return self._contexts[key][0]

    def _has(self, key: _CacheKey) -> bool:
        return key in self._contexts and time.time() - self._contexts[key][1] < _RENEW_AFTER


def _note_name(tls: object, name: str | None, _: object) -> None:
    assert isinstance(tls, GuestTls)
    tls.asked_for = name


def _note_name_and_stop(tls: object, name: str | None, context: object) -> int:
    _note_name(tls, name, context)
    return ssl.ALERT_DESCRIPTION_ACCESS_DENIED
