import os
import subprocess

import pytest

from casemate.base.home import cache_dir

LONGEST = ("sandboxes", "fleet", "host", "response", "cloud", "image")


def pytest_addoption(parser):
    parser.addoption(
        "--require-guests", action="store_true", help="fail, not skip, where no guest can run"
    )


def pytest_configure(config):
    isolate()


def isolate():
    # Tests move the home, and still share the built images.
    os.environ["CASEMATE_CACHE"] = str(cache_dir())
    # Firecracker is never downloaded for a test. tests/rigs/nested.py runs them on it.
    os.environ.setdefault("CASEMATE_MONITOR", "qemu")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    if os.geteuid() == 0:
        # No test can reach past loopback, or change the machine's mounts or firewall.
        os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests share hosts, so one process runs them all."""
    if hasattr(config, "workerinput"):
        folders = {item: item.nodeid.split("/")[1] for item in items}
        for item, folder in folders.items():
            item.add_marker(pytest.mark.xdist_group(folder))
        # The longest first, so that no process is left to finish one alone.
        items.sort(key=lambda item: (*LONGEST, folders[item]).index(folders[item]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("guest") and os.geteuid() != 0:
        give_up = pytest.fail if item.config.getoption("--require-guests") else pytest.skip
        give_up("NOT RUN: real guests need root; use ./dev test")
