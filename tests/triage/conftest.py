import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from casemate.cli.main import main
from casemate.image import build
from casemate.image.cache import BuiltImage
from tests.rigs import advisories


@pytest.fixture
def image(tmp_path):
    return advisories.kernel(tmp_path / "kernel")


@pytest.fixture
def debian_image(tmp_path):
    return advisories.write_debian_kernel(tmp_path / "kernel-debian")


@pytest.fixture
def source(tmp_path):
    return advisories.write_kernel_source(tmp_path / "kernel-source")


@pytest.fixture
def built_kernels(image, debian_image, source, monkeypatch):
    """Stands in for Nix's outputs, and lists the kernels that were asked for."""
    requested = []
    outputs = {
        "minimal": {"kernel": BuiltImage(image, "0" * 64)},
        "debian": {"kernel-debian": BuiltImage(debian_image, "1" * 64)},
    }

    def build_kernel(name, *_):
        requested.append(name)
        return outputs[name]

    monkeypatch.setattr(build, "build_kernel", build_kernel)
    monkeypatch.setattr(build, "build_kernel_source", lambda *_: BuiltImage(source, "2" * 64))
    return requested


@pytest.fixture
def casemate(tmp_path, built_kernels, monkeypatch, capfd):
    """Runs the command in a folder with a policy, where the made-up kernel is the built one."""
    monkeypatch.setenv("CASEMATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CASEMATE_POLICIES", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/org.yaml").write_text("version: 1\n")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["casemate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capfd.readouterr()
        parsed = json.loads(out) if out[:1] in ("[", "{") else None
        return SimpleNamespace(status=stop.value.code, out=out, err=err, json=parsed)

    return run


@pytest.fixture(scope="session")
def shared():
    if not (folder := os.environ.get("CASEMATE_SHARED")):
        pytest.skip("CASEMATE_SHARED is not set")
    return Path(folder, "data")
