"""A run's plan, and its request for each attempt."""

from dataclasses import replace

from multimodal_kit.agent.run import Run
from multimodal_kit.agent.run_context import BeforeModel
from multimodal_kit.agent.tools import Tool
from multimodal_kit.messages import Capabilities, GenerateRequest
from multimodal_kit.protocols import ModelAdapter
from multimodal_kit.routing import Plan

_RECENT_ROWS = 20  # whose media a follow-up may be about


async def plan(run: Run) -> Plan:
    history = run.history
    recent = history.rows[min(history.turn, max(len(history.rows) - _RECENT_ROWS, 0)) :]
    slots = [
        s
        for row in recent
        for s in row.slots
        if s.role == "user" and not (s.part.view and s.part.view.label_only)
    ]
    found = await run.session.assets.find(slot.key for slot in slots) if slots else {}
    infos = {slot: found[slot.key].info for slot in slots if slot.key in found}
    made = await run.agent.router.plan(
        history.rows[history.turn].message.text,
        [info for slot, info in infos.items() if slot.row >= history.turn],
        output_modalities=run.modalities,
        tools=bool(run.agent.tools),
        earlier=list(infos.values()),
        charge=run.turn.charge,
    )
    if len(made.models) > 1 or len(made.stages) > 1:
        run.turn.span.child(
            "plan", "route", stages=made.stages, chosen=made.models[0].id, reason=made.reason
        ).end()
    return made


async def request(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    if start := getattr(model, "start", None):
        await start()  # only then does a local model know what it can do
    run.tools = offer(run, model)
    made = await _prepare(run, model, capabilities)
    if (tools := offer(run, model)) != run.tools:
        # The window has just moved, which is the cheapest moment for the tools to change too.
        run.tools, first = tools, made.degradations
        made = await _prepare(run, model, capabilities)
        made = replace(made, degradations=list(dict.fromkeys([*first, *made.degradations])))
    if run.ceilings:
        run.ceilings.check_call(run.turn.usage, model, made.estimated_tokens)
    return (await run.hook(BeforeModel(run.context, model.id, made))).request


def offer(run: Run, model: ModelAdapter) -> dict[str, Tool]:
    own = run.agent.tools
    builtin = run.agent.builtins.offer(run.session, model)
    return {**own, **{tool.name: tool for tool in builtin if tool.name not in own}}


async def _prepare(
    run: Run, model: ModelAdapter, capabilities: Capabilities | None
) -> GenerateRequest:
    agent, settings = run.agent, run.agent.settings
    answered = run.history.answered > run.history.turn
    if answered and settings and settings.tool_choice not in (None, "auto", "none"):
        settings = replace(settings, tool_choice=None)  # forced in every round, it would never end
    native = [wanted for wanted in run.modalities if wanted in model.capabilities.output_modalities]
    return await run.session.prepare(
        model,
        policy=agent.context_policy,
        tools=[tool.spec for tool in run.tools.values()],
        instructions=run.instructions,
        settings=settings,
        output_modalities=native or ("text",),
        output_schema=agent.output.schema if agent.output else None,
        ocr=agent.router.ocr,
        transcriber=agent.router.transcriber,
        capabilities=capabilities,
    )
