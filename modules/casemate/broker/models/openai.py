"""The request schemas of OpenAI's Responses, Chat Completions and Embeddings APIs."""

from typing import Any

from casemate.broker.models.schema import (
    Classification,
    Feature,
    Object,
    Path,
    Rule,
    Union,
    accept_scalar,
    allow_text,
    classify_base64,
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

_CACHE_TTL = match_value({"30m": accept_scalar, "12h": record_feature(Feature.CACHE_WRITE_12H)})
_PART = Object("type", prompt_cache_breakpoint=Object("mode", ttl=_CACHE_TTL))
_IMAGE_URL = combine_rules(classify_url, count_image)
_AUDIO_URL = combine_rules(classify_url, mark_unpriced)
_FILE = Object(
    "filename detail",
    file_data=combine_rules(classify_base64, record_expanding_input),
    file_id=record_expanding_input,
    file_url=classify_url,
)
_OUTPUT_FORMAT = Object("type name description strict", "schema json_schema")
_SHARED = Object(
    "model parallel_tool_calls prompt_cache_key prompt_cache_retention safety_identifier store "
    "stream temperature top_logprobs top_p user",
    "metadata",
    moderation=Object("model", policy=Object(input=Object("mode"), output=Object("mode"))),
    prompt_cache_options=Object("comparison_response_id mode prewarm", ttl=_CACHE_TTL),
    service_tier=record_price_option("service_tier"),
    stream_options=Object("include_obfuscation include_usage"),
)
_record_mcp = record_tool("mcp")


def _count_stored_image(value: Any, result: Classification, path: Path) -> None:
    count_image(None, result, path)


def _require_client_execution(tool_name: str, rule: Rule) -> Rule:
    """The provider runs the tool unless the object says that the client does."""

    def visit(value: Any, result: Classification, path: Path) -> None:
        if value.get("execution") != "client":
            result.provider_tools.add(tool_name)
        rule(value, result, path)

    return visit


_CONTAINER = Object(
    "container_id file_ids memory_limit type",
    "skills",
    network_policy=Object("type allowed_domains", "domain_secrets"),
)
_SHELL_ENVIRONMENT = Union(
    {
        "local": Object("type", skills=Object("description name path")),
        "container_auto container_reference": _CONTAINER.extend(type=record_tool("shell")),
    }
)
_FUNCTION = Object(
    "type name description strict async allowed_callers defer_loading",
    "format output_schema parameters",
)
_PREDEFINED_TOOL = Object("allowed_callers", type=count_predefined_tool)
_PROVIDER_TOOL = Object("allowed_callers", type=record_named_tool)
_TOOLS = Union(
    {
        "function custom": _FUNCTION,
        "apply_patch local_shell computer computer_use_preview": _PREDEFINED_TOOL.extend(
            "display_height display_width environment"
        ),
        "shell": _PREDEFINED_TOOL.extend(environment=_SHELL_ENVIRONMENT),
        "tool_search": _require_client_execution(
            "tool_search", _PREDEFINED_TOOL.extend("description execution", "parameters")
        ),
        "video_read": _require_client_execution("video_read", _PREDEFINED_TOOL.extend("execution")),
        "clock programmatic_tool_calling": _PROVIDER_TOOL,
        "code_interpreter": _PROVIDER_TOOL.extend(container=allow_text(_CONTAINER)),
        "file_search": _PROVIDER_TOOL.extend(
            "max_num_results vector_store_ids", "filters ranking_options"
        ),
        "image_generation": _PROVIDER_TOOL.extend(
            "action background complexity frame_count frame_duration_ms input_fidelity model "
            "moderation output_compression output_format partial_images quality size",
            "svg",
            input_image_mask=Object("file_id", image_url=classify_url),
        ),
        "mcp": _PROVIDER_TOOL.extend(
            "authorization defer_loading server_description server_label",
            "allowed_tools headers require_approval",
            connector_id=record_tool("mcp_connector"),
            server_url=classify_url,
            tunnel_id=record_tool("mcp_connector"),
        ),
        """web_search web_search_2025_08_26 web_search_preview
        web_search_preview_2025_03_11""": _PROVIDER_TOOL.extend(
            "external_web_access search_content_types search_context_size",
            "filters image_settings user_location",
        ),
    }
)
_TOOLS.add_variants({"namespace": Object("type name description", tools=_TOOLS)})
_TOOL_REFERENCE = Object(
    "name namespace server_label",
    type=match_value(
        dict.fromkeys(
            ("apply_patch", "computer", "computer_use_preview", "custom", "function", "namespace"),
            accept_scalar,
        ),
        default=record_named_tool,
    ),
)
_TOOL_ENTRY = Object(definition=_TOOLS, reference=_TOOL_REFERENCE)

_CONTENT = allow_text(
    Union(
        {
            "input_text output_text summary_text reasoning_text text": _PART.extend(
                "text", "annotations logprobs parsed"
            ),
            "refusal encrypted_content": _PART.extend("refusal encrypted_content"),
            "input_image computer_screenshot": _PART.extend(
                "detail", file_id=_count_stored_image, image_url=_IMAGE_URL
            ),
            "input_file": _PART.extend(**_FILE.rules),
            "input_audio": _PART.extend("", "format", audio_url=_AUDIO_URL, file_id=mark_unpriced),
            "input_video_reference": _require_client_execution(
                "video_read", _PART.extend("execution file_id video_id")
            ),
        }
    )
)
_ITEM = Object(
    "type id call_id created_by status", "agent caller internal_chat_message_metadata_passthrough"
)
_MESSAGE = _ITEM.extend("role phase author recipient", content=_CONTENT)
_VIDEO_OUTPUT = _PART.extend(
    "duration_seconds has_audio height width source_fps",
    audio=Object("start_seconds", audio_url=_AUDIO_URL),
    frames=Object("timestamp_seconds", image_url=_IMAGE_URL),
)


def _require_inline_key(key: str, rule: Rule) -> Rule:
    """Without `key`, the item's `id` refers to content that the provider stores."""

    def visit(value: Any, result: Classification, path: Path) -> None:
        if value.get("id") and not value.get(key):
            record_response_id(value["id"], result, path)
        rule(value, result, path)

    return visit


_ITEMS = Union(
    {
        "message agent_message": _require_inline_key("content", _MESSAGE),
        "item_reference": _ITEM.extend(id=record_response_id),
        "function_call custom_tool_call": _ITEM.extend(
            "arguments async input name namespace", "parsed_arguments"
        ),
        """function_call_output custom_tool_call_output computer_call_output
        multi_agent_call_output""": _ITEM.extend(
            "action name namespace", "acknowledged_safety_checks", output=_CONTENT
        ),
        "reasoning compaction": _require_inline_key(
            "encrypted_content",
            _ITEM.extend("encrypted_content", content=_CONTENT, summary=_CONTENT),
        ),
        "compaction_trigger": _ITEM.extend(type=record_feature(Feature.COMPACTION)),
        "additional_tools tool_search_output": _ITEM.extend("execution role", tools=_TOOLS),
        "computer_call local_shell_call apply_patch_call multi_agent_call": _ITEM.extend(
            "arguments", "action actions operation pending_safety_checks"
        ),
        "shell_call": _ITEM.extend("", "action", environment=_SHELL_ENVIRONMENT),
        "local_shell_call_output shell_call_output apply_patch_call_output": _ITEM.extend(
            "max_output_length", "output"
        ),
        "tool_search_call": _ITEM.extend("execution", "arguments"),
        """clock_call clock_call_output current_time_reminder program program_output
        reasoning_deadline""": _ITEM.extend(
            "code current_time deadline fingerprint output reason result"
        ),
        "video_metadata_call video_read_call": _ITEM.extend(
            "compression end_seconds execution file_id modalities start_seconds video_id", "frames"
        ),
        "video_metadata_call_output video_read_call_output": _ITEM.extend(
            "execution", output=allow_text(_VIDEO_OUTPUT)
        ),
        # Results hold image URLs, and stored results are added to the input.
        "web_search_call": _ITEM.extend(
            "", "action", id=record_expanding_input, results=record_tool("web_search")
        ),
        "file_search_call": _ITEM.extend("queries", "results", id=record_expanding_input),
        "code_interpreter_call": _ITEM.extend(
            "code container_id", "outputs", type=record_tool("code_interpreter")
        ),
        "image_generation_call": _ITEM.extend(
            "action background output_format quality revised_prompt size",
            "error svg_usage",
            id=record_expanding_input,
            result=classify_base64,
        ),
        "mcp_approval_request mcp_approval_response mcp_call mcp_list_tools": _ITEM.extend(
            "approval_request_id approve arguments name output reason server_label",
            "error tools",
            type=_record_mcp,
        ),
    },
    untyped=_require_inline_key("content", _MESSAGE),
)
_REASONING = Object(
    "context effort generate_summary summary",
    experimental=Object(persistent=mark_unpriced),
    mode=match_value({"standard": accept_scalar, "pro": mark_unpriced}),
)
_TEXT = Object("verbosity", format=_OUTPUT_FORMAT)
_ITEMS.add_variants(
    {
        "configuration_update": _ITEM.extend(
            reasoning=_REASONING,
            text=_TEXT,
            tools=Object("", "remove", add=_TOOL_ENTRY, replace=_TOOL_ENTRY),
        )
    }
)


def _classify_multi_agent(value: Any, result: Classification, path: Path) -> None:
    if type(value) is not dict or value.get("enabled") is not False:
        result.provider_tools.add("multi_agent")


def _classify_prompt_variables(value: Any, result: Classification, path: Path) -> None:
    for name, content in value.items() if type(value) is dict else [("", value)]:
        _CONTENT(content, result, (path, name))


_TOOL_CHOICE = _TOOL_REFERENCE.extend(
    "mode",
    # These select among the tools that the call declares.
    "allowed_tools custom function tools",
    type=match_value(
        dict.fromkeys(("allowed_tools", "shell"), accept_scalar),
        default=_TOOL_REFERENCE.rules["type"],
    ),
)

RESPONSES = _SHARED.extend(
    "background include instructions max_output_tokens max_tool_calls personality truncation",
    "client_metadata",
    access_programs=Object("cyber"),
    background_options=Object("completion_window continuation_id"),
    context_management=combine_rules(mark_unpriced, Object("type compact_threshold")),
    conversation=combine_rules(
        record_expanding_input, record_feature(Feature.CONVERSATION_WRITE), allow_text(Object("id"))
    ),
    image=Object("context_compression"),
    input=allow_text(_ITEMS),
    multi_agent=combine_rules(_classify_multi_agent, Object("enabled max_concurrent_subagents")),
    previous_response_id=record_response_id,
    # A stored prompt can declare any tool.
    prompt=combine_rules(
        record_tool("stored_prompt"), Object("id version", variables=_classify_prompt_variables)
    ),
    reasoning=_REASONING,
    storage_routing=Object("routing_key"),
    text=_TEXT,
    tool_choice=allow_text(_TOOL_CHOICE),
    tools=_TOOLS,
)
CONVERSATION = Object("", "metadata", items=_ITEMS)

_CHAT_CONTENT = allow_text(
    Union(
        {
            "text refusal": _PART.extend("text refusal"),
            "image_url": _PART.extend(
                image_url=allow_text(Object("detail", url=_IMAGE_URL), _IMAGE_URL)
            ),
            "input_audio": _PART.extend(
                input_audio=combine_rules(mark_unpriced, Object("format", data=classify_base64))
            ),
            "file": _PART.extend(file=_FILE),
        }
    )
)
CHAT = _SHARED.extend(
    "frequency_penalty logprobs max_completion_tokens max_tokens n presence_penalty "
    "reasoning_effort seed stop verbosity",
    "function_call logit_bias",
    audio=combine_rules(mark_unpriced, Object("format", "voice")),
    functions=_FUNCTION,
    messages=Object(
        "role name reasoning_content refusal tool_call_id",
        "annotations function_call parsed tool_calls",
        audio=mark_unpriced,
        content=_CHAT_CONTENT,
    ),
    modalities=accept_scalar,
    prediction=Object(type=record_feature(Feature.PREDICTION), content=_CHAT_CONTENT),
    response_format=_OUTPUT_FORMAT,
    tool_choice=allow_text(_TOOL_CHOICE),
    tools=Union({"function custom": Object("type", custom=_FUNCTION, function=_FUNCTION)}),
    web_search_options=combine_rules(
        record_tool("web_search"), Object("search_context_size", "user_location")
    ),
)


def _classify_embedding_input(value: Any, result: Classification, path: Path) -> None:
    """Accept text or token ids, and lists of either."""
    for index, item in enumerate(value if type(value) is list else [value]):
        accept_scalar(item, result, (path, index))


EMBEDDINGS = Object("dimensions encoding_format model user", input=_classify_embedding_input)
