"""The NSS database that the agent writes, as SQLite itself reads it."""

import contextlib
import hashlib
import os
import pwd
import sqlite3

import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given, settings
from hypothesis import strategies as st

from casemate.crypto.x509 import Authority
from casemate.guest import nss
from casemate.guest.sqlite_file import PAGE_SIZE, build_database

CERTIFICATE = Authority.create("Broker").certificate
DER = CERTIFICATE.public_bytes(Encoding.DER)
VALUES = (
    st.none() | st.integers(-(2**63), 2**63 - 1) | st.binary(max_size=200) | st.text(max_size=9)
)


def query_database(data, statement):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(data)
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return connection.execute(statement).fetchall()


def build_user(home):
    return pwd.struct_passwd(("user", "", os.getuid(), os.getgid(), "", str(home), ""))


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.integers(120, 130), st.lists(st.tuples(VALUES, VALUES, VALUES), max_size=4))
def test_sqlite_reads_the_rows_that_were_written(null_count, rows):
    rows = [row + (None,) * null_count for row in rows]
    columns = [f"c{index}" for index in range(3 + null_count)]
    assert query_database(build_database("t", columns, rows), "SELECT * FROM t") == rows


@pytest.mark.parametrize("sizes", [[PAGE_SIZE - 30], [PAGE_SIZE // 2] * 2])
def test_rows_that_exceed_a_page_are_refused(sizes):
    with pytest.raises(ValueError, match="PAGE_SIZE"):
        build_database("t", ["c"], [[bytes(size)] for size in sizes])


def test_the_database_trusts_the_certificate_for_servers():
    statement = "SELECT a81, a101, a11, ace5363b4, hex(ace536358) FROM nssPublic"
    name = CERTIFICATE.subject.public_bytes()
    assert query_database(nss.build_certificate_database(DER), statement) == [
        (name, name, DER, None, ""),
        (name, None, None, hashlib.sha1(DER).digest(), "CE534352"),
    ]


def test_a_truncated_certificate_is_refused():
    for length in range(len(DER)):
        with pytest.raises(ValueError):
            nss.build_certificate_database(DER[:length])


def test_both_locations_are_created(tmp_path):
    expected = [tmp_path / ".pki/nssdb/cert9.db", tmp_path / ".local/share/pki/nssdb/cert9.db"]
    assert nss.create_database_files(build_user(tmp_path)) == expected
    key_database = expected[0].with_name("key4.db").read_bytes()
    assert query_database(key_database, "SELECT * FROM nssPrivate") == []
    assert nss.create_database_files(build_user(tmp_path / "missing")) == []


def test_a_database_from_the_image_is_kept(tmp_path):
    (directory := tmp_path / nss.XDG_DIRECTORY).mkdir(parents=True)
    (directory / "cert9.db").write_text("original")
    (directory / "pkcs11.txt").write_text("name=Original\n")
    for _ in range(2):
        assert nss.create_database_files(build_user(tmp_path)) == [directory / "casemate-cert9.db"]
    assert (directory / "cert9.db").read_text() == "original"
    modules = (directory / "pkcs11.txt").read_text()
    assert modules.startswith("name=Original\n\n") and modules.count("name=Casemate") == 1
    assert not (tmp_path / nss.LEGACY_DIRECTORY).exists()
