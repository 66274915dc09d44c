"""What the mock model providers share: a scripted model, and its token accounting."""

import json
from dataclasses import dataclass, field
from decimal import Decimal

from tests.rigs.broker import eventually
from tests.rigs.upstream import reply

BYTES_PER_TOKEN = 4


class ContractError(Exception):
    """The real provider would reject the request."""


def require(condition, message):
    if not condition:
        raise ContractError(message)


@dataclass(frozen=True)
class Turn:
    """One reply: `text`, or a call to `tool`. It needs `output_tokens`, reasoning included."""

    text: str = ""
    tool: str | None = None
    arguments: dict | str | None = None
    output_tokens: int = 400


@dataclass(frozen=True)
class Completion:
    """A served call. `input_tokens` includes `cache_read_tokens`."""

    number: int
    model: str
    call: dict
    turn: Turn
    input_tokens: int
    cache_read_tokens: int
    output_tokens: int

    @property
    def is_truncated(self):
        return self.output_tokens < self.turn.output_tokens

    @property
    def calls_tool(self):
        return bool(self.turn.tool) and not self.is_truncated

    @property
    def uncached_tokens(self):
        return self.input_tokens - self.cache_read_tokens


@dataclass
class ScriptedModel:
    """Replies with `turns` in order, and then repeats the last."""

    # The provider's name in genai-prices.
    provider_id: str
    turns: list[Turn] = field(default_factory=lambda: [Turn("hi")])
    # The number of initial streams that end with an overload error, before any output.
    pending_overload_count: int = 0
    price_multiplier: Decimal = Decimal(1)
    completions: list[Completion] = field(default_factory=list)
    contract_errors: list[str] = field(default_factory=list)

    def complete(self, model, call, output_limit):
        require(output_limit is None or output_limit >= 1, f"output limit is {output_limit}")
        number = len(self.completions)
        turn = self.turns[min(number, len(self.turns) - 1)]
        input_tokens = len(json.dumps(call)) // BYTES_PER_TOKEN
        # Every call after the first reads a prefix from the cache.
        cache_read_tokens = input_tokens // 2 if number else 0
        output_tokens = min(turn.output_tokens, output_limit or turn.output_tokens)
        completion = Completion(
            number, model, call, turn, input_tokens, cache_read_tokens, output_tokens
        )
        self.completions.append(completion)
        return completion

    def consume_overload(self):
        """Return whether the next stream ends with an overload error."""
        is_overloaded = self.pending_overload_count > 0
        self.pending_overload_count -= is_overloaded
        return is_overloaded

    def calculate_charges(self):
        """Return the price of each served call, in USD."""
        # The import takes half a second, which test collection must not pay.
        from genai_prices import Usage, calc_price

        return [
            calc_price(
                Usage(
                    input_tokens=completion.input_tokens,
                    cache_read_tokens=completion.cache_read_tokens,
                    output_tokens=completion.output_tokens,
                ),
                completion.model,
                provider_id=self.provider_id,
            ).total_price
            * self.price_multiplier
            for completion in self.completions
        ]

    def add_route(self, upstream, path, answer):
        """Serve `answer(request, peer)` at `path`. A ContractError is recorded, and is a 400."""

        def route(request, peer):
            try:
                answer(request, peer)
            except ContractError as error:
                self.contract_errors.append(f"{request.method} {request.target}: {error}")
                details = {"type": "invalid_request_error", "message": str(error)}
                send_json(peer, {"type": "error", "error": details}, "400 Bad Request")

        upstream.routes[path] = route


def parse_call(request, allowed_keys, required_keys):
    require(request.method == "POST", f"method is {request.method}")
    content_type = request.header("content-type") or ""
    require(content_type.startswith("application/json"), f"Content-Type is {content_type!r}")
    require(not request.header("content-encoding"), "the body has a Content-Encoding")
    call = json.loads(request.body)
    require(not (keys := set(call) - set(allowed_keys)), f"unknown keys {sorted(keys)}")
    require(not (keys := set(required_keys) - set(call)), f"missing keys {sorted(keys)}")
    return call


def send_json(peer, document, status="200 OK", headers=()):
    headers = ["Content-Type: application/json", *headers]
    peer.sendall(reply(json.dumps(document).encode(), status, headers))


def list_charges(spend_records):
    return [Decimal(record["usd"]) for record in spend_records]


def wait_for_charges(host, count):
    """Return the charges that a tests.rigs.broker.Host has recorded, once there are `count`."""
    eventually(lambda: len(host.records("net.spend")) >= count)
    return list_charges(host.records("net.spend"))
