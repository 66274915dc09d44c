"""A mock of Amazon Bedrock's runtime API: Converse, and InvokeModel for Anthropic's models."""

import base64
import json
import re
import struct
import zlib
from urllib.parse import quote

import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.validate import ParamValidator

from tests.rigs.providers import anthropic
from tests.rigs.providers.model import parse_call, require, send_json
from tests.rigs.sdk_schemas import list_request_keys
from tests.rigs.upstream import chunk, chunked_head

REGION = "us-east-1"
HOST = f"bedrock-runtime.{REGION}.amazonaws.com"
_STRING_HEADER_TYPE = 7


def encode_event(event_type, payload):
    """Return one message of application/vnd.amazon.eventstream."""
    fields = {":event-type": event_type, ":content-type": "application/json"}
    fields[":message-type"] = "event"
    headers = b"".join(
        bytes([len(name)])
        + name.encode()
        + struct.pack("!BH", _STRING_HEADER_TYPE, len(value))
        + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack("!II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack("!I", zlib.crc32(message))


def send_event_stream(peer, events):
    peer.sendall(chunked_head("Content-Type: application/vnd.amazon.eventstream"))
    for event_type, payload in events:
        message = encode_event(event_type, payload)
        # HTTP chunks are not aligned with messages, or with their 12-byte preludes.
        peer.sendall(chunk(message[:7]))
        peer.sendall(chunk(message[7:]))
    peer.sendall(chunk(b""))


def check_authorization(request, secret):
    """`secret` is an API key, or ACCESS_KEY_ID:SECRET_ACCESS_KEY."""
    authorization = request.header("authorization") or ""
    if ":" not in secret:
        require(authorization == f"Bearer {secret}", "Authorization is not the API key")
        return
    match = re.search(r"SignedHeaders=([^,]+), ?Signature=(\w+)", authorization)
    require(match, "Authorization is not a SigV4 signature")
    payload_hash = request.header("x-amz-content-sha256")
    require(payload_hash in (None, request.digest.hexdigest()), "x-amz-content-sha256 is stale")
    headers = {name: request.header(name) for name in match[1].split(";")}
    expected = AWSRequest("POST", f"https://{HOST}{request.target}", headers, bytes(request.body))
    expected.context["timestamp"] = request.header("x-amz-date")
    signer = SigV4Auth(Credentials(*secret.split(":")), "bedrock", REGION)
    string_to_sign = signer.string_to_sign(expected, signer.canonical_request(expected))
    require(match[2] == signer.signature(string_to_sign, expected), "the signature does not match")


def build_converse_response(completion):
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": completion.turn.text}]}},
        "stopReason": "max_tokens" if completion.is_truncated else "end_turn",
        "usage": {
            "inputTokens": completion.uncached_tokens,
            "cacheReadInputTokens": completion.cache_read_tokens,
            "cacheWriteInputTokens": 0,
            "outputTokens": completion.output_tokens,
            "totalTokens": completion.input_tokens + completion.output_tokens,
        },
        "metrics": {"latencyMs": 1},
    }


def generate_converse_events(completion):
    response = build_converse_response(completion)
    yield "messageStart", {"role": "assistant"}
    yield "contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": completion.turn.text}}
    yield "contentBlockStop", {"contentBlockIndex": 0}
    yield "messageStop", {"stopReason": response["stopReason"]}
    yield "metadata", {"usage": response["usage"], "metrics": response["metrics"]}


def generate_invoke_events(completion):
    for event in anthropic.generate_events(completion):
        if event["type"] == "message_stop":
            event["amazon-bedrock-invocationMetrics"] = {
                "inputTokenCount": completion.uncached_tokens,
                "cacheReadInputTokenCount": completion.cache_read_tokens,
                "outputTokenCount": completion.output_tokens,
            }
        yield "chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}


def serve_bedrock(upstream, model, model_id, secret):
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    converse_shape = service.operation_model("ConverseStream").input_shape

    def answer_converse(request, peer):
        check_authorization(request, secret)
        call = parse_call(request, list_request_keys("converse"), ("messages",))
        report = ParamValidator().validate(call | {"modelId": model_id}, converse_shape)
        require(not report.has_errors(), report.generate_report())
        limit = call.get("inferenceConfig", {}).get("maxTokens")
        # The API rejects a limit above the model's.
        model_limit = 10_000 if "nova" in model_id else 64_000
        require(limit is None or limit <= model_limit, f"maxTokens is {limit}")
        completion = model.complete(model_id, call, limit)
        if request.target.endswith("stream"):
            send_event_stream(peer, generate_converse_events(completion))
        else:
            send_json(peer, build_converse_response(completion))

    def answer_invoke(request, peer):
        check_authorization(request, secret)
        keys = list_request_keys("messages") - {"model", "stream"} | {
            "anthropic_version",
            "anthropic_beta",
        }
        call = parse_call(request, keys, ("anthropic_version", "messages", "max_tokens"))
        completion = anthropic.complete_message(model, model_id, call)
        if request.target.endswith("stream"):
            send_event_stream(peer, generate_invoke_events(completion))
            return
        headers = [
            f"X-Amzn-Bedrock-Input-Token-Count: {completion.uncached_tokens}",
            f"X-Amzn-Bedrock-Cache-Read-Input-Token-Count: {completion.cache_read_tokens}",
            f"X-Amzn-Bedrock-Output-Token-Count: {completion.output_tokens}",
        ]
        send_json(peer, anthropic.build_message(completion), headers=headers)

    # boto3 encodes the colon in `model_id`, and Anthropic's SDKs do not.
    for model_path in (f"/model/{quote(model_id, safe='')}", f"/model/{model_id}"):
        for operation in ("converse", "converse-stream"):
            model.add_route(upstream, f"{model_path}/{operation}", answer_converse)
        for operation in ("invoke", "invoke-with-response-stream"):
            model.add_route(upstream, f"{model_path}/{operation}", answer_invoke)
