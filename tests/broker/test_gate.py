"""The package gate."""

import gzip
import json

import pytest

from tests.rigs.broker import eventually
from tests.rigs.services import days_ago, serve, serve_npm_package, serve_python_project
from tests.rigs.upstream import reply

pytestmark = pytest.mark.slow
JSON = {"Accept": "application/vnd.pypi.simple.v1+json"}
OLD, YOUNG = (f"/files/answer-{version}-py3-none-any.whl" for version in ("1.0", "2.0"))


def publish(host, preset="python-index", *more, **packages):
    host.publish(
        {"host": "api.test", "preset": preset, "packages": packages, "credential": "key"},
        *more,
        credentials={"key": {"host": "api.test"}},
        secrets={"key": "private-index-token"},
    )


@pytest.fixture
def guest(host, api):
    publish(host)
    serve_python_project(api, "answer", {"1.0": 8, "2.0": 6})
    ages = {"1.2.0": 30, "1.10.0": 20, "1.11.0-rc.1": 9, "3.0.0": 9, "2.0.0": 1}
    serve_npm_package(api, "api.test", "@corp/tool", ages)
    return host.guest()


def test_young_releases_are_hidden_in_both_forms(host, guest, api):
    page = json.loads(guest.fetch("/simple/Answer/", headers=JSON).data)
    assert page["versions"] == ["1.0"]
    assert [file["url"] for file in page["files"]] == [f"https://api.test{OLD}"]
    html = guest.fetch("/simple/answer").data.decode()
    assert f'href="https://api.test{OLD}#sha256=' in html and "answer-2.0" not in html
    assert api.requests[0].header("authorization") == "Bearer private-index-token"
    assert eventually(lambda: host.records("net.hidden"))[0]["versions"] == ["2.0"]


@pytest.mark.parametrize("path", [YOUNG, f"{YOUNG}.metadata", YOUNG.replace(".whl", ".%77hl")])
def test_a_young_file_is_refused_by_url_and_the_refusal_names_the_exemption(host, guest, api, path):
    refused = guest.fetch(path)
    assert refused.status == 403 and '"answer==2.0"' in refused.reason
    assert guest.fetch(OLD).status == 200
    seen = [request.target for request in api.requests]
    assert seen == [r["target"] for r in host.records(verdict="allow")] == ["/simple/answer/", OLD]
    assert host.records(verdict="allow", package="answer", version="1.0", ecosystem="python")


@pytest.mark.parametrize(
    "setting", [{"exempt": "Answer==2.0"}, {"exempt": "ans*"}, {"min_age": "0d"}]
)
def test_an_exemption_allows_it(host, guest, setting):
    publish(host, exempt=["answer==3.0", "other"])
    assert guest.fetch(YOUNG).status == 403
    publish(host, **setting)
    assert guest.fetch(YOUNG).status == 200 and b"answer-2.0" in guest.fetch("/simple/answer/").data


def test_only_what_the_index_lists_can_be_fetched(guest, api):
    for path in (f"/elsewhere{OLD}", "/files/unknown-1.0.tar.gz", "/files/blob", "/simple/"):
        assert guest.fetch(path).status in (403, 502)
    assert guest.fetch(OLD, "PUT").status == 403
    assert all(seen.target.startswith("/simple/") for seen in api.requests)


def test_files_on_a_second_host_are_gated_too(host, guest, api):
    publish(host, "python-index", {"host": "other.test", "preset": "python-files"})
    serve_python_project(api, "answer", {"1.0": 8, "2.0": 6}, "https://other.test/files")
    assert [guest.fetch(path, name="other.test").status for path in (YOUNG, OLD)] == [403, 200]
    assert api.requests[-1].header("authorization") is None


def test_a_new_name_is_refused_whole(guest, api):
    serve_python_project(api, "answr", {"0.1": 2, "0.2": 1})
    refused = guest.fetch("/simple/answr/")
    assert refused.status == 403 and "answr==0.2" in json.loads(refused.data)["error"]


@pytest.mark.parametrize("lists", [{"deny": "ANS*"}, {"allow": "other"}])
def test_lists_are_applied_before_anything_is_sent(host, guest, lists):
    publish(host, **lists)
    assert [guest.fetch(path).status for path in ("/simple/answer/", OLD)] == [403, 403]
    assert host.network.resolved == []


def test_an_html_index_is_read_and_what_it_does_not_date_is_withheld(guest, api):
    page = f'<a href="../..{OLD}#sha256=ab" data-upload-time="{days_ago(9)}" data-yanked '
    page += f'data-requires-python="&gt;=3">a</a><a href="{YOUNG}">b</a>'
    wire = reply(gzip.compress(page.encode()), headers=["Content-Encoding: gzip"])
    api.routes["/simple/answer/"] = lambda _, peer: peer.sendall(wire)
    [file] = json.loads(guest.fetch("/simple/answer/", headers=JSON).data)["files"]
    assert (file["hashes"], file["requires-python"], file["yanked"]) == (
        {"sha256": "ab"},
        ">=3",
        True,
    )
    assert "no release date" in guest.fetch(YOUNG).reason


def test_the_indexs_own_faults_are_passed_on_or_named(guest, api):
    api.routes["/simple/gone/"] = lambda _, peer: peer.sendall(reply(b"no", "404 Not Found"))
    assert guest.fetch("/simple/gone/").status == 404
    for junk in ([], {"files": [1]}, {"files": [{"filename": "answer-1.zip", "url": 1}]}):
        serve(api, "/simple/answer/", junk)
        assert b"sent a bad list" in guest.fetch("/simple/answer/").data


def test_npm_resolves_to_an_older_release(host, guest, api):
    publish(host, "npm-registry")
    page = json.loads(guest.fetch("/@corp%2ftool").data)
    assert page["dist-tags"] == {"latest": "1.10.0"} and "2.0.0" not in page["versions"]
    assert api.requests[0].target == "/@corp%2ftool"
    for path in ("/@corp/tool/-/tool-2.0.0.tgz", "/@corp%2Ftool/2.0.0"):
        error = json.loads(guest.fetch(path).data)["error"]
        assert '"@corp/tool@2.0.0" or "@corp/*"' in error
    assert guest.fetch("/@corp/tool/-/tool-1.2.0.tgz").status == 200
    publish(host, "npm-registry", exempt="@corp/*")
    assert guest.fetch("/@corp/tool/-/tool-2.0.0.tgz").status == 200


def test_a_lax_index_opens_no_way_round_its_neighbour(host, guest, api):
    publish(host, "python-index", {"host": "api.test", "preset": "npm-registry"}, min_age="0d")
    assert guest.fetch(YOUNG).status == guest.fetch("/@corp/tool/-/tool-1.2.0.tgz").status == 200
    for directory in ("/@corp/tool/-", "/@corp/tool//-", "/tarballs"):
        assert guest.fetch(f"{directory}/tool-2.0.0.tgz").status == 403
