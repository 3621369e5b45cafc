"""What a turn does differently when the provider runs tools for it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from multimodal_kit.events import Event, TextDelta
from multimodal_kit.messages.provider_tools import ProviderTool, check_offered, lacking
from multimodal_kit.routing import ModalityRouter, Plan

_LINK = "sandbox:"


def check_some_model_has(router: ModalityRouter, tools: Sequence[ProviderTool]) -> None:
    """Raise `ConfigurationError` unless one of the router's default models has all the tools."""
    if all(lacking(model.capabilities, tools) for model in router.models):
        check_offered(router.models[0].id, router.models[0].capabilities, tools)


def without_lacking_models(plan: Plan, tools: Sequence[ProviderTool]) -> Plan:
    """The plan with only the models that have the tools. No other is of use even as a backup."""
    first = plan.models[0]
    able = [model for model in plan.models if not lacking(model.capabilities, tools)]
    if not able:
        check_offered(first.id, first.capabilities, tools)
    if able[0] is first:
        return replace(plan, models=able)
    names = " or ".join(tool.name for tool in lacking(first.capabilities, tools))
    return replace(plan, models=able, reason=f"{first.id} has no {names}")


class LinkHold:
    """Holds streamed text back from its first `sandbox:` link on, until the answer is stored.

    The link then has an asset's key in its place, so the deltas still add up to the reply's text.
    """

    def __init__(self) -> None:
        self._passed = 0
        self._held = ""
        self._has_link = False

    async def events(self, source: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        async with aclosing(source):
            async for event in source:
                if not isinstance(event, TextDelta):
                    yield event
                elif not self._has_link and (text := self._before_link(self._held + event.text)):
                    yield TextDelta(text=text)

    def _before_link(self, text: str) -> str:
        cut = text.find(f"{_LINK}/")
        self._has_link = cut >= 0
        if cut < 0:  # the text may end in the start of a link
            tails = range(max(len(text) - len(_LINK), 0), len(text) + 1)
            cut = next(at for at in tails if _LINK.startswith(text[at:]))
        self._held, self._passed = text[cut:], self._passed + cut
        return text[:cut]

    def rest(self, stored_text: str) -> str:
        """What is still to be passed on."""
        return stored_text[self._passed :] if self._has_link else self._held
