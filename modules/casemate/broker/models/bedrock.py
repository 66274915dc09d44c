"""The request schemas of Bedrock's Converse and CountTokens operations."""

import base64
from typing import Any

import orjson

from casemate.broker.json_text import parse_json
from casemate.broker.models.anthropic import MESSAGES
from casemate.broker.models.schema import (
    Classification,
    Feature,
    Object,
    Path,
    Rule,
    accept_scalar,
    classify_url,
    combine_rules,
    count_image,
    mark_unpriced,
    match_value,
    record_expanding_input,
    record_feature,
    record_named_tool,
    record_price_option,
    record_tool,
    report_unclassified,
)

_CACHE_POINT = combine_rules(
    record_feature(Feature.CACHE_WRITE),
    Object(
        "type", ttl=match_value({"5m": accept_scalar, "1h": record_feature(Feature.CACHE_WRITE_1H)})
    ),
)


def _build_media(bytes_rule: Rule) -> Object:
    location = Object("bucketOwner", uri=classify_url)
    source = Object("text", bytes=bytes_rule, content=Object("text"), s3Location=location)
    return Object("context format name", "citations error", source=source)


_MEDIA = Object(
    "text",
    "searchResult",
    image=_build_media(count_image),
    **dict.fromkeys(("audio", "document", "video"), _build_media(record_expanding_input)),
)
_TOOL_CHANGE = Object(tool=Object("type name", serverName=record_tool("mcp")))
_CONTENT = _MEDIA.extend(
    "",
    "citationsContent reasoningContent",
    cachePoint=_CACHE_POINT,
    guardContent=Object(text=Object("text qualifiers"), image=_build_media(count_image)),
    toolAddition=_TOOL_CHANGE,
    toolRemoval=_TOOL_CHANGE,
    toolResult=Object("status toolUseId type", content=_MEDIA.extend("", "json")),
    toolUse=Object("name toolUseId type", "input"),
)
_TOOL = Object(
    cachePoint=_CACHE_POINT,
    systemTool=Object(name=record_named_tool),
    toolSpec=Object("description name strict", "inputSchema"),
)
# Bedrock merges these into the model's own request, where they could replace the output limit.
_MODEL_FIELDS = MESSAGES.extend(
    "reasoning_effort",
    inferenceConfig=Object("topK"),
    max_tokens=mark_unpriced,
    reasoning_config=MESSAGES.rules["thinking"],
    reasoningConfig=Object("type maxReasoningEffort"),
)

CONVERSE = Object(
    "additionalModelResponseFieldPaths projectIdentifier",
    "promptVariables requestMetadata",
    additionalModelRequestFields=_MODEL_FIELDS,
    guardrailConfig=mark_unpriced,
    inferenceConfig=Object("maxTokens stopSequences temperature topP"),
    messages=Object("role", content=_CONTENT),
    outputConfig=Object("effort", textFormat=Object("type", "structure")),
    performanceConfig=Object(latency=record_price_option("speed")),
    serviceTier=Object(type=record_price_option("service_tier")),
    system=_CONTENT,
    toolConfig=Object("", "toolChoice", tools=_TOOL),
)


def _classify_encoded_call(value: Any, result: Classification, path: Path) -> None:
    """The value is a Messages request in base64. It is serialized again, as the outer one is."""
    try:
        call = parse_json(base64.b64decode(value["body"], validate=True))
        value["body"] = base64.b64encode(orjson.dumps(call)).decode()
    except (ValueError, TypeError, KeyError):
        report_unclassified(result, path)
    else:
        Object(body=MESSAGES)(value | {"body": call}, result, path)


COUNT_TOKENS = Object(input=Object(converse=CONVERSE, invokeModel=_classify_encoded_call))
