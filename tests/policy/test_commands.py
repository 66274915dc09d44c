import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from casemate.cli.main import main
from casemate.policy.load import load
from casemate.policy.schema import schemas

ROOT = Path(__file__).parents[2]
TENANT = (Path(__file__).parent / "frozen/tenant-v1.yaml").read_text()


@pytest.fixture
def casemate(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["casemate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        output = capsys.readouterr()
        return stop.value.code, output.out or output.err

    return run


def test_init_passes_check_and_its_schema(casemate, tmp_path, monkeypatch):
    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path / "home"))
    assert casemate("init", tmp_path / "new")[0] == 0
    folder = tmp_path / "new/policies"
    assert casemate("check", "--policies", folder) == (0, "ok: 1 tenant, 2 profiles, 2 rules\n")
    files = [folder / "org.yaml", *folder.glob("tenants/*")]
    assert len(files) == 2
    for file in files:
        schema = file.parent / re.search(r"\$schema=(\S+)", file.read_text())[1]
        jsonschema.validate(yaml.safe_load(file.read_text()), json.loads(schema.read_text()))


@pytest.mark.parametrize("name", ["org.yaml", "org.yml", "tenants/dev.yaml"])
def test_init_never_overwrites(casemate, tmp_path, name):
    mine = tmp_path / "policies" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert casemate("init", tmp_path)[0] == 2
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]


def test_the_repository_policy_loads():
    assert load(ROOT / "policies").tenants


def test_the_schema_is_closed():
    schema = jsonschema.Draft202012Validator(json.loads(schemas()["schema/tenant.json"]))
    for rule in [
        {},
        {"host": "a", "line": 1},
        {"host": "a", "methods": []},
        {"host": "a", "port": 0},
    ]:
        assert not schema.is_valid({"version": 1, "profiles": {"p": {"egress": [rule]}}})


def test_check_reports_problems(casemate, folders):
    folder = folders.write('version: 1\n"\\e[2Jprofles": {}')
    status, text = casemate("check", "--policies", folder)
    assert status == 1
    assert f"{folder}/tenants/t.yaml:2: " in text
    assert "\x1b" not in text
    status, text = casemate("--policies", folder, "check", "--json")
    assert (status, json.loads(text)["problems"][0]["line"]) == (1, 2)
    assert casemate("check", "--policies", folder / "absent")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("t/work https://CRM.corp.test/v2/é?q=1#top --method post", 0, "tenants/t.yaml:21"),
        ("t/work crm.corp.test/v2/a", 0, "credential: crm"),
        ("t/work https://a.bücher.test", 0, "t.yaml:25"),
        ("t/work https://api.openai.com/v1/responses -X POST", 0, "must have a price"),
        ("t/work https://api.openai.com/v1/batches -X POST", 1, "opens only inference"),
        ("t/work tcp://db.corp.test:5432", 0, "t.yaml:27"),
        ("t/work postgres://me:pw@db.corp.test/app", 0, "t.yaml:27"),
        ("t/work https://crm.corp.test/v2/a --method DELETE", 1, "t.yaml:21 allows GET, POST"),
        ("t/work https://crm.corp.test/v2/../admin", 1, "dot segment"),
        ("t/work https://crm.corp.test@other.test/v2/a", 1, "{host: other.test}"),
        ("t/work http://crm.corp.test/v2/a", 1, "protocol: http"),
        ("t/work https://[::1]/", 1, "is an address"),
        ("t/work tcp://db.corp.test", 2, "tcp://HOST:PORT"),
        ("t/work https://a.test:99999", 2, "port"),
        ("t/work htps://a.test", 2, "did you mean 'https'"),
        ("t/wrok https://a.test", 2, "did you mean 'work'"),
        ("u/work https://a.test", 2, "no tenant 'u'"),
    ],
)
def test_explain(casemate, folders, arguments, status, words):
    result = casemate("explain", "--policies", folders.write(TENANT), *arguments.split())
    assert result[0] == status
    assert words in result[1]


def test_explain_names_the_kernel(casemate, folders):
    folder = folders.write({"profiles": {"small": {}, "large": {"kernel": "Debian"}}})

    def run_explain(profile, *options):
        return casemate("explain", "--policies", folder, f"t/{profile}", "a.test", *options)[1]

    assert "\nkernel: debian, which adds io_uring" in run_explain("large")
    assert "kernel" not in run_explain("small")
    kernels = [json.loads(run_explain(name, "--json"))["kernel"] for name in ("small", "large")]
    assert kernels == ["minimal", "debian"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [("debain", "did you mean 'debian'"), ("6.12", "minimal"), (["debian"], "list"), (None, "")],
)
def test_check_refuses_an_unknown_kernel(casemate, folders, value, expected):
    folder = folders.write({"profiles": {"p": {"kernel": value}}})
    status, text = casemate("check", "--policies", folder)
    assert status == 1 and expected in text
    assert "t.yaml:5: " in text and "kernel" in text.partition("t.yaml")[2]


def test_explain_applies_the_address_check_to_fixed_addresses(casemate, folders):
    folder = folders.write(TENANT.replace("10.1.0.9", "10.2.0.9"))
    url = "tcp://db.corp.test:5432"
    status, text = casemate("explain", "--policies", folder, "t/work", url, "--json")
    answer = json.loads(text)
    assert (status, answer["allowed"], answer["rule"]["line"]) == (1, False, 27)
    assert "`networks`" in answer["reason"]


@pytest.mark.parametrize("command", ["check", "explain t/work crm.corp.test/v2/a"])
def test_commands_import_nothing_heavy(folders, command):
    python = [sys.executable, "-X", "importtime", "-m", "casemate"]
    arguments = [*python, "--policies", folders.write(TENANT), *command.split()]
    log = subprocess.run(arguments, check=True, capture_output=True, text=True).stderr
    packages = set(re.findall(r"\| +(\w+)", log))
    assert "pydantic" in packages
    assert not {name for name in packages if re.match("pulumi|aiohttp|cryptography|rich", name)}
