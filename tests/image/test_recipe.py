import re
import subprocess
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casemate.base.errors import CasemateError
from casemate.base.kernels import KERNELS
from casemate.image.pins import Lock
from casemate.image.recipe import Recipe, flake_dir
from casemate.image.resolve import wanted_packages

RECIPE = Recipe.read()
NAMES = RECIPE.image_names(["python"], KERNELS)
NIX = flake_dir() / "nix"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sampled_from(sorted(RECIPE.files)), st.binary(min_size=1))
def test_every_change_is_noticed_and_the_agents_concerns_it_alone(path, more):
    changed = Recipe(RECIPE.files | {path: RECIPE.files[path] + more})
    moved = [name for name in NAMES if changed.key(name) != RECIPE.key(name)]
    if path.startswith("modules/"):
        assert moved == ["agent"]
    else:
        assert set(NAMES) - set(moved) <= {"kernel"}


def test_the_minimal_kernel_is_compiled_again_only_for_its_own_inputs():
    inputs = {
        path
        for path, data in RECIPE.files.items()
        if Recipe(RECIPE.files | {path: data + b" "}).key("kernel") != RECIPE.key("kernel")
    }
    shared = ("debian.nix", "enter.sh", "gather.sh", "unpack.sh")
    locks = ("locks/kernel.json", "locks/seed.json", "locks/seed.sha256")
    own = {path for path in RECIPE.files if path.startswith("nix/kernel/")}
    assert inputs == {"flake.nix", *own, *(f"nix/{name}" for name in (*shared, *locks))}


@pytest.mark.parametrize("root", ["pyhton", "../kernel", "python#x", ""])
def test_an_unknown_root_lists_the_known(root):
    with pytest.raises(CasemateError, match=r"choose from: .*python"):
        RECIPE.image_names([root])


@pytest.mark.parametrize("nix", [NIX, NIX / "declared"], ids=["shipped", "declared"])
def test_each_lock_pins_what_was_asked_for(nix):
    locks = {path.stem: path.read_bytes() for path in nix.glob("locks/*.json")}
    wanted = wanted_packages(nix)
    assert set(locks) == set(wanted)
    for name, data in locks.items():
        lock = Lock.parse(data)
        assert lock.render() == data
        assert set(wanted[name]) - {"?essential"} <= set(lock.packages), name
        for pin in lock.packages.values():
            assert re.fullmatch(r"pool/[\w/.+~-]+\.deb [0-9a-f]{64}", f"{pin.path} {pin.sha256}")


def test_each_kernel_option_has_one_setting_and_a_reason():
    options = tomllib.loads((NIX / "kernel/options.toml").read_text())
    reasons = [*options["enable"].items(), *options["forbid"].items()]
    reasons += [(name, option["reason"]) for name, option in options["set"].items()]
    assert len(dict(reasons)) == len(reasons)
    assert all(reason.endswith(".") for _, reason in reasons)
    assert {"MODULES", "IO_URING", "BPF_SYSCALL", "USER_NS", "NETFILTER"} <= set(options["forbid"])


def check_config(tmp_path, config):
    (tmp_path / "wanted").write_text('CONFIG_A=y\nCONFIG_TEXT="a b"\nCONFIG_BAD=n\n')
    (tmp_path / "config").write_text(config)
    command = ["sh", NIX / "kernel/check-config.sh", "wanted", "config"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    return done.returncode, [line.split()[0] for line in done.stderr.splitlines()]


GOOD = 'CONFIG_A=y\nCONFIG_TEXT="a b"\n'


def test_a_configuration_as_asked_for_passes(tmp_path):
    assert check_config(tmp_path, GOOD + "# CONFIG_BAD is not set\nCONFIG_BADGE=y\n") == (0, [])


def test_a_dropped_option_fails(tmp_path):
    config = '# CONFIG_A is not set\nCONFIG_TEXT="a b c"\n'
    assert check_config(tmp_path, config) == (1, ["CONFIG_A=y", 'CONFIG_TEXT="a'])


@pytest.mark.parametrize("value", ["y", "m"])
def test_a_forbidden_option_fails(tmp_path, value):
    assert check_config(tmp_path, f"{GOOD}CONFIG_BAD={value}\n") == (1, ["CONFIG_BAD"])
