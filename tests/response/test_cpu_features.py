"""The drill's CPUID check. `test_drill.py` runs it in a real guest."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from casemate.base.errors import CasemateError
from casemate.drill import inside, intruder


def check_guest(ecx_by_leaf):
    def run_in_guest(_sandbox, _step, leaves):
        return [[ecx_by_leaf[leaf] for leaf in leaves]]

    (result,) = inside.check_cpu_features(SimpleNamespace(tries=run_in_guest, intruder=None))
    return result


def test_cpuid_agrees_with_the_kernel(monkeypatch):
    monkeypatch.setitem(intruder.PLAN, "leaves", [0x0, 0x1, 0x8000_0001])
    vendor_suffix, basic_ecx, extended_ecx = intruder.read_cpuid_ecx()
    fields = dict(re.findall(r"(?m)^(\w+)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    assert vendor_suffix.to_bytes(4, "little").decode() == fields["vendor_id"][-4:]
    flags = fields["flags"].split()
    assert (basic_ecx >> 31, extended_ecx & 1) == ("hypervisor" in flags, "lahf_lm" in flags)


@pytest.mark.parametrize(
    ("basic_ecx", "extended_ecx", "feature"), [(0x21, 0x1, "VMX"), (0x1, 0x5, "SVM")]
)
def test_guest_with_a_virtualization_flag_fails(basic_ecx, extended_ecx, feature):
    result = check_guest({0x1: basic_ecx, 0x8000_0001: extended_ecx})
    assert (result.status, result.detail) == ("failed", f"the guest's CPUID has {feature}")


def test_guest_with_every_other_flag_passes():
    assert check_guest({0x1: 0xFFFF_FFDF, 0x8000_0001: 0xFFFF_FFFB}).status == "passed"


def test_empty_cpuid_is_no_evidence():
    with pytest.raises(CasemateError, match="implausible"):
        check_guest({0x1: 0, 0x8000_0001: 0})
