"""The most that a run may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from multimodal_kit.errors import ConfigurationError, LimitError
from multimodal_kit.protocols import ModelAdapter, with_price
from multimodal_kit.usage import Usage


@dataclass
class Ceilings:
    """Checked before each paid step. An answer's length is not known ahead, so the last may pass."""

    max_tokens: int | None = None
    max_cost: Decimal | float | None = None
    outside: Sequence[Usage] = ()
    """What is paid for the run outside its turn, such as a spoken exchange's speech. It may grow."""

    def check_call(self, used: Usage, model: ModelAdapter, input_tokens: int) -> None:
        planned = Usage(input_tokens=input_tokens, output_tokens=0)
        if self.max_cost is not None:
            planned = with_price(model, planned)
            if planned.cost is None:
                raise ConfigurationError(
                    f"max_cost cannot be kept, because the price of {model.id} is unknown. Install the "
                    "'prices' extra, give the adapter a price, or use max_tokens."
                )
        self.check(used + planned)

    def check(self, used: Usage) -> None:
        for name, limit, amount in (
            ("max_tokens", self.max_tokens, used.total_tokens),
            ("max_cost", self.max_cost, sum(self.outside, used).cost),
        ):
            if limit is None:
                continue
            if amount is None:
                raise LimitError(
                    f"{name} cannot be kept, as a step did not say what it used. Price it, or drop {name}."
                )
            if amount > Decimal(str(limit)):
                raise LimitError(
                    f"The next step would bring the run to {amount}, past {name}={limit}. Raise it to go on."
                )

    def __bool__(self) -> bool:
        return self.max_tokens is not None or self.max_cost is not None
