"""Holds every page to the code, without a host."""

import re
import subprocess
import tomllib
from itertools import chain
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from casemate.crypto.x509 import Authority
from casemate.policy.credentials import Credential
from casemate.policy.load import load
from casemate.policy.org import Org
from casemate.policy.tenant import Profile, TenantFile
from casemate.triage import decisions
from tests.docs.generate import anchor, generated
from tests.rigs import commands
from tests.rigs.docs import PAGES, ROOT, blocks, tokens

BLOCKS = [block for page in PAGES for block in blocks(page)]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

ORG = """\
version: 1
gcp:
  folder: "400100200300"
  billing_account: 01AB23-45CD67-89EF01
  project_prefix: corp
  audit_project: corp-logs
"""


def each_block(*languages):
    return pytest.mark.parametrize("block", [b for b in BLOCKS if b.language in languages], ids=str)


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def links(page):
    targets = [token.attrs["href"] for token in inline(page, "link_open")]
    targets += [token.attrs["src"] for token in inline(page, "image")]
    return [parts for parts in map(urlsplit, targets) if not parts.scheme]


def anchors(page):
    found = tokens(page)
    return {anchor(found[n + 1].content) for n, t in enumerate(found) if t.type == "heading_open"}


def as_tenant(example):
    """A whole tenant around an example, which may be a rule, or part of a profile or credential."""
    if isinstance(example, list):
        example = {"egress": example}
    if not example.keys() <= TenantFile.model_fields.keys():
        if example.keys() <= Profile.model_fields.keys():
            example = {"profiles": {"example": example}}
        elif example.keys() <= Credential.model_fields.keys():
            example = {"credentials": {"example": {"preset": "openai", **example}}}
    declared = example.setdefault("credentials", {})
    for profile in example.get("profiles", {}).values():
        for rule in profile.get("egress", ()):
            if "credential" in rule:
                declared.setdefault(rule["credential"], {"host": rule["host"]})
    if "credential" in (proxy := example.get("upstream", {}).get("proxy", {})):
        declared.setdefault(proxy["credential"], {"host": proxy["host"], "basic_user": "me"})
    for name in example.get("production", {}).get("credentials", ()):
        declared.setdefault(name, {"host": "a.example"})
    return {"version": 1, **example}


@each_block("yaml")
def test_each_yaml_example_loads(block, tmp_path):
    text = re.sub(r"sha256:(DIGEST|\w+…)", "sha256:" + "0" * 64, block.text)
    example, files = yaml.safe_load(text), {"org.yaml": ORG}
    if "decisions" in example:
        files["cve-decisions.yaml"] = text
    elif isinstance(example, dict) and example.keys() <= Org.model_fields.keys():
        files["org.yaml"] = text if "version" in example else f"version: 1\n{text}"
    else:
        # A whole file goes in as it is written.
        whole = "version" in example
        files["tenants/research.yaml"] = text if whole else yaml.safe_dump(as_tenant(example))
    files |= dict.fromkeys(re.findall(r"\bimages/\S+", text), "")
    files |= {
        name: Authority.create("CA").certificate_pem for name in re.findall(r"\S+\.pem", text)
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert load(tmp_path).tenants or "tenants/research.yaml" not in files
    assert decisions.read(tmp_path) or "decisions" not in example


@each_block("sh", "console")
def test_each_shell_example_parses(block):
    script = block.text
    if block.language == "console":
        script = "\n".join(re.findall(r"^\$ (.*)", script, re.MULTILINE))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    for arguments in commands.calls(script):
        commands.parse(arguments)


@each_block("python")
def test_each_python_example_compiles(block):
    assert compile(block.text, str(block), "exec")


@each_page
def test_each_command_that_the_text_names_exists_with_its_options(page):
    for span in inline(page, "code_inline"):
        if not span.content.startswith("casemate "):
            continue
        words = span.content.split(" -- ")[0].split()[1:]
        command = commands.disarmed()
        while words and re.fullmatch("[a-z][a-z-]*", words[0]) and hasattr(command, "commands"):
            command = command.commands.get(words.pop(0))
            assert command, span.content
        options = {"--help", *(name for each in command.params for name in each.opts)}
        assert set(re.findall(r"--[a-z-]+", " ".join(words))) <= options, span.content


@each_page
def test_links_and_anchors_resolve(page):
    for link in links(page):
        target = (page.parent / unquote(link.path)).resolve() if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_lists_every_page():
    assert set(PAGES) - {ROOT / link.path for link in links(ROOT / "README.md")} == {
        ROOT / "README.md"
    }


def test_what_is_generated_is_current():
    stale = [name for name, text in generated().items() if (ROOT / name).read_text() != text]
    assert not stale, "run: ./dev docs"


def test_each_invariant_names_tests_that_a_guard_breaks():
    page = (ROOT / "docs/architecture.md").read_text().partition("## Invariants")[2]
    guards = "".join(path.read_text() for path in ROOT.glob("tests/guards/*.toml"))
    rows = re.findall(r"(?m)^\| \d+ \|.*\| (.*) \|$", page)
    assert rows
    for name in chain(*(row.split(", ") for row in rows)):
        assert f'"tests/{name.strip("`*")}' in guards, name


def test_the_architecture_page_has_the_sources_layout():
    page = (ROOT / "docs/architecture.md").read_text().partition("## The source")[2]
    paths, packages = (
        [re.findall("`(.*?)`", cell) for cell in re.findall(r"(?m)^\| (`.*?) \|", table)]
        for table in page.split("| packages |")
    )
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (contract,) = settings["tool"]["importlinter"]["contracts"]
    assert packages == [layer.split(" | ") for layer in contract["layers"]]
    named = {path for row in paths for path in row}
    assert all((ROOT / path).exists() for path in named)
    folders = {path.name for path in ROOT.glob("[a-z]*/")} - {"dist", "result"}
    assert folders <= {path.partition("/")[0] for path in named}
    tests = {path.parent.name for path in ROOT.glob("tests/*/*.py")}
    assert tests <= {*chain(*packages), *re.findall(r"`(\w+)/`", page)}
