"""The request schema of Anthropic's Messages API, which Vertex AI and Bedrock also serve."""

from casemate.broker.models.schema import (
    Feature,
    Object,
    Rule,
    Union,
    accept_scalar,
    allow_text,
    classify_url,
    combine_rules,
    count_image,
    count_predefined_tool,
    mark_unpriced,
    match_value,
    record_expanding_input,
    record_feature,
    record_named_tool,
    record_price_option,
    record_response_id,
    record_tool,
)

_CACHE_CONTROL = combine_rules(
    record_feature(Feature.CACHE_WRITE),
    Object(
        "type scope",
        ttl=match_value({"5m": accept_scalar, "1h": record_feature(Feature.CACHE_WRITE_1H)}),
    ),
)
_BLOCK = Object("type", cache_control=_CACHE_CONTROL)
_record_mcp = record_tool("mcp")

_TOOL = _BLOCK.extend("name allowed_callers defer_loading strict", "input_examples")
_CUSTOM_TOOL = _TOOL.extend("description eager_input_streaming", "input_schema")
_PREDEFINED_TOOL = _TOOL.extend(
    "display_height_px display_width_px display_number enable_zoom max_characters max_wait_seconds",
    "configs",
    type=count_predefined_tool,
)
_PROVIDER_TOOL = _TOOL.extend(
    "allowed_domains blocked_domains max_content_tokens max_tokens max_uses model "
    "response_inclusion use_cache",
    "caching citations url_sources user_location",
    type=record_named_tool,
)
_TOOLS = Union(
    {
        "custom": _CUSTOM_TOOL,
        """bash_20241022 bash_20250124 browser_toolset_20260801 computer_20241022
        computer_20250124 computer_20251124 computer_toolset_20260801 memory_20250818
        text_editor_20241022 text_editor_20250124 text_editor_20250429 text_editor_20250728
        wait_20261101""": _PREDEFINED_TOOL,
        """advisor_20260301 code_execution_20250522 code_execution_20250825
        code_execution_20260120 code_execution_20260521 tool_search_tool_bm25
        tool_search_tool_bm25_20251119 tool_search_tool_regex tool_search_tool_regex_20251119
        web_fetch_20250910 web_fetch_20260209 web_fetch_20260309 web_fetch_20260318
        web_search_20250305 web_search_20260209 web_search_20260318""": _PROVIDER_TOOL,
        "mcp_toolset": _BLOCK.extend(
            "mcp_server_name", "configs default_config tools", type=_record_mcp
        ),
    },
    untyped=_CUSTOM_TOOL,
)
_TOOL_CHANGE = Union(
    {
        "tool_reference": Object("type name"),
        "mcp_tool_reference mcp_toolset_reference": Object("name server_name", type=_record_mcp),
        "tool_definition": Object("type", definition=_TOOLS),
    }
)

# Blocks hold blocks, so the variants are added below.
_BLOCKS = Union({})
_CONTENT = allow_text(_BLOCKS)


def _build_source(base64_rule: Rule) -> Union:
    return Union(
        {
            "base64": Object("type media_type", data=base64_rule),
            "content": Object("type", content=_CONTENT),
            "file": Object("type", file_id=record_expanding_input),
            "text": Object("type media_type data"),
            "url": Object("type", url=classify_url),
        }
    )


_TOOL_USE = _BLOCK.extend("id name toolset_name", "caller input")
_TOOL_RESULT = _BLOCK.extend("tool_use_id is_error status toolset_name", "caller", content=_CONTENT)
_BLOCKS.add_variants(
    {
        "text": _BLOCK.extend("text", "citations parsed_output"),
        "image": _BLOCK.extend(
            source=_build_source(count_image), transformations=Object("oversized_image")
        ),
        "document": _BLOCK.extend(
            "context title", "citations", source=_build_source(record_expanding_input)
        ),
        "search_result": _BLOCK.extend("source title", "citations", content=_CONTENT),
        "thinking redacted_thinking": _BLOCK.extend("data signature thinking"),
        "tool_use server_tool_use": _TOOL_USE,
        "tool_result web_fetch_tool_result": _TOOL_RESULT,
        "tool_reference": _BLOCK.extend("tool_name"),
        "tool_addition tool_removal": _BLOCK.extend(tool=_TOOL_CHANGE),
        "browser_state": _BLOCK.extend("", "tabs state_changes"),
        "web_fetch_result": Object("type url retrieved_at", content=_BLOCKS),
        "web_fetch_tool_result_error": Object("type error_code"),
        """advisor_tool_result bash_code_execution_tool_result code_execution_tool_result
        text_editor_code_execution_tool_result tool_search_tool_result
        web_search_tool_result""": _TOOL_RESULT.extend("", "content"),
        "mcp_tool_use": _TOOL_USE.extend("server_name", type=_record_mcp),
        "mcp_tool_result": _TOOL_RESULT.extend(type=_record_mcp),
        "mcp_tool_listing": _BLOCK.extend("mcp_server_name", "tools", type=_record_mcp),
        "container_upload": _BLOCK.extend("file_id", type=record_tool("code_execution")),
        "compaction": _BLOCK.extend("content encrypted_content signature", tool_changes=_BLOCKS),
        "fallback": _BLOCK.extend("", "from to trigger"),
    }
)

_record_compaction = record_feature(Feature.COMPACTION)
_CONTEXT_EDITS = Union(
    {
        "clear_thinking_20251015 clear_tool_uses_20250919": Object(
            "type clear_tool_inputs exclude_tools", "clear_at_least keep trigger"
        ),
        "compact_20260112": Object(
            "instructions pause_after_compaction", "trigger", type=_record_compaction
        ),
    }
)
_OUTPUT_FORMAT = Object("type", "schema")
_OUTPUT_CONFIG = Object("effort", format=_OUTPUT_FORMAT, task_budget=Object("type total remaining"))
_THINKING = Object("type budget_tokens display", block_binding=Object("prefix_mismatch_behavior"))
_FALLBACK = Object("model max_tokens speed", output_config=_OUTPUT_CONFIG, thinking=_THINKING)

MESSAGES = Object(
    "anthropic_beta anthropic_version max_tokens model server_timeout_minutes stop_sequences "
    "stream temperature top_k top_p",
    "metadata",
    billing_policy=Object("type bill_to"),
    cache_control=_CACHE_CONTROL,
    compaction=Object("type instructions"),
    container=combine_rules(record_tool("code_execution"), allow_text(Object("id", "skills"))),
    context_management=Object(edits=_CONTEXT_EDITS),
    diagnostics=Object("previous_message_id"),
    fallback_credit_token=allow_text(Object("token mode")),
    fallbacks=combine_rules(mark_unpriced, allow_text(_FALLBACK)),
    inference_geo=record_price_option("inference_geo"),
    mcp_servers=combine_rules(
        _record_mcp,
        Object("type name authorization_token", "tool_configuration", url=classify_url),
    ),
    messages=Object("role clear_at", content=_CONTENT, output_config=_OUTPUT_CONFIG),
    output_config=_OUTPUT_CONFIG,
    output_format=_OUTPUT_FORMAT,
    resumption=Object("type", token=record_expanding_input),
    service_tier=record_price_option("service_tier"),
    speed=record_price_option("speed"),
    system=_CONTENT,
    thinking=_THINKING,
    thread=Object("type", previous_message_id=record_response_id),
    tool_choice=Object("type name disable_parallel_tool_use"),
    tools=_TOOLS,
)
MESSAGE_BATCH = Object(requests=Object("custom_id", params=MESSAGES))
