"""Clients that no image ships, packed for a guest: uv, psql, and Python's gRPC and model SDKs.
Cargo and a Java runtime are added if they are installed.

Usage: python -m tests.rigs.tools prepare
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from uv import find_uv_bin

from casemate.base.home import cache_dir
from tests.rigs.postgres import add_psql

LOCK = Path(__file__).resolve().parents[2] / "requirements.lock"
LIBRARIES = ("anthropic", "grpcio", "openai")
PYTHON = "3.13"
FETCH = """
class Fetch {
    public static void main(String[] urls) throws Exception {
        new java.net.URL(urls[0]).openStream().transferTo(System.out);
    }
}
"""


def extras():
    return [name for name in ("cargo", "jlink") if shutil.which(name)]


def archive():
    pins = re.findall(rf"^(?:{'|'.join(LIBRARIES)}|uv)==\S+", LOCK.read_text(), re.MULTILINE)
    pins += [*extras(), f"bytecode for {PYTHON}"]
    return cache_dir() / "rigs" / f"tools-{hashlib.sha256(str(pins).encode()).hexdigest()[:12]}.tar"


def _add_cargo(root):
    cargo = shutil.which("cargo")
    if shutil.which("rustup"):
        cargo = subprocess.check_output(["rustup", "which", "cargo"], text=True).strip()
    shutil.copy(cargo, root / "bin")


def _add_java(root):
    """As from a tarball: it has its own keystore, and no package's hooks."""
    options = ["--strip-java-debug-attributes", "--output", root / "java", "--add-modules"]
    subprocess.run(["jlink", *options, "java.base,jdk.crypto.ec"], check=True)
    (root / "java/Fetch.java").write_text(FETCH)
    subprocess.run(["javac", root / "java/Fetch.java"], check=True)


def _compile_libraries(uv, directory):
    """Write bytecode for the modules that the tests import. An emulated guest takes minutes."""
    # A pyenv shim fails for a version that is installed but not selected.
    env = os.environ | {"PYENV_VERSION": PYTHON}
    found = subprocess.run([uv, "python", "find", PYTHON], capture_output=True, text=True, env=env)
    if found.returncode:
        print(f"Python {PYTHON} was not found, so guests will compile {', '.join(LIBRARIES)}")
        return
    imports = "import grpc, anthropic.resources, openai.resources.chat"
    subprocess.run([found.stdout.strip(), "-E", "-c", imports], cwd=directory, env=env, check=True)


def prepare():
    if archive().exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        root, uv = Path(folder), find_uv_bin()
        command = [uv, "pip", "install", "-q", "--target", root / "python", "-c", LOCK]
        command += [f"--python-version={PYTHON}", "--python-platform=x86_64-manylinux_2_40"]
        subprocess.run([*command, *LIBRARIES], check=True)
        _compile_libraries(uv, root / "python")
        add_psql(root)
        shutil.copy(uv, root / "bin")
        if "cargo" in extras():
            _add_cargo(root)
        if "jlink" in extras():
            _add_java(root)
        archive().parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(partial := archive().with_suffix(".part"), "w") as packed:
            for part in root.iterdir():
                packed.add(part, part.name)
        partial.rename(archive())


if __name__ == "__main__" and sys.argv[1:] == ["prepare"]:
    prepare()
