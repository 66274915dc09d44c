"""Takes a tenant down. It works from the stack's state, so the tenant's file may be gone."""

import getpass
import json
import socket
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pulumi import automation

from casemate.audit.format import timestamp
from casemate.base.google import Bucket
from casemate.cloud import migrations
from casemate.cloud.account import google
from casemate.cloud.names import AUDIT_READER, audit_bucket

_PROJECT = "gcp:organizations/project:Project"
_BUCKET = "gcp:storage/bucket:Bucket"


def _stays(resource: dict[str, Any]) -> bool:
    name = resource["urn"].split("::", 3)[3]
    return bool(resource.get("retainOnDelete")) or name.startswith(f"{AUDIT_READER} ")


def dispose(
    stack: automation.Stack, confirm: Callable[[str], None], progress: Callable[[str], None]
) -> None:
    """`confirm` is given the project's id, and raises to stop. After a failure, run it again."""
    state = stack.export_stack()
    resources = (state.deployment or {}).get("resources") or []
    inputs = [(resource["type"], resource.get("inputs", {})) for resource in resources]
    project = next((given["projectId"] for kind, given in inputs if kind == _PROJECT), None)
    if project:
        confirm(project)
        logs = audit_bucket(project)
        has_logs = any(kind == _BUCKET and given["name"] == logs for kind, given in inputs)

        def record(event: str) -> None:
            now = timestamp(datetime.now(UTC))
            who = f"{getpass.getuser()}@{socket.gethostname()}"
            entry = {"v": 1, "event": event, "time": now, "tenant": stack.name, "actor": who}
            text = json.dumps(entry | {"project": project, "kept": f"gs://{logs}"}) + "\n"
            if has_logs:
                Bucket(google(), logs).write(f"disposal/{now}.json", text.encode())

        record("disposal.start")
        for resource in resources:
            resource["protect"] = _stays(resource) and not migrations.is_oslogin_item(resource)
        stack.import_stack(state)
        migrations.retain_oslogin_item(stack)
        stack.destroy(exclude_protected=True, on_output=progress)
        # The project stays in the state until it is gone, so that a failure here orphans nothing.
        api, path = google(), f"/v3/projects/{project}"
        if api.call("GET", "cloudresourcemanager", path)["state"] == "ACTIVE":
            api.call("DELETE", "cloudresourcemanager", path)
        record("disposal.end")
    stack.workspace.remove_stack(stack.name, force=True)
