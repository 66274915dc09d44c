"""A mock of Anthropic's Messages API, whose format Bedrock and Vertex AI also serve."""

import json

from tests.rigs.providers.model import parse_call, require, send_json
from tests.rigs.sdk_schemas import list_request_keys
from tests.rigs.services import send_events

HOST = "api.anthropic.com"


def list_blocks(call, block_type):
    contents = [message.get("content") for message in call["messages"]]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    return [block for block in blocks if block["type"] == block_type]


def complete_message(model, model_name, call):
    use_ids = [block["id"] for block in list_blocks(call, "tool_use")]
    result_ids = [block["tool_use_id"] for block in list_blocks(call, "tool_result")]
    require(use_ids == result_ids, f"tool_use ids {use_ids} have the results {result_ids}")
    for block in list_blocks(call, "thinking"):
        require(block["signature"].startswith("c2lnbmF0dXJl"), "a thinking block was modified")
    budget_tokens = call.get("thinking", {}).get("budget_tokens", 0)
    require(call["max_tokens"] > budget_tokens, "max_tokens must exceed thinking.budget_tokens")
    completion = model.complete(model_name, call, call["max_tokens"])
    tool_names = [tool.get("name") for tool in call.get("tools", ())]
    require(completion.turn.tool in (None, *tool_names), f"{completion.turn.tool} is not declared")
    return completion


def build_message(completion):
    turn, content = completion.turn, []
    if completion.call.get("thinking"):
        content.append({"type": "thinking", "thinking": "", "signature": "c2lnbmF0dXJl"})
    if completion.calls_tool:
        tool_use = {"id": f"toolu_{completion.number}", "name": turn.tool, "input": turn.arguments}
        content.append({"type": "tool_use", **tool_use})
    else:
        content.append({"type": "text", "text": turn.text})
    stop_reason = "tool_use" if turn.tool else "end_turn"
    return {
        "id": f"msg_{completion.number}",
        "type": "message",
        "role": "assistant",
        "model": completion.model,
        "content": content,
        "stop_reason": "max_tokens" if completion.is_truncated else stop_reason,
        "stop_sequence": None,
        "usage": {
            "input_tokens": completion.uncached_tokens,
            "cache_read_input_tokens": completion.cache_read_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": completion.output_tokens,
        },
    }


def split_block(block):
    """Return the initial form of a streamed content block, and its deltas."""
    match block:
        case {"type": "thinking", "signature": signature}:
            return block | {"signature": ""}, [{"type": "signature_delta", "signature": signature}]
        case {"type": "tool_use", "input": arguments}:
            text = json.dumps(arguments)
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in (text[:5], text[5:])]
            return block | {"input": {}}, deltas
        case _:
            return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]


def generate_events(completion):
    message = build_message(completion)
    start = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | start}
    for index, block in enumerate(message["content"]):
        initial_block, deltas = split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": initial_block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": message["stop_reason"], "stop_sequence": None},
        "usage": {"output_tokens": completion.output_tokens},
    }
    yield {"type": "message_stop"}


def send_message(peer, completion):
    if completion.call.get("stream"):
        send_events(peer, generate_events(completion))
    else:
        send_json(peer, build_message(completion))


def serve_anthropic(upstream, model, api_key):
    def answer(request, peer):
        require(request.header("x-api-key") == api_key, "x-api-key is not the API key")
        require(request.header("anthropic-version"), "anthropic-version is missing")
        call = parse_call(
            request, list_request_keys("messages"), ("model", "messages", "max_tokens")
        )
        if call.get("stream") and model.consume_overload():
            error = {"type": "overloaded_error", "message": "Overloaded"}
            send_events(peer, [{"type": "error", "error": error}])
        else:
            send_message(peer, complete_message(model, call["model"], call))

    model.add_route(upstream, "/v1/messages", answer)
