"""Certificates in the one form that a JDK reads: PKCS #12 (RFC 7292), with no password."""

import binascii
import contextlib
import re
from collections.abc import Iterator

_INTEGER, _OCTETS, _IDENTIFIER, _SEQUENCE, _SET, _EXPLICIT = 0x02, 0x04, 0x06, 0x30, 0x31, 0xA0
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)")


def _der(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    size = len(content).to_bytes((len(content).bit_length() + 7) // 8 or 1)
    return bytes([tag] if len(content) < 0x80 else [tag, 0x80 | len(size)]) + size + content


def _identifier(encoded: str) -> bytes:
    return _der(_IDENTIFIER, bytes.fromhex(encoded))


_DATA = _identifier("2a864886f70d010701")  # 1.2.840.113549.1.7.1
_CERTIFICATE_BAG = _identifier("2a864886f70d010c0a0103")  # 1.2.840.113549.1.12.10.1.3
_X509 = _identifier("2a864886f70d01091601")  # 1.2.840.113549.1.9.22.1
_TRUSTED_FOR = _identifier("6086480186f966adca7b0101")  # 2.16.840.1.113894.746875.1.1
_ANY_USE = _identifier("551d2500")  # 2.5.29.37.0
# A JDK passes over a certificate that lacks this attribute.
_TRUSTED = _der(_SET, _der(_SEQUENCE, _TRUSTED_FOR, _der(_SET, _ANY_USE)))


def _typed(kind: bytes, content: bytes) -> bytes:
    return _der(_SEQUENCE, kind, _der(_EXPLICIT, _der(_OCTETS, content)))


def parse_certificates(pem: bytes) -> Iterator[bytes]:
    """Yield the DER of each certificate of a bundle."""
    for text in _PEM.findall(pem):
        with contextlib.suppress(binascii.Error):
            yield binascii.a2b_base64(text)


def entries(pem: bytes) -> bytes:
    """One for each certificate of a bundle."""
    certificates = (_der(_EXPLICIT, _typed(_X509, der)) for der in parse_certificates(pem))
    return b"".join(_der(_SEQUENCE, _CERTIFICATE_BAG, each, _TRUSTED) for each in certificates)


def store(*bags: bytes) -> bytes:
    safe = _der(_SEQUENCE, _typed(_DATA, _der(_SEQUENCE, *bags)))
    return _der(_SEQUENCE, _der(_INTEGER, b"\3"), _typed(_DATA, safe))
