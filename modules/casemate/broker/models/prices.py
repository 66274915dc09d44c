"""One model's prices: its highest rates for a reservation, and the cost of reported usage."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices, Usage

from casemate.broker.models.schema import Feature
from casemate.policy.compiled import Credential

_PRICE_LISTS = {"gemini": "google", "vertex": "google", "bedrock": "aws"}
# By API: the price list's provider and flavor that read its usage object, and that object's key.
_USAGE_FORMATS = {
    "messages": ("anthropic", "default", "usage"),
    "chat": ("openai", "chat", "usage"),
    "responses": ("openai", "responses", "usage"),
    "embeddings": ("openai", "embeddings", "usage"),
    "gemini": ("google", "default", "usageMetadata"),
    "gemini-embeddings": ("google", "default", "usageMetadata"),
    "converse": ("aws", "default", "usage"),
}
# The price list has neither the regional premium nor the 12-hour cache's rate.
_REGIONAL_PREMIUM = Decimal("1.1")
_CACHE_12H_MULTIPLIER = 2
_STANDARD_OPTIONS = frozenset(
    {"auto", "default", "flex", "global", "standard", "standard_only", "unspecified"}
)
# The price list has no output limits, and lacks some context windows. The first match applies.
_FAMILY_LIMITS = (
    (r"gpt-.*chat|chatgpt|gpt-4o(?!-2024-05)", 16_384, None),
    (r"gpt-4\.1", 32_768, None),
    (r"gpt-[34]", 4096, None),
    (r"gpt-[5-9]", 128_000, 1_050_000),
    (r"^o1-mini", 65_536, None),
    (r"^o[134](?!-preview)", 100_000, None),
    (r"gemini-(1|2\.0)|gemini.*(image|tts)", 8192, None),
    (r"gemini-(?!embedding)", 65_535, 1_048_576),
    (r"claude-3", 4096, None),
    (r"claude-", 32_000, None),
    (r"amazon\.nova", 5000, None),
)
_MILLION = 10**6


@lru_cache(256)
def _find_listed_model(preset: str, model_name: str) -> ModelInfo | None:
    snapshot = get_snapshot()
    provider = snapshot.find_provider(None, _PRICE_LISTS.get(preset, preset), None)
    model_name = model_name.removeprefix("models/").removeprefix("google/")
    return provider.find_model(model_name, all_providers=snapshot.providers)


def extract_usage(api: str, reported: Mapping[str, Any]) -> Usage:
    """Raise `ValueError` if the provider's usage object is not valid."""
    provider_id, flavor, key = _USAGE_FORMATS[api]
    provider = get_snapshot().find_provider(None, provider_id, None)
    if api == "chat" and "total_tokens" in reported:
        # Gemini leaves thinking out of `completion_tokens`.
        output_tokens = reported["total_tokens"] - reported["prompt_tokens"]
        reported = {
            **reported,
            "completion_tokens": max(output_tokens, reported["completion_tokens"]),
        }
    usage = provider.extract_usage({"model": "", key: reported}, api_flavor=flavor)[1]
    details = reported.get("cacheDetails") or ()
    if tokens := sum(each["inputTokens"] for each in details if each["ttl"] == "1h"):
        usage.cache_write_1h_tokens = tokens
    return usage


def _get_highest_rate(price: Decimal | TieredPrices, input_tokens: int) -> Decimal:
    if isinstance(price, TieredPrices):
        return max([price.base, *(t.price for t in price.tiers if t.start <= input_tokens)])
    return price


class ModelPrices:
    """Rates are in USD for a token, and costs in USD."""

    def __init__(self, credential: Credential, model_name: str, *, is_regional: bool) -> None:
        self.model_name = model_name
        self.credential = credential
        self._is_regional = is_regional
        self._listed: ModelInfo | None = None
        self._own: ModelPrice | None = None
        self.max_output_tokens: int | None
        self.context_tokens: int | None
        limits = (each[1:] for each in _FAMILY_LIMITS if re.search(each[0], model_name))
        self.max_output_tokens, self.context_tokens = next(limits, (None, None))
        if own := credential.prices.get(model_name):
            self.context_tokens = own.context or self.context_tokens
            self.max_output_tokens = own.max_output or self.max_output_tokens
            self._own = ModelPrice(
                input_mtok=own.input,
                output_mtok=own.output,
                cache_read_mtok=own.cache_read,
                cache_write_mtok=own.cache_write,
            )
        elif listed := _find_listed_model(credential.preset or "", model_name):
            self._listed = listed
            self.context_tokens = listed.context_window or self.context_tokens

    @property
    def is_priced(self) -> bool:
        return bool(self._own or (self._listed and self._select_price({}).input_mtok))

    def _select_price(self, options: Mapping[str, str]) -> ModelPrice:
        if self._listed:
            return self._listed.get_prices(datetime.now(UTC), options)
        if self._own is None:
            raise ValueError(f"the model {self.model_name} has no price")
        return self._own

    def _get_multiplier(self, options: Mapping[str, str]) -> Decimal:
        is_regional = options.get("inference_geo") == "us" or (self._is_regional and self._listed)
        return _REGIONAL_PREMIUM if is_regional else Decimal(1)

    def find_unpriced_option(self, options: Mapping[str, str]) -> str | None:
        variants = [each.when for each in (self._listed and self._listed.price_variants) or ()]
        priced = [{"inference_geo": "us"}, *variants]
        unpriced = (
            name
            for name, value in options.items()
            if value not in _STANDARD_OPTIONS and {name: value} not in priced
        )
        return next(unpriced, None)

    def get_highest_rates(
        self, input_tokens: int, features: set[Feature], options: Mapping[str, str]
    ) -> tuple[Decimal, Decimal]:
        """Return the highest input rate and the highest output rate that could apply."""
        rates: dict[str, Decimal] = {}
        for price in (self._select_price({}), self._select_price(options)):
            for key, value in vars(price).items():
                if key.endswith("_mtok") and value is not None:
                    rate = _get_highest_rate(value, input_tokens)
                    rates[key] = max(rates.get(key, rate), rate)
        rates["cache_write_12h_mtok"] = rates["input_mtok"] * _CACHE_12H_MULTIPLIER
        for feature in (Feature.CACHE_WRITE, Feature.CACHE_WRITE_1H, Feature.CACHE_WRITE_12H):
            if feature not in features:
                rates.pop(f"{feature}_mtok", None)
        output_rates = [rates.pop(key) for key in list(rates) if key.startswith("output")]
        # A workspace can make US inference its default, which the call does not show.
        defaults = {"inference_geo": "us"} if self.credential.preset == "anthropic" else {}
        scale = self._get_multiplier(defaults | dict(options)) / _MILLION
        return max(rates.values()) * scale, max(output_rates, default=Decimal(0)) * scale

    def calculate_cost(
        self, api: str, reported: Mapping[str, Any], options: Mapping[str, str]
    ) -> Decimal:
        """Raise `ValueError` if `reported` is not a valid usage object, or a price is missing."""
        usage, price = extract_usage(api, reported), self._select_price(options)
        details = reported.get("input_tokens_details") or reported.get("prompt_tokens_details")
        cache_details = (details or {}).get("cache_write_tokens_details") or {}
        cost = Decimal(0)
        if tokens_12h := cache_details.get("ttl_12h_tokens"):
            # They are priced as plain input below, and the remainder is added here.
            usage.cache_write_tokens = max(usage.cache_write_tokens - tokens_12h, 0)
            rate = _get_highest_rate(price.input_mtok or Decimal(0), int(usage.input_tokens))
            cost = rate * tokens_12h * (_CACHE_12H_MULTIPLIER - 1) / _MILLION
        cost = (cost + price.calc_price(usage)["total_price"]) * self._get_multiplier(options)
        # The top-level counts are the sum of the `message` iterations alone.
        for iteration in reported.get("iterations") or ():
            if iteration["type"] != "message":
                model_name = iteration.get("model") or self.model_name
                prices = ModelPrices(self.credential, model_name, is_regional=self._is_regional)
                cost += prices.calculate_cost(api, iteration, options)
        return cost
