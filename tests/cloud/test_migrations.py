"""The edits to an earlier release's state. test_pulumi_cli.py has the real CLI apply them."""

import copy
from unittest.mock import create_autospec

from pulumi import automation

from casemate.cloud import disposal, migrations

URN = (
    "urn:pulumi:research::casemate-tenant::casemate:cloud:TenantProject$casemate:cloud:Fleet"
    "$gcp:compute/projectMetadataItem:ProjectMetadataItem::metadata-"
)


def create_stack(*metadata_keys):
    """Return a mock of the CLI's stack, and the resources that its state holds."""
    resources = [{"urn": URN + key, "type": "item", "protect": False} for key in metadata_keys]
    project = {"type": "gcp:organizations/project:Project", "urn": "urn::::::project"}
    resources.append(project | {"inputs": {"projectId": "corp-research"}})

    def import_stack(state):
        resources[:] = copy.deepcopy(state.deployment["resources"])

    stack = create_autospec(automation.Stack, instance=True)
    stack.name, stack.workspace = "research", create_autospec(automation.Workspace, instance=True)
    stack.export_stack.side_effect = lambda: automation.Deployment(
        3, {"resources": copy.deepcopy(resources)}
    )
    stack.import_stack.side_effect = import_stack
    return stack, resources


def test_only_the_oslogin_item_is_retained():
    stack, resources = create_stack("enable-oslogin", "casemate")
    migrations.retain_oslogin_item(stack)
    assert [each.get("retainOnDelete") for each in resources] == [True, None, None]


def test_a_state_without_the_item_is_not_written():
    stack, _ = create_stack("casemate")
    migrations.retain_oslogin_item(stack)
    stack.import_stack.assert_not_called()


def test_down_never_protects_the_item_which_would_keep_its_dependencies(google):
    stack, resources = create_stack("enable-oslogin")
    # The second run stands for a retry, which finds the item already marked.
    for _ in range(2):
        disposal.dispose(stack, print, print)
        assert (resources[0]["protect"], resources[0]["retainOnDelete"]) == (False, True)
