import itertools
import json
import random
from datetime import UTC, datetime

import pytest

from casemate.crypto.apikeys import ApiKey, KeyStore
from casemate.crypto.secrets import SecretStore
from casemate.crypto.x509 import Authority
from casemate.evidence import diff, settings
from casemate.policy import cloud, compiled, egress, org
from casemate.policy import tenant as models
from casemate.policy.addresses import address_refusal
from casemate.policy.load import PolicyError, load
from casemate.policy.matcher import Matcher

API = {"host": "api.a.test"}
GITHUB = {"preset": "github", "repositories": ["corp/app"]}
PIN = "sha256:" + "0" * 64
INDEX = {"host": "index.a.test", "preset": "python-index"}


@pytest.fixture
def compare(casemate, folders):
    def run(old, new, *options):
        sides = (folders.write(side) if isinstance(side, dict) else side for side in (old, new))
        return casemate("diff", *sides, *options)

    return run


@pytest.fixture
def said(compare):
    """The exit status, and each change without its place."""

    def run(old, new):
        status, output = compare(old, new, "--json")
        changes = json.loads(output)["changes"]
        return status, [f"{diff.MARKS[each['effect']]} {each['text']}" for each in changes]

    return run


def test_a_new_grant_is_said_in_plain_words(folders, compare):
    old = folders.profile(API | {"methods": "GET", "credential": "one"})
    new = folders.profile(API | {"methods": ["GET", "POST"], "credential": "one"})
    status, output = compare(old, new)
    first, last = output.splitlines()
    assert first.startswith("+ t/p can now POST to api.a.test with credential one (tenants/t.yaml:")
    assert (status, last) == (1, "This widens access in 1 way.")
    status, output = compare(new, old)
    assert status == 0 and "- t/p can no longer POST to api.a.test with credential one" in output


def test_order_spelling_and_grouping_are_no_change(folders, compare):
    old = folders.profile(
        API | {"methods": ["GET", "PUT"], "paths": ["/v1/*/x", "/v1/*/y"]},
        {"host": "**.b.test", "networks": "10.0.0.0/23"},
        memory="1GiB",
    )
    new = folders.profile(
        {"host": "**.b.test", "networks": ["10.0.1.0/24", "10.0.0.0/24"]},
        {"host": "*.c.b.test", "methods": "POST", "paths": "/z*"},
        {"host": "API.a.test.", "methods": ["put", "GET"], "paths": "/v1/*/y"},
        API | {"methods": "GET", "paths": ["/v1/*/x", "/v1/a*/x"]},
        API | {"methods": "PUT", "paths": "/v1/*/x"},
        memory="1024 MiB",
    )
    assert compare(old, new) == compare(new, old) == (0, "Access is unchanged.\n")


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ({"paths": "/a/*"}, {"paths": "/a/**"}, "send any request to api.a.test at /a/**"),
        ({"methods": "GET"}, {}, "send any request but GET to api.a.test"),
        ({}, {"host": "*.a.test"}, "send any request to *.a.test"),
        ({}, {"passthrough": True}, "open uninspected TLS connections to api.a.test"),
        ({}, {"credential": "one"}, "send any request to api.a.test with credential one"),
        ({"preset": "npm-registry"}, {"methods": ["GET", "HEAD"]}, "GET and HEAD from api.a.test"),
        (
            {"networks": "10.0.0.0/24"},
            {"networks": "10.0.0.0/23"},
            "send any request to api.a.test, even at an address in 10.0.0.0/23",
        ),
    ],
)
def test_each_part_of_a_rule_can_widen(folders, said, old, new, text):
    old, new = folders.profile(API | old), folders.profile(API | new)
    status, changes = said(old, new)
    assert (status, changes[0]) == (1, f"+ t/p can now {text}")
    assert said(new, old)[0] == 0


def test_removing_a_rule_widens_if_it_held_another_back(said):
    def policy(*rules):
        return {"credentials": {"git": GITHUB}, "profiles": {"p": {"egress": list(rules)}}}

    plain, scoped = {"host": "github.com"}, {"host": "github.com", "credential": "git"}
    status, changes = said(policy(plain, scoped), policy(plain))
    assert status == 1
    assert changes[0] == "+ t/p can now reach github.com outside the scope of credential git"
    assert said(policy({"host": "*.a.test"}, INDEX), policy({"host": "*.a.test"}))[0] == 1
    assert said(policy(API, scoped), policy(API))[0] == 0
    status, changes = said(policy(API, INDEX), policy(API))
    assert status == 1 and "by plain rules, outside the python-index gate" in changes[0]
    assert said(policy(scoped | {"methods": "POST"}, INDEX), policy())[0] == 0


def profile(**keys):
    return {"profiles": {"p": keys}}


@pytest.mark.parametrize(
    ("tight", "loose", "text"),
    [
        (profile(limits={"spend": "5 USD"}), profile(), "t/p: `limits.spend` goes from 5 USD to"),
        (profile(limits={"requests": 0}), profile(limits={"requests": 1}), "goes from 0 to 1"),
        (profile(), profile(lifetime="2h"), "t/p: `lifetime` goes from 1h to 2h"),
        (profile(), profile(aliases="agent"), "t/p: `aliases` gains agent"),
        (profile(read_only=True), profile(), "t/p: `read_only` goes from true to false"),
        (profile(), profile(production=True), "t/p: `production` goes from false to true"),
        (profile(), profile(kernel="debian"), "`kernel` goes from minimal to debian, which adds"),
        ({"production": {"hosts": "db.test"}}, {}, "t: `production.hosts` loses db.test"),
        ({}, profile(), "t/p is a new profile"),
        ({}, {"access": {"operators": "user:a@b.test"}}, "`access.operators` gains user:a@b.test"),
        ({}, {"servers": {"address": "s.test"}}, "t: `servers` gains {address: s.test"),
        (
            {"credentials": {"git": GITHUB}},
            {"credentials": {"git": GITHUB | {"branches": "main"}}},
            "t: `credentials.git.branches` gains main",
        ),
        *(
            (profile(egress=[INDEX | {"packages": tight}]), profile(egress=[INDEX]), text)
            for tight, text in (
                ({"min_age": "8d"}, "t/p's python-index: `packages.min_age` goes from 8d to 7d"),
                ({"deny": "evil"}, "`packages.deny` loses evil"),
                ({"allow": "good"}, "`packages.allow` goes from [good] to unset"),
            )
        ),
    ],
)
def test_settings_widen_one_way_and_narrow_the_other(said, tight, loose, text):
    status, (change,) = said(tight, loose)
    assert status == 1 and text in change
    status, (change,) = said(loose, tight)
    assert status == 0 and change.startswith("- ")


def test_a_new_profile_on_the_debian_kernel_says_what_that_adds(said):
    status, (_, change) = said({}, profile(kernel="debian"))
    assert status == 1 and change.startswith("+ t/p: `kernel` is debian, which adds io_uring")
    assert said(profile(), profile(kernel="minimal")) == (0, [])


def test_what_cannot_be_ordered_widens_both_ways(said):
    one, two = ({"upstream": {"addresses": {"a.test": at}}} for at in ("8.8.8.8", "9.9.9.9"))
    text = "+ t: `upstream.addresses.a.test` goes from [8.8.8.8] to [9.9.9.9]"
    assert said(one, two) == (1, [text]) and said(two, one)[0] == 1


def test_another_template_or_a_raw_connection_widens(said):
    def policy(**rule):
        admin = {"host": "db.test", "basic_user": "admin"}
        rule = {"host": "db.test", "port": 5432, **rule}
        return {"credentials": {"pg": admin}, **profile(egress=[rule])}

    one, two = (policy(protocol="postgres", credential="pg", template=name) for name in "ab")
    status, changes = said(one, two)
    assert status == 1 and "can now use its own copy of the database b on" in changes[0]
    assert said(one, policy(protocol="tcp"))[0] == 1


def gated(read_only=False, **gate):
    rule = API | {"paths": "/mcp"} | ({"mcp": {"tools": {"a": PIN}} | gate} if gate else {})
    return profile(egress=[rule], read_only=read_only)


@pytest.mark.parametrize(
    ("loose", "text"),
    [
        (gated(tools={"a": PIN, "b": PIN}), "call the tool b at the MCP server api.a.test"),
        (gated(tools={"a": "unpinned"}), "use the tool a with any description"),
        (gated(also="resources"), "read resources"),
        (gated(scan="record"), "get replies under `scan: record`"),
        (gated(), "send any request to api.a.test at /mcp"),
    ],
)
def test_each_part_of_an_mcp_gate_can_widen(said, loose, text):
    status, changes = said(gated(scan="block"), loose)
    assert status == 1 and changes[0].startswith(f"+ t/p can now {text}")
    assert said(loose, gated(scan="block"))[0] == 0


def test_a_new_pin_widens_and_so_does_what_passes_read_only_mode(said):
    assert said(gated(scan="block"), gated(tools={"a": PIN.replace("0", "1")}))[0] == 1
    assert said(gated(True), gated(True, scan="block"))[0] == 1
    reading = gated(scan="block")
    reading["profiles"]["p"]["egress"][0]["mcp"]["read_only"] = "a"
    assert said(gated(), reading)[0] == said(gated(scan="block"), reading)[0] == 1


def test_sizes_are_shown_and_are_not_access(said):
    assert said(profile(), profile(vcpus=2)) == (0, ["~ t/p: `vcpus` goes from 1 to 2"])


def test_guardrails_roots_keys_and_secrets_count(folders, said, monkeypatch, tmp_path):
    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path / "home"))
    old = folders.write({}, {"guardrails": {"never_allow": "bad.test"}})
    files = {"ca.pem": Authority.create("Corp").certificate_pem}
    new = folders.write({"upstream": {"ca": "ca.pem"}}, files=files)
    KeyStore(new, "t").create("ci", ("p",), datetime(2030, 1, 2, tzinfo=UTC))
    SecretStore(new, "t").set("one", b"value")
    status, changes = said(old, new)
    starts = (
        "+ org: `guardrails.never_allow` loses bad.test",
        "+ t: `upstream.ca` gains CN=Corp",
        "+ t/ci is a new API key, which opens p until 2030-01-02",
        "+ the secret t/one is set",
        "+ t's secrets will be sealed to a new key",
    )
    assert status == 1 and all(c.startswith(s) for c, s in zip(changes, starts, strict=True))
    assert said(new, old)[0] == 0


def test_every_judged_key_exists():
    known = {"ApiKey": ApiKey}
    for module in (cloud, compiled, egress, org, models):
        known |= vars(module)
    for name in settings.JUDGES:
        model, key = name.split(".")
        assert key in known[model].model_fields, name


def test_an_unreadable_policy_is_not_a_widening(folders, compare, tmp_path):
    status, output = compare({}, {"profile": {}})
    assert status == 2 and "tenants/t.yaml:3" in output
    (tmp_path / "empty").mkdir()
    assert compare(tmp_path / "empty", {})[1].startswith("+ t is a new tenant")


def test_markdown_keeps_names_as_text_and_fits_a_comment(folders, compare):
    hostile = {"credentials": {"c": API | {"format": "``` @all <b> {secret}"}}}
    status, output = compare({"credentials": {"c": API}}, hostile, "--markdown")
    heading, _, opening, line, closing = output.splitlines()
    assert (status, opening, closing) == (1, "```diff", "```") and line.startswith("+ ")
    assert heading == "### Casemate: This widens access in 1 way."
    many = folders.profile(*({"host": f"{'h' * 60}.n{n}.test"} for n in range(600)))
    output = compare(folders.profile(), many, "--markdown")[1]
    assert len(output) < 65536 and output.endswith("more changes.\n")


HOSTS = ("a.w.test", "b.a.w.test", "*.w.test", "**.w.test", "*.a.w.test")
SEGMENTS = ("a", "b", "*", "**", "a*", "*b", "", "a%2Fb", "simple")
TARGETS = [
    "/" + "/".join(path)
    for depth in (1, 2, 3)
    for path in itertools.product(("a", "b", "ab", "", "a%2Fb", "a%3Fb", "b;a"), repeat=depth)
] + ["/simple/a/", "/simple/b/", "/a/a-1.0.tar.gz", "/c/app/info/refs", "/c/other/info/refs"]
EXTRAS = (
    {"credential": "key"},
    {"credential": "git"},
    {"credential": "llm"},
    {"preset": "python-index", "packages": {"deny": "a"}},
    {"preset": "python-index"},
    {"preset": "python-files"},
    {"preset": "npm-registry"},
    {"passthrough": True},
    {"protocol": "tcp", "port": 443},
    {"networks": "10.0.0.0/24"},
    {"networks": "10.0.0.0/23"},
)


def some_rule(rng):
    rule = {"host": rng.choice(HOSTS), **(rng.choice(EXTRAS) if rng.random() < 0.5 else {})}
    if not {"passthrough", "protocol", "preset"} & set(rule):
        if rng.random() < 0.5:
            rule["methods"] = rng.sample(("GET", "POST"), rng.randint(1, 2))
        if rng.random() < 0.8:
            globs = (rng.choices(SEGMENTS, k=rng.randint(1, 3)) for _ in range(rng.randint(1, 2)))
            rule["paths"] = ["/" + "/".join(glob) for glob in globs]
    return rule


def mutated(rng, rules):
    rules = [dict(rule) for rule in rules]
    rule = rng.choice(rules)
    match rng.randrange(4):
        case 0:
            rules.remove(rule)
        case 1:
            rules.append(some_rule(rng))
        case 2:
            rule.pop(rng.choice(list(rule)))
        case _:
            rule.update([rng.choice(list(some_rule(rng).items()))])
    return rules


def reached(policy):
    matcher, found = Matcher(policy.tenant("t"), "p"), set()
    for host in ("a.w.test", "z.w.test", "b.a.w.test", "z.a.w.test", "y.z.w.test"):
        if matcher.decide("tcp", host, 443).allowed:
            found.add((host, "tcp"))
        for request in itertools.product(("GET", "POST"), TARGETS * bool(matcher.rules(host, 443))):
            if (decision := matcher.decide("https", host, 443, *request)).allowed:
                private = [at for at in ("10.0.0.1", "10.0.1.1") if decision.networks]
                private = [at for at in private if not address_refusal(at, decision.networks)]
                found |= {(host, *request, fact) for fact in (None, decision.credential, *private)}
    return found


@pytest.mark.parametrize("runs", [25, pytest.param(250, marks=pytest.mark.slow)])
def test_whatever_becomes_allowed_is_a_widening(folders, casemate, runs):
    rng, seen = random.Random(runs), []
    everywhere = {"host": "**.w.test"}
    credentials = {
        "key": everywhere,
        "git": everywhere | {"preset": "github", "repositories": "c/app"},
        "llm": everywhere | {"preset": "anthropic"},
    }
    while len(seen) < 2 * runs:
        rules = [some_rule(rng) for _ in range(rng.randint(1, 3))]
        sides = [
            folders.write({"credentials": credentials, **profile(egress=each, limits=limits)})
            for each in (rules, mutated(rng, rules))
            for limits in [{"spend": "1 USD"} if rng.random() < 0.9 else {}]
        ]
        try:
            access = [reached(load(side)) for side in sides]
        except PolicyError:
            continue
        for old, new in ((0, 1), (1, 0)):
            gained = access[new] - access[old]
            status, output = casemate("diff", sides[old], sides[new])
            assert status == 1 or not gained, (sides[old], sides[new], gained.pop(), output)
            seen.append((bool(gained), status))
    # Nor does it cry wolf: some of the rest gain only what these requests do not try.
    assert seen.count((True, 1)) > runs / 2 and seen.count((False, 0)) > 2 * seen.count((False, 1))


def test_a_workspace_widens_by_who_mounts_it_and_by_keeping_less(said):
    old = {"workspaces": {"a": {}, "b": {}}, "profiles": {"p": {}}}
    new = {
        "workspaces": {"a": {"checkpoints": 2, "save_every": "1m", "size": "8GiB"}},
        "profiles": {"p": {"workspaces": "a"}, "q": {"workspaces": "a"}},
    }
    assert said(old, new) == (
        1,
        [
            "+ t/p: `workspaces` gains a",
            "+ t/q is a new profile",
            "+ t/q can now mount the workspace a",
            "+ t: `workspaces.a.checkpoints` goes from 12 to 2",
            "+ t: the checkpoints of workspace a reach less far back",
            "- t: `workspaces.a.save_every` goes from 5m to 1m",
            "~ t: `workspaces.a.size` goes from 4GiB to 8GiB",
            "~ t no longer has the workspace b, whose files stay on its host",
        ],
    )
