"""Classifies the body of a request to a model provider. Every other check reads the result."""

import re
from collections.abc import Collection
from typing import Any

from casemate.broker.models import anthropic, bedrock, gemini, openai
from casemate.broker.models.schema import (
    Classification,
    Path,
    Rule,
    classify_url,
    record_named_tool,
)

_URL_KEY = re.compile(r"(?i).*(url|uri|uri_?prefix|endpoint)s?")
_TOOL_LIST_KEYS = frozenset({"tools", "mcp_servers", "mcpservers"})


def _scan_json(value: Any, result: Classification, path: Path) -> None:
    """For an API with no schema: find URLs and tools by the names of their keys, at any depth."""
    if type(value) is list:
        for index, item in enumerate(value):
            _scan_json(item, result, (path, index))
    elif type(value) is dict:
        for key, item in value.items():
            items = item if type(item) is list else [item]
            if _URL_KEY.fullmatch(key):
                for url in (each for each in items if type(each) is str):
                    classify_url(url, result, (path, key))
            elif key.lower() in _TOOL_LIST_KEYS:
                for tool in items:
                    _scan_tool(tool, key.lower(), result, (path, key))
            _scan_json(item, result, (path, key))


def _scan_tool(tool: Any, list_key: str, result: Classification, path: Path) -> None:
    if list_key != "tools":
        record_named_tool("mcp", result, path)
    elif type(tool) is dict:
        for schema in (anthropic.MESSAGES, openai.RESPONSES, openai.CHAT, gemini.GENERATE_CONTENT):
            known = Classification()
            schema.rules["tools"](tool, known, path)
            if not known.unclassified:
                result.provider_tools |= known.provider_tools
                return
        record_named_tool(tool.get("type") or "unknown", result, path)


_SCHEMAS: dict[str, Rule] = {
    "messages": anthropic.MESSAGES,
    "message-batch": anthropic.MESSAGE_BATCH,
    "responses": openai.RESPONSES,
    "conversation": openai.CONVERSATION,
    "chat": openai.CHAT,
    "embeddings": openai.EMBEDDINGS,
    "gemini": gemini.GENERATE_CONTENT,
    "gemini-count": gemini.COUNT_TOKENS,
    "gemini-embeddings": gemini.EMBED_CONTENT,
    "converse": bedrock.CONVERSE,
    "bedrock-count": bedrock.COUNT_TOKENS,
}


def classify_call(
    api: str | None, call: dict[str, Any], extra_fields: Collection[str] = ()
) -> Classification:
    """Return what `call` asks of the provider. `api` is None for a route with no schema."""
    result = Classification(extra_fields)
    (_SCHEMAS[api] if api else _scan_json)(call, result, None)
    return result
