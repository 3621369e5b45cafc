"""A run's plan of models, and the request for each attempt at a model call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from multimodal_kit.agent._run import Run
from multimodal_kit.agent.run_context import BeforeModel
from multimodal_kit.agent.tools import Tool
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Capabilities, GenerateRequest
from multimodal_kit.protocols import ModelAdapter, start_adapter, with_price
from multimodal_kit.routing import Plan
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.messages.provider_tools import ProviderTool

_RECENT_ROWS = 20  # whose media a follow-up may be about


async def plan(run: Run) -> Plan:
    history = run.turn.history
    recent = history.rows[min(history.turn_start, max(len(history.rows) - _RECENT_ROWS, 0)) :]
    refs = [
        s
        for row in recent
        for s in row.refs
        if s.role == "user" and not (s.part.view and s.part.view.label_only)
    ]
    found = await run.session.assets.find(ref.key for ref in refs) if refs else {}
    infos = {ref: found[ref.key].info for ref in refs if ref.key in found}
    made = await run.config.router.plan(
        history.rows[history.turn_start].message.text,
        [info for ref, info in infos.items() if ref.row >= history.turn_start],
        output_modalities=run.modalities,
        tools=bool(run.config.tools),
        earlier=list(infos.values()),
        charge=run.turn.charge,
    )
    has_choice = len(made.models) > 1
    if run.config.provider_tools:
        made = _without_lacking_models(made, run.config.provider_tools)
    if has_choice or len(made.stages) > 1:
        run.turn.span.child(
            "plan", "route", stages=made.stages, chosen=made.models[0].id, reason=made.reason
        ).end()
    return made


def _without_lacking_models(plan: Plan, tools: "Sequence[ProviderTool]") -> Plan:
    """The plan with only the models that have the tools. No other is of use even as a backup."""
    from multimodal_kit.messages.provider_tools import check_offered, lacking

    first = plan.models[0]
    able = [model for model in plan.models if not lacking(model.capabilities, tools)]
    if not able:
        check_offered(first.id, first.capabilities, tools)
    if able[0] is first:
        return replace(plan, models=able)
    names = " or ".join(tool.name for tool in lacking(first.capabilities, tools))
    return replace(plan, models=able, reason=f"{first.id} has no {names}")


async def request(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    await start_adapter(model)  # only then does a local model know what it can do
    run.tools = offered_tools(run, model)
    made = await _prepare(run, model, capabilities)
    if (tools := offered_tools(run, model)) != run.tools:
        # The window has just moved, which is the cheapest moment for the tools to change too.
        run.tools, first = tools, made.degradations
        made = await _prepare(run, model, capabilities)
        made = replace(made, degradations=list(dict.fromkeys([*first, *made.degradations])))
    if run.turn.all_usage_limits:
        _check_affordable(run, model, made.estimated_tokens)
    return (await run.hook(BeforeModel(run.context, model.id, made))).request


def _check_affordable(run: Run, model: ModelAdapter, input_tokens: int) -> None:
    planned = Usage(input_tokens=input_tokens, output_tokens=0)
    if any(limits.max_cost is not None for limits in run.turn.all_usage_limits):
        planned = with_price(model, planned)
        if planned.cost is None:
            raise ConfigurationError(
                f"max_cost cannot be kept, because the price of {model.id} is unknown. Install the "
                "'prices' extra, give the adapter a price, or use max_tokens."
            )
    run.turn.check_limits(planned)


def offered_tools(run: Run, model: ModelAdapter) -> dict[str, Tool]:
    own = run.config.tools
    if run.config.provider_tools and not model.capabilities.mixes_tools:
        return dict(own)  # a tool that was never asked for must not get the request refused
    builtin = run.config.builtins.offer(run.context, model)
    return {**own, **{tool.name: tool for tool in builtin if tool.name not in own}}


async def _prepare(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    config, settings = run.config, run.config.settings
    answered = run.turn.history.last_answer_index > run.turn.history.turn_start
    if answered and settings and settings.tool_choice not in (None, "auto", "none"):
        settings = replace(settings, tool_choice=None)  # forced in every round, it would never end
    native = [wanted for wanted in run.modalities if wanted in model.capabilities.output_modalities]
    return await run.session.prepare(
        model,
        policy=config.context_policy,
        tools=[*(tool.spec for tool in run.tools.values()), *config.provider_tools],
        instructions=run.instructions,
        settings=settings,
        output_modalities=native or ("text",),
        output_schema=config.output.schema if config.output else None,
        ocr=config.router.ocr,
        transcriber=config.router.transcriber,
        embedder=config.embedder,
        capabilities=capabilities,
    )
