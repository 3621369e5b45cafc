"""What calls used and cost, and the limits on what a turn may use."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from multimodal_kit._value import Value
from multimodal_kit.errors import LimitError


class Usage(Value):
    """Counts for one call or a sum of calls. `None` is unknown, and makes a sum unknown.

    `input_tokens` and `output_tokens` are totals; the other token counts are parts of them, and
    are zero where a provider does not break its totals down.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: Decimal | None = None
    """US dollars."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    input_image_tokens: int = 0
    output_image_tokens: int = 0
    input_audio_tokens: int = 0
    output_audio_tokens: int = 0
    input_video_tokens: int = 0
    input_images: int = 0
    output_images: int = 0
    input_audio_seconds: float = 0
    output_audio_seconds: float = 0
    estimated_calls: int = 0
    """Calls that broke off before the provider said what they used, and are counted by estimate."""

    @classmethod
    def zero(cls) -> "Usage":
        """Nothing used and nothing to pay: the start of a sum, or a step that ran locally."""
        return cls(input_tokens=0, output_tokens=0, cost=Decimal(0))

    @classmethod
    def sum(cls, usages: Iterable["Usage"]) -> "Usage":
        rows = [usage.__dict__ for usage in usages]
        if not rows:
            return cls.zero()
        columns = zip(*(row.values() for row in rows), strict=True)
        totals = (None if None in column else sum(column) for column in columns)
        return cls.model_validate(dict(zip(rows[0], totals, strict=True)))

    @property
    def total_tokens(self) -> int | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage.sum((self, other))


@dataclass(frozen=True)
class UsageLimits:
    """The most that one turn may use. It is checked before each paid step.

    An answer's length is not known ahead, so the last answer can go past a limit.
    """

    max_tokens: int | None = None
    max_cost: Decimal | float | None = None
    """US dollars."""
    also_spent: Sequence[Usage] = ()
    """What counts towards `max_cost` from outside the turn, such as speech. The list may grow."""

    def check(self, used: Usage) -> None:
        """Raise `LimitError` if `used` is past a limit, or if that cannot be known."""
        if self.max_tokens is not None:
            _check("max_tokens", self.max_tokens, used.total_tokens)
        if self.max_cost is not None:
            _check("max_cost", self.max_cost, sum(self.also_spent, used).cost)

    def __bool__(self) -> bool:
        return self.max_tokens is not None or self.max_cost is not None


def _check(name: str, limit: Decimal | float, amount: Decimal | int | None) -> None:
    if amount is None:
        raise LimitError(
            f"{name} cannot be kept, as a step did not say what it used. Price it, or drop {name}."
        )
    if amount > Decimal(str(limit)):
        raise LimitError(
            f"The next step would bring the run to {amount}, past {name}={limit}. Raise it to go on."
        )


class UsageMeter:
    """Adds up what one turn uses, and holds its paid steps to the turn's limits."""

    def __init__(self, limits: UsageLimits, max_conversions: int) -> None:
        self.limits = limits
        self.conversions = asyncio.Semaphore(max_conversions)
        """Bounds how many engines read media at once."""
        self.charges: list[Usage] = []
        """All but the responses, whose usage is stored with their messages."""
        self._parts: list[Usage] = []

    @property
    def total(self) -> Usage:
        if len(self._parts) > 1:
            self._parts = [Usage.sum(self._parts)]
        return self._parts[0] if self._parts else Usage.zero()

    def count_response(self, usage: Usage) -> None:
        self._parts.append(usage)

    def charge(self, usage: Usage) -> None:
        """Count what a tool, a conversion or a failed call used."""
        self._parts.append(usage)
        self.charges.append(usage)

    def check_limits(self) -> None:
        """Raise `LimitError` if the turn may start no more paid steps."""
        if self.limits:
            self.limits.check(self.total)
