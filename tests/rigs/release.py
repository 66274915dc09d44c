"""Stand-ins for the large parts of a release.

`python -m tests.rigs.release prepare` downloads the real wheels, since tests have no route out.
"""

import shutil
import sys

from casemate.base.files import file_sha256
from casemate.image.cache import BuiltImage
from casemate.image.recipe import PACKAGE, flake_dir
from casemate.release import parts


def fake_firecracker(directory):
    """Programs that only tell their version."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("firecracker", "jailer"):
        (directory / name).write_text(f"#!/bin/sh\necho {name.title()} v1.19.0\n")
        (directory / name).chmod(0o755)
    return directory


def fake_images(directory, edition=""):
    directory.mkdir(parents=True, exist_ok=True)
    images = {}
    for name in ("kernel", "kernel-debian", "initramfs-debian", "agent", "root-python"):
        (path := directory / f"{name}{edition}").write_text(path.name)
        images[name] = BuiltImage(path, file_sha256(path))
    return images


def edited_package(directory, name, text):
    """The environment in which Casemate runs from, and releases, a copy with one file replaced."""
    shutil.copytree(PACKAGE, directory / "modules/casemate")
    for beside in ("nix", "flake.nix"):
        (directory / beside).symlink_to(flake_dir() / beside)
    (directory / "modules/casemate" / name).write_text(text)
    return {"PYTHONPATH": str(directory / "modules")}


def stand_in(directory):
    """Keywords for `Builder`. The release installs with this Python, and cannot serve."""
    firecracker = fake_firecracker(directory / "firecracker")
    wheel = parts.archive({"library.py": b"ANSWER = 42\n"})
    (directory / "libraries.zip").write_bytes(parts.archive({"library.whl": wheel}))
    return {
        "firecracker": firecracker,
        "images": fake_images(directory / "images"),
        "libraries": directory / "libraries.zip",
        "python": "{}.{}".format(*sys.version_info),
    }


if __name__ == "__main__":
    if sys.argv[1:] != ["prepare"]:
        sys.exit(__doc__)
    parts.libraries(print)
