"""`cve update` falls back to CISA's repository, against loopback mocks of both sources."""

import json

import pytest

from casemate.base.errors import CasemateError
from casemate.triage import exploits, feeds
from tests.rigs.upstream import Upstream, reply

CATALOGUE = json.dumps({"vulnerabilities": [{"cveID": "CVE-2026-1000"}]}).encode()
FORBIDDEN = reply(b"Access Denied", "403 Forbidden")


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    monkeypatch.setattr(feeds, "folder", lambda: tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Upstream() as upstream:
        upstream.url = f"http://127.0.0.1:{upstream.port}"
        monkeypatch.setitem(feeds.SOURCES, "CASEMATE_CVE_KEV", f"{upstream.url}/primary")
        monkeypatch.setattr(feeds, "KEV_FALLBACK_URL", f"{upstream.url}/fallback")
        yield upstream


def update_catalogue(upstream, source, **responses):
    for name, wire in responses.items():
        upstream.routes[f"/{name}"] = lambda _, peer, wire=wire: (peer.sendall(wire), peer.close())
    return feeds._update_kev(f"{upstream.url}/{source}")


@pytest.mark.parametrize("failure", [FORBIDDEN, reply(b"<html>"), reply(CATALOGUE)[:-5], b""])
def test_the_fallback_replaces_a_failed_download(upstream, tmp_path, failure):
    assert update_catalogue(upstream, "primary", primary=failure, fallback=reply(CATALOGUE)) == 1
    assert (tmp_path / exploits.KEV).read_bytes() == CATALOGUE


def test_two_failures_are_both_reported_and_keep_the_old_copy(upstream, tmp_path):
    update_catalogue(upstream, "primary", primary=reply(CATALOGUE))
    assert len(upstream.requests) == 1
    with pytest.raises(CasemateError, match=r"403.*cisagov/kev-data.*not the catalogue"):
        update_catalogue(upstream, "primary", primary=FORBIDDEN, fallback=reply(b"{}"))
    assert (tmp_path / exploits.KEV).read_bytes() == CATALOGUE


def test_a_mirror_has_no_fallback(upstream):
    with pytest.raises(CasemateError, match="403"):
        update_catalogue(upstream, "mirror", mirror=FORBIDDEN, fallback=reply(CATALOGUE))
    assert [seen.target for seen in upstream.requests] == ["/mirror"]
