"""The gates of each ecosystem, through the broker."""

import json
from urllib.parse import urlsplit

import pytest

from tests.rigs import registries
from tests.rigs.registries import (
    CARGO_RULES,
    GO_RULES,
    HUB_RULES,
    OCI_RULES,
    VirtualHosts,
    build_redirect,
    build_response,
    get_commit_id,
    publish_rules,
)
from tests.rigs.services import days_ago, serve, serve_npm_package, serve_python_project
from tests.rigs.upstream import Upstream

PYTHON_RULE = {"host": "index.test", "preset": "python-index"}
NPM_RULE = {"host": "index.test", "preset": "npm-registry"}
MODULE = "code.test/Corp/answer"
MODULE_URL = "https://goproxy.test/code.test/!corp/answer"
MANIFEST_URL = "https://registry.test/v2/corp/app/manifests/1"
OLD_COMMIT, YOUNG_COMMIT = get_commit_id("old"), get_commit_id("young")


@pytest.fixture
def upstream(host, authority):
    with Upstream(*registries.HOST_NAMES, authority=authority) as upstream:
        host.network.ports[443] = upstream.port
        yield upstream


@pytest.fixture
def hosts(upstream):
    return VirtualHosts(upstream)


@pytest.fixture
def fetch_url(host):
    guest = host.guest()

    def fetch_url(url, method="GET", **headers):
        name = urlsplit(url).hostname
        return guest.fetch(url.removeprefix(f"https://{name}"), method, name=name, headers=headers)

    return fetch_url


def test_python_release_page_is_gated(host, upstream, hosts, fetch_url):
    serve_python_project(upstream, "answer", {"1.0": 8, "2.0": 6})
    listing = registries.read_route(upstream, "/simple/answer/")
    registries.serve_python_release_pages(hosts, "index.test", "answer", listing)
    host.publish(PYTHON_RULE)
    page = json.loads(fetch_url("https://index.test/pypi/Answer/1.0/json").data)
    assert [file["filename"] for file in page["urls"]] == ["answer-1.0-py3-none-any.whl"]
    assert '"answer==2.0"' in fetch_url("https://index.test/pypi/answer/2.0/json").reason
    assert fetch_url("https://index.test/pypi/answer/3.0/json").status == 404


def test_npm_tags_come_from_filtered_listing(host, upstream, fetch_url):
    serve_npm_package(upstream, "index.test", "@corp/tool", {"1.0.0": 30, "2.0.0": 1})
    host.publish(NPM_RULE)
    assert json.loads(fetch_url("https://index.test/@corp/tool/latest").data)["version"] == "1.0.0"
    tags = fetch_url("https://index.test/-/package/@corp%2ftool/dist-tags").data
    assert json.loads(tags) == {"latest": "1.0.0"}
    assert fetch_url("https://index.test/@corp/tool/next").status == 404
    assert fetch_url("https://index.test/-/npm/v1/keys").data == b"ok"


def test_npm_tarball_is_admitted_by_its_listed_url(host, upstream, fetch_url):
    ages = {"1.0.0": 30, "2.0.0": 1}
    urls = {v: f"https://index.test/download/@corp/tool/{v}/{v[0] * 40}" for v in ages}
    page = {"versions": {version: {"dist": {"tarball": urls[version]}} for version in ages}}
    serve(upstream, "/@corp%2ftool", page | {"time": {v: days_ago(ages[v]) for v in ages}})
    host.publish(NPM_RULE)
    mislabelled = urls["2.0.0"].replace("2.0.0", "1.0.0")
    assert [fetch_url(url).status for url in (*urls.values(), mislabelled)] == [200, 403, 403]


@pytest.mark.parametrize(
    ("rule", "template"),
    [
        (PYTHON_RULE, "/packages/ab/answer-{}-py3-none-any.whl"),
        (NPM_RULE, "/answer//-/answer-{}.tgz"),
        (CARGO_RULES[0], "/crates/answer/answer-{}.crate"),
        (GO_RULES[0], "/code.test/answer/@v/v{}.zip"),
    ],
)
def test_plain_rule_does_not_bypass_gate(host, upstream, hosts, fetch_url, rule, template):
    ages = {"1.0.0": 30, "1.1.0": 1}
    serve_python_project(upstream, "answer", ages)
    serve_npm_package(upstream, "index.test", "answer", ages)
    registries.serve_cargo_crate(hosts, "answer", ages)
    registries.serve_go_module(hosts, "code.test/answer", {f"v{v}": ages[v] for v in ages})
    urls = ["https://cas.test" + template.format(version) for version in (*ages, "1.2.0")]
    for url in urls:
        hosts.add_route(url, build_response(b"file"))
    host.publish(rule, {"host": "cas.test"})
    assert [fetch_url(url).data == b"file" for url in urls] == [True, False, False]
    publish_rules(host, [rule, {"host": "cas.test"}], exempt="*answer")
    assert fetch_url(urls[2]).data == b"file"


@pytest.mark.parametrize(
    ("rule", "template"),
    [
        (PYTHON_RULE, "/packages/{}-{}.zip"),
        (CARGO_RULES[0], "/v1/modules/corp/network/{}/{}/download"),
    ],
)
def test_generic_path_is_refused_only_if_registry_lists_young_release(
    host, upstream, hosts, fetch_url, rule, template
):
    ages = {"1.0.0": 30, "1.1.0": 1}
    serve_python_project(upstream, "answer", ages)
    registries.serve_cargo_crate(hosts, "answer", ages)
    host.publish(rule, {"host": "cas.test"})
    for name, version, expected_status in (
        ("manual", "1.1.0", 200),
        ("answer", "7.0.0", 200),
        ("answer", "1.1.0", 403),
        ("answer", "1.0.0", 200),
    ):
        url = "https://cas.test" + template.format(name, version)
        hosts.add_route(url, build_response(b"file"))
        assert fetch_url(url).status == expected_status, url


@pytest.mark.parametrize(
    ("plain_rule", "filename"),
    [
        ({"host": "cas.test"}, "answer-2.0-py3-none-any.whl"),
        ({"host": "index.test", "methods": "POST"}, "answer-2.0.tar.gz"),
    ],
)
def test_method_override_does_not_bypass_gate(host, upstream, fetch_url, plain_rule, filename):
    host.publish(PYTHON_RULE, plain_rule)
    url = f"https://{plain_rule['host']}/files/{filename}"
    assert fetch_url(url, "POST", **{"x-http-method-override": "GET"}).status == 403
    assert upstream.requests == []
    assert fetch_url(url, "POST").status == 200


def test_go_withholds_young_version_on_every_route(host, hosts, upstream, fetch_url):
    ages = {"v1.0.0": 40, "v1.9.0": 30, "v1.9.1": 2, "v1.10.0": 1}
    registries.serve_go_module(hosts, MODULE, ages)
    publish_rules(host, GO_RULES)
    assert fetch_url(f"{MODULE_URL}/@v/list").data == b"v1.0.0\nv1.9.0\n"
    for path in ("@latest", "@v/main.info", "@v/v1.9.1.mod", "@v/v1.10.0.zip", "@v/main.zip"):
        assert fetch_url(f"{MODULE_URL}/{path}").status == 403
    assert fetch_url(f"{MODULE_URL}/@v/v1.9.0.zip").status == 200
    assert host.records(verdict="allow", ecosystem="go", package=MODULE, version="v1.9.0")
    assert fetch_url(f"{MODULE_URL}/sub/@v/list").status == 404


def test_go_list_dates_only_highest_versions(host, hosts, upstream, fetch_url):
    registries.serve_go_module(hosts, MODULE, {f"v1.{n // 4}.{n % 4}": 30 for n in range(40)})
    publish_rules(host, GO_RULES)
    assert len(fetch_url(f"{MODULE_URL}/@v/list").data.split()) == 40
    assert len(upstream.requests) == 4


def test_files_host_serves_only_redirect_targets(host, hosts, fetch_url):
    registries.serve_go_module(hosts, MODULE, {"v1.0.0": 30}, files_url="https://files.test")
    object_name = registries.compute_sha256(f"{MODULE}@v1.0.0".encode())
    url = f"https://files.test/{object_name}?{registries.SIGNATURE_QUERY}"
    publish_rules(host, GO_RULES)
    assert fetch_url(url).status == 403
    assert fetch_url(f"{MODULE_URL}/@v/v1.0.0.zip").getheader("location") == url
    assert fetch_url(url.replace("%2B", "%2b")).status == 200
    assert fetch_url(f"{url}&versionId=2").status == 403
    assert host.records(verdict="allow", host="files.test", package=MODULE, version="v1.0.0")
    publish_rules(host, GO_RULES, deny=MODULE)
    assert fetch_url(url).status == 403


def test_redirect_to_host_without_rule_names_files_preset(host, hosts, fetch_url):
    registries.serve_go_module(hosts, MODULE, {"v1.0.0": 30}, files_url="https://files.test")
    host.publish(GO_RULES[0])
    assert b"{host: files.test, preset: go-files}" in fetch_url(f"{MODULE_URL}/@v/v1.0.0.zip").data


def test_cargo_withholds_young_crate(host, hosts, fetch_url):
    registries.serve_cargo_crate(hosts, "answer", {"1.0.0": 30, "1.1.0": 1})
    publish_rules(host, CARGO_RULES)
    lines = fetch_url("https://index.test/an/sw/answer").data.splitlines()
    assert [json.loads(line)["vers"] for line in lines] == ["1.0.0"]
    url = "https://files.test/crates/answer"
    assert fetch_url(f"{url}/1.0.0/download").status == 200
    assert b'"answer@1.1.0"' in fetch_url(f"{url}/1.1.0/download").data
    assert fetch_url(f"{url}/1.1.0/download/answer/1.0.0/download").status == 403


@pytest.fixture
def hub(host, hosts):
    registries.serve_hub_model(hosts, "corp/model", {"old": 30, "young": 1})
    publish_rules(host, HUB_RULES)


def test_hub_pins_main_to_old_commit(host, hub, hosts, fetch_url):
    url = "https://hub.test/corp/model/resolve/{}/model.bin"
    assert fetch_url(url.format("main"), "HEAD").getheader("x-repo-commit") == OLD_COMMIT
    assert json.loads(fetch_url("https://hub.test/api/models/corp/model").data)["sha"] == OLD_COMMIT
    cache_url = f"https://hub.test/api/resolve-cache/models/corp/model/{YOUNG_COMMIT}/config.json"
    for young_url in (url.format("young"), url.format(YOUNG_COMMIT), cache_url):
        assert f"corp/model@{YOUNG_COMMIT}" in fetch_url(young_url).getheader("x-error-message")
    assert host.records(verdict="allow", ecosystem="huggingface", version=OLD_COMMIT)


def test_hub_follows_renamed_repository(host, hub, hosts, fetch_url):
    redirect = build_redirect("/api/models/corp/model/commits/main")
    hosts.add_route("https://hub.test/api/models/model/commits/main", redirect)
    path = f"model/resolve/{OLD_COMMIT}/config.json"
    hosts.add_route(f"https://hub.test/{path}", build_redirect(f"/corp/{path}"))
    url = "https://hub.test/model/resolve/main/config.json"
    assert fetch_url(url).getheader("location") == f"/corp/{path}"
    publish_rules(host, HUB_RULES, deny="corp/model")
    assert fetch_url(url).status == 403


def test_hub_without_dates_is_distinguished_from_missing_repository(hub, hosts, fetch_url):
    missing = build_response(status="404 Not Found", headers=["X-Error-Code: RepoNotFound"])
    hosts.add_route("https://hub.test/api/models/corp/gone/commits/main", missing)
    url = "https://hub.test/corp/{}/resolve/main/config.json"
    assert fetch_url(url.format("gone")).getheader("x-error-code") == "RepoNotFound"
    assert "has no release date" in fetch_url(url.format("undated")).reason


def test_xet_token_stays_in_broker(host, hub, fetch_url):
    response = fetch_url("https://hub.test/api/models/corp/model/xet-read-token/main")
    assert registries.XET_TOKEN not in f"{response.headers}{response.data}"
    placeholder = "Bearer " + json.loads(response.data)["accessToken"]
    file_hash = registries.compute_sha256(b"fileweights old")
    url = f"https://cas.test/v2/reconstructions/{file_hash}"
    [[xorb]] = json.loads(fetch_url(url, authorization=placeholder).data)["xorbs"].values()
    assert fetch_url(xorb["url"]).data.endswith(b"weights old")
    for token in (placeholder.replace(OLD_COMMIT, YOUNG_COMMIT), f"Bearer {registries.XET_TOKEN}"):
        assert fetch_url(url, authorization=token).status == 403
    assert fetch_url(url.replace("cas.", "files."), authorization=placeholder).status == 403
    publish_rules(host, HUB_RULES, deny="corp/*")
    assert fetch_url(url, authorization=placeholder).status == 403


def test_range_works_through_gate_with_credential(host, hosts, fetch_url):
    url = f"https://hub.test/corp/model/resolve/{OLD_COMMIT}/data.parquet"
    signed_url = hosts.add_signed_file(url, b"0123456789")
    host.publish(
        HUB_RULES[0] | {"credential": "key", "packages": {"min_age": "0d"}},
        credentials={"key": {"host": "hub.test", "header": "x-key"}},
        secrets={"key": "hub-token-0123456789"},
    )
    hosts.add_route(url, build_response(b"0123456789"))
    response = fetch_url(signed_url, range="bytes=2-4")
    assert (response.status, response.data) == (206, b"234")


def test_oci_token_is_pull_only_and_stays_in_broker(host, hosts, upstream, fetch_url):
    registry = registries.OciRegistry(hosts, password=registries.OCI_PASSWORD)
    registry.add_image("corp/app", "1")
    registry.token_suffix = "0123456789"
    registries.publish_private_oci(host)
    assert fetch_url("https://registry.test/v2/").status == 200
    assert fetch_url(MANIFEST_URL, authorization="Bearer guest").status == 200
    assert list(registry.scopes.values()) == [["repository:corp/app:pull"]]
    assert host.records(verdict="allow", host="auth.test", credential="robot", package="corp/app")
    hosts.add_route(
        f"{MANIFEST_URL}.echo",
        lambda request: build_response(request.header("authorization").encode(), "404 Not Found"),
    )
    assert b"token0" not in fetch_url(f"{MANIFEST_URL}.echo").data
    assert fetch_url("https://auth.test/token?service=registry&scope=a").status == 403
    assert fetch_url(MANIFEST_URL, "PUT").status == 403
    registry.scopes.clear()
    response = fetch_url(MANIFEST_URL)
    assert (response.status, response.getheader("www-authenticate")) == (401, None)
    assert fetch_url(MANIFEST_URL).status == 200


def test_oci_credential_does_not_reach_token_route_by_plain_rule(host, hosts, fetch_url):
    realm = "https://registry.test/token"
    registry = registries.OciRegistry(hosts, password=registries.OCI_PASSWORD, realm=realm)
    registry.add_image("corp/app", "1")
    registries.publish_private_oci(host, {"host": "registry.test", "paths": "/token"})
    assert fetch_url(f"{realm}?service=registry&scope=repository:corp/app:push").status == 401
    assert fetch_url(MANIFEST_URL).status == 200


def test_oci_token_request_keeps_realm_query_except_scope(host, hosts, upstream, fetch_url):
    realm = "https://auth.test/token?tenant=7&scope=repository:corp/app:push"
    registries.OciRegistry(hosts, realm=realm).add_image("corp/app", "1")
    host.publish(*OCI_RULES)
    assert fetch_url(MANIFEST_URL).status == 200
    query = "tenant=7&service=registry&scope=repository%3Acorp%2Fapp%3Apull"
    assert f"/token?{query}" in [request.target for request in upstream.requests]


def test_oci_token_service_must_be_declared(host, hosts, fetch_url):
    registries.OciRegistry(hosts).add_image("corp/app", "1")
    host.publish(OCI_RULES[0])
    [error] = json.loads(fetch_url(MANIFEST_URL).data)["errors"]
    assert "{host: auth.test, preset: oci-auth}" in error["message"]
    registries.publish_private_oci(host, bound_hosts="registry.test")
    assert "only if its `host` names that host" in fetch_url(MANIFEST_URL).reason
    assert "auth.test" not in host.network.resolved
