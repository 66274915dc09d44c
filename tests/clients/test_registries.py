"""Real package managers through the gates, with only the guest's own settings."""

import json
import subprocess
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.rigs import registries
from tests.rigs.clients import require_program
from tests.rigs.registries import VirtualHosts, get_commit_id, publish_rules
from tests.rigs.services import serve_npm_package, serve_python_project

pytestmark = pytest.mark.clients


@pytest.fixture
def upstream(start_upstream):
    return start_upstream(*registries.HOST_NAMES)


@pytest.fixture
def hosts(upstream):
    return VirtualHosts(upstream)


def get_output(result):
    """Return both streams with whitespace collapsed, since clients wrap their messages."""
    return " ".join(f"{result.stdout} {result.stderr}".split())


@pytest.mark.parametrize("program", ["pnpm", "yarn"])
def test_npm_client_installs_older_release(broker_host, upstream, start_sandbox, program):
    serve_npm_package(upstream, "index.test", "@corp/tool", {"1.0.0": 30, "2.0.0": 3})
    broker_host.publish({"host": "index.test", "preset": "npm-registry"})
    sandbox = start_sandbox()
    (sandbox.home / "package.json").write_text('{"name": "app"}')
    sandbox.run(program, "add", "@corp/tool")
    manifest = json.loads((sandbox.home / "package.json").read_text())
    assert manifest["dependencies"] == {"@corp/tool": "^1.0.0"}
    assert broker_host.records(verdict="allow", package="@corp/tool", version="1.0.0")
    assert sandbox.run(program, "add", "@corp/tool@2.0.0", check=False).returncode
    assert not any("2.0.0" in request.target for request in upstream.requests)


def read_poetry_default_host():
    """Poetry has no setting for its default index, so the gate has to be on that host."""
    source = "from poetry.repositories.pypi_repository import PyPiRepository as R; print(R().url)"
    interpreter = Path(require_program("poetry")).read_text().splitlines()[0].removeprefix("#!")
    return urlsplit(subprocess.check_output([interpreter, "-c", source], text=True)).hostname


@pytest.mark.parametrize("uses_default_index", [True, False])
def test_poetry_installs_older_release(
    broker_host, start_upstream, start_sandbox, uses_default_index
):
    index_host = read_poetry_default_host() if uses_default_index else "index.test"
    upstream = start_upstream(index_host, "files.test")
    serve_python_project(upstream, "answer", {"1.0": 30, "2.0": 1}, "https://files.test/files")
    listing = registries.read_route(upstream, "/simple/answer/")
    registries.serve_python_release_pages(VirtualHosts(upstream), index_host, "answer", listing)
    broker_host.publish(
        {"host": index_host, "preset": "python-index"},
        {"host": "files.test", "preset": "python-files"},
    )
    sandbox = start_sandbox()
    project = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
    project += "[tool.poetry]\npackage-mode = false\n"
    (sandbox.home / "pyproject.toml").write_text(project)
    if not uses_default_index:
        assert sandbox.run("poetry", "add", "answer", check=False).returncode
        reason = broker_host.records(verdict="deny")[0]["reason"]
        assert reason.endswith("configure the tool to use https://index.test/simple/")
        sandbox.run("poetry", "source", "add", "gate", "https://index.test/simple/")
    sandbox.run("poetry", "add", "answer")
    assert sandbox.run("poetry", "run", "python", "-m", "answer").stdout == "1.0\n"
    assert sandbox.run("poetry", "add", "answer==2.0", check=False).returncode
    assert not any("answer-2.0" in request.target for request in upstream.requests)


@pytest.mark.parametrize("sumdb_url", ["https://sum.test", "https://goproxy.test/sumdb/sum.test"])
def test_go_gets_older_version_and_verifies_it(
    broker_host, upstream, hosts, start_sandbox, sumdb_url
):
    module = "code.test/Corp/answer"
    ages = {"v1.0.0": 40, "v1.1.0": 30, "v1.2.0": 1}
    records = registries.serve_go_module(hosts, module, ages, files_url="https://files.test")
    env = {"GOSUMDB": registries.serve_go_checksums(hosts, sumdb_url, records)}
    publish_rules(broker_host, registries.GO_RULES, allow=[module])
    sandbox = start_sandbox()
    (sandbox.home / "go.mod").write_text("module app\n\ngo 1.21\n")
    env["GOPATH"] = "/var/tmp/gopath"
    sandbox.run("go", "get", module, env=env)
    assert f"{module} v1.1.0" in (sandbox.home / "go.mod").read_text()
    assert any("/tile/" in request.target for request in upstream.requests)
    sandbox.run("go", "mod", "download", f"{module}@v1.0.0", env=env)
    for version in ("v1.2.0", "main"):
        result = sandbox.run("go", "mod", "download", f"{module}@{version}", env=env, check=False)
        assert result.returncode and f'add "{module}@v1.2.0"' in get_output(result)
    assert not any("v1.2.0.zip" in request.target for request in upstream.requests)


@pytest.mark.parametrize("token", [None, "cargo-registry-token"])
def test_cargo_fetches_older_release(broker_host, upstream, hosts, start_sandbox, token):
    registries.serve_cargo_crate(hosts, "answer", {"1.0.0": 30, "1.1.0": 1}, token=token)
    credential = {"host": ["index.test", "files.test"], "format": "{secret}"}
    broker_host.publish(
        *(rule | ({"credential": "key"} if token else {}) for rule in registries.CARGO_RULES),
        credentials={"key": credential},
        secrets={"key": token} if token else None,
    )
    sandbox = start_sandbox()
    sandbox.run("cargo", "new", "--lib", "--vcs", "none", "app")
    run_cargo = partial(sandbox.run, "cargo", cwd=sandbox.home / "app")
    run_cargo("add", "answer")
    run_cargo("fetch")
    assert list(sandbox.home.glob(".cargo/registry/cache/*/answer-1.0.0.crate"))
    assert run_cargo("update", "answer", "--precise", "1.1.0", check=False).returncode
    assert not any("1.1.0" in request.target for request in upstream.requests)


@pytest.mark.parametrize("uses_xet", [True, False])
def test_huggingface_hub_downloads_older_commit(
    broker_host, upstream, hosts, start_sandbox, uses_xet
):
    registries.serve_hub_model(hosts, "corp/model", {"old": 30, "young": 1})
    publish_rules(broker_host, registries.HUB_RULES)
    sandbox = start_sandbox()
    source = """
        import pathlib, huggingface_hub as hub
        print(open(hub.hf_hub_download("corp/model", "model.bin", cache_dir="a")).read())
        snapshot = pathlib.Path(hub.snapshot_download("corp/model", cache_dir="b"))
        print(snapshot.name, *(path.read_text() for path in sorted(snapshot.iterdir())))
    """
    env = {"HF_HUB_DISABLE_XET": str(int(not uses_xet))}
    assert sandbox.run_python(source, env=env).stdout.splitlines() == [
        "weights old",
        f'{get_commit_id("old")} {{"label": "old"}} weights old',
    ]
    assert any("/xorbs/" in request.target for request in upstream.requests) == uses_xet
    result = sandbox.run("hf", "download", "corp/model", "--revision", "young", check=False)
    assert result.returncode and "is younger than 7d" in get_output(result)


@pytest.mark.parametrize("is_private", [False, True])
def test_skopeo_pulls_and_cannot_push(broker_host, upstream, hosts, start_sandbox, is_private):
    password = registries.OCI_PASSWORD if is_private else None
    registry = registries.OciRegistry(hosts, password=password)
    digest, layer = registry.add_image("corp/app", "1")
    registry.add_image("other/app", "1")
    if is_private:
        registries.publish_private_oci(broker_host)
    else:
        publish_rules(broker_host, registries.OCI_RULES, allow=["corp/*"])
    sandbox, image = start_sandbox(), "docker://registry.test/corp/app:1"
    sandbox.run("skopeo", "copy", image, "dir:image")
    assert (sandbox.home / "image" / digest.removeprefix("sha256:")).read_bytes() == layer
    assert json.loads(sandbox.run("skopeo", "inspect", image).stdout)["RepoTags"] == ["1"]
    assert list(registry.scopes.values()) == [["repository:corp/app:pull"]]
    assert sandbox.run("skopeo", "copy", "dir:image", f"{image}-copy", check=False).returncode
    assert {request.method for request in upstream.requests} == {"GET", "HEAD"}
    result = sandbox.run("skopeo", "inspect", image.replace("corp", "other"), check=False)
    assert ("the package other/app is not in" in result.stderr) != is_private
