"""curl through the broker, which also shows how to use tests/rigs/clients.py."""

from pathlib import Path

import pytest

from casemate.guest.identity import AUTHORITY

pytestmark = pytest.mark.clients
SECRET = "canary-0123456789abcdef"


def test_curl_reaches_only_the_allowed_host(broker_host, start_upstream, start_sandbox):
    upstream = start_upstream("api.test", "other.test")
    start_upstream(port=80)
    broker_host.publish(
        {"host": "api.test", "credential": "key"},
        {"host": "api.test", "protocol": "http"},
        credentials={"key": {"host": "api.test"}},
        secrets={"key": SECRET},
    )
    sandbox = start_sandbox()

    assert sandbox.run("curl", "-sS", "http://api.test/").stdout == "ok"
    sandbox.run("curl", "-sS", "-o", "body", "https://api.test/")
    assert (sandbox.home / "body").read_text() == "ok"
    assert sandbox.run("curl", "-fsS", "https://other.test/", check=False).returncode != 0
    assert [request.header("authorization") for request in upstream.requests] == [
        f"Bearer {SECRET}"
    ]


def test_the_guest_files_exist_only_in_the_sandbox(start_sandbox):
    assert "BEGIN CERTIFICATE" in start_sandbox().run("cat", AUTHORITY).stdout
    assert not Path(AUTHORITY).exists()
