"""The cloud's files in a deployment repository."""

from importlib.resources import files as package_files

from casemate.cloud.names import ORG_PROJECT, TENANT_PROJECT

PACK = "crossguard"
# What the workflows run Casemate on. A test keeps it equal to .python-version, which no wheel has.
PYTHON_VERSION = "3.14"

_PROJECT = """\
name: {project}
description: {about}
runtime: python
"""
_PROGRAM = """\
from pathlib import Path

from casemate.cloud import programs

programs.{kind}(Path(__file__).resolve().parents[2] / "policies")
"""
_PACK = """\
from pathlib import Path

from casemate.cloud.pack import serve

serve(Path(__file__).with_name("exceptions.toml"))
"""
_STACKS = {
    "org": (ORG_PROJECT, "What all tenants stand on. Its one stack is named org."),
    "tenant": (TENANT_PROJECT, "One tenant's project. Each stack is named after its tenant."),
}


def _template(name: str) -> str:
    text = (package_files("casemate.cloud") / "templates" / name).read_text()
    return text.replace("@PYTHON_VERSION@", PYTHON_VERSION)


def files() -> dict[str, str]:
    """The stacks and the policy pack, by their paths."""
    texts = {
        f"policies/{PACK}/PulumiPolicy.yaml": "runtime: python\nversion: 1.0.0\n",
        f"policies/{PACK}/__main__.py": _PACK,
        f"policies/{PACK}/exceptions.toml": _template("exceptions.toml"),
        "stacks/.gitignore": "# Pulumi writes these, and they hold no settings.\nPulumi.*.yaml\n",
    }
    for kind, (project, about) in _STACKS.items():
        texts[f"stacks/{kind}/Pulumi.yaml"] = _PROJECT.format(project=project, about=about)
        texts[f"stacks/{kind}/__main__.py"] = _PROGRAM.format(kind=kind)
    return texts


def workflows() -> dict[str, str]:
    return {
        ".github/actions/casemate/action.yml": _template("action.yml"),
        ".github/workflows/casemate-diff.yml": _template("diff.yml"),
        ".github/workflows/casemate-preview.yml": _template("preview.yml"),
        ".github/workflows/casemate-deploy.yml": _template("deploy.yml"),
        ".github/workflows/casemate-triage.yml": _template("triage.yml"),
    }
