"""The CPU features that guests do not get, as a custom CPU template for Firecracker."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from casemate.firecracker.pin import Version

# Earlier versions omit IA32_XFD from a snapshot, so a restored guest loses AMX tile data.
AMX_RESTORE_FIX = (1, 19, 0)
# KVM_CPUID_FLAG_SIGNIFCANT_INDEX. A template overwrites a leaf's flags, and without this one
# KVM would return the same values for every subleaf.
_INDEXED_LEAF_FLAGS = {0x7: 1, 0xD: 1}


class CpuidMask(NamedTuple):
    """The bits to clear in the registers of one CPUID subleaf."""

    leaf: int
    subleaf: int
    bits_by_register: dict[str, tuple[int, ...]]


_VMX = CpuidMask(0x1, 0, {"ecx": (5,)})
_SVM = CpuidMask(0x8000_0001, 0, {"ecx": (2,)})
_AMX = (
    # AMX-BF16, AMX-TILE and AMX-INT8.
    CpuidMask(0x7, 0, {"edx": (22, 24, 25)}),
    # The XSAVE states TILECFG and TILEDATA. XSETBV faults on one without the other.
    CpuidMask(0xD, 0, {"eax": (17, 18)}),
    # XFD, which only TILEDATA uses.
    CpuidMask(0xD, 1, {"eax": (4,)}),
)
# AMX-FP16 and AMX-COMPLEX.
_AMX_EXTENSIONS = CpuidMask(0x7, 1, {"eax": (21,), "edx": (8,)})
# /proc/cpuinfo lists neither extension. These flags show that their subleaf exists.
_SUBLEAF_7_1_FLAGS = ("avx_vnni", "avx512_bf16")


@dataclass(frozen=True)
class CpuTemplate:
    description: str
    masks: tuple[CpuidMask, ...]

    @property
    def hides_amx(self) -> bool:
        return _AMX[0] in self.masks

    def to_request_body(self) -> dict[str, Any]:
        """Return the body of `PUT /cpu-config`."""
        modifiers = [
            {
                "leaf": hex(mask.leaf),
                "subleaf": hex(mask.subleaf),
                "flags": _INDEXED_LEAF_FLAGS.get(mask.leaf, 0),
                "modifiers": [
                    {"register": register, "bitmap": _format_bitmap(bits)}
                    for register, bits in mask.bits_by_register.items()
                ],
            }
            for mask in self.masks
        ]
        return {"cpuid_modifiers": modifiers}


def _format_bitmap(cleared_bits: tuple[int, ...]) -> str:
    return "0b" + "".join("0" if bit in cleared_bits else "x" for bit in reversed(range(32)))


def build_cpu_template(version: Version, host_flags: Collection[str]) -> CpuTemplate:
    """Return the template for Firecracker `version`, on a CPU with `host_flags` in /proc/cpuinfo.

    Firecracker refuses to boot if a template names a subleaf that the host lacks.
    """
    masks = [_VMX, _SVM]
    if version >= AMX_RESTORE_FIX or "amx_tile" not in host_flags:
        return CpuTemplate("no VMX or SVM", tuple(masks))
    masks += _AMX
    if any(flag in host_flags for flag in _SUBLEAF_7_1_FLAGS):
        masks.append(_AMX_EXTENSIONS)
    return CpuTemplate("no VMX, SVM or AMX", tuple(masks))
