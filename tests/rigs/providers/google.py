"""Mocks of the Gemini API and of Vertex AI, with the IAM call that issues Vertex AI's token."""

import json
from decimal import Decimal
from urllib.parse import parse_qs, urlsplit

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from casemate.crypto.keyfiles import one_line
from tests.rigs.providers import anthropic
from tests.rigs.providers.model import parse_call, require, send_json
from tests.rigs.sdk_schemas import list_request_keys
from tests.rigs.services import days_ago, serve
from tests.rigs.upstream import chunk, chunked_head

GEMINI_HOST = "generativelanguage.googleapis.com"
VERTEX_HOST = "us-central1-aiplatform.googleapis.com"
VERTEX_LOCATION = "projects/corp/locations/us-central1"
REGIONAL_PRICE_MULTIPLIER = Decimal("1.1")
SERVICE_ACCOUNT = "agent@corp.iam.gserviceaccount.com"
ACCESS_TOKEN = "ya29.minted-0123456789"


def build_responses(completion):
    """Return the chunks of a streamed reply. Only the last has the output's token counts."""
    turn = completion.turn
    part = {"text": turn.text}
    if completion.calls_tool:
        part = {"functionCall": {"name": turn.tool, "args": turn.arguments}}
    # Thoughts are billed as output, and are not in candidatesTokenCount.
    thought_tokens = completion.output_tokens // 4
    initial_usage = dict.fromkeys(("promptTokenCount", "totalTokenCount"), completion.input_tokens)
    final_usage = {
        "promptTokenCount": completion.input_tokens,
        "cachedContentTokenCount": completion.cache_read_tokens,
        "candidatesTokenCount": completion.output_tokens - thought_tokens,
        "thoughtsTokenCount": thought_tokens,
        "totalTokenCount": completion.input_tokens + completion.output_tokens,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": completion.input_tokens}],
    }
    finish = {"finishReason": "MAX_TOKENS" if completion.is_truncated else "STOP"}
    return [
        {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0, **fields}],
            "usageMetadata": usage,
            "modelVersion": completion.model,
        }
        for part, fields, usage in [({"text": ""}, {}, initial_usage), (part, finish, final_usage)]
    ]


def _serve_content(upstream, model, model_path, check_credential):
    def complete_content(request):
        check_credential(request)
        call = parse_call(request, list_request_keys("gemini"), ("contents",))
        limit = call.get("generationConfig", {}).get("maxOutputTokens")
        # The API rejects a limit above the model's.
        require(limit is None or limit <= 65536, f"maxOutputTokens is {limit}")
        return build_responses(model.complete(model_path.rpartition("/")[2], call, limit))

    def answer_whole(request, peer):
        send_json(peer, complete_content(request)[-1])

    def answer_streamed(request, peer):
        responses = complete_content(request)
        if parse_qs(urlsplit(request.target).query).get("alt") != ["sse"]:
            send_json(peer, responses)
            return
        peer.sendall(chunked_head("Content-Type: text/event-stream"))
        for response in responses:
            peer.sendall(chunk(f"data: {json.dumps(response)}\r\n\r\n".encode()))
        peer.sendall(chunk(b""))

    model.add_route(upstream, f"{model_path}:generateContent", answer_whole)
    model.add_route(upstream, f"{model_path}:streamGenerateContent", answer_streamed)


def serve_gemini(upstream, model, model_name, api_key):
    def check_api_key(request):
        require(request.header("x-goog-api-key") == api_key, "x-goog-api-key is not the API key")

    for version in ("v1", "v1beta"):
        _serve_content(upstream, model, f"/{version}/models/{model_name}", check_api_key)


def _check_access_token(request):
    authorization = request.header("authorization")
    require(authorization == f"Bearer {ACCESS_TOKEN}", "Authorization is not the issued token")
    require(not request.header("x-goog-api-key"), "the request also has an API key")


def serve_vertex(upstream, model, model_name):
    model.price_multiplier = REGIONAL_PRICE_MULTIPLIER
    token_path = f"/v1/projects/-/serviceAccounts/{SERVICE_ACCOUNT}:generateAccessToken"
    serve(upstream, token_path, {"accessToken": ACCESS_TOKEN, "expireTime": days_ago(-1)})
    if not model_name.startswith("claude"):
        model_path = f"/v1beta1/{VERTEX_LOCATION}/publishers/google/models/{model_name}"
        _serve_content(upstream, model, model_path, _check_access_token)
        return

    def answer(request, peer):
        _check_access_token(request)
        keys = list_request_keys("messages") - {"model"} | {"anthropic_version"}
        call = parse_call(request, keys, ("anthropic_version", "messages", "max_tokens"))
        anthropic.send_message(peer, anthropic.complete_message(model, model_name, call))

    model_path = f"/v1/{VERTEX_LOCATION}/publishers/anthropic/models/{model_name}"
    for method in ("rawPredict", "streamRawPredict"):
        model.add_route(upstream, f"{model_path}:{method}", answer)


def create_service_account_secret():
    private_key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key_file = {"client_email": "broker@corp.test", "private_key_id": "1"}
    key_file["private_key"] = private_key.decode()
    return one_line("gcp", json.dumps(key_file).encode()).decode()
