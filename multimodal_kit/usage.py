"""What calls used and cost."""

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

    @classmethod
    def zero(cls) -> "Usage":
        """Nothing used and nothing to pay: the start of a sum, or a step that ran locally."""
        return cls(input_tokens=0, output_tokens=0, cost=Decimal(0))

    @property
    def total_tokens(self) -> int | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        theirs = other.__dict__
        return Usage.model_validate(
            {
                name: None if mine is None or theirs[name] is None else mine + theirs[name]
                for name, mine in self.__dict__.items()
            }
        )
