import pytest

from casemate.policy.guest import guest_settings
from casemate.policy.placeholders import PLACEHOLDER

GCP = {
    "folder": 1234,
    "billing_account": "ABCDEF-ABCDEF-ABCDEF",
    "project_prefix": "acme-sandbox",
    "audit_project": "acme-sandbox-audit",
}


def cause(folders, *rules, **options):
    return folders.problem(folders.profile(*rules), **options).cause


def test_wildcards_over_public_suffixes_are_refused(folders):
    for host in ["*.com", "**.co.uk", "*.github.io", "*.test", "**.amazonaws.com", "*.公司.cn"]:
        assert "public suffix" in cause(folders, {"host": host})
    assert "public suffix" in folders.problem({"credentials": {"c": {"host": "*.com"}}}).cause
    assert folders.matcher({"host": "**.example.co.uk"}, {"host": "me.github.io"})


def test_never_allow_refuses_exact_overlapped_and_apex_rules(folders):
    org = {"guardrails": {"never_allow": ["**.paste.a.test", "Bad.b.test."]}}
    for host in ["paste.a.test", "x.y.paste.a.test", "*.paste.a.test", "*.a.test", "**.b.test"]:
        assert "never_allow" in cause(folders, {"host": host}, org=org)
    assert folders.tenant(folders.profile({"host": "notpaste.a.test"}), org)


def test_lifetime_is_bound_by_the_guardrail(folders):
    org = {"guardrails": {"max_lifetime": "10m"}}
    assert "max_lifetime" in folders.problem(folders.profile(lifetime="11m"), org).cause
    assert folders.tenant(folders.profile(), org).profile("p").lifetime == 600


def test_region_is_bound_by_the_guardrail(folders):
    org = {"guardrails": {"regions": ["us-central1"]}}
    assert "regions" in folders.problem({"hosts": {"region": "asia-east1"}}, org).cause


def test_a_broken_guardrail_is_not_blamed_on_tenants(folders):
    org = {"guardrails": {"max_lifetime": "7 weeks"}}
    assert folders.problem(folders.profile(lifetime="3d"), org).file == "org.yaml"


@pytest.mark.parametrize("name", ["audit", "a-rather-long-tenant", "Team", "a_b", "a-", "1a"])
def test_tenant_names_must_fit_project_ids(folders, name):
    file = f"tenants/{name}.yaml"
    assert folders.problem({}, {"gcp": GCP}, {file: {}}).file == file


def test_a_credential_stays_with_its_hosts(folders):
    for host in ["b.test", "*.a.test", "**.wide.test", "wide.test", "x.api.a.test"]:
        assert "bound to" in cause(folders, {"host": host, "credential": "one"})
    assert "bound to no host" in folders.problem({"credentials": {"c": {"env": "C"}}}).cause


def test_a_credential_needs_https(folders):
    rule = {"host": "api.a.test", "credential": "one"}
    assert "clear text" in cause(folders, rule | {"protocol": "http"})
    assert "raw tcp" in cause(folders, rule | {"protocol": "tcp", "port": 443})
    assert "TRACE" in cause(folders, rule | {"methods": ["GET", "trace"]})


def credential_cause(folders, **keys):
    return folders.problem({"credentials": {"c": {"host": "a.test", **keys}}}).cause


def test_a_credential_cannot_take_over_framing_or_host(folders):
    for header in ["Host", "content-length", "Transfer_Encoding", "X-Forwarded-Host", "Upgrade"]:
        assert "framed or routed" in credential_cause(folders, header=header)
    assert "not a header name" in credential_cause(folders, header="a: b\r\nHost")


def test_a_format_cannot_inject_headers(folders):
    for text in ["{secret}\r\nHost: b.test", "{secret} {secret.__class__}", "é{secret}"]:
        assert "line break" in credential_cause(folders, format=text)


def test_a_pasted_secret_is_not_repeated(folders):
    for keys in [{"format": "Bearer hush"}, {"value": "hush"}, {"host": "https://u:hush@a.test"}]:
        problem = folders.problem({"credentials": {"c": {"host": "a.test", **keys}}})
        assert "hush" not in str(problem)


def test_tcp_refuses_what_it_cannot_enforce(folders):
    rule = {"host": "db.test", "protocol": "tcp", "port": 5432}
    for keys in [{"methods": ["GET"]}, {"paths": ["/a"]}, {"preset": "apt-mirror"}]:
        assert "not be enforced" in cause(folders, rule | keys)
    assert "no default port" in cause(folders, {"host": "db.test", "protocol": "tcp"})
    assert "port 53" in cause(folders, rule | {"port": 53})


def test_one_port_has_one_protocol(folders):
    rules = [{"host": "**.a.test", "protocol": "tcp", "port": 443}, {"host": "api.a.test"}]
    assert "both https and tcp" in cause(folders, *rules)
    assert "both https and tcp" in cause(folders, *reversed(rules))


def test_rival_credentials_are_refused_where_they_overlap(folders):
    one = {"host": "*.wide.test", "credential": "one", "methods": "GET", "paths": "/repos/*/a"}
    two = {"host": "x.wide.test", "credential": "two"}
    for keys in [{}, {"paths": "/repos/x/**"}, {"paths": "/**/a", "methods": ["GET", "PUT"]}]:
        assert "different credentials" in cause(folders, one, two | keys)
        assert "different credentials" in cause(folders, two | keys, one)
    for keys in [{"paths": "/repos/*/b"}, {"methods": "POST"}, {"port": 8443}]:
        assert folders.matcher(one, two | keys)


def test_comparing_rival_credentials_has_a_limit(folders, monkeypatch):
    def rules(glob):
        return [
            {"host": "api.a.test", "credential": name, "paths": [glob.format(name, n)]}
            for name in ("one", "two")
            for n in range(50)
        ]

    monkeypatch.setattr("casemate.policy.overlaps.MAX_STEPS", 2000)
    for glob in ("/**/{}{}", "/{}{}-*/x"):
        assert "too many wildcards" in cause(folders, *rules(glob))
    assert folders.matcher(*rules("/{}{}/*/x"))


def test_presets_are_read_only_and_name_one_host(folders):
    rule = {"host": "m.test", "preset": "python-index"}
    assert not folders.matcher(rule).decide("https", "m.test", 443, "POST").allowed
    assert "read-only" in cause(folders, rule | {"methods": ["POST"]})
    assert "one host" in cause(folders, rule | {"host": "*.m.test"})
    assert "one index" in cause(folders, rule, rule | {"host": "n.test"})


def test_guests_get_placeholders_and_registry_settings(folders):
    source = folders.profile(
        {"host": "api.anthropic.com", "credential": "llm"},
        {"host": "py.test", "preset": "python-index", "port": 8443, "base_path": "/repo/simple/"},
        {"host": "apt.test", "preset": "apt-mirror", "protocol": "http"},
    )
    source["profiles"]["bare"] = {}
    tenant = folders.tenant(source)
    settings, url = guest_settings(tenant, "p"), "https://py.test:8443/repo/simple/"
    assert settings.env == {
        "ANTHROPIC_API_KEY": PLACEHOLDER,
        "PIP_INDEX_URL": url,
        "UV_DEFAULT_INDEX": url,
    }
    assert url in settings.files["/etc/pip.conf"]
    sources = settings.files["/etc/apt/sources.list.d/casemate.sources"]
    assert "URIs: http://apt.test/debian/\nSuites: trixie\n" in sources
    assert vars(guest_settings(tenant, "bare")) == {"env": {}, "files": {}}
