"""Which tool a request calls for, judged by meaning.

Under any prompt that was tried, models below a billion parameters either called a tool for small
talk or missed plain requests. A sentence embedding tells the two apart better, and sooner.
"""

from collections.abc import Sequence
from operator import mul

from multimodal_kit.messages import ToolSpec
from multimodal_kit.protocols import Embedder

_LEAST_SIMILARITY = 0.2
_BENEFIT_OF_DOUBT = 0.1  # short everyday sentences resemble each other more than a description
_NEEDS_NO_TOOL = (
    "Hi there, how are you?",
    "Great, thank you.",
    "What does the photo show?",
    "Describe this picture.",
    "What colour is the car?",
    "How many things are in the image?",
    "What does the text in the image say?",
)


class ToolMatcher:
    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._known: dict[str, Sequence[float]] = {}

    async def choose(
        self, words: str, tools: Sequence[ToolSpec], *, required: bool
    ) -> ToolSpec | None:
        """The tool nearest in meaning to `words`, unless none is near and none is `required`."""
        summaries = [_summary(tool) for tool in tools]
        vectors = await self._vectors([words, *summaries, *_NEEDS_NO_TOOL])
        nearness = {text: sum(map(mul, vectors[words], vectors[text])) for text in vectors}
        best = max(summaries, key=nearness.__getitem__)
        chat = max(nearness[text] for text in _NEEDS_NO_TOOL)
        if required or nearness[best] >= max(_LEAST_SIMILARITY, chat - _BENEFIT_OF_DOUBT):
            return tools[summaries.index(best)]
        return None

    async def _vectors(self, texts: Sequence[str]) -> dict[str, Sequence[float]]:
        """Only the last call's vectors are kept; the next usually has the same tools."""
        known = self._known
        missing = [text for text in texts if text not in known]
        fresh = dict(zip(missing, (await self._embedder.embed(missing)).vectors, strict=True))
        self._known = {text: known.get(text) or fresh[text] for text in texts}
        return self._known


def _summary(tool: ToolSpec) -> str:
    return f"{tool.name.replace('_', ' ')}: {tool.description}"
