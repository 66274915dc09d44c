"""The upper bound of a call's cost, and the output limit that fits it into a budget."""

import math
from decimal import Decimal
from typing import Any

from pydantic.alias_generators import to_snake

from casemate.broker.messages import Refusal
from casemate.broker.meter import nano
from casemate.broker.models.images import estimate_image_tokens
from casemate.broker.models.prices import ModelPrices
from casemate.broker.models.schema import Classification, Feature
from casemate.policy.problems import show
from casemate.policy.providers import Route

# Tokens that the provider adds: to each call, and for each predefined tool.
_FRAME_TOKENS, _TOOL_TOKENS = 1000, 5000
MIN_OUTPUT_TOKENS = 64
_MIN_THINKING_TOKENS = 1024
_MAX_COUNT = 10**9
# By API: the object that holds the output limit, the limit's keys, and the number of outputs.
_OUTPUT_FIELDS: dict[str, tuple[str | None, tuple[str, ...], str | None]] = {
    "messages": (None, ("max_tokens",), None),
    "chat": (None, ("max_completion_tokens", "max_tokens"), "n"),
    "responses": (None, ("max_output_tokens",), None),
    "gemini": ("generationConfig", ("maxOutputTokens", "max_output_tokens"), "candidateCount"),
    "converse": ("inferenceConfig", ("maxTokens",), None),
}
# These write to the prompt cache only where the call asks them to.
_EXPLICIT_CACHE_APIS = ("messages", "converse")


def _build_refusal(cause: str) -> Refusal:
    return Refusal(403, f"`limits.spend` needs the most that a call can cost, and {cause}")


def _get_count(settings: dict[str, Any], key: str) -> int | None:
    value = settings.get(key)
    if value is not None and not (type(value) is int and 0 <= value < _MAX_COUNT):
        raise _build_refusal(f"this one needs a whole number for `{key}`")
    return value


def estimate_input_tokens(classification: Classification, model_name: str, body_size: int) -> int:
    """Return an upper bound for the input that is in the request: no token is under a byte."""
    return (
        body_size
        - classification.image_bytes
        + _FRAME_TOKENS
        + classification.predefined_tool_count * _TOOL_TOKENS
        + sum(estimate_image_tokens(model_name, each) for each in classification.image_patch_counts)
    )


class Quote:
    """Costs are in nanodollars. The constructor raises `Refusal` if the cost has no bound."""

    def __init__(
        self,
        route: Route,
        call: dict[str, Any],
        classification: Classification,
        prices: ModelPrices,
        body_size: int,
        stored_tokens: int | None,
    ) -> None:
        """`stored_tokens` is the size of the earlier responses in the input, if it is known."""
        self._route, self._call = route, call
        _check_bounded(classification, prices)
        features = set(classification.features)
        if route.api not in _EXPLICIT_CACHE_APIS:
            features.add(Feature.CACHE_WRITE)
        input_tokens = estimate_input_tokens(classification, prices.model_name, body_size)
        input_tokens += stored_tokens or 0
        context_tokens = prices.context_tokens
        if Feature.EXPANDING_INPUT in features or stored_tokens is None:
            if not context_tokens:
                raise _build_refusal("a file needs the model's `context` in `prices`")
            input_tokens = context_tokens
        # A batch of embeddings, or a beta feature, can exceed the listed context.
        text_tokens = body_size - classification.image_bytes + _FRAME_TOKENS
        self.input_tokens = max(text_tokens, min(input_tokens, context_tokens or input_tokens))
        input_rate, output_rate = prices.get_highest_rates(
            self.input_tokens, features, classification.price_options
        )
        self._requested_limit: int | None = 0
        self.output_limit, output_count = 0, 1
        if route.api in _OUTPUT_FIELDS:
            output_count = self._read_output_settings(prices)
        pass_count = 2 if Feature.COMPACTION in features else 1
        self._token_cost = output_rate * output_count * pass_count
        self._input_cost = input_rate * self.input_tokens * pass_count
        if Feature.PREDICTION in features:
            self._input_cost += self._token_cost * body_size
        if Feature.COMPACTION in features:
            # The summary is input to the second pass.
            self._token_cost += input_rate
        self._default_limit = self.output_limit

    def _find_spelling(self, parent: dict[str, Any], key: str) -> str:
        """Only Gemini accepts a key in snake case too."""
        is_alias_used = self._route.api == "gemini" and to_snake(key) in parent
        return to_snake(key) if is_alias_used else key

    def _get_settings(self) -> dict[str, Any]:
        """Return the object that holds the output limit, and add it to the call if need be."""
        if (key := _OUTPUT_FIELDS[self._route.api or ""][0]) is None:
            return self._call
        key = self._find_spelling(self._call, key)
        settings = self._call[key] = self._call.get(key) or {}
        if type(settings) is not dict:
            raise Refusal(400, f"the call's `{key}` must be an object")
        return settings

    def _read_output_settings(self, prices: ModelPrices) -> int:
        """Set the output limit, and return the number of outputs."""
        _, limit_keys, count_key = _OUTPUT_FIELDS[self._route.api or ""]
        settings = self._get_settings()
        limits = [limit for key in limit_keys if (limit := _get_count(settings, key)) is not None]
        # Only Anthropic reads 0 as a limit. Others may read it as unset.
        is_limited = bool(limits) and (min(limits) > 0 or self._route.api == "messages")
        if is_limited and self._route.has_output_limit:
            self.output_limit = self._requested_limit = max(limits)
        else:
            # With no known maximum, the call is changed only if the budget is under the context.
            is_known = prices.max_output_tokens is not None
            self.output_limit = prices.max_output_tokens or prices.context_tokens or _MAX_COUNT
            self._requested_limit = None if is_known else self.output_limit
        return (count_key and _get_count(settings, self._find_spelling(settings, count_key))) or 1

    def _get_thinking_settings(self) -> list[dict[str, Any]]:
        """Return those with Anthropic's `budget_tokens`, which must be under the output limit."""
        owners = (self._call, self._call.get("additionalModelRequestFields"))
        candidates = (
            owner.get(key)
            for owner in owners
            if type(owner) is dict
            for key in ("thinking", "reasoning_config")
        )
        return [each for each in candidates if type(each) is dict and "budget_tokens" in each]

    def fit_to_budget(self, remaining: int) -> int:
        """Choose the output limit for a budget, and return the most that the call then costs.

        The result exceeds `remaining` if no useful limit fits.
        """
        self.output_limit = self._default_limit
        available = Decimal(remaining).scaleb(-9) - self._input_cost
        if self._token_cost and self._route.has_output_limit:
            affordable = math.floor(available / self._token_cost)
            if affordable < self.output_limit:
                minimum = MIN_OUTPUT_TOKENS
                minimum += _MIN_THINKING_TOKENS * bool(self._get_thinking_settings())
                # Half, so that one cancelled call cannot use up the budget.
                self.output_limit = min(self.output_limit, max(affordable // 2, minimum))
        return nano(self._input_cost + self._token_cost * self.output_limit)

    def write_output_limit(self) -> bool:
        """Put the chosen limit into the call. Return whether that changed the call."""
        if self.output_limit == self._requested_limit or not self._route.has_output_limit:
            return False
        settings, limit_keys = self._get_settings(), _OUTPUT_FIELDS[self._route.api or ""][1]
        present_keys = [key for key in limit_keys if settings.pop(key, None) is not None]
        settings |= dict.fromkeys(present_keys or limit_keys[:1], self.output_limit)
        for thinking in self._get_thinking_settings():
            if type(thinking["budget_tokens"]) is int:
                highest = max(self.output_limit * 3 // 4, _MIN_THINKING_TOKENS)
                thinking["budget_tokens"] = min(thinking["budget_tokens"], highest)
        return True


def _check_bounded(classification: Classification, prices: ModelPrices) -> None:
    if not prices.is_priced:
        raise _build_refusal(
            f"the model {show(prices.model_name)} has no price; add it to the credential's `prices`"
        )
    if tools := classification.provider_tools:
        raise _build_refusal(f"the provider's tool {min(tools)} can run any number of times")
    unpriced = [*classification.unpriced, prices.find_unpriced_option(classification.price_options)]
    if unpriced[0]:
        raise _build_refusal(f"this {show(unpriced[0])} has no price")
