"""A refused option of sandbox creation names an alternative."""

import json

import pytest

from casemate.api.errors import parse
from casemate.api.lifecycle import NewSandbox
from casemate.runtime.ipc import CallError


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"network": {"allowPublicTraffic": True}}, "allowPublicTraffic: .*Traffic-Access-Token"),
        ({"network": {"denyOut": ["10.0.0.0/8"]}}, "denyOut.0: .*in allowOut"),
        ({"network": {"httpsPorts": [443]}}, "httpsPorts: .*plain HTTP"),
        ({"memoryMB": 4096}, "memoryMB: .*profile"),
        ({"unknown": 1}, "^unknown: not supported$"),
    ],
)
def test_refusal_has_a_reason(options, expected):
    with pytest.raises(CallError, match=expected):
        parse(NewSandbox, json.dumps({"templateID": "base", **options}).encode())
