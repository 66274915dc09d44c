"""Adds a trusted CA to the per-user NSS databases, which Chromium reads in place of the bundle."""

import contextlib
import hashlib
import os
import pwd
from collections.abc import Iterator
from pathlib import Path

from casemate.guest.sqlite_file import build_database

# Relative to a home directory. Since version 146, Chromium uses the second if the first is absent.
LEGACY_DIRECTORY, XDG_DIRECTORY = ".pki/nssdb", ".local/share/pki/nssdb"
_DATABASE_NAME, _PREFIX = "cert9.db", "casemate-"
# A pkcs11.txt entry that opens a second database beside one that the image supplies.
_MODULE = """
library=libsoftokn3.so
name=Casemate
parameters=configdir='sql:{directory}' certPrefix='{prefix}' flags=readOnly,noKeyDB,noModDB

"""

# PKCS #11 attribute types. The column of each is named "a" and the type in hexadecimal.
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE = 0x0, 0x1, 0x2, 0x3, 0x11
_CERTIFICATE_TYPE, _ISSUER, _SERIAL_NUMBER, _SUBJECT, _ID = 0x80, 0x81, 0x82, 0x101, 0x102
_MODIFIABLE, _STEP_UP_APPROVED, _SHA1_HASH = 0x170, 0xCE536360, 0xCE5363B4
_SERVER_AUTH, _CLIENT_AUTH, _CODE_SIGNING, _EMAIL_PROTECTION = range(0xCE536358, 0xCE53635C)
# Older versions of NSS add no missing column, so the table has one for all that they store.
_ATTRIBUTE_RANGES = (
    *((0x0, 0x4), (0x10, 0x12), (0x80, 0x8C), (0x90, 0x90), (0x100, 0x10C), (0x110, 0x111)),
    *((0x120, 0x129), (0x130, 0x134), (0x160, 0x166), (0x170, 0x172), (0x180, 0x181)),
    *((0x200, 0x202), (0x210, 0x210), (0x300, 0x302), (0x400, 0x406), (0x480, 0x482)),
    *((0x500, 0x503), (0x40000211, 0x40000213), (0x80000001, 0x80000001)),
    *((0xCE534351, 0xCE534358), (0xCE534364, 0xCE534369), (0xCE534373, 0xCE534374)),
    *((0xCE536351, 0xCE536360), (0xCE5363B4, 0xCE5363B5), (0xD5A0DB00, 0xD5A0DB00)),
)
# These columns come first. A row omits the others, which SQLite reads as NULL.
_USED_ATTRIBUTES = (
    *(_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _CERTIFICATE_TYPE, _ISSUER, _SERIAL_NUMBER),
    *(_SUBJECT, _ID, _MODIFIABLE, _STEP_UP_APPROVED, _SHA1_HASH),
    *(_SERVER_AUTH, _CLIENT_AUTH, _CODE_SIGNING, _EMAIL_PROTECTION),
)
_ALL_ATTRIBUTES = [each for first, last in _ATTRIBUTE_RANGES for each in range(first, last + 1)]
_COLUMNS = ["id", *(f"a{each:x}" for each in dict.fromkeys((*_USED_ATTRIBUTES, *_ALL_ATTRIBUTES)))]
_CERTIFICATE_CLASS, _TRUST_CLASS = (1).to_bytes(4), (0xCE534353).to_bytes(4)
_TRUSTED_DELEGATOR, _MUST_VERIFY = (0xCE534352).to_bytes(4), (0xCE534353).to_bytes(4)


def _split_der(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each DER element of `data` whole, and its content."""
    while data:
        start, size = 2, int.from_bytes(data[1:2])
        if size & 0x80:
            start += size & 0x7F
            size = int.from_bytes(data[2:start])
        if start + size > len(data):
            raise ValueError("the certificate has a truncated DER element")
        yield data[: start + size], data[start : start + size]
        data = data[start + size :]


def build_certificate_database(certificate: bytes) -> bytes:
    """Return a cert9.db that trusts the X.509 v3 `certificate`, in DER, to issue for servers."""
    ((_, content),) = _split_der(certificate)
    (_, signed_content), _, _ = _split_der(content)
    _, serial_number, _, issuer, _, subject, *_ = (each for each, _ in _split_der(signed_content))
    digest = hashlib.sha1(certificate, usedforsecurity=False).digest()
    common = {_TOKEN: b"\1", _PRIVATE: b"\0", _MODIFIABLE: b"\1", _LABEL: b"Casemate"}
    common |= {_ISSUER: issuer, _SERIAL_NUMBER: serial_number}
    stored = {_CLASS: _CERTIFICATE_CLASS, _CERTIFICATE_TYPE: bytes(4), _VALUE: certificate}
    stored |= {_SUBJECT: subject, _ID: digest}
    trust = {_CLASS: _TRUST_CLASS, _SHA1_HASH: digest, _SERVER_AUTH: _TRUSTED_DELEGATOR}
    trust |= dict.fromkeys((_CLIENT_AUTH, _CODE_SIGNING, _EMAIL_PROTECTION), _MUST_VERIFY)
    trust[_STEP_UP_APPROVED] = b"\0"
    rows = [
        [object_id, *map((common | attributes).get, _USED_ATTRIBUTES)]
        for object_id, attributes in enumerate((stored, trust), 1)
    ]
    return build_database("nssPublic", _COLUMNS, rows)


def create_database_files(user: pwd.struct_passwd) -> list[Path]:
    """Create the empty files of `user` that are to hold the certificate database.

    A database that the image supplies is kept, and gets a second one beside it.
    """
    home, paths = Path(user.pw_dir), []
    directories = [home / LEGACY_DIRECTORY, home / XDG_DIRECTORY]
    # A home directory that is read-only or missing must not stop the boot.
    with contextlib.suppress(OSError):
        if not directories[0].exists() and (directories[1] / _DATABASE_NAME).exists():
            # A new legacy directory would hide the image's database from Chromium.
            del directories[0]
        for directory in directories:
            for ancestor in reversed((directory, *directory.parents)):
                if home in ancestor.parents and not ancestor.exists():
                    ancestor.mkdir(0o700)
                    os.chown(ancestor, user.pw_uid, user.pw_gid)
            if (path := directory / _DATABASE_NAME).exists():
                path = directory / (_PREFIX + _DATABASE_NAME)
                module = _MODULE.format(directory=directory, prefix=_PREFIX).encode()
                modules_path = _create_file(directory / "pkcs11.txt", user)
                if module not in (modules := modules_path.read_bytes()):
                    modules_path.write_bytes(modules + module)
            elif not (key_path := directory / "key4.db").exists():
                # NSS cannot open a directory read-only that has no key database.
                _create_file(key_path, user).write_bytes(build_database("nssPrivate", _COLUMNS, []))
            paths.append(_create_file(path, user))
    return paths


def _create_file(path: Path, user: pwd.struct_passwd) -> Path:
    if not path.exists():
        path.touch(0o600)
        os.chown(path, user.pw_uid, user.pw_gid)
    return path
