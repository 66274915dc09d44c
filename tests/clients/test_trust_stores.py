"""Clients with their own trust store accept the broker's CA with no flag."""

import os
import pwd
import ssl
import subprocess

import pytest

from casemate.guest import nss
from tests.rigs.clients import require_program
from tests.rigs.services import serve
from tests.rigs.tools import FETCH

pytestmark = pytest.mark.clients
URL, TEXT = "https://api.test/page", "trusted page"
CHROMIUM_OPTIONS = (
    *("--headless", "--disable-gpu", "--no-sandbox", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update"),
)
GO_PROGRAM = """
package main

import ("io"; "net/http"; "os")

func main() {
    response, err := http.Get(os.Args[1])
    if err != nil {
        panic(err)
    }
    io.Copy(os.Stdout, response.Body)
}
"""


@pytest.fixture(autouse=True)
def upstream(broker_host, start_upstream):
    serve(start_upstream("api.test"), "/page", TEXT.encode(), "text/plain")
    broker_host.publish({"host": "api.test"})


def load_page(sandbox, home):
    return sandbox.run("chromium", *CHROMIUM_OPTIONS, "--dump-dom", URL, env={"HOME": str(home)})


@pytest.mark.parametrize("removed_directory", [nss.LEGACY_DIRECTORY, nss.XDG_DIRECTORY])
def test_chromium_reads_either_location(start_sandbox, removed_directory):
    sandbox, home = start_sandbox(), pwd.getpwnam("root").pw_dir
    # The sandbox's root file system is a copy-on-write view.
    sandbox.run("rm", "-r", f"{home}/{removed_directory}")
    # The first run sets an empty password, after which NSS checks more.
    for _ in range(2):
        assert TEXT in load_page(sandbox, home).stdout


def test_chromium_with_a_database_from_the_image(broker_host, start_sandbox):
    sandbox = start_sandbox()
    # This run creates a database without the CA, as a run in an image's build would.
    assert "ERR_CERT_AUTHORITY_INVALID" in load_page(sandbox, sandbox.home).stderr
    user = pwd.struct_passwd(("root", "", 0, 0, "", str(sandbox.home), ""))
    certificate = ssl.PEM_cert_to_DER_cert(broker_host.call("authority")["certificate"])
    for path in nss.create_database_files(user):
        path.write_bytes(nss.build_certificate_database(certificate))
    assert TEXT in load_page(sandbox, sandbox.home).stdout


def test_httplib2(start_sandbox):
    source = f"import httplib2; print(httplib2.Http().request({URL!r})[1].decode())"
    assert start_sandbox().run_python(source).stdout.strip() == TEXT


def test_go(start_sandbox):
    sandbox = start_sandbox()
    (sandbox.home / "main.go").write_text(GO_PROGRAM)
    # Outside the sandbox, the machine's build cache saves compiling the standard library.
    command = [require_program("go"), "build", "-o", "fetch", "main.go"]
    subprocess.run(command, cwd=sandbox.home, env=os.environ | {"GOTOOLCHAIN": "local"}, check=True)
    assert sandbox.run(str(sandbox.home / "fetch"), URL).stdout == TEXT


def test_java(start_sandbox):
    sandbox = start_sandbox()
    (sandbox.home / "Fetch.java").write_text(FETCH)
    assert sandbox.run("java", "Fetch.java", URL).stdout == TEXT
