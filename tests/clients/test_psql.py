"""psql's TLS options, with the guest's settings, against a real PostgreSQL server."""

import re

import pytest

from casemate.guest.identity import BUNDLE
from tests.rigs.postgres import serving

pytestmark = pytest.mark.clients
RULE = {"host": "db.test", "protocol": "postgres", "template": "shop", "credential": "pg"}


@pytest.fixture(scope="module")
def server(authority):
    with serving(authority, "db.test") as server:
        yield server


@pytest.fixture
def sandbox(broker_host, server, start_sandbox):
    broker_host.network.ports[5432] = server.port
    credentials = {"pg": {"host": "db.test", "basic_user": "forker"}}
    broker_host.publish(RULE, credentials=credentials, secrets={"pg": server.password})
    return start_sandbox()


def count_customers(sandbox, options):
    result = sandbox.run(
        "psql", "-XAt", options, "-c", "SELECT count(*) FROM customers", check=False
    )
    return (result.stdout + result.stderr).strip()


def test_verify_full_needs_only_the_bundle(sandbox):
    assert count_customers(sandbox, f"sslmode=verify-full sslrootcert={BUNDLE}") == "2"


def test_direct_tls(broker_host, sandbox):
    if int(re.search(r"\d+", sandbox.run("psql", "--version").stdout)[0]) < 17:
        pytest.skip("NOT RUN: sslnegotiation needs psql 17 or later on PATH")
    for options in ("sslmode=require", "sslrootcert=system"):
        assert count_customers(sandbox, f"sslnegotiation=direct {options}") == "2"
    assert broker_host.records("net.error") == []
