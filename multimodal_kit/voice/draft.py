"""The user's next turn, while it comes together."""

from dataclasses import dataclass

from multimodal_kit.adapters.speech.transcripts import joined
from multimodal_kit.agent.approval import Decisions
from multimodal_kit.assets import Media
from multimodal_kit.voice.utterance import Utterance


@dataclass(eq=False)
class Sent:
    """Text and files from the application. It takes its place before its files are stored."""

    starts_turn: bool
    inputs: list[str | Media] | None = None


class Draft:
    """Speech and what was sent, in order of arrival. An utterance arrives when it begins."""

    def __init__(self) -> None:
        self.items: list[Utterance | Sent] = []
        self.decisions: Decisions | None = None

    @property
    def recognizing(self) -> int:
        return sum(isinstance(item, Utterance) and item.text is None for item in self.items)

    @property
    def storing(self) -> bool:
        return any(isinstance(item, Sent) and item.inputs is None for item in self.items)

    @property
    def has_speech(self) -> bool:
        return any(isinstance(item, Utterance) and item.confirmed for item in self.items)

    @property
    def has_request(self) -> bool:
        return any(
            item.text if isinstance(item, Utterance) else item.starts_turn and item.inputs
            for item in self.items
        )

    def take(self) -> list[str | Media]:
        """The turn's inputs. A message joins its text parts as they are, so they get gaps here."""
        inputs: list[str | Media] = []
        for item in self.items:
            spoken = isinstance(item, Utterance)
            for part in filter(
                None, [item.text] if isinstance(item, Utterance) else item.inputs or ()
            ):
                if isinstance(part, str) and inputs and isinstance(last := inputs[-1], str):
                    inputs[-1] = joined([last, part]) if spoken else f"{last}\n{part}"
                else:
                    inputs.append(part)
        self.items, self.decisions = [], None
        return inputs
