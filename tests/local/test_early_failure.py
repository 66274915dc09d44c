"""`up` and `doctor` name whatever would stop a host, before any build and with no traceback."""

import json
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from casemate.image.mirrors import VARIABLES
from casemate.linux import tools
from casemate.local import slots
from tests.rigs import release
from tests.rigs.host import Host, eventually
from tests.rigs.processes import is_running, list_descendants


@pytest.fixture
def host(tmp_path):
    """It has an empty cache, so `up` would have to build."""
    host = Host(tmp_path, "version: 1\nprofiles:\n  base: {}\n")
    host.env |= {"CASEMATE_CACHE": str(tmp_path / "cache"), "CASEMATE_MONITOR": "qemu"}
    return host


def assert_refused(host, check_name, cause, prefix=()):
    def run_command(*arguments):
        command = [*prefix, *host.argv(*arguments)]
        return subprocess.run(command, env=host.env, capture_output=True, text=True)

    up = run_command("up", "--local")
    assert up.returncode == 2
    heading, failure = up.stderr.splitlines()
    assert heading == "casemate: this machine cannot run a host:"
    assert failure.startswith(f"  {check_name}: ") and cause in failure
    assert not Path(host.env["CASEMATE_CACHE"]).exists()
    doctor = run_command("doctor", "--json")
    failures = [each for each in json.loads(doctor.stdout) if each["required"] and not each["ok"]]
    assert (doctor.returncode, doctor.stderr) == (2, "")
    assert failures[0]["name"] == check_name and cause in failures[0]["found"]


def with_mount(*arguments):
    """A command prefix that runs the rest with one more mount."""
    script = f'mount {" ".join(map(str, arguments))} && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "-"]


@pytest.mark.guest
def test_a_service_that_cannot_load_under_this_python(host, tmp_path):
    source = "import fcntl\nfcntl.F_NOT_IN_THIS_BUILD\n"
    host.env |= release.edited_package(tmp_path / "copy", "broker/service.py", source)
    assert_refused(host, "host", "no attribute 'F_NOT_IN_THIS_BUILD'")


@pytest.mark.guest
@pytest.mark.parametrize(
    ("program", "cause"),
    [("nft", "nft failed"), ("bwrap", "QEMU failed"), ("qemu-system-x86_64", "qemu")],
)
def test_a_program_that_is_installed_and_does_not_work(host, program, cause):
    assert_refused(
        host, "host", cause, with_mount("--bind", shutil.which("false"), tools.find(program))
    )
    assert not [claim for claim in slots.CLAIMS.glob("*") if "preflight" in str(claim.readlink())]


@pytest.mark.guest
def test_too_little_disk_for_a_build(host, tmp_path):
    (small := tmp_path / "small").mkdir()
    host.env["CASEMATE_CACHE"] = str(small / "cache")
    assert_refused(host, "disk", "1 GiB free", with_mount("-t tmpfs -o size=1G none", small))


@pytest.mark.guest
@pytest.mark.parametrize(
    ("variables", "check_name", "cause"),
    [
        ({"CASEMATE_MONITOR": "kvm"}, "firecracker", "use auto, firecracker or qemu"),
        ({"CASEMATE_MONITOR": "", "CASEMATE_FIRECRACKER": "/none"}, "firecracker", "/none"),
        ({"CASEMATE_HOME": "/etc/passwd/home"}, "home", "not a writable directory"),
    ],
)
def test_a_wrong_setting(host, variables, check_name, cause):
    host.env |= variables
    assert_refused(host, check_name, cause)


@pytest.mark.guest
def test_doctor_passes_the_host_and_finds_a_dead_mirror_and_a_bad_policy(host):
    host.env |= dict.fromkeys(VARIABLES.values(), f"file://{host.home}/none")
    host.policy_file.write_text("version: 1\nprofiles:\n  base: {kernel: debian, memory: 128MiB}\n")
    results = {
        each["name"]: each for each in json.loads(host.cli("doctor", "--json", check=False).stdout)
    }
    assert [results[name]["ok"] for name in ("policy", "host", "build")] == [False, True, False]
    assert "needs 192MiB" in results["policy"]["found"]
    assert "cannot get pool/" in results["build"]["found"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_a_stalled_download(host, signal_number):
    with socket.create_server(("127.0.0.1", 0)) as mirror:
        mirror.settimeout(120)
        url = f"http://127.0.0.1:{mirror.getsockname()[1]}"
        env = host.env | dict.fromkeys(VARIABLES.values(), url)
        argv = host.argv("image", "build", "agent")
        with subprocess.Popen(argv, env=env) as command, mirror.accept()[0]:
            descendants = list_descendants(command.pid)
            command.send_signal(signal_number)
            assert descendants
            eventually(lambda: not any(map(is_running, descendants)), 10)
