"""Runs ./dev's set-up in a small checkout, against a package index on loopback."""

import functools
import http.server
import os
import shutil
import ssl
import subprocess
import sys
import threading

import pytest
from packaging.utils import parse_wheel_filename

from tests.rigs import pythons, wheelhouse
from tests.rigs.docs import ROOT

pytestmark = pytest.mark.slow

PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "tests"
version = "1"
"""
# `./dev docs` sets the environment up, and then runs this module in it.
REPORT = "import sys; print('{}.{}'.format(*sys.version_info), sys.base_prefix)"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def index_requests(tmp_path):
    """Serve the wheels over TLS, as pip.conf says. Yield each request's client and path."""
    for wheel in wheelhouse.get_path(pythons.PINNED_VERSION).glob("*.whl"):
        project_directory = tmp_path / "index" / parse_wheel_filename(wheel.name)[0]
        project_directory.mkdir(parents=True)
        (project_directory / wheel.name).symlink_to(wheel)
    certificate, key, requests = tmp_path / "index.pem", tmp_path / "index.key", []
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=index"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append((self.headers["User-Agent"].partition("/")[0], self.path))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    handler = functools.partial(Handler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        (tmp_path / "pip.conf").write_text(
            f"[global]\nindex-url = https://127.0.0.1:{server.server_port}/\ncert = {certificate}\n"
        )
        yield requests
        server.shutdown()


@pytest.fixture
def run_dev(tmp_path, index_requests):
    """The checkout has a .venv of Python 3.11, and PATH starts with shims that fail."""
    checkout = tmp_path / "checkout"
    (checkout / "tests/docs").mkdir(parents=True)
    for name in ("dev", ".python-version"):
        shutil.copy(ROOT / name, checkout)
    (checkout / "pyproject.toml").write_text(PYPROJECT)
    (checkout / "requirements.lock").write_text(wheelhouse.select_pins(*wheelhouse.BUILD_TOOLS))
    (checkout / "tests/__init__.py").touch()
    (checkout / "tests/docs/generate.py").write_text(REPORT)
    write_script(checkout / ".venv/bin/python", "echo 3.11")
    (checkout / ".venv/pyvenv.cfg").write_text("version = 3.11.7\n")
    for name in ("python3", f"python{pythons.PINNED_VERSION}"):
        write_script(tmp_path / "shims" / name, "echo 'pyenv: command not found' >&2; exit 127")
    write_script(tmp_path / "bin/python3", f'exec {os.path.realpath(sys.executable)} "$@"')
    environment = {
        "HOME": tmp_path,
        "PATH": f"{tmp_path}/shims:{tmp_path}/bin:/usr/bin:/bin",
        "PIP_CONFIG_FILE": tmp_path / "pip.conf",
        "UV_NO_CONFIG": "1",
        "UV_PYTHON_DOWNLOADS_JSON_URL": tmp_path / "downloads.json",
    }
    pythons.write_download_list(pythons.PINNED_VERSION, tmp_path / "downloads.json")
    return lambda **settings: subprocess.run(
        [checkout / "dev", "docs"], env=environment | settings, capture_output=True, text=True
    )


def test_another_version_is_replaced_by_one_that_uv_installs(run_dev, index_requests, tmp_path):
    # With this setting, uv sees none of the machine's interpreters.
    result = run_dev(UV_MANAGED_PYTHON="1")
    assert result.returncode == 0, result.stderr
    version, prefix = result.stdout.split()
    assert version == pythons.PINNED_VERSION
    assert prefix.startswith(f"{tmp_path}/.local/share/uv/python/")
    assert ("uv", "/hatchling/") in index_requests
    assert {path.split("/")[1] for client, path in index_requests if client == "pip"} == {"uv"}

    repeat = run_dev()
    assert (repeat.stdout, repeat.stderr) == (result.stdout, "")


def test_an_installed_python_is_found_behind_a_failing_shim(run_dev, tmp_path):
    result = run_dev()
    assert result.returncode == 0 and "Downloading" not in result.stderr, result.stderr
    assert result.stdout.split()[0] == pythons.PINNED_VERSION
    assert not list(tmp_path.glob(".local/share/uv/python/cpython-*"))


def test_a_failed_download_says_what_to_do_and_keeps_the_environment(run_dev, tmp_path):
    pythons.write_download_list(pythons.PINNED_VERSION, tmp_path / "downloads.json", tmp_path)
    result = run_dev(UV_MANAGED_PYTHON="1")
    assert result.returncode == 2
    assert f"Put python{pythons.PINNED_VERSION} on PATH" in result.stderr.splitlines()[-1]
    assert "3.11" in (tmp_path / "checkout/.venv/pyvenv.cfg").read_text()
    assert not list(tmp_path.glob("checkout/.venv-*"))
