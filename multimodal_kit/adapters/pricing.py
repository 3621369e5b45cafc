"""What a call cost: by the user's own price, or by the list price that genai-prices knows.

A cost that cannot be known is `None` and never zero, so that a spending limit is not passed in
silence. Sums are `Decimal`, since a bill is made of many very small amounts.
"""

import asyncio
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.adapters.catalog import ModelProfile

Dollars = Decimal | float | str


@dataclass(frozen=True)
class Price:
    """US dollars for a million tokens, and for each image made or minute of audio.

    Cache and audio tokens cost as much as other tokens unless they have a price of their own.
    """

    input: Dollars = 0
    output: Dollars = 0
    cached: Dollars | None = None
    cache_write: Dollars | None = None
    input_audio: Dollars | None = None
    output_audio: Dollars | None = None
    image: Dollars = 0
    audio_minute: Dollars = 0
    web_search: Dollars | None = None
    """For each search. By default, what the model's vendor lists."""
    sandbox: Dollars | None = None
    """For each sandbox that is started, likewise."""

    def cost(self, usage: Usage) -> Decimal | None:
        base_in, base_out = _exact(self.input), _exact(self.output)
        if (base_in and usage.input_tokens is None) or (base_out and usage.output_tokens is None):
            return None
        tokens = base_in * (usage.input_tokens or 0) + base_out * (usage.output_tokens or 0)
        for price, base, count in (
            (self.cached, base_in, usage.cached_tokens),
            (self.cache_write, base_in, usage.cache_write_tokens),
            (self.input_audio, base_in, usage.input_audio_tokens - _cached(usage)["audio"]),
            (self.output_audio, base_out, usage.output_audio_tokens),
        ):
            if price is not None:
                tokens += (_exact(price) - base) * count
        seconds = _exact(usage.input_audio_seconds + usage.output_audio_seconds)
        media = _exact(self.image) * usage.output_images + _exact(self.audio_minute) * seconds / 60
        return tokens / 1_000_000 + media


def tools_cost(usage: Usage, price: Price | None, profile: "ModelProfile") -> Decimal | None:
    """What the tools that the provider ran add to the cost of the tokens."""
    search = profile.search_price if price is None or price.web_search is None else price.web_search
    sandbox = profile.sandbox_price if price is None or price.sandbox is None else price.sandbox
    if usage.web_searches and search is None:
        return None
    return _exact(search or 0) * usage.web_searches + _exact(sandbox) * usage.sandboxes


class ListPrice:
    """A model's price in genai-prices, which is imported only when it is first needed."""

    def __init__(self, provider: str, model: str) -> None:
        self._provider, self._model = provider, model
        self._loaded = False

    async def load(self) -> None:
        """Read the price list off the event loop. `cost` works without this, but may block."""
        if not self._loaded:
            await asyncio.to_thread(_listed, self._provider, self._model)
            self._loaded = True

    def cost(self, usage: Usage) -> Decimal | None:
        listed = _listed(self._provider, self._model)
        seconds = usage.input_audio_seconds + usage.output_audio_seconds
        if listed is None or (usage.total_tokens is None and not seconds):
            return None
        from genai_prices import Usage as Counts

        provider, model = listed
        try:
            total: Decimal = model.calc_price(Counts(**_counts(usage)), provider).total_price
        except ValueError:  # counts that contradict each other
            return None
        if not total and (usage.total_tokens or seconds):
            return None  # it is priced in a unit that was not counted
        return total


@cache
def _listed(provider: str, model: str) -> tuple[Any, Any] | None:
    if find_spec("genai_prices") is None:
        return None
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        return None


def _counts(usage: Usage) -> dict[str, Any]:
    """The usage under the names that genai-prices gives its counts."""
    counts: dict[str, Any] = {
        "input_tokens": usage.input_tokens or 0,
        "output_tokens": usage.output_tokens or 0,
        "cache_read_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "output_image_tokens": usage.output_image_tokens,
        "output_audio_tokens": usage.output_audio_tokens,
        "input_audio_seconds": usage.input_audio_seconds,
        "output_audio_seconds": usage.output_audio_seconds,
        "audio_seconds": usage.input_audio_seconds + usage.output_audio_seconds,
    }
    for kind, cached in _cached(usage).items():
        counts[f"input_{kind}_tokens"] = getattr(usage, f"input_{kind}_tokens")
        counts[f"cache_{kind}_read_tokens"] = cached
    return counts


def _cached(usage: Usage) -> dict[str, int]:
    """How many cached tokens were of each kind of media.

    Providers report only the total, so each kind is given the same share as it has of the input.
    """
    shares, tokens, cached = {}, usage.input_tokens or 0, usage.cached_tokens
    for kind in ("image", "audio", "video"):
        count = getattr(usage, f"input_{kind}_tokens")
        shares[kind] = count * cached // max(tokens, 1)
        tokens, cached = tokens - count, cached - shares[kind]
    return shares


def _exact(value: Dollars) -> Decimal:
    return Decimal(str(value))
