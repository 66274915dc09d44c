"""Real builds in Nix's sandbox, in new stores that borrow their packages from the shared one."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from casemate.base.errors import CasemateError
from casemate.base.files import file_sha256
from casemate.base.home import cache_dir
from casemate.image.build import build, build_kernel
from casemate.image.cache import Cache
from casemate.image.mirrors import VARIABLES
from casemate.image.pins import Lock
from casemate.image.recipe import PACKAGE, Recipe
from casemate.image.store import Store
from tests.rigs.host import eventually
from tests.rigs.processes import is_running, list_descendants

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

RECIPE = Recipe.read()


@pytest.fixture(scope="module")
def images():
    return build(["python"], print)


@pytest.fixture
def donor(images):
    return Cache(cache_dir()).store


@pytest.fixture
def store(tmp_path):
    with Cache(tmp_path / "a cache").building() as scratch:
        # As under a home that a group shares.
        scratch.chmod(0o2770)
        yield Store(scratch / "nix", scratch, print)


def edited(path, old, new):
    assert old in RECIPE.files[path]
    return Recipe(RECIPE.files | {path: RECIPE.files[path].replace(old, new, 1)})


def test_the_kernel_comes_with_what_went_into_it(images):
    kernel = images["kernel"].path
    sources = set(kernel.with_name("sources").read_text().splitlines())
    # A source, a header, a .c file that another includes, and assembly.
    assert {"fs/erofs/super.c", "include/linux/fs.h", "kernel/sched/syscalls.c"} <= sources
    assert "arch/x86/platform/pvh/head.S" in sources
    assert "io_uring/io_uring.c" not in sources
    assert not [path for path in sources if path.startswith(("..", "/"))]
    assert "CONFIG_VMGENID=y\n" in kernel.with_name("config").read_text()
    assert "io_uring/io_uring.c" in kernel.with_name("tree").read_text().splitlines()
    pins = Lock.parse(RECIPE.files["nix/locks/root-python.json"]).packages
    bill = json.loads(images["root-python"].path.with_name("sbom.cdx.json").read_text())
    assert {each["name"] for each in bill["components"]} == {"debian", *pins}
    listed = images["root-python"].path.with_name("packages.tsv").read_text().splitlines()
    assert dict(line.split("\t")[:2] for line in listed) == {n: p.version for n, p in pins.items()}


@pytest.mark.long
def test_kconfig_cannot_drop_or_add_an_option_unseen(store, donor):
    # The first needs NETFILTER, and the second selects CRYPTO_USER_API.
    options = b'[enable]\nNF_TABLES = "x"\nCRYPTO_USER_API_HASH = "x"\n'
    recipe = edited("nix/kernel/options.toml", b"[enable]\n", options)
    # Were the check missing, this would end the build early.
    script = recipe.files["nix/kernel/build.sh"].replace(b"kmake vmlinux", b"exit 1")
    with pytest.raises(CasemateError, match=r"NF_TABLES=y was asked.*\n.*USER_API is forbidden"):
        store.build(Recipe(recipe.files | {"nix/kernel/build.sh": script}), ["kernel"], donor)


def test_the_agent_rebuilds_alike_and_old_outputs_are_collected(store, donor, images):
    [first] = store.build(RECIPE, ["agent"], donor)
    assert file_sha256(first / "image") == images["agent"].sha256
    recipe = Recipe(RECIPE.files | {"modules/casemate/guest/new.py": b"MARK = 'brand new'\n"})
    [second] = store.build(recipe, ["agent"])
    assert (second / "image").read_bytes().count(b"brand new") == 2  # Source and bytecode.
    store.collect_garbage([second.name])
    assert (first.exists(), second.exists()) == (False, True)
    assert list(second.parent.glob("*-agent-python"))
    with pytest.raises(CasemateError, match="SyntaxError"):
        store.build(Recipe(RECIPE.files | {"modules/casemate/guest/new.py": b"def"}), ["agent"])


@pytest.fixture
def casemate(tmp_path, donor, served):
    """Runs `casemate image ...` on a small flake whose images hold what `script` prints."""
    package = tmp_path / "site/casemate"
    shutil.copytree(PACKAGE, package)
    directory, url = served
    pin = Lock.parse(RECIPE.files["nix/locks/seed.json"]).packages["busybox-static"]
    (directory / pin.path).parent.mkdir(parents=True)
    shutil.copy(next(donor.glob(f"nix/store/*-{pin.store_name}")), directory / pin.path)
    env = os.environ | dict.fromkeys(VARIABLES.values(), url)
    env |= {"PYTHONPATH": str(package.parent), "CASEMATE_CACHE": str(tmp_path / "cache")}

    def prepare(script):
        flake = """{ outputs = { self }: let
          debian = import ./nix/debian.nix;
          image = name: debian.withSeed name [ "-c" "mkdir $out; (SCRIPT) > $out/image" ] { };
        in {
          packages.x86_64-linux = builtins.mapAttrs (name: _: image name) {
            kernel = 0; kernel-debian = 0; initramfs-debian = 0; agent = 0;
          };
          checks.x86_64-linux.sandbox = debian.probe;
        }; }""".replace("SCRIPT", script)
        files = {path: data for path, data in RECIPE.files.items() if "/roots/" not in path}
        Recipe(files | {"flake.nix": flake.encode()}).write(package / "image/flake")

        def run(*args, prefix=()):
            command = [*prefix, sys.executable, "-m", "casemate", "image", *args, "--json"]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            return done.returncode, json.loads(done.stdout or "null"), done.stderr

        run.env = env
        return run

    return prepare


def test_verify_passes_a_reproducible_build_and_finds_an_altered_image(casemate):
    run = casemate("echo $name")
    assert run("verify")[0] == 0
    path = run("build")[1]["agent"]["path"]
    subprocess.run(["sh", "-c", 'chmod u+w "$0"; echo >> "$0"', path], check=True)
    status, report, _ = run("verify")
    assert (status, report["kernel"]["same"], report["agent"]["same"]) == (1, True, False)


def test_verify_finds_a_build_that_is_not_reproducible(casemate):
    status, _, errors = casemate("head -c 16 /dev/urandom")("verify")
    assert status == 1
    assert "initramfs-debian, agent did not rebuild" in errors


def test_builds_that_race_agree(casemate):
    run = casemate("sleep 1; head -c 16 /dev/urandom")
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: run("build"), range(4)))
    assert [result[:2] for result in results] == [(0, results[0][1])] * 4, [r[2] for r in results]


def test_sigterm_ends_nix_and_its_builders(casemate):
    command = [sys.executable, "-m", "casemate", "image", "build"]
    with subprocess.Popen(command, env=casemate("sleep 987").env) as process:

        def find_builders():
            with contextlib.suppress(OSError):
                pids = list_descendants(process.pid)
                arguments = b"".join(Path(f"/proc/{pid}/cmdline").read_bytes() for pid in pids)
                return b"sleep\x00987" in arguments and pids

        descendants = eventually(find_builders, 120)
        process.terminate()
    eventually(lambda: not any(map(is_running, descendants)), 20)


def test_debians_kernel_and_initramfs_rebuild_alike(store, donor):
    images = build_kernel("debian", print, None)
    outputs = store.build(RECIPE, list(images), donor)
    assert [file_sha256(each / "image") for each in outputs] == [i.sha256 for i in images.values()]
    kernel = images["kernel-debian"].path
    assert kernel.read_bytes().startswith(b"\x7fELF")
    assert "fs/erofs/erofs.ko" in kernel.with_name("modules.loaded").read_text().split()
    _, package = json.loads(kernel.with_name("sbom.cdx.json").read_text())["components"]
    assert package["cpe"].startswith("cpe:2.3:o:linux:linux_kernel:6.12.")


def test_a_build_sees_neither_the_machine_nor_its_network(casemate):
    _, images, _ = casemate("ls /; readlink /proc/self/ns/net")("build")
    *top, network = Path(images["kernel"]["path"]).read_text().split()
    assert not {"usr", "home", "root", "bin"} & set(top)
    assert network != str(Path("/proc/self/ns/net").readlink())


@pytest.mark.parametrize("allowed", [1, 2])
def test_without_user_namespaces_nothing_is_built_and_a_remedy_is_given(casemate, allowed):
    # The limit is that of a namespace made here, and becoming an ordinary user takes one.
    # With none left Nix is refused; with one, the build's own root is.
    limit = f'echo {allowed} > /proc/sys/user/max_user_namespaces; exec "$@"'
    prefix = ["unshare", "--map-root-user", "sh", "-ec", limit, "sh"]
    prefix += ["unshare", "--map-user=1000", "--map-group=1000"]
    status, images, errors = casemate("echo")("build", prefix=prefix)
    assert (status, images) == (2, None)
    assert "sandbox does not work" in errors
    assert "apparmor_parser" in errors or "user.max_user_namespaces" in errors
