"""A mock of OpenAI's Responses API, over HTTP."""

import json

from tests.rigs.providers.model import parse_call, require, send_json
from tests.rigs.sdk_schemas import list_request_keys
from tests.rigs.services import send_events
from tests.rigs.upstream import reply

HOST = "api.openai.com"
MIN_OUTPUT_TOKENS = 16


def list_items(call, *item_types):
    items = call["input"] if isinstance(call["input"], list) else []
    return [item for item in items if item.get("type") in item_types]


def list_tool_outputs(call):
    return list_items(call, "function_call_output", "custom_tool_call_output")


def list_tool_names(tools):
    nested_names = [name for tool in tools for name in list_tool_names(tool.get("tools", ()))]
    return [tool.get("name") for tool in tools] + nested_names


def complete_response(model, call):
    call_ids = [item["call_id"] for item in list_items(call, "function_call", "custom_tool_call")]
    output_ids = [item["call_id"] for item in list_tool_outputs(call)]
    require(call_ids == output_ids, f"tool calls {call_ids} have the outputs {output_ids}")
    limit = call.get("max_output_tokens")
    require(limit is None or limit >= MIN_OUTPUT_TOKENS, f"max_output_tokens is {limit}")
    completion = model.complete(call["model"], call, limit)
    tool_names = list_tool_names([*call.get("tools", ()), *list_items(call, "additional_tools")])
    require(completion.turn.tool in (None, *tool_names), f"{completion.turn.tool} is not declared")
    return completion


def build_output_items(completion):
    turn, number = completion.turn, completion.number
    reasoning = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
    reasoning["encrypted_content"] = "ZW5jcnlwdGVk"
    if completion.is_truncated:
        return [reasoning]
    tool_call = {"name": turn.tool, "call_id": f"call_{number}"}
    if isinstance(turn.arguments, str):
        item = {"type": "custom_tool_call", "id": f"ctc_{number}", "input": turn.arguments}
    elif turn.tool:
        item = {"type": "function_call", "id": f"fc_{number}"}
        item["arguments"] = json.dumps(turn.arguments)
    else:
        item, tool_call = {"type": "message", "id": f"msg_{number}", "role": "assistant"}, {}
        item["content"] = [{"type": "output_text", "text": turn.text, "annotations": []}]
    return [reasoning, item | tool_call | {"status": "completed"}]


def build_response(completion):
    return {
        "id": f"resp_{completion.number}",
        "object": "response",
        "model": completion.model,
        "service_tier": "default",
        "status": "incomplete" if completion.is_truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if completion.is_truncated else None,
        "output": build_output_items(completion),
        "usage": {
            "input_tokens": completion.input_tokens,
            "input_tokens_details": {"cached_tokens": completion.cache_read_tokens},
            "output_tokens": completion.output_tokens,
            "output_tokens_details": {"reasoning_tokens": completion.output_tokens // 2},
            "total_tokens": completion.input_tokens + completion.output_tokens,
        },
    }


def generate_events(completion):
    response = build_response(completion)
    pending = response | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": pending}
    yield {"type": "response.in_progress", "response": pending}
    for index, item in enumerate(response["output"]):
        position = {"output_index": index}
        initial_item = item | {"content": []} if item["type"] == "message" else item
        yield {"type": "response.output_item.added", **position, "item": initial_item}
        for part in item.get("content", ()):
            fields = {**position, "item_id": item["id"], "content_index": 0}
            yield {"type": "response.content_part.added", **fields, "part": part | {"text": ""}}
            yield {"type": "response.output_text.delta", **fields, "delta": part["text"]}
            yield {"type": "response.output_text.done", **fields, "text": part["text"]}
            yield {"type": "response.content_part.done", **fields, "part": part}
        yield {"type": "response.output_item.done", **position, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def serve_openai(upstream, model, api_key):
    # Codex CLI sends client_metadata, which the SDK does not declare.
    request_keys = list_request_keys("responses") | {"client_metadata"}

    def answer(request, peer):
        authorization = request.header("authorization")
        require(authorization == f"Bearer {api_key}", "Authorization is not the API key")
        if request.header("upgrade"):
            # The real API accepts it, and then the broker could not classify the calls.
            model.contract_errors.append("a WebSocket upgrade reached the provider")
            peer.sendall(reply(status="426 Upgrade Required"))
            return
        call = parse_call(request, request_keys, ("model", "input"))
        if call.get("stream") and model.consume_overload():
            error = {"code": "rate_limit_exceeded", "message": "Please try again in 20ms."}
            response = {"id": "resp_failed", "status": "failed", "error": error, "usage": None}
            send_events(peer, [{"type": "response.failed", "response": response}])
            return
        completion = complete_response(model, call)
        if call.get("stream"):
            events = enumerate(generate_events(completion))
            send_events(peer, (event | {"sequence_number": number} for number, event in events))
        else:
            send_json(peer, build_response(completion))

    model.add_route(upstream, "/v1/responses", answer)
