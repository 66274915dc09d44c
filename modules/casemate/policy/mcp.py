"""A rule's gate for a remote MCP server: which tools it lets through, and as what."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from casemate.policy.fields import AnyNumber, Distinct, Model, Section, matching, one_of
from casemate.policy.problems import show

UNPINNED = "unpinned"
# Streamable HTTP: a message, the server's own stream, and the end of a session.
HTTP_METHODS = ("POST", "GET", "DELETE")
CALL = "tools/call"
# From the strictest.
_SCANS = ("block", "record", "none")
_PLUMBING = {
    *("initialize", "server/discover", "ping", "tools/list", "logging/setLevel"),
    *("subscriptions/listen", "tasks/get", "tasks/result", "tasks/list", "tasks/cancel"),
    *("notifications/initialized", "notifications/cancelled", "notifications/progress"),
    *("notifications/roots/list_changed", "notifications/tasks/status"),
}
# It gives input to a task, such as a confirmation, and does not name the task's tool.
_TASK_UPDATE = "tasks/update"
# Skills' files are read with these too.
URI_METHODS = ("resources/read", "resources/directory/read")
_SKILL_SCHEME = "skill://"
# The server would send events to a URL of the sandbox's choice, outside every rule.
WEBHOOK_METHODS = ("events/subscribe", "events/unsubscribe")
_FEATURES = {
    "prompts": {"prompts/list", "prompts/get", "completion/complete"},
    "resources": {
        *("resources/list", "resources/templates/list", *URI_METHODS),
        *("resources/subscribe", "resources/unsubscribe", "completion/complete"),
    },
    "skills": {"skills/list", "skills/get"},
    "events": {"events/list", "events/poll", "events/stream"},
}

Tool = Annotated[str, matching(r"[A-Za-z0-9_./:-]{1,128}", "a tool's name", "give it exactly")]
Pin = Annotated[
    str,
    matching(
        rf"sha256:[0-9a-f]{{64}}|{UNPINNED}",
        "a pin",
        f"write {UNPINNED}, then take the pin from `casemate audit search --event net.mcp`",
    ),
]
_Sorted = AfterValidator(lambda tools: dict(sorted(tools.items())))


class Mcp(Model):
    """What a sandbox may ask of an MCP server."""

    tools: Section[Annotated[dict[Tool, Pin], Distinct, _Sorted]] = Field(
        {}, description="Those that may be listed and called, each with its pin or 'unpinned'."
    )
    read_only: AnyNumber[Tool] = Field((), description="Those of them that change nothing.")
    also: AnyNumber[Annotated[str, one_of("feature", _FEATURES)]] = Field(
        (), description="Any of resources, prompts, skills and events. Default: tools alone."
    )
    scan: Annotated[str, one_of("setting", _SCANS)] = Field(
        "block", description="For text that looks like prompt injection. Default: block."
    )

    def refusal(self, method: str, subject: str, read_only: str | None) -> str | None:
        """`subject` is the tool of a call, or the URI of one of `URI_METHODS`."""
        if method == CALL:
            if subject not in self.tools:
                return f"the tool {show(subject)} is not in the rule's `mcp.tools`"
            if read_only and subject not in self.read_only:
                return f"{read_only}, and the tool {subject} is not in `mcp.read_only`"
            return None
        if method == _TASK_UPDATE:
            if read_only and not self.tools.keys() <= set(self.read_only):
                return f"{read_only}, and {method} could resume a tool outside `mcp.read_only`"
            return None
        if method in WEBHOOK_METHODS:
            return f"{method} is for webhooks, which bypass the rules; use events/poll"
        features = [name for name, methods in _FEATURES.items() if method in methods]
        if method in URI_METHODS and subject.startswith(_SKILL_SCHEME):
            features.append("skills")
        if method in _PLUMBING or any(name in self.also for name in features):
            return None
        advice = f"; its `also` would need {' or '.join(features)}" if features else ""
        return f"the rule's `mcp` does not allow the method {show(method)}{advice}"

    def beyond(self, other: "Mcp") -> Iterator[str]:
        """What this allows and `other` does not, in words that follow "can"."""
        for tool, pin in self.tools.items():
            if tool not in other.tools:
                yield f"call the tool {tool}"
            elif other.tools[tool] not in (pin, UNPINNED):
                described = "any description" if pin == UNPINNED else f"the description {pin}"
                yield f"use the tool {tool} with {described}"
        for tool in sorted({*self.read_only} - {*other.read_only}):
            yield f"call the tool {tool} while read-only"
        for feature in sorted({*self.also} - {*other.also}):
            yield f"read {feature}"
        if _SCANS.index(self.scan) > _SCANS.index(other.scan):
            yield f"get replies under `scan: {self.scan}`"
        for key in sorted(Mcp.model_fields.keys() - {"tools", "read_only", "also", "scan"}):
            if getattr(self, key) != getattr(other, key):
                yield f"use another `mcp.{key}`"


class Listed(NamedTuple):
    """A tool as its server last described it."""

    pin: str
    threat: str | None

    def objection(self, gate: Mcp, tool: str) -> str | None:
        if gate.tools.get(tool) not in (self.pin, UNPINNED):
            return f"the description of the tool {tool} differs from its pin"
        # A pin is an operator's review, and so the answer to a false alarm.
        if self.threat and gate.scan == "block" and gate.tools[tool] == UNPINNED:
            return f"the description of the tool {tool} is flagged: {self.threat}"
        return None
