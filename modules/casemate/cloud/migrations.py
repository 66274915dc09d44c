"""Edits to Pulumi state that an earlier release wrote."""

from typing import Any

from pulumi import automation


def is_oslogin_item(resource: dict[str, Any]) -> bool:
    """Earlier releases declared this metadata key, which `compute.requireOsLogin` keeps set."""
    return bool(resource["urn"].endswith(":ProjectMetadataItem::metadata-enable-oslogin"))


def retain_oslogin_item(stack: automation.Stack) -> None:
    """Have Pulumi drop the item from the state with no delete call, which Google would refuse."""
    state = stack.export_stack()
    for resource in filter(is_oslogin_item, (state.deployment or {}).get("resources") or []):
        resource["retainOnDelete"] = True
        stack.import_stack(state)
