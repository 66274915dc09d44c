"""Runs the stacks through Pulumi's Automation API, with state in the organization's bucket."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tenacity
from pulumi import automation

from casemate.base.errors import CasemateError, Finding
from casemate.base.home import home
from casemate.cloud import account, migrations, names, publish, repository
from casemate.image.tools import Progress
from casemate.policy.cloud import Gcp
from casemate.policy.load import Policy

# Given how many resources each kind of step would touch. It raises to stop.
Approve = Callable[[Mapping[str, int]], None]

BACKEND_VARIABLE = "PULUMI_BACKEND_URL"
# Google's words for an API or a service account that is too new to be seen everywhere.
_TOO_NEW = re.compile(
    r"SERVICE_DISABLED|has not been used in project|Service account \S+ does not exist"
)
_ATTEMPTS = 4
_ROOT = "pulumi:pulumi:Stack"
RETRY_WAIT = tenacity.wait_exponential(multiplier=20)


def backend_url(gcp: Gcp) -> str:
    return os.environ.get(BACKEND_VARIABLE) or f"gs://{names.state_bucket(gcp)}"


def has_backend(gcp: Gcp) -> bool:
    path = f"/storage/v1/b/{names.state_bucket(gcp)}/o?maxResults=1"
    return bool(os.environ.get(BACKEND_VARIABLE) or account.google().find("storage", path))


class Stacks:
    """Uses the repository's own stacks/ and pack, or fresh copies where it has none."""

    def __init__(self, policies: Path, policy: Policy, progress: Progress, scratch: Path) -> None:
        self._policies, self._policy, self._progress = policies.resolve(), policy, progress
        self._gcp, self._scratch = names.gcp_of(policy), scratch
        for name, text in repository.files().items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(text)
        pack = self._policies / repository.PACK
        self._packs = [str(pack if pack.is_dir() else scratch / "policies" / repository.PACK)]

    def _workspace(self, kind: str, backend: str) -> automation.LocalWorkspace:
        environment = {
            BACKEND_VARIABLE: backend,
            "CASEMATE_POLICIES": str(self._policies),
            "PULUMI_PYTHON_CMD": sys.executable,
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            # It would override the provider's quota project.
            account.QUOTA_VARIABLE: "",
            # The state holds no secret, and one operator's passphrase would lock out the rest.
            # Pulumi takes this before PULUMI_CONFIG_PASSPHRASE_FILE, even when it is empty.
            "PULUMI_CONFIG_PASSPHRASE": "",
        }
        own = self._policies.parent / "stacks" / kind
        directory = own if (own / "Pulumi.yaml").exists() else self._scratch / "stacks" / kind
        return automation.LocalWorkspace(work_dir=str(directory), env_vars=environment)

    def _tenants(self) -> automation.LocalWorkspace:
        if not has_backend(self._gcp):
            raise CasemateError("there is no state bucket yet; run `casemate cloud org` first")
        return self._workspace("tenant", backend_url(self._gcp))

    def deployed(self) -> list[str]:
        return [stack.name for stack in self._tenants().list_stacks()]

    def orphans(self) -> list[str]:
        """Stacks whose tenant's file was removed or renamed, or lost its `hosts`."""
        return sorted(set(self.deployed()) - set(names.cloud_tenants(self._policy)))

    def select(self, name: str) -> automation.Stack:
        return automation.Stack.select(name, self._tenants())

    def preview(self, name: str, kind: str = "tenant") -> dict[str, int]:
        """It writes no state, so that a read-only identity can run it."""
        workspace = self._workspace(kind, backend_url(self._gcp))
        if has_backend(self._gcp) and name in (stack.name for stack in workspace.list_stacks()):
            stack = automation.Stack.select(name, workspace)
        else:
            empty = self._workspace(kind, f"file://{tempfile.mkdtemp(dir=self._scratch)}")
            stack = automation.Stack.create(name, empty)
        return self._preview(stack, kind)

    def _preview(self, stack: automation.Stack, kind: str) -> dict[str, int]:
        resources = (stack.export_stack().deployment or {}).get("resources") or []
        # For a new stack, every value of every resource would drown the list.
        diff = bool(resources)
        result = stack.preview(policy_packs=self._packs, diff=diff, on_output=self._progress)
        steps = {automation.OpType(step).value: n for step, n in result.change_summary.items()}
        if kind == "tenant" and self._needs_release(stack.name, resources):
            steps["release"] = 1
        return {step: count for step, count in steps.items() if step != "same"}

    def _needs_release(self, tenant: str, resources: list[dict[str, Any]]) -> bool:
        """Pulumi counts no step for a change to the stack's outputs alone."""
        roots = [each for each in resources if each["type"] == _ROOT]
        last = roots[0].get("outputs", {}) if roots else {}
        return (last.get("policy"), last.get("credentials")) != (
            self._policy.tenant(tenant).digest,
            publish.credentials_digest(self._policies, tenant),
        )

    def up(self, name: str, approve: Approve) -> dict[str, Any]:
        workspace = self._tenants()
        approve(self.preview(name))
        stack = automation.Stack.create_or_select(name, workspace)
        migrations.retain_oslogin_item(stack)
        return self._apply(stack)

    def up_org(self, approve: Approve) -> dict[str, Any]:
        """The first run makes the state bucket, so its state starts here and then moves there."""
        first = home() / "bootstrap" / self._gcp.audit_project
        lasting = self._workspace("org", backend_url(self._gcp))
        local = self._workspace("org", f"file://{first}")
        unfinished = first.exists() and any(each.resource_count for each in local.list_stacks())
        if starting := unfinished or not has_backend(self._gcp):
            first.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack = automation.Stack.create_or_select(names.ORG_STACK, local if starting else lasting)
        approve(self._preview(stack, "org"))
        outputs = self._apply(stack)
        if starting:
            moved = automation.Stack.create_or_select(names.ORG_STACK, lasting)
            moved.import_stack(stack.export_stack())
            shutil.rmtree(first)
        return outputs

    def _apply(self, stack: automation.Stack) -> dict[str, Any]:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: bool(_TOO_NEW.search(str(error)))),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=RETRY_WAIT,
            before_sleep=lambda _: self._progress("Google is not ready yet; trying again soon"),
            reraise=True,
        )
        result = retrying(stack.up, policy_packs=self._packs, on_output=self._progress)
        return {name: output.value for name, output in result.outputs.items()}


@contextmanager
def open_stacks(policies: Path, policy: Policy, progress: Progress) -> Iterator[Stacks]:
    account.tool("pulumi")
    with tempfile.TemporaryDirectory(prefix="casemate-stacks-") as scratch:
        try:
            yield Stacks(policies, policy, progress, Path(scratch))
        except automation.CommandError as error:
            # Its standard output has been shown already.
            said = str(error).partition("\n stderr: ")[2].strip() or "see its output above"
            kind = Finding if "[mandatory]" in str(error) else CasemateError
            raise kind(f"Pulumi stopped: {said}") from None
        except automation.InvalidVersionError as error:
            raise CasemateError(f"{error} To go on, {account.INSTALL['pulumi']}") from None
