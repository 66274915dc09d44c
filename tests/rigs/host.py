"""A real local host, driven through the `casemate` command and E2B's SDK."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from e2b import CommandExitException, Sandbox

from casemate.linux.cgroups import Cgroup
from casemate.local.files import LocalLayout
from casemate.runtime.config import HostConfig

TENANT = "lab"
# How many times slower than usual this machine may be, as an emulated one is.
PATIENCE = int(os.environ.get("CASEMATE_PATIENCE", "1"))


def eventually(condition, seconds=60):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds * PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} never held"
        time.sleep(0.1)
    return value


def sh(sandbox, command, **options):
    """The result of a command, whatever its exit status."""
    try:
        return sandbox.commands.run(command, **{"timeout": 180 * PATIENCE, **options})
    except CommandExitException as result:
        return result


def proc_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


class Host:
    def __init__(self, directory, policy):
        self.home = directory / "home"
        self.policies = directory / "policies"
        (self.policies / "tenants").mkdir(parents=True)
        (self.policies / "org.yaml").write_text("version: 1\n")
        self.policy_file = self.policies / f"tenants/{TENANT}.yaml"
        self.policy_file.write_text(policy)
        self.layout = LocalLayout(self.home / "hosts" / TENANT)
        self.env = {
            **os.environ,
            "CASEMATE_HOME": str(self.home),
            "CASEMATE_POLICIES": str(self.policies),
        }

    def argv(self, *arguments):
        return [sys.executable, "-m", "casemate", *arguments]

    def cli(self, *arguments, stdin=b"", check=True):
        done = subprocess.run(self.argv(*arguments), input=stdin, env=self.env, capture_output=True)
        assert not check or done.returncode == 0, done.stderr.decode()
        return done

    def up(self):
        (report,) = json.loads(self.cli("up", "--local", "--json").stdout)
        self.url, self.key = report["url"], report["environment"]["E2B_API_KEY"]
        self.sdk = {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}
        self.config = HostConfig.model_validate_json(self.layout.config.read_bytes())

    @contextlib.contextmanager
    def serving(self):
        try:
            self.up()
            yield self
        finally:
            self.cli("down")

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)[0]

    def wait_until_ready(self):
        eventually(lambda: self.status()["state"] == "ready", 180)

    def service_pid(self, name):
        return eventually(lambda: self.status()["services"][name]["pid"])

    def keeper_pid(self):
        return json.loads(self.layout.keeper_status.read_bytes())["pid"]

    def create(self, profile="base", **options):
        return Sandbox.create(profile, **{**self.sdk, "request_timeout": 300, **options})

    def records(self, *filters):
        lines = self.cli("audit", "search", "--json", *filters).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def events(self, sandbox):
        return [record["event"] for record in self.records("--sandbox", sandbox.sandbox_id)]

    def cgroup(self, sandbox):
        return Cgroup(self.config.cgroup) / sandbox.sandbox_id

    def monitor_pid(self, sandbox):
        # Beside it is bubblewrap under QEMU, or KVM's timer thread under Firecracker.
        pids = self.cgroup(sandbox).pids()
        (pid,) = (p for p in pids if proc_status(p)["Name"] not in ("bwrap", "kvm-pit/1"))
        return pid

    def disk(self, sandbox):
        return self.layout.machines / "cells" / sandbox.sandbox_id / "disk"
