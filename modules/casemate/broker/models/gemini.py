"""The request schemas of the Gemini API, which Vertex AI also serves."""

import re
from typing import Any

from pydantic.alias_generators import to_snake

from casemate.broker.models.schema import (
    Classification,
    Feature,
    Object,
    Path,
    Rule,
    classify_url,
    combine_rules,
    count_image,
    count_predefined_tool,
    mark_unpriced,
    record_expanding_input,
    record_feature,
    record_price_option,
    record_tool,
    report_unclassified,
)

_UPLOADED_FILE = re.compile(
    r"(https://generativelanguage\.googleapis\.com/v1(alpha|beta)?/)?files/[a-z0-9-]{1,64}"
)


class Message(Object):
    """A protocol buffer in JSON: each field has a camelCase name and a snake_case name."""

    def __init__(self, scalars: str = "", data: str = "", /, **rules: Rule) -> None:
        super().__init__(scalars, data, **rules)
        self._aliases = {alias: key for key in self.rules if (alias := to_snake(key)) != key}
        self.rules |= {alias: self.rules[key] for alias, key in self._aliases.items()}

    def visit_object(self, value: dict[str, Any], result: Classification, path: Path) -> None:
        for key in value:
            if key in self._aliases and self._aliases[key] in value:
                report_unclassified(result, (path, key))
        super().visit_object(value, result, path)


def _classify_file_uri(value: Any, result: Classification, path: Path) -> None:
    is_uploaded = isinstance(value, str) and _UPLOADED_FILE.fullmatch(value)
    (record_expanding_input if is_uploaded else classify_url)(value, result, path)


def _classify_blob(value: Any, result: Classification, path: Path) -> None:
    blob = value if type(value) is dict else {}
    is_image = str(blob.get("mimeType") or blob.get("mime_type")).startswith("image/")
    (count_image if is_image else record_expanding_input)(blob.get("data"), result, path)


def _classify_modalities(value: Any, result: Classification, path: Path) -> None:
    if any(str(item).upper() != "TEXT" for item in (value if type(value) is list else [value])):
        mark_unpriced(value, result, path)


def _build_provider_tool(name: str, scalars: str = "", data: str = "", /, **rules: Rule) -> Rule:
    return combine_rules(record_tool(name), Message(scalars, data, **rules))


_MEDIA_PART = Message(
    "mediaProcessing",
    "audioMetadata documentMetadata imageMetadata mediaResolution spreadsheetMetadata "
    "videoMetadata",
    fileData=Message("displayName mimeType", fileUri=_classify_file_uri),
    inlineData=combine_rules(_classify_blob, Message("data displayName mimeType")),
)
_PART = _MEDIA_PART.extend(
    "text thought thoughtSignature",
    "audioTranscription codeExecutionResult executableCode functionCall partMetadata "
    "speechMetadata toolCall toolResponse",
    functionResponse=Message("id name scheduling willContinue", "response", parts=_MEDIA_PART),
)
_CONTENT = Message("role", parts=_PART)
_TOOL = Message(
    functionDeclarations=Message(
        "behavior description interimResponse name",
        "parameters parametersJsonSchema response responseJsonSchema",
    ),
    computerUse=count_predefined_tool,
    codeExecution=_build_provider_tool("code_execution"),
    enterpriseWebSearch=record_tool("enterprise_web_search"),
    exaAiSearch=record_tool("exa_ai_search"),
    fileSearch=record_tool("file_search"),
    googleMaps=record_tool("google_maps"),
    googleSearch=record_tool("google_search"),
    googleSearchRetrieval=record_tool("google_search"),
    mcpServers=_build_provider_tool(
        "mcp",
        "name",
        streamableHttpTransport=Message(
            "sseReadTimeout terminateOnClose timeout", "headers", url=classify_url
        ),
    ),
    parallelAiSearch=record_tool("parallel_ai_search"),
    retrieval=_build_provider_tool(
        "retrieval",
        "disableAttribution",
        "vertexAiSearch vertexRagStore",
        externalApi=Message(
            "apiSpec",
            "apiAuth authConfig elasticSearchParams simpleSearchParams",
            endpoint=classify_url,
        ),
    ),
    urlContext=_build_provider_tool("url_context"),
)
_MEDIA_FORMAT = combine_rules(
    mark_unpriced,
    Message(
        "aspectRatio bitRate delivery duration imageSize mimeType resolution sampleRate",
        gcsUri=classify_url,
    ),
)
_GENERATION_CONFIG = Message(
    "audioTimestamp candidateCount enableAffectiveDialog enableEnhancedCivicAnswers "
    "frequencyPenalty logprobs maxOutputTokens mediaResolution presencePenalty responseLogprobs "
    "responseMimeType seed stopSequences temperature topK topP",
    "audioTranscriptionConfig imageConfig responseJsonSchema responseSchema speechConfig "
    "translationConfig",
    modelConfig=mark_unpriced,
    responseFormat=Message(
        text=Message("mimeType", "schema"),
        **dict.fromkeys(("audio", "image", "video"), _MEDIA_FORMAT),
    ),
    responseModalities=_classify_modalities,
    routingConfig=mark_unpriced,
    thinkingConfig=Message("includeThoughts thinkingBudget thinkingLevel"),
)

GENERATE_CONTENT = Message(
    "model store",
    "labels safetySettings",
    cacheControl=record_feature(Feature.CACHE_WRITE),
    # A cache can declare any tool.
    cachedContent=record_tool("cached_content"),
    contents=_CONTENT,
    continuationToken=record_expanding_input,
    generationConfig=_GENERATION_CONFIG,
    modelArmorConfig=mark_unpriced,
    outputConfig=Message(outputUriPrefix=classify_url),
    serviceTier=record_price_option("service_tier"),
    systemInstruction=_CONTENT,
    toolConfig=Message(
        "includeServerSideToolInvocations",
        "retrievalConfig",
        functionCallingConfig=Message("allowedFunctionNames mode streamFunctionCallArguments"),
    ),
    tools=_TOOL,
)
COUNT_TOKENS = GENERATE_CONTENT.extend(generateContentRequest=GENERATE_CONTENT)

_EMBEDDING_OPTIONS = Message(
    "audioTrackExtraction autoTruncate documentOcr outputDimensionality taskType title"
)
_EMBEDDING = _EMBEDDING_OPTIONS.extend(
    "model", "labels", content=_CONTENT, embedContentConfig=_EMBEDDING_OPTIONS
)
EMBED_CONTENT = _EMBEDDING.extend(requests=_EMBEDDING)
