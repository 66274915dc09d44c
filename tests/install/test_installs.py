"""Installs Casemate as a newcomer would, on a machine that has no checkout."""

import re
import shutil

import pytest

from tests.rigs import docs, pythons
from tests.rigs.laptop import laptop

pytestmark = [pytest.mark.guest, pytest.mark.timeout(900)]

INSTALL, *QUICKSTART = docs.blocks(docs.ROOT / "docs/quickstart.md")
ACTIVATE = ". casemate-env/bin/activate\n"


@pytest.fixture(scope="module")
def machine(tmp_path_factory, wheel):
    """Follows the quickstart's first step with the wheel, and then what `up` says to do."""
    with laptop(tmp_path_factory.mktemp("laptop"), "dev") as machine:
        shutil.copy(wheel, machine.file("."))
        docs.follow([INSTALL], lambda script: machine.run(f"SOURCE=./{wheel.name}\n{script}"))
        first_try = f"{ACTIVATE}casemate init try >try.log 2>&1; cd try; casemate up --local"
        machine.refusal = machine.run(first_try, check=False)
        machine.run(re.search(r"sudo .*", machine.refusal.stderr)[0])
        yield machine


@pytest.fixture(scope="module")
def git_url(machine, sdist):
    shutil.copytree(sdist, machine.file("source"))
    commit = machine.run("""
        sudo chown -R "$(id -u)" source && cd source && git init -q && git add -A
        git -c user.name=Ada -c user.email=ada@corp.example commit -qm Casemate
        git rev-parse HEAD
    """).stdout.strip()
    return f"git+file://{machine.home}/source@{commit}"


def follow_quickstart(machine):
    outputs = docs.follow(QUICKSTART, lambda script: machine.run(ACTIVATE + script, check=False))
    assert "building" not in outputs[0]
    assert any(output.startswith("Linux 6.12") for output in outputs)


def test_missing_packages_get_one_message_with_the_command(machine):
    assert machine.refusal.returncode == 2
    assert machine.refusal.stderr.splitlines() == [
        "casemate: this machine cannot run a host:",
        "  packages: 4 missing; sudo apt-get update && sudo apt-get install"
        " --no-install-recommends bubblewrap e2fsprogs nftables qemu-system-x86",
    ]


def test_the_quickstart_works_from_a_wheel(machine):
    follow_quickstart(machine)


def test_without_the_cloud_extra_it_says_how_to_add_it(machine, wheel):
    org = machine.file("try/policies/org.yaml")
    org.write_text(re.sub(r"(?m)^# (gcp:|  \w+:)", r"\1", org.read_text()))
    done = machine.run(f"{ACTIVATE}cd try; casemate plan", check=False)
    assert done.returncode == 2
    assert done.stderr.endswith(f"install 'casemate[cloud] @ file://{machine.home}/{wheel.name}'\n")


def test_a_host_runs_from_a_git_url(machine, git_url):
    """With uv, which writes no bytecode, and its Python, which is in a home closed to services."""
    machine.select_python(pythons.PINNED_VERSION)
    result = machine.run(f"""
        uv tool install --quiet --python {pythons.PINNED_VERSION} {git_url}
        mv source hidden && trap 'mv ~/hidden ~/source' EXIT
        realpath .local/share/uv/tools/casemate/bin/python
        casemate --version
        casemate init from-git >&2 && cd from-git
        sed -i '/^  agent:/,$d' policies/tenants/dev.yaml
        casemate up --local >&2
        casemate run dev/base -- python3 -c 'print(6*7)'
        casemate down
    """)
    interpreter, *lines = result.stdout.splitlines()
    uv_directory = machine.home / ".local/share/uv/python"
    assert interpreter.startswith(f"{uv_directory}/cpython-{pythons.PINNED_VERSION}.")
    assert lines == [f"casemate 0.1.0, from {git_url}", "42", "Stopped: dev"]
    assert "building" not in result.stderr


@pytest.mark.matrix
@pytest.mark.parametrize("source_kind", ["wheel", "git"])
@pytest.mark.parametrize("version", pythons.SUPPORTED_VERSIONS)
def test_the_whole_quickstart_works_on_each_python(machine, wheel, git_url, version, source_kind):
    source = git_url if source_kind == "git" else f"./{wheel.name}"
    machine.run("sudo rm -rf casemate-env sandboxes before .cache .local/share/casemate")
    machine.select_python(version)
    docs.follow([INSTALL], lambda script: machine.run(f"SOURCE={source}\n{script}"))
    versions = machine.run(f"{ACTIVATE}python3 --version; casemate --version").stdout
    assert versions.startswith(f"Python {version}.") and source.removeprefix(".") in versions
    try:
        follow_quickstart(machine)
    finally:
        # A host that a failure leaves running would break the next case.
        machine.run(f"{ACTIVATE}cd sandboxes && casemate down", check=False)
