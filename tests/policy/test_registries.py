"""The routes of each ecosystem, and how `check`, `explain`, `diff` and `suggest` treat gates."""

import random

import pytest

from casemate.evidence.diff import compare
from casemate.evidence.wording import EVERYWHERE, access
from casemate.policy.explain import explain
from casemate.policy.guest import guest_settings
from casemate.policy.load import load
from casemate.policy.notes import notes
from casemate.policy.packages import find_package
from casemate.policy.registries import ECOSYSTEM_BY_PRESET, ECOSYSTEMS
from casemate.policy.suggest import patched, review

DIGEST = "sha256:" + "a" * 64
# By preset: the name of a package, and the path of one of its files.
FILES = {
    "python-index": ("bad", "/packages/ab/cd/bad-1.0.tar.gz"),
    "npm-registry": ("@corp/bad", "/@corp/bad/-/bad-1.0.0.tgz"),
    "go-proxy": ("code.test/bad", "/code.test/bad/@v/v1.0.0.zip"),
    "cargo-registry": ("bad", "/crates/bad/1.0.0/download"),
    "huggingface-hub": ("corp/bad", "/corp/bad/resolve/main/model.bin"),
    "oci-registry": ("corp/bad", f"/v2/corp/bad/blobs/{DIGEST}"),
}


def build_rule(preset, host="index.test", **packages):
    return {"host": host, "preset": preset} | ({"packages": packages} if packages else {})


@pytest.mark.parametrize(
    ("preset", "target", "expected"),
    [
        ("python-index", "/pypi/A_b/1.0/json", ("release", "a-b", "1.0")),
        ("python-index", "/pypi/a/json", None),
        ("npm-registry", "/@a%2fb/next", ("release", "@a/b", "next")),
        ("npm-registry", "/-/npm/v1/attestations/a@1.0.0", ("metadata", "a", "1.0.0")),
        ("npm-registry", "/api/7/@a/b/-/@a/b-1.0.0.tgz", ("file", "@a/b", "1.0.0")),
        ("npm-registry", "/-/npm/v1/tokens", None),
        ("go-proxy", "/a.test/%21b/@v/v1.0.0-!r!c.mod", ("file", "a.test/B", "v1.0.0-RC")),
        ("go-proxy", "/a.test/b/@latest", ("release", "a.test/b", None)),
        ("go-proxy", "/sumdb/sum.test/lookup/a.test/b@v1.0.0", ("metadata", "a.test/b", "v1.0.0")),
        ("go-proxy", "/sumdb/sum.test/tile/8/0/x001/234.p/5", ("metadata", "", None)),
        ("go-proxy", "/a.test/b/@v/v1.zip%3F/c/@v/list", None),
        ("cargo-registry", "/3/a/abc", ("listing", "abc", None)),
        ("cargo-registry", "/crates/a-1/a-1-1.0.0-rc.1.crate", ("file", "a-1", "1.0.0-rc.1")),
        ("cargo-registry", "/ab/cd/other", None),
        ("huggingface-hub", "/datasets/a/b/resolve/x%2Fy/c", ("file", "datasets/a/b", "x/y")),
        ("huggingface-hub", "/a/resolve/resolve/main/b", ("file", "a", "resolve")),
        ("huggingface-hub", "/api/models/a/tree/v1/b?recursive=1", ("release", "a", "v1")),
        ("huggingface-hub", "/api/models/a/b/xet-write-token/main", None),
        ("huggingface-hub", "/api/models/a/xet-write-token/main", None),
        ("huggingface-hub", "/api/models/a/b/jwt", None),
        ("huggingface-hub", "/a/b.git/info/refs", None),
        ("oci-registry", "/v2/a/b/manifests/1.0", ("file", "a/b", "1.0")),
        ("oci-registry", "/v2/a/tags/list?n=5", ("tags", "a", None)),
        ("oci-registry", "/v2/_catalog", None),
        ("oci-registry", "/v2/a/blobs/uploads/1", None),
        ("oci-registry", "/v2/a:push%20repository:b/manifests/1", None),
    ],
)
def test_route(folders, preset, target, expected):
    decision = folders.matcher(build_rule(preset)).decide("https", "index.test", 443, "GET", target)
    package = find_package(decision.gates, target)
    assert (package and (package.kind, package.name, package.version)) == expected
    assert decision.allowed == bool(expected)


@pytest.mark.parametrize("preset", FILES)
def test_deny_list_applies_to_plain_rules(folders, preset):
    name, path = FILES[preset]
    matcher = folders.matcher(build_rule(preset, deny=name), {"host": "plain.test"})
    assert "packages.deny" in matcher.decide("https", "index.test", 443, "GET", path).reason
    for target in (path, f"/{path}/", path.replace("bad", "b%61d"), f"{path};a?b"):
        assert "packages.deny" in matcher.decide("https", "plain.test", 443, "GET", target).reason
    assert matcher.decide("https", "plain.test", 443, "PUT", path).allowed


def test_other_downloads_on_plain_rules_are_not_gated(folders):
    matcher = folders.matcher(
        *(build_rule(preset, f"{preset}.test", allow="none") for preset in FILES),
        {"host": "plain.test"},
    )
    for target in (
        "/dist/node-v20.1.0.tar.gz",
        "/docs/manual-1.2.zip",
        "/a/b/raw/main/c",
        "/v2/users/1",
        "/a/7/download",
        "/v2/shipments/manifests/1234",
        "/v1/tickets/resolve/17/comments",
        "/corp/simple/releases/download/v1.0/simple-1.0.tar.gz",
        "/pypi/tool/archive/refs/tags/tool-1.0.zip",
    ):
        decision = matcher.decide("https", "plain.test", 443, "GET", target)
        assert decision.allowed and not decision.guarded, target


@pytest.mark.parametrize(
    ("preset", "target"),
    [
        ("go-proxy", "/api/go/remote/code.test/bad/@v/v1.0.0.zip"),
        ("huggingface-hub", "/corp/bad/resolve/v1/model.bin"),
        ("huggingface-hub", "/corp/bad/resolve/main/weights"),
        ("huggingface-hub", "/api/models/corp/bad/xet-read-token/v1"),
        ("oci-registry", f"/v2/corp/bad/manifests/{DIGEST}"),
        ("python-index", "/packages/bad-1.0.zip"),
        ("cargo-registry", "/files/bad/1.0.0/download"),
    ],
)
def test_deny_list_applies_to_other_layouts(folders, preset, target):
    matcher = folders.matcher(build_rule(preset, deny=FILES[preset][0]), {"host": "plain.test"})
    assert "packages.deny" in matcher.decide("https", "plain.test", 443, "GET", target).reason


@pytest.mark.parametrize("preset", FILES)
def test_encoded_query_does_not_hide_file(folders, preset):
    name, path = FILES[preset]
    matcher = folders.matcher(build_rule(preset, deny=name), {"host": "plain.test"})
    for suffix in ("%3F/a", "%23/a", "%3F/good-1.0-py3-none-any.whl"):
        assert not matcher.decide("https", "plain.test", 443, "GET", path + suffix).allowed
    assert matcher.decide("https", "plain.test", 443, "GET", "/wiki/Why%3F/a").allowed


@pytest.mark.parametrize(
    "target",
    ["/npm/bad/-/bad-1.0.0.tgz", "/npm/bad/-//bad-1.0.0.tgz", "/a.test/b/@v/v0.0.0-2026-1a.zip"],
)
def test_python_index_serves_no_archive_of_other_ecosystem(folders, target):
    matcher = folders.matcher(
        build_rule("python-index", min_age="0d"), build_rule("npm-registry", "npm.test", deny="bad")
    )
    assert not matcher.decide("https", "index.test", 443, "GET", target).allowed


def test_mutated_paths_never_admit_denied_package(folders):
    rng = random.Random(1)
    insertions = ("/", "%2F", "%3F", ";", "@", "-", "%25", "/resolve/", "/-/", "!", "a" * 2000)
    for preset, (name, path) in FILES.items():
        matcher = folders.matcher(build_rule(preset, deny=name))
        for _ in range(200):
            index = rng.randrange(1, len(path))
            target = path[:index] + rng.choice(insertions) + path[index:]
            decision = matcher.decide("https", "index.test", 443, "GET", target)
            assert not decision.allowed or find_package(decision.gates, target).name != name


@pytest.mark.parametrize("preset", FILES)
def test_advice_and_suggestion_keep_gate(folders, preset):
    name, path = FILES[preset]
    source = folders.profile(build_rule(preset, deny=name))
    reason = explain(folders.tenant(source), "p", f"https://other.test{path}").decision.reason
    assert "the gate at" in reason and "{host: other.test}" not in reason
    denial = {"profile": "p", "scheme": "https", "host": "other.test", "port": 443}
    denial |= {"method": "GET", "target": path, "reason": reason}
    suggestions = review(folders.tenant(source), [denial]).suggestions
    assert all(set(each.rule) == {"host", "preset"} for each in suggestions)
    text = (folders.write(source) / "tenants/t.yaml").read_text()
    tenant = folders.tenant(patched(text, suggestions))
    decision = explain(tenant, "p", f"https://other.test{path}").decision
    assert not decision.allowed


def test_listing_on_other_registry_gets_no_rule(folders):
    tenant = folders.tenant(folders.profile(build_rule("python-index")))
    reason = explain(tenant, "p", "https://other.test/simple/a/").decision.reason
    assert reason.endswith("configure the tool to use https://index.test/simple/")
    denial = {"profile": "p", "scheme": "https", "host": "other.test", "port": 443}
    denial |= {"method": "GET", "target": "/simple/a/", "reason": reason}
    assert review(tenant, [denial]).suggestions == []


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([build_rule("npm-registry"), {"host": "index.test"}], "allows every download"),
        ([build_rule("oci-registry", min_age="1d")], "no release dates"),
        ([build_rule("go-sumdb")], "has none"),
        ([build_rule("go-proxy"), build_rule("go-proxy", "b.test")], "one index"),
        ([build_rule("oci-registry"), build_rule("oci-registry", deny="a")], "one index"),
        (
            [
                build_rule("oci-registry"),
                build_rule("oci-auth", "api.a.test") | {"credential": "one"},
            ],
            "credential of the registry",
        ),
    ],
)
def test_check_refuses(folders, rules, expected):
    assert expected in folders.problem(folders.profile(*rules)).cause


def test_check_notes_plain_rule_that_overlaps_gate(folders):
    def count_notes(rule):
        gate = build_rule("python-index", "index.a.test")
        return len(list(notes(folders.tenant(folders.profile(gate, rule)))))

    assert count_notes({"host": "*.a.test"}) == 1
    assert count_notes({"host": "index.a.test", "paths": "/maven/**"}) == 0
    assert count_notes({"host": "index.a.test", "methods": "POST"}) == 0


def test_explain_names_conditions(folders):
    rules = [build_rule("go-proxy"), build_rule("go-files", "*.a.test")]
    tenant = folders.tenant(folders.profile(*rules, build_rule("oci-registry", "oci.test")))
    assert "younger than 7d" in explain(tenant, "p", "index.test/a.test/b/@v/list").notes[0]
    assert "a response from index.test" in explain(tenant, "p", "b.a.test/blob").notes[0]
    assert explain(tenant, "p", "oci.test/v2/a/manifests/1").notes == ()


def test_diff_compares_each_oci_registry(folders):
    first = build_rule("oci-registry", "a.test", allow="a")
    second = build_rule("oci-registry", "b.test")
    before = folders.write(folders.profile(first, second))
    added = build_rule("oci-auth", "auth.test")
    after = folders.write(folders.profile(build_rule("oci-registry", "a.test"), second, added))
    text = "\n".join(map(str, compare(load(before), load(after), before, after)))
    assert "+ t/p's oci-registry https://a.test: `packages.allow`" in text
    assert "+ t/p can now fetch pull tokens, which the broker keeps, from auth.test" in text


def test_report_describes_each_preset(folders):
    rules = [build_rule(preset, f"{preset}.test") for preset in ECOSYSTEM_BY_PRESET]
    egress = folders.tenant(folders.profile(*rules)).profile("p").egress
    descriptions = {rule.preset: access(rule, rule.methods, [EVERYWHERE]) for rule in egress}
    assert all(text.startswith("fetch ") for text in descriptions.values())
    assert descriptions["cargo-files"] == "fetch Rust crates' files from cargo-files.test"


def test_guest_settings_point_at_each_registry(folders):
    rules = [build_rule(ecosystem.preset, f"{ecosystem.name}.test") for ecosystem in ECOSYSTEMS]
    settings = guest_settings(folders.tenant(folders.profile(*rules)), "p")
    expected = {
        "pnpm_config_registry": "https://npm.test/",
        "YARN_NPM_REGISTRY_SERVER": "https://npm.test",
        "GOPROXY": "https://go.test",
        "HF_ENDPOINT": "https://huggingface.test",
    }
    assert expected.items() <= settings.env.items()
    assert '"sparse+https://cargo.test:443/"' in settings.files["/.cargo/config.toml"]
    assert '["oci.test"]' in settings.files["/etc/containers/registries.conf.d/casemate.conf"]
