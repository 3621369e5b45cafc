"""Counting what a turn uses, and holding it to its limits."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from multimodal_kit.errors import LimitError
from multimodal_kit.usage import Usage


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
        self.outer: UsageMeter | None = None
        """The meter of the turn whose tool runs this one, which is charged for all of it."""
        self._parts: list[Usage] = []

    @property
    def total(self) -> Usage:
        if len(self._parts) > 1:
            self._parts = [Usage.sum(self._parts)]
        return self._parts[0] if self._parts else Usage.zero()

    def chain(self) -> "list[UsageMeter]":
        """This meter, and those of the turns that it is a part of."""
        return [self, *self.outer.chain()] if self.outer else [self]

    def count_response(self, usage: Usage) -> None:
        self._parts.append(usage)
        if self.outer:
            self.outer.charge(usage)

    def charge(self, usage: Usage) -> None:
        """Count what a tool, a conversion or a failed call used."""
        self.count_response(usage)
        self.charges.append(usage)

    def check_limits(self, planned: Usage | None = None) -> None:
        """Raise `LimitError` if the turn may start no more paid steps, or not the one `planned`."""
        for meter in self.chain():
            if meter.limits:
                meter.limits.check(meter.total + planned if planned else meter.total)
