"""Settles a call's reservation for what its reply says that it used."""

import contextlib
from dataclasses import dataclass
from typing import Any

from casemate.broker.messages import Body, Fields, Response
from casemate.broker.meter import dollars, nano
from casemate.broker.models.prices import ModelPrices, extract_usage
from casemate.broker.models.schema import Feature
from casemate.broker.models.usage import (
    AwsEventReader,
    JsonReader,
    Reader,
    ServerSentEventReader,
    UsageReport,
)
from casemate.broker.sandbox import Sandbox
from casemate.broker.scrub import decoded

# A gateway gave up on a call that the model may have finished.
_GATEWAY_STATUSES = frozenset({408, 499, 502, 504, 520, 524})
# What a malformed usage object can raise.
_USAGE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


@dataclass(slots=True)
class MeteredCall:
    """Amounts are in nanodollars."""

    credential_name: str
    api: str
    prices: ModelPrices
    features: set[Feature]
    price_options: dict[str, str]
    # An upper bound.
    input_tokens: int
    # None with no `limits.spend`.
    reserved: int | None = None
    # The guest did not ask for the event that holds the usage, and may not expect it.
    drop_usage_event: bool = False


class UsageTracker:
    """Forwards a reply, and settles once."""

    needs_complete_body = True

    _body: Body
    _reader: Reader

    def __init__(self, sandbox: Sandbox, call: MeteredCall) -> None:
        self.trailers: Fields | None = None
        self._sandbox = sandbox
        self._call = call
        self._report = UsageReport()
        self._is_settled = False

    def watch(self, response: Response, body: Body) -> Body:
        if response.status >= 300:
            if response.status not in _GATEWAY_STATUSES:
                self._settle(0)
            return body
        self._body = decoded(response, body, self._sandbox.turns)
        content_type = response.get(b"content-type")
        if content_type.startswith(b"text/event-stream"):
            response.length = None
            drop = self._call.drop_usage_event
            self._reader = ServerSentEventReader(self._report, drop_usage_event=drop)
        elif content_type.startswith(b"application/vnd.amazon.eventstream"):
            self._reader = AwsEventReader(self._report)
        else:
            self._reader = JsonReader(self._report)
        return self

    @property
    def ready(self) -> bool:
        return self._body.ready

    async def read(self) -> bytes:
        while True:
            data = await self._body.read()
            self.trailers = self._body.trailers
            is_last = self.trailers is not None
            if is_last:
                data = await self._sandbox.turns.heavy(self._feed_last, data)
            else:
                data = self._reader.feed(data, is_last=False)
            if self._report.is_finished:
                self._settle_from_report()
            if data or is_last:
                return data

    def _feed_last(self, data: bytes) -> bytes:
        self._report.is_finished = True
        return self._reader.feed(data, is_last=True)

    def close(self, *, sent: bool) -> None:
        if not sent:
            self._settle(0)
        self._settle_from_report()

    def _settle_from_report(self) -> None:
        if self._is_settled:
            return None
        report, reserved = self._report, self._call.reserved
        if report.has_output_usage and report.is_finished:
            with contextlib.suppress(*_USAGE_ERRORS):
                return self._settle_usage()
        if report.has_failed and not (report.usage or report.has_output):
            return self._settle(0)
        # A provider that reports a failure has stopped. One that was cut off may not have.
        cost = reserved
        if reserved is None or report.has_failed:
            cost = self._estimate_cost()
        if cost is not None and reserved is not None:
            cost = min(cost, reserved)
        self._settle(cost, estimated=True)
        if report.is_background and report.response_id and not report.has_failed:
            pending = self._sandbox.meter.spend.background_calls
            pending.put(report.response_id, (self._call, cost or 0))
        return None

    def _settle_usage(self) -> None:
        call, report = self._call, self._report
        usage = extract_usage(call.api, report.usage)
        input_tokens, output_tokens = int(usage.input_tokens), int(usage.output_tokens)
        if report.response_id:
            sizes = self._sandbox.meter.spend.response_tokens
            sizes.put(report.response_id, input_tokens + output_tokens)
            for item_id in report.item_ids:
                sizes.put(item_id, output_tokens)
        cost = self._calculate_cost() if call.prices.is_priced else None
        self._settle(cost, input_tokens=input_tokens, output_tokens=output_tokens)

    def _calculate_cost(self) -> int:
        call, report = self._call, self._report
        # A discount applies only if the reply confirms it.
        options = {name: value for name, value in call.price_options.items() if value != "flex"}
        options |= report.price_options
        return nano(call.prices.calculate_cost(call.api, report.usage, options))

    def _estimate_cost(self) -> int | None:
        """Return the cost of the input, and of a token for each byte of output that was seen."""
        call, report = self._call, self._report
        if not call.prices.is_priced:
            return None
        input_rate, output_rate = call.prices.get_highest_rates(
            call.input_tokens, call.features, call.price_options
        )
        input_cost = nano(input_rate * call.input_tokens)
        with contextlib.suppress(*_USAGE_ERRORS):
            input_cost = self._calculate_cost()
        return input_cost + nano(output_rate * report.output_bytes)

    def _settle(self, cost: int | None, **details: Any) -> None:
        """`cost` is None for a model with no price."""
        if self._is_settled:
            return
        self._is_settled = True
        reserved = self._call.reserved
        self._sandbox.meter.spend.settle_call(reserved or 0, cost or 0)
        if reserved is not None:
            details["reserved_usd"] = dollars(reserved)
        self._write_record(cost, details)

    def _write_record(self, cost: int | None, details: dict[str, Any]) -> None:
        self._sandbox.ledger.note(
            "net.spend",
            credential=self._call.credential_name,
            model=self._call.prices.model_name,
            usd=None if cost is None else dollars(cost),
            **details,
        )


class BackgroundUsageTracker(UsageTracker):
    """Reads the status of a background response, and corrects the charge once it has ended."""

    def __init__(self, sandbox: Sandbox, call: MeteredCall, response_id: str) -> None:
        super().__init__(sandbox, call)
        self._response_id = response_id

    def _settle_from_report(self) -> None:
        if self._report.response_id == self._response_id and not self._is_settled:
            if self._report.has_output_usage:
                with contextlib.suppress(*_USAGE_ERRORS):
                    self._settle_usage()
            elif self._report.has_failed:
                self._settle(self._estimate_cost() if self._report.has_output else 0)

    def _settle(self, cost: int | None, **details: Any) -> None:
        spend = self._sandbox.meter.spend
        # An error status, or a request that was never sent, says nothing about the response.
        if self._report.response_id != self._response_id:
            return
        self._is_settled = True
        if pending := spend.background_calls.pop(self._response_id, None):
            correction = (cost or 0) - pending[1]
            spend.settle_call(0, correction)
            record_cost = None if cost is None else correction
            self._write_record(record_cost, details | {"correction": True})
