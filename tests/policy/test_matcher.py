import itertools

import pytest

from casemate.policy.compiled import Guardrails
from casemate.policy.load import load
from casemate.policy.matcher import Matcher


def get(matcher, host="api.a.test", target="/", method="GET"):
    return matcher.decide("https", host, 443, method, target)


@pytest.mark.parametrize("profile", ["{}", "", "{egress: []}", "{egress: }", "{egress: null}"])
def test_no_rules_means_no_network(folders, profile):
    matcher = Matcher(folders.tenant(f"version: 1\nprofiles:\n  p: {profile}"), "p")
    for scheme, port in [("https", 443), ("http", 80), ("tcp", 22)]:
        assert not matcher.decide(scheme, "a.test", port).allowed
        assert matcher.rules("a.test", port) == []


def test_wildcards_match_by_label(folders):
    matcher = folders.matcher({"host": "*.a.test"}, {"host": "**.b.test"})
    for host in ["x.a.test", "X.A.test.", "x.b.test", "x.y.b.test"]:
        assert get(matcher, host).allowed
    for host in ["a.test", "xa.test", "x.y.a.test", "x.a.test.c.test", "b.test", "*.a.test"]:
        assert not get(matcher, host).allowed
        assert matcher.handling(host, 443) is None


def test_a_rule_allows_one_protocol_and_port(folders):
    matcher = folders.matcher(
        {"host": "a.test"},
        {"host": "b.test", "protocol": "http"},
        {"host": "c.test", "protocol": "tcp", "port": 5432},
    )
    tried = itertools.product(
        ["https", "http", "tcp"], ["a.test", "b.test", "c.test"], [80, 443, 5432]
    )
    assert [request for request in tried if matcher.decide(*request).allowed] == [
        ("https", "a.test", 443),
        ("http", "b.test", 80),
        ("tcp", "c.test", 5432),
    ]


def test_one_rule_must_allow_both_method_and_path(folders):
    matcher = folders.matcher(
        {"host": "api.a.test", "methods": ["GET"], "paths": ["/read/**"]},
        {"host": "api.a.test", "methods": ["POST"], "paths": ["/write"]},
    )
    assert get(matcher, target="/read/x/y?z").allowed
    assert get(matcher, target="/write", method="POST").allowed
    for method, target in [
        ("POST", "/read/x"),
        ("GET", "/write"),
        ("GET", "/reader/x"),
        ("GET", "/read"),
    ]:
        assert not get(matcher, target=target, method=method).allowed


def test_tunnels_and_odd_methods_are_denied(folders):
    matcher = folders.matcher({"host": "api.a.test", "credential": "one"})
    for method in ["CONNECT", "TRACK", "trace", ""]:
        assert not get(matcher, method=method).allowed


def test_a_path_must_be_allowed_however_the_server_reads_it(folders):
    paths = ["/files/*.txt", "/one/*", "/npm/**", "/projects/a%2Fb/*"]
    matcher = folders.matcher({"host": "api.a.test", "paths": paths})
    for target in ["/files/a.txt", "/%66iles/a.txt", "/npm/@scope%2fname", "/projects/a%2fb/x"]:
        assert get(matcher, target=target).allowed
    for target in ["/files/id.key;.txt", "/one/a%2fb", "/one%2fa", "/one/a%5cb", "/projects/a/b/x"]:
        assert not get(matcher, target=target).allowed
    assert get(matcher, target="/npm/../admin").malformed


def test_trace_gets_no_credential(folders):
    matcher = folders.matcher({"host": "api.a.test", "credential": "one"})
    assert get(matcher).credential == "one"
    assert get(matcher, method="TRACE").credential is None


def test_order_changes_nothing(folders):
    rules = [
        {"host": "*.wide.test", "paths": ["/keyed/**"], "credential": "one"},
        {"host": "x.wide.test", "networks": ["10.0.0.0/24"]},
        {"host": "x.wide.test", "methods": ["GET"], "networks": ["10.0.1.0/24"]},
    ]
    outcomes = set()
    for order in itertools.permutations(rules):
        matcher = folders.matcher(*order)
        decisions = [get(matcher, "x.wide.test", target) for target in ("/keyed/1", "/open")]
        outcomes.add(tuple((d.credential, d.networks, d.rule.meaning) for d in decisions))
    ((keyed, plain),) = outcomes
    assert (keyed[0], plain[0], len(plain[1])) == ("one", None, 2)


def test_never_allow_binds_even_if_check_was_bypassed(folders):
    tenant = folders.tenant(folders.profile({"host": "**.a.test"}))
    guardrails = Guardrails(never_allow=["**.paste.a.test"])
    matcher = Matcher(tenant.model_copy(update={"guardrails": guardrails}), "p")
    assert get(matcher).allowed
    for host in ["paste.a.test", "X.Y.Paste.a.test."]:
        assert "never_allow" in get(matcher, host).reason
        assert matcher.rules(host, 443) == []


def test_a_spend_cap_denies_routes_that_have_no_price(folders):
    paths = ["/v1/**", "/v1/messages/batches", "/v1/complete"]
    rule = {"host": "api.anthropic.com", "credential": "llm", "paths": paths}
    capped, free = folders.matcher(rule, limits={"spend": "0 USD"}), folders.matcher(rule)

    def allowed(matcher, method, path):
        return matcher.decide("https", "api.anthropic.com", 443, method, path).allowed

    for path in ("/v1/messages?beta=true", "/v1/messages/count_tokens"):
        assert allowed(capped, "POST", path)
    assert allowed(capped, "GET", "/v1/models")
    for path in ("/v1/messages/batches", "/v1/complete"):
        assert allowed(free, "POST", path) and not allowed(capped, "POST", path)


def test_an_encoded_query_mark_cannot_cut_a_path_short(folders):
    matcher = folders.matcher({"host": "api.a.test", "paths": ["/users/*/public", "/files/**"]})

    def allowed(path):
        return matcher.decide("https", "api.a.test", 443, "GET", path).allowed

    assert allowed("/users/me/public") and allowed("/files/why%3F/x")
    assert not any(allowed(f"/users/me{mark}/public") for mark in ("%3F", "%3f", "%23", "%253F"))


def test_a_denial_says_what_is_missing_and_omits_the_query(folders):
    matcher = folders.matcher({"host": "api.a.test", "methods": ["GET"]})
    reason = matcher.decide("tcp", "db.test", 5432).reason
    assert "{host: db.test, protocol: tcp, port: 5432}" in reason
    reason = get(matcher, method="POST", target="/x?token=hush").reason
    assert "POST '/x'" in reason
    assert "tenants/t.yaml:" in reason
    assert "hush" not in reason


@pytest.mark.slow
def test_ten_thousand_rules(folders):
    rules = [
        {"host": "api.a.test", "paths": [f"/r{n}/**"], "credential": ["one", "two"][n % 2]}
        for n in range(10_000)
    ]
    files = {f"tenants/t{n}.yaml": folders.profile(*rules[:5]) for n in range(200)}
    policy = load(folders.write(folders.profile(*rules), files=files))
    matcher = Matcher(policy.tenant("t"), "p")
    assert len(policy.tenants) == 201
    for n in range(10_000):
        assert get(matcher, target=f"/r{n}/x").credential == ["one", "two"][n % 2]


def test_one_glob_must_match_every_reading(folders):
    matcher = folders.matcher({"host": "api.a.test", "paths": ["/a/*", "/a/b/c"]})
    assert get(matcher, target="/a/b/c").allowed and not get(matcher, target="/a/b%2Fc").allowed
