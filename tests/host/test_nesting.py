"""The need for `nested=0`, in a real shell with mocks of sysfs and modprobe.

`test_kvm_host.py` runs it on a real kernel.
"""

import subprocess

import pytest

from casemate.host import needs, system

MODULES = pytest.mark.parametrize(
    ("module", "enabled", "disabled"), [("kvm_intel", "Y", "N"), ("kvm_amd", "1", "0")]
)


class MockKernel:
    def __init__(self, directory, module, nested, reference_count, disabled):
        self._directory = directory
        (directory / module / "parameters").mkdir(parents=True)
        (directory / module / "refcnt").write_text(f"{reference_count}\n")
        parameter = directory / module / "parameters/nested"
        parameter.write_text(f"{nested}\n")
        self.modprobe_log = directory / "modprobe.log"
        self._functions = (
            f"modprobe() {{ echo $* >> {self.modprobe_log}; echo {disabled} > {parameter}; }}\n"
            # It fails outside a container. An alias, since a function's name has no hyphen.
            "alias systemd-detect-virt=false\n"
        )
        (self.need,) = (n for n in system.kernel() if n.name == "no nested virtualization")

    def run(self, script):
        script = self._functions + script.replace("/sys/module", str(self._directory))
        return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)

    def survey(self):
        script = needs.survey_script([self.need])
        return needs.read_survey([self.need], self.run(script).stdout)[0]


@MODULES
def test_idle_module_is_reloaded_without_nesting(tmp_path, module, enabled, disabled):
    kernel = MockKernel(tmp_path, module, enabled, 0, disabled)
    assert kernel.survey().due
    kernel.run(f"set -eu\n{kernel.need.repair}")
    assert kernel.survey().met
    assert kernel.modprobe_log.read_text().splitlines() == [f"-r {module}", f"{module} nested=0"]


@MODULES
def test_module_in_use_is_reported_and_left_loaded(tmp_path, module, enabled, disabled):
    sighting = MockKernel(tmp_path, module, enabled, 10, disabled).survey()
    assert (sighting.met, sighting.due) == (False, False)
    assert "next reboot" in sighting.obstacle


@MODULES
def test_module_without_nesting_needs_nothing(tmp_path, module, enabled, disabled):
    assert MockKernel(tmp_path, module, disabled, 3, disabled).survey().met
