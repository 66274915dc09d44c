"""What a provider does with a generated request, according to the SDKs' documentation.

It shares nothing with the broker's classifier. A tool or URL field that it does not list counts as
run or fetched by the provider, so the tests fail if a new SDK type passes unexamined.
"""

import re
from dataclasses import dataclass, field

from tests.rigs.sdk_requests import URL_KEY

# Tool definitions whose calls the client executes, by `type`.
_CLIENT_TOOL = re.compile(
    r"custom|function|namespace|apply_patch|local_shell|computer|computer_use_preview"
    r"|(bash|text_editor|memory|computer|computer_toolset|browser_toolset|wait)_\d{8}"
)
_GEMINI_CLIENT_TOOL_KEYS = {"functionDeclarations", "computerUse"}
_PROVIDER_TOOL_KEYS = {"mcp_servers", "web_search_options", "systemTool"}
# SDK types in which a URL describes an earlier result or the client's state.
_RECORDED_URL_TYPE = re.compile(
    r"Citation|BrowserState|WebFetchBlock|WebSearchResult|^Action|^Result|^OutputImage|WebLocation"
)
# Either verdict is defensible for these: they name a provider's tool without declaring it, use
# state that the provider stores, or run inside the provider with no access to anything.
_UNSPECIFIED_KEYS = {
    *("container", "prompt", "conversation", "multi_agent", "cachedContent", "tool_choice"),
    *("additionalModelRequestFields", "reference", "remove", "serverName"),
}
_UNSPECIFIED_TYPE = re.compile(
    r"mcp_.*|container_.*|clock|tool_search_tool_.*|video_.*|input_video_reference"
    r"|(web_search|file_search|code_interpreter|image_generation)_call"
)


@dataclass
class Effects:
    provider_tools: list[str] = field(default_factory=list)
    fetch_urls: list[str] = field(default_factory=list)
    has_unspecified_parts: bool = False


def _is_tool_definition(node):
    is_declared = node.path[-1:] in [("tools",), ("definition",)]
    return is_declared and "type" in node.value and "Reference" not in node.type_name


def _is_client_tool(tool):
    match tool:
        case {"type": "shell"}:
            return tool.get("environment", {"type": "local"})["type"] == "local"
        case {"execution": "client"}:
            return True
        case _:
            return bool(_CLIENT_TOOL.fullmatch(tool["type"]))


def predict_effects(api, request):
    effects = Effects()
    for node in request.nodes:
        value = node.value
        object_type = value["type"] if isinstance(value.get("type"), str) else ""
        is_unspecified = bool(_UNSPECIFIED_TYPE.fullmatch(object_type))
        effects.has_unspecified_parts |= is_unspecified or bool(_UNSPECIFIED_KEYS & set(value))
        effects.provider_tools += sorted(_PROVIDER_TOOL_KEYS & set(value))
        if api == "gemini" and node.type_name == "Tool":
            effects.provider_tools += sorted(set(value) - _GEMINI_CLIENT_TOOL_KEYS)
        elif _is_tool_definition(node) and not _is_client_tool(value):
            if object_type == "mcp_toolset" or not is_unspecified:
                effects.provider_tools.append(object_type)
        elif object_type == "mcp_approval_response" and value["approve"]:
            effects.provider_tools.append(object_type)
        if not _RECORDED_URL_TYPE.search(node.type_name):
            urls = [url for key, url in value.items() if URL_KEY.search(key)]
            effects.fetch_urls += [url for url in urls if isinstance(url, str)]
    return effects
