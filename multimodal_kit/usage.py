"""What calls used and cost."""

from collections.abc import Iterable
from decimal import Decimal

from multimodal_kit._value import Value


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
    web_searches: int = 0
    """As the provider counts them for its bill."""
    sandboxes: int = 0
    """How many the provider started to run code in."""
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
