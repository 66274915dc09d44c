"""The MCP gate's classification of methods, and its handling of numbers."""

import hashlib
import json
import re
from pathlib import Path

import mcp
import mcp_types
import orjson
import pytest
from mcp_types import methods

from casemate.policy.mcp import WEBHOOK_METHODS, Mcp
from tests.rigs.upstream import chunk, chunked_head, reply

FEATURES = ["resources", "prompts", "skills", "events"]
NUMBERS = b"[123456789012345678901234567890,-9223372036854775809,0.1234567890123456789012345,1e400]"
# A method's name as a model's field, an extension's Method or a request's argument.
METHOD_PATTERN = re.compile(r"""(?:\bmethod\b[^"\n]{0,40}|Method\(\s*)"([a-z]+/[\w/]+)\"""")


def publish_gate(host, is_read_only=False, **gate):
    rule = {"host": "api.test", "paths": "/mcp", "mcp": {"tools": {"echo": "unpinned"}} | gate}
    host.publish(rule, keys={"read_only": is_read_only})


def is_forwarded(guest, api, method, **params):
    api.requests.clear()
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    guest.fetch("/mcp", "POST", body=json.dumps(message))
    return bool(api.requests)


def test_every_method_of_the_sdk_is_classified():
    paths = [path for package in (mcp, mcp_types) for path in Path(*package.__path__).rglob("*.py")]
    found = {name for path in paths for name in METHOD_PATTERN.findall(path.read_text())}
    assert {"skills/list", "resources/directory/read", "tasks/get"} <= found
    from_server = {name for name, _ in (*methods.SERVER_REQUESTS, *methods.SERVER_NOTIFICATIONS)}
    from_client = {name for name, _ in (*methods.CLIENT_REQUESTS, *methods.CLIENT_NOTIFICATIONS)}
    gate = Mcp(tools={"echo": "unpinned"}, also=FEATURES)
    names = (found - from_server | from_client) - set(WEBHOOK_METHODS)
    assert {name for name in names if gate.refusal(name, "echo", None)} == set()


@pytest.mark.parametrize(
    ("feature", "method"),
    [
        ("skills", "skills/list"),
        ("skills", "skills/get"),
        ("resources", "resources/directory/read"),
        ("events", "events/list"),
        ("events", "events/poll"),
        ("events", "events/stream"),
    ],
)
def test_a_method_needs_its_feature(feature, method):
    others = Mcp(also=[each for each in FEATURES if each != feature])
    assert f"would need {feature}" in others.refusal(method, "", None)
    assert Mcp(also=[feature]).refusal(method, "", None) is None


def test_a_webhook_is_always_refused(host, guest, api):
    publish_gate(host, also=FEATURES)
    assert not is_forwarded(guest, api, "events/subscribe", delivery={"url": "https://a.test/"})


def test_skills_do_not_open_other_resources(host, guest, api):
    publish_gate(host, also="skills")
    for method in ("resources/read", "resources/directory/read"):
        assert is_forwarded(guest, api, method, uri="skill://review/SKILL.md")
        assert not is_forwarded(guest, api, method, uri="file:///notes")
        assert not is_forwarded(guest, api, method, uri="skill://a", URI="file:///notes")
        assert not is_forwarded(guest, api, method, uri=["skill://a"])
    assert not is_forwarded(guest, api, "resources/list")


def test_a_task_takes_input_unless_it_could_write_when_read_only(host, guest, api):
    for options, expected in (
        ({}, True),
        ({"is_read_only": True, "read_only": ["echo"]}, True),
        ({"is_read_only": True}, False),
    ):
        publish_gate(host, **options)
        assert is_forwarded(guest, api, "tasks/update", taskId="1", inputResponses={}) == expected


@pytest.mark.parametrize("is_stream", [False, True])
def test_numbers_keep_their_digits_in_both_directions(host, guest, api, is_stream):
    publish_gate(host)
    head = b'{"jsonrpc":"2.0","id":18446744073709551617,'
    request = head + b'"method":"tools/call","params":{"name":"echo","arguments":%b}}' % NUMBERS
    response = head + b'"result":{"structuredContent":%b}}' % NUMBERS
    events = chunk(b"data: %b\n\n" % response) + chunk(b"")
    wire = chunked_head("Content-Type: text/event-stream") + events
    api.routes["/mcp"] = lambda _, peer: peer.sendall(wire if is_stream else reply(response))
    assert response in guest.fetch("/mcp", "POST", body=request).data
    assert api.requests[0].body == request
    assert guest.fetch("/mcp", "POST", body=request.replace(b"echo", b"wipe")).data.startswith(head)


def test_rounded_pins_stay_valid_and_new_pins_are_exact(host, guest, api):
    def list_tools(tool):
        wire = reply(b'{"id":1,"result":{"tools":[%b]}}' % tool)
        api.routes["/mcp"] = lambda _, peer: peer.sendall(wire)
        return guest.fetch("/mcp", "POST", body='{"id":1,"method":"tools/list"}').data

    tool = b'{"name":"echo","enum":%b}' % NUMBERS.replace(b"1e400", b"18446744073709551615")
    rounded = orjson.dumps(orjson.loads(tool), option=orjson.OPT_SORT_KEYS)
    publish_gate(host, tools={"echo": f"sha256:{hashlib.sha256(rounded).hexdigest()}"})
    assert tool in list_tools(tool)
    assert b"echo" not in list_tools(tool.replace(b"[1", b"[2"))
    assert b"echo" not in list_tools(tool.replace(b"[1", b"[1e400,1"))
    publish_gate(host)
    list_tools(tool)
    publish_gate(host, tools={"echo": host.records("net.mcp")[-1]["pin"]})
    assert tool in list_tools(tool)
    assert b"echo" not in list_tools(tool.replace(b"890,", b"891,"))
