import contextlib
import json
import random
import subprocess

import pytest

from casemate.broker import forks, postgres
from casemate.broker.messages import Refusal
from casemate.broker.store import Fork, Store
from casemate.response.onhost import obey
from tests.rigs.broker import read_to_end
from tests.rigs.host import eventually
from tests.rigs.postgres import serving
from tests.rigs.tls_proxy import TlsProxy

# Out of the quick subset, which has no namespace of its own for a server.
pytestmark = pytest.mark.slow
RULE = {"host": "db.test", "protocol": "postgres", "template": "shop", "credential": "pg"}
COUNT = "SELECT count(*) FROM customers"


@pytest.fixture(scope="module")
def server(authority):
    with serving(authority, "db.test") as server:
        yield server


@pytest.fixture
def publish(host, server):
    def publish(password=server.password, limits=None, user="forker", **rule):
        login = {"pg": {"host": ["db.test", "other.test"], "basic_user": user}}
        host.publish(RULE | rule, credentials=login, secrets={"pg": password}, limits=limits)

    host.network.ports[5432] = server.port
    publish()
    yield publish
    publish()
    host.call("sync", {"sandboxes": []})
    eventually(lambda: not server.copies())


@pytest.fixture
def psql(server, publish):
    def run(guest, text, options="sslmode=disable", name="db.test"):
        place = f"host=127.0.0.1 port={guest.doorway(name, 5432)} user=root dbname=shop {options}"
        command = [server.programs / "psql", "-XAtqw", place, "-c", text]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return (done.stdout + done.stderr).strip()

    return run


def session(guest):
    """A raw session, and its key for cancelling."""
    sock, heard = guest.connect("db.test", 5432), b""
    sock.settimeout(60)
    sock.sendall(postgres.message(b"", b"\0\3\0\0user\0me\0\0"))
    while not heard.endswith(b"Z\0\0\0\5I"):
        heard += (data := sock.recv(4096))
        assert data, heard
    return sock, heard.partition(b"K\0\0\0\x0c")[2][:8]


def test_each_sandbox_owns_a_copy_and_nothing_else(host, server, psql):
    one, two = host.guest("sandbox1"), host.guest("sandbox2")
    wreck = """
        DROP VIEW names; DROP TABLE early, customers; DROP SEQUENCE tickets; DROP FUNCTION one;
        DROP TYPE mood, price; DROP TABLE "Back Office".parts; DROP SCHEMA "Back Office";
        CREATE TABLE mine (); CREATE SCHEMA more
    """
    assert psql(one, wreck) == ""
    assert "does not exist" in psql(one, COUNT)
    assert psql(two, COUNT, "sslmode=require") == server.sql(COUNT, "shop") == "2"
    other = psql(two, "SELECT current_database()")
    for text in ("DROP DATABASE shop", f"DROP DATABASE {other}", "SET ROLE forker"):
        assert "ERROR" in psql(one, text)
    assert "permission denied" in psql(one, "SELECT 1", "options=--role=forker")
    assert "replication would" in psql(one, "SELECT 1", "replication=database")
    assert len(set(server.copies())) == 2 and server.password not in str(host.records())


@pytest.mark.parametrize("mode", ["disable", "require"])
def test_a_complete_session_records_no_error(host, psql, mode):
    guest = host.guest()
    for _ in range(3):
        assert psql(guest, COUNT, f"sslmode={mode}") == "2"
    eventually(lambda: not host.broker._sandboxes[guest.id].connections)
    assert host.records("net.error") == []


def test_tls_can_start_without_negotiation(host, publish):
    guest = host.guest()
    guest.trust.set_alpn_protocols(["postgresql"])
    with guest.connect("db.test", 5432, tls=True) as sock:
        assert sock.selected_alpn_protocol() == "postgresql"
        sock.sendall(postgres.message(b"", b"\0\3\0\0user\0me\0\0"))
        assert sock.recv(9) == b"R\0\0\0\x08\0\0\0\0"
    # The same name's certificate for HTTPS is cached separately.
    guest.trust.set_alpn_protocols(["postgresql", "h2"])
    host.publish({"host": "db.test"})
    assert guest.connect("db.test").selected_alpn_protocol() == "h2"


def test_a_second_database_name_is_refused(host, psql):
    guest = host.guest()
    for name in ("test_shop", "postgres", "Shop"):
        assert f"the database '{name}' does not exist" in psql(guest, COUNT, f"dbname={name}")
    assert host.network.dialled == []
    startup = postgres.message(b"", b"\0\3\0\0user\0me\0database\0\xff\0\0")
    assert b"C3D000\0" in guest.send(startup, "db.test", 5432)
    copy_name = psql(guest, "SELECT current_database()")
    assert psql(guest, COUNT, f"dbname={copy_name}") == "2"


def test_unsupported_features_fail_with_their_reason(host, psql):
    guest = host.guest()
    assert "permission denied to create database" in psql(guest, "CREATE DATABASE other")
    assert "channel binding required" in psql(guest, COUNT, "channel_binding=require")


def test_a_superuser_hands_over_none_of_its_power(host, server, publish, psql):
    server.sql(f"ALTER ROLE root PASSWORD '{server.password}'; CREATE DATABASE roots")
    server.sql("CREATE TABLE customers ()", "roots")
    publish(user="root", template="roots")
    guest = host.guest()
    assert psql(guest, "DROP TABLE customers", "dbname=roots") == ""
    assert "permission denied" in psql(guest, "TABLE pg_authid", "dbname=roots")
    host.call("detach", {"id": guest.id})
    eventually(lambda: not server.copies())


def test_a_copy_lasts_as_long_as_its_sandbox(host, server, psql):
    assert psql(host.guest(), "DELETE FROM customers") == ""
    host.call("detach", {"id": "sandbox1", "keep": True})
    host.stop("broker")
    host.start("broker")
    guest = host.guest()
    assert psql(guest, COUNT) == "0"
    session(guest)[0].sendall(postgres.message(b"Q", b"SELECT pg_sleep(600)\0"))
    host.call("detach", {"id": "sandbox1"})
    eventually(lambda: host.records("net.database", action="drop"))
    assert [r["action"] for r in host.records("net.database")] == ["copy", "drop"]
    assert server.copies() == []


def test_a_failed_drop_is_recorded_and_tried_again(host, server, publish, monkeypatch):
    monkeypatch.setattr(forks, "_RETRY_TIME", 0)
    session(host.guest())
    publish(password="a-wrong-one")
    host.call("detach", {"id": "sandbox1"})
    (record,) = eventually(lambda: host.records("net.error"))
    assert "not dropped yet" in record["reason"] and record["database"] in server.copies()
    publish()
    eventually(lambda: not server.copies())


def test_a_copy_that_cannot_be_understood_stops_nothing_else(host, server, publish):
    """As after going back from a release whose rules have another key."""
    session(host.guest())
    facts = json.dumps({"sandbox": "gone"})
    with contextlib.closing(Store(host.layout.state("broker") / "sandboxes.db")) as store:
        store.add_fork(Fork("casemate_0", "gone", json.dumps(RULE | {"later": 1}), facts))
    assert "not dropped yet" in eventually(lambda: host.records("net.error"))[0]["reason"]
    host.call("detach", {"id": "sandbox1"})
    eventually(lambda: not server.copies())


def test_a_query_is_cancelled_by_its_own_sandbox_alone(host, server, publish):
    owner = host.guest()
    sock, key = session(owner)
    sock.sendall(postgres.message(b"Q", b"SELECT pg_sleep(600)\0"))
    eventually(lambda: server.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
    cancel = postgres.message(b"", postgres.CANCEL.to_bytes(4) + key)
    assert b"only its own" in host.guest("sandbox2").send(cancel, "db.test", 5432)
    assert owner.send(cancel, "db.test", 5432) == b""
    heard = b""
    while b"canceling statement" not in heard:
        heard += sock.recv(4096)


def test_a_changed_password_is_set_again(host, psql):
    guest, key = host.guest(), "A" * 43 + "="
    assert (
        psql(guest, f"ALTER ROLE CURRENT_USER PASSWORD 'SCRAM-SHA-256$100001:{key}${key}:{key}'")
        == ""
    )
    assert "rounds of hashing" in psql(guest, COUNT)
    assert psql(guest, COUNT) == "2"


def test_limits_and_a_freeze_reach_a_session(host, publish, psql):
    guest = host.guest()
    sock, _ = session(guest)
    obey(host.layout, "freeze", {"reason": "a test"})
    with pytest.raises(ConnectionResetError):
        read_to_end(sock)
    assert "an operator has frozen acme" in psql(guest, COUNT)
    obey(host.layout, "thaw", {"reason": "a test"})
    publish(limits={"download": "64KiB"})
    assert "x" * 100 not in psql(guest, "SELECT repeat('x', 100000)")
    assert "limits.download" in host.records("net.error")[-1]["reason"]


def test_faults_are_explained_to_the_client(host, publish, psql):
    guest = host.guest()
    publish(template="missing")
    assert 'template database "missing" does not exist' in psql(guest, COUNT, "dbname=missing")
    publish(host="other.test")
    assert "certificate of other.test is not trusted" in psql(guest, COUNT, name="other.test")
    publish()
    dialled = len(host.network.dialled)
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\4", b"\0\0\0\x0a\0\3\0\0a\0"):
        assert guest.send(junk, "db.test", 5432).startswith(b"E")
    assert len(host.network.dialled) == dialled


def test_first_messages_are_read_whole_or_refused():
    rng, read = random.Random(1), 0
    for _ in range(5000):
        body = bytes(rng.choices(b"ab\0\0", k=rng.randrange(9)))
        with contextlib.suppress(Refusal):
            pairs = postgres.parameters(body)
            again = b"".join(b"%b\0%b\0" % pair for pair in pairs.items()) + b"\0"
            assert postgres.parameters(again) == pairs and all(pairs) and len(again) <= len(body)
            read += bool(pairs)
    assert read > 50


def test_a_database_is_reached_through_a_tls_proxy(host, server, psql, authority):
    with TlsProxy(authority.server_context("proxy.test"), host.network.ports) as proxy:
        host.network.ports[3129] = proxy.port
        host.publish(
            RULE,
            credentials={"pg": {"host": "db.test", "basic_user": "forker"}},
            secrets={"pg": server.password},
            proxy={"host": "proxy.test", "port": 3129, "tls": True},
        )
        assert psql(host.guest(), "SELECT 6 * 7") == "42"
        assert proxy.heads and all(":5432 " in head for head in proxy.heads)
