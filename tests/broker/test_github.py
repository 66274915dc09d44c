"""GitHub through the broker: pagination, anonymous reads and LFS."""

import hashlib
import json
import random
from urllib.parse import urlsplit

import pytest

from casemate.broker.lfs import MAX_BATCH_BYTES
from casemate.policy.placeholders import PLACEHOLDER
from tests.rigs import github
from tests.rigs.services import serve
from tests.rigs.upstream import Upstream, reply

CONTENT = b"large file"
OBJECT = {"oid": hashlib.sha256(CONTENT).hexdigest(), "size": len(CONTENT)}
DOWNLOAD = {"operation": "download", "objects": [OBJECT]}
UPLOAD = {"operation": "upload", "ref": {"name": "refs/heads/agent/a"}, "objects": [OBJECT]}
BATCH_PATH = "/corp/app.git/info/lfs/objects/batch"
PUBLIC_BATCH_PATH = "/public/lib.git/info/lfs/objects/batch"
ALL_RULES = (*github.RULES, *github.PUBLIC_RULES)


@pytest.fixture
def upstream(host, guest, authority):
    with Upstream(*github.HOSTS, authority=authority) as upstream:
        host.network.ports[443] = upstream.port
        upstream.private = github.Repository(upstream, "corp/app", is_private=True)
        upstream.public = github.Repository(upstream, "public/lib", is_private=False)
        github.publish_policy(host, ALL_RULES)
        yield upstream


def post_batch(guest, batch, path=BATCH_PATH):
    body = batch if isinstance(batch, bytes) else json.dumps(batch)
    headers = dict.fromkeys(("Accept", "Content-Type"), github.LFS_MEDIA_TYPE)
    return guest.fetch(path, "POST", name="github.com", body=body, headers=headers)


def send_action(guest, method, action, body):
    url = urlsplit(action["href"])
    return guest.fetch(url.path, method, name=url.hostname, body=body, headers=action["header"])


def request_upload_actions(guest):
    return json.loads(post_batch(guest, UPLOAD).data)["objects"][0]["actions"]


@pytest.mark.parametrize("name", ["corp/app", "public/lib"])
def test_pagination_links_name_the_requested_repository(guest, upstream, name):
    headers = {"Authorization": f"token {PLACEHOLDER}"}
    response = guest.fetch(
        f"/repos/{name}/issues?state=all", name="api.github.com", headers=headers
    )
    url = f"https://api.github.com/repos/{name}/issues"
    assert response.headers["link"] == f'<{url}?page=2>; rel="next", <{url}?page=1>; rel="first"'


def test_enterprise_links_keep_the_api_prefix(host, guest, api):
    credentials = {"hub": github.CREDENTIAL | {"host": "other.test"}}
    rule = {"host": "other.test", "credential": "hub"}
    host.publish(rule, credentials=credentials, secrets={"hub": github.TOKEN})
    path, foreign_link = "/api/v3/repos/corp/app/pulls", "<https://a.test/repositories/7>"
    link = f"Link: <https://other.test/api/v3/repositories/7/pulls?page=2>, {foreign_link}"
    api.routes[path] = lambda _, peer: peer.sendall(reply(headers=[link]))
    expected = f"<https://other.test{path}?page=2>, {foreign_link}"
    assert guest.fetch(path, name="other.test").headers["link"] == expected


def test_an_anonymous_read_has_no_authorization(host, guest, upstream):
    headers = {"Authorization": f"Bearer {PLACEHOLDER}", "Cookie": "user_session=1"}
    response = guest.fetch("/repos/public/lib/issues", name="api.github.com", headers=headers)
    (seen,) = upstream.requests
    assert (response.status, seen.header("authorization"), seen.header("cookie")) == (
        200,
        None,
        None,
    )
    (record,) = host.records("net.request")
    assert record["verdict"] == "allow" and not record.get("credential")


def test_an_anonymous_read_cannot_override_its_method(guest, upstream):
    path, headers = "/repos/public/lib/issues", {"X-HTTP-Method-Override": "POST"}
    assert guest.fetch(path, name="api.github.com", headers=headers).status == 403
    assert guest.fetch(f"{path}?_method=POST", name="api.github.com").status == 403
    assert upstream.requests == []


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("path", [BATCH_PATH, PUBLIC_BATCH_PATH])
def test_an_lfs_download_is_a_read(host, guest, upstream, path, read_only):
    github.publish_policy(host, ALL_RULES, read_only=read_only)
    assert post_batch(guest, DOWNLOAD, path).status == 200
    assert json.loads(upstream.requests[0].body) == DOWNLOAD


def test_an_lfs_upload_is_refused_when_read_only(host, guest, upstream):
    github.publish_policy(host, ALL_RULES, read_only=True)
    assert "is read-only" in json.loads(post_batch(guest, UPLOAD).data)["message"]
    assert upstream.requests == []


def test_an_anonymous_lfs_upload_is_refused(guest, upstream):
    assert post_batch(guest, UPLOAD, PUBLIC_BATCH_PATH).status == 403
    assert upstream.requests == []


@pytest.mark.parametrize("ref", [{"name": "refs/heads/main"}, {"name": "refs/tags/agent/a"}, None])
def test_an_lfs_upload_is_limited_to_branches(guest, upstream, ref):
    response = post_batch(guest, UPLOAD | {"ref": ref})
    assert response.status == 403 and b"`branches` (agent/*)" in response.data
    assert upstream.requests == []


def test_an_ambiguous_lfs_batch_is_refused(guest, upstream):
    for batch in (
        DOWNLOAD | {"Operation": "upload"},
        DOWNLOAD | {"operation": "Upload"},
        DOWNLOAD | {"operation": ["download"]},
        UPLOAD | {"ref": {"name": "refs/heads/agent/a", "NAME": "refs/heads/main"}},
        UPLOAD | {"ref": "refs/heads/agent/a"},
        [DOWNLOAD],
        b"operation=upload",
        b"[" * 100_000,
    ):
        assert post_batch(guest, batch).status == 400
    assert post_batch(guest, DOWNLOAD, f"{BATCH_PATH}?operation=upload").status == 400
    assert post_batch(guest, b" " * (MAX_BATCH_BYTES + 1)).status == 413
    assert upstream.requests == []


def test_a_mutated_lfs_batch_never_uploads_when_read_only(host, guest, upstream):
    github.publish_policy(host, read_only=True)
    serve(upstream, BATCH_PATH, {"objects": []})
    original, generator = b'{"operation":"upload","operation":"download"}', random.Random(0)
    for _ in range(60):
        index = generator.randrange(len(original))
        insertion = generator.choice([b"", b" ", b"\\", b'"', b"\0", b"\xff", b"}", b"O"])
        batch = original[:index] + insertion + original[index + generator.randrange(2) :]
        assert post_batch(guest, batch).status in (200, 400, 403)
    assert {bytes(seen.body) for seen in upstream.requests} == {b'{"operation":"download"}'}


def test_the_verify_token_stays_on_the_host(host, guest, upstream):
    actions = request_upload_actions(guest)
    too_early = send_action(guest, "POST", actions["verify"], json.dumps(OBJECT))
    assert send_action(guest, "PUT", actions["upload"], CONTENT).status == 200
    verified = send_action(guest, "POST", actions["verify"], json.dumps(OBJECT))
    assert (too_early.status, verified.status) == (502, 200)
    assert upstream.private.lfs_objects == {OBJECT["oid"]: CONTENT}
    assert "canary" not in f"{actions} {too_early.data} {verified.data} {host.records()}"


def test_a_verify_ticket_is_valid_only_in_its_sandbox(host, guest, upstream):
    action = request_upload_actions(guest)["verify"]
    assert send_action(host.guest("sandbox2"), "POST", action, "{}").status == 403
    for value in ("", "Casemate", "Casemate AAAA", "Casemate \xe9"):
        invalid_action = action | {"header": {"Authorization": value}}
        assert send_action(guest, "POST", invalid_action, "{}").status == 403
    assert len(upstream.requests) == 1


def test_verify_needs_a_rule_for_its_host(host, guest, upstream):
    github.publish_policy(host, github.RULES[:2])
    response = send_action(guest, "POST", request_upload_actions(guest)["verify"], "{}")
    assert response.status == 403 and b"would need {host: lfs.github.com}" in response.data


def test_a_malformed_upload_batch_response_is_withheld(guest, upstream):
    header = {"Authorization": github.VERIFY_TOKEN}
    for verify in (
        {"header": header},
        {"href": "http://lfs.github.com/", "header": header},
        {"href": "https://lfs.github.com/", "header": header | {"A": "b\r\nC: d"}},
        github.VERIFY_TOKEN,
    ):
        serve(upstream, BATCH_PATH, {"objects": [OBJECT | {"actions": {"verify": verify}}]})
        response = post_batch(guest, UPLOAD)
        assert response.status == 502 and b"canary" not in response.data
