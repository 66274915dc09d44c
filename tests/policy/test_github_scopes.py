"""The requests that a credential with the github preset accompanies."""

import pytest

from casemate.policy.matcher import Matcher

GITHUB = {"preset": "github", "repositories": ["corp/app", "corp/lib-*"], "branches": "agent/*"}
HOSTS = ("github.com", "api.github.com")


def build_matcher(folders, *extra_rules, credential=GITHUB, **profile):
    rules = [*({"host": host, "credential": "hub"} for host in HOSTS), *extra_rules]
    source = {"credentials": {"hub": credential}, "profiles": {"p": {"egress": rules, **profile}}}
    return Matcher(folders.tenant(source), "p")


def decide_request(matcher, request_line):
    method, url = request_line.split()
    host, _, path = url.partition("/")
    return matcher.decide("https", host, 443, method, f"/{path}")


@pytest.mark.parametrize(
    "request_line",
    [
        "GET github.com/Corp/App.git/info/refs?service=git-upload-pack",
        "POST github.com/corp/lib-a/git-receive-pack",
        "GET api.github.com/repos/corp/app",
        "GET api.github.com/repos/corp/app/branches/agent%2Fa",
        "GET github.com/corp/app/archive/refs/heads/agent%2Fa.tar.gz",
        "HEAD github.com/corp/app/releases/download/v1/app.zip",
        "GET github.com/corp/app/releases/latest/download/app.zip",
        "GET github.com/corp/app/raw/main/README.md",
        "POST github.com/corp/app.git/info/lfs/objects/batch",
        "POST api.github.com/repos/corp/app/pulls/1/comments/2/replies",
        "POST api.github.com/repos/corp/app/pulls",
        "POST api.github.com/repos/corp/app/issues/1/comments",
    ],
)
def test_the_credential_accompanies_requests_in_its_scope(folders, request_line):
    assert decide_request(build_matcher(folders), request_line).credential == "hub"


@pytest.mark.parametrize(
    "request_line",
    [
        "GET github.com/corp/other.git/info/refs",
        "GET github.com/corp%2Fapp/x/info/refs",
        "GET github.com/corp/app/settings",
        "POST github.com/corp/app/git-receive-pack;a",
        "GET api.github.com/repos/corp/application",
        "GET api.github.com/repos/corp",
        "GET api.github.com/repositories/1",
        "POST api.github.com/graphql",
        "POST api.github.com/repos/corp/app/pulls/1/reviews",
        "GET github.com/corp/other/archive/main.zip",
        "POST github.com/corp/app/archive/main.zip",
        "GET github.com/corp/app/releases/new",
        "PUT github.com/corp/app.git/info/lfs/objects/batch",
        "POST github.com/corp/app.git/info/lfs/locks",
        "PUT api.github.com/repos/corp/app/contents/a",
        "PATCH api.github.com/repos/corp/app/git/refs/heads/main",
        "PUT api.github.com/repos/corp/app/pulls/1/merge",
        "POST api.github.com/repos/corp/app/actions/runners/registration-token",
    ],
)
def test_requests_outside_the_scope_are_denied(folders, request_line):
    assert not decide_request(build_matcher(folders), request_line).allowed


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("request_line", "is_allowed"),
    [
        ("GET github.com/public/lib.git/info/refs?service=git-upload-pack", True),
        ("POST GitHub.com./public/lib.git/git-upload-pack", True),
        ("POST github.com/public/lib.git/info/lfs/objects/batch", True),
        ("GET api.github.com/search/code?q=a", True),
        ("POST github.com/public/lib.git/git-receive-pack", False),
        ("POST github.com/public/lib.git/info%2Flfs/objects/batch", False),
        ("POST github.com/api/v3/git-upload-pack", False),
        ("POST api.github.com/public/lib/git-upload-pack", False),
        ("POST api.github.com/gists", False),
        ("PUT api.github.com/repos/corp/app/pulls/1/merge", False),
    ],
)
def test_a_plain_rule_adds_only_anonymous_reads(folders, read_only, request_line, is_allowed):
    matcher = build_matcher(folders, *({"host": host} for host in HOSTS), read_only=read_only)
    decision = decide_request(matcher, request_line)
    assert (decision.allowed, decision.guarded) == (is_allowed, is_allowed)
    assert decision.credential is None


def test_an_anonymous_read_is_limited_to_the_plain_rule(folders):
    matcher = build_matcher(folders, {"host": "github.com", "paths": "/public/**"})
    request_line = "GET github.com/public/lib/archive/main.zip"
    decision = decide_request(matcher, request_line)
    assert decision.allowed and decide_request(matcher, request_line) is decision
    assert not decide_request(matcher, "GET github.com/other/lib/archive/main.zip").allowed


def test_an_anonymous_read_does_not_bypass_a_package_gate(folders):
    gate = {"host": "github.com", "preset": "npm-registry", "packages": {"deny": "bad"}}
    plain = {"host": "github.com", "paths": "/bad"}
    rules = [gate | {"credential": "hub"}, plain]
    source = {"credentials": {"hub": GITHUB}, "profiles": {"p": {"egress": rules}}}
    matcher = Matcher(folders.tenant(source), "p")
    assert not decide_request(matcher, "GET github.com/bad").allowed
