"""What presets hold a credential to, and the checks on the keys that say so."""

import pytest

from casemate.policy.explain import explain
from casemate.policy.matcher import Matcher

OAUTH2 = {"token_url": "https://a.test/oauth/token", "client_id": "me", "networks": "10.1.0.0/16"}


def source(credential, *hosts, **more):
    egress = [{"host": host, "credential": "c"} for host in hosts]
    return {"credentials": {"c": credential}, "profiles": {"p": {"egress": egress}}, **more}


def allowed(folders, credential, *requests):
    parts = [(line.split()[0], *line.split()[1].split("/", 1)) for line in requests]
    matcher = Matcher(folders.tenant(source(credential, *{host for _, host, _ in parts})), "p")
    return [
        matcher.decide("https", host, 443, verb, f"/{path}").allowed for verb, host, path in parts
    ]


def test_presets_deny_what_mints_a_token(folders):
    client = {"host": "a.test", "oauth2": OAUTH2}
    assert allowed(folders, client, "GET a.test/v1", "POST a.test/oauth/token/") == [True, False]
    hosts = ["pubsub.googleapis.com", "iamcredentials.googleapis.com"]
    account = {"host": hosts, "gcp": {"service_account": "a@b.test"}}
    assert allowed(folders, account, *(f"POST {host}/" for host in hosts)) == [True, False]


@pytest.mark.parametrize(
    ("credential", "words"),
    [
        ({"preset": "github"}, "held to repositories"),
        ({"host": "a.test", "query": "k", "basic_user": "me"}, "already"),
        ({"host": "a.test", "branches": "main"}, "means nothing"),
        ({"host": "a.test", "aws": {"region": "r", "service": "sts"}}, "keys of its own"),
        ({"host": "a.test", "oauth2": OAUTH2 | {"token_url": "http://a.test"}}, "plain https"),
    ],
)
def test_a_credential_that_cannot_work_is_refused(folders, credential, words):
    assert words in folders.problem(source(credential)).cause


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([{"passthrough": True, "methods": "GET"}], "sees no request"),
        ([{"passthrough": True, "protocol": "http"}], "only https"),
        ([{"passthrough": "maybe"}], "switch"),
        ([{"passthrough": True}, {"paths": "/a"}], "both https and passthrough"),
        ([{"packages": {"deny": "a"}}], "only an index"),
        ([{"preset": "python-files"}], "has none"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_refused(folders, rules, words):
    profile = folders.profile(*({"host": "a.test"} | rule for rule in rules))
    assert words in folders.problem(profile).cause


def test_explain_says_what_passthrough_gives_up(folders):
    tenant = folders.tenant(folders.profile({"host": "a.test", "passthrough": True}))
    assert "cannot check Host" in explain(tenant, "p", "https://a.test/").notes[0]


def test_firewalls_learn_of_the_proxy_and_of_issuers(folders):
    proxy = {"host": "proxy.test", "port": 3128, "networks": "10.2.0.0/16"}
    tenant = folders.tenant(source({"host": "b.test", "oauth2": OAUTH2}, upstream={"proxy": proxy}))
    found = [(rule.port, str(*rule.networks)) for rule in tenant.destinations()]
    assert found == [(3128, "10.2.0.0/16"), (443, "10.1.0.0/16")]
    assert type(tenant).model_validate_json(tenant.model_dump_json()).digest == tenant.digest
