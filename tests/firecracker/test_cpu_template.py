"""The CPU template, applied as Firecracker applies it to the CPUID that KVM supports."""

import pytest

from casemate.firecracker.cpu_template import build_cpu_template

ALL_BITS = 0xFFFF_FFFF
AMX_HOST_FLAGS = {"avx_vnni", "amx_tile", "amx_bf16", "amx_int8"}
NESTING_BITS = {(0x1, 0, "ecx"): 0x20, (0x8000_0001, 0, "ecx"): 0x4}
AMX_BITS = {(0x7, 0, "edx"): 0x0340_0000, (0xD, 0, "eax"): 0x6_0000, (0xD, 1, "eax"): 0x10}
AMX_EXTENSION_BITS = {(0x7, 1, "eax"): 0x20_0000, (0x7, 1, "edx"): 0x100}


def get_cleared_bits(template):
    cleared = {}
    for entry in template.to_request_body()["cpuid_modifiers"]:
        leaf, subleaf = int(entry["leaf"], 16), int(entry["subleaf"], 16)
        # The flags that KVM itself gives these leaves.
        assert entry["flags"] == (leaf in (0x7, 0xD))
        for modifier in entry["modifiers"]:
            bitmap = modifier["bitmap"]
            assert len(bitmap) == 34 and "1" not in bitmap
            retained = int(bitmap.replace("x", "1"), 2)
            cleared[leaf, subleaf, modifier["register"]] = ALL_BITS ^ retained
    return cleared


@pytest.mark.parametrize(
    ("version", "host_flags", "expected"),
    [
        ((1, 17, 0), AMX_HOST_FLAGS, NESTING_BITS | AMX_BITS | AMX_EXTENSION_BITS),
        ((1, 18, 0), AMX_HOST_FLAGS, NESTING_BITS | AMX_BITS | AMX_EXTENSION_BITS),
        ((1, 18, 0), {"amx_tile"}, NESTING_BITS | AMX_BITS),
        ((1, 18, 0), {"avx_vnni"}, NESTING_BITS),
        ((1, 19, 0), AMX_HOST_FLAGS, NESTING_BITS),
    ],
    ids=["1.17", "1.18", "no subleaf 7.1", "no AMX", "1.19"],
)
def test_template_clears_nesting_always_and_amx_where_restore_corrupts_it(
    version, host_flags, expected
):
    template = build_cpu_template(version, host_flags)
    assert get_cleared_bits(template) == expected
    assert ("AMX" in template.description) == (expected != NESTING_BITS)
