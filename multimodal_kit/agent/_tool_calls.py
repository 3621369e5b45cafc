"""Running the tool calls of one response.

Whatever goes wrong in a call becomes its result, so that the model can try another way and history
never holds a call without one. A call that needs approval, or whose tool raises `Deferred`, pauses
the turn instead.
"""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from multimodal_kit import tracing
from multimodal_kit._tasks import cancel_and_wait, uninterrupted
from multimodal_kit.agent._parts import Delegated, DelegationError, result_parts
from multimodal_kit.agent._run import Run
from multimodal_kit.agent.run_context import AfterTool, BeforeTool
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Asset
from multimodal_kit.errors import (
    AssetKeyError,
    AssetNotFoundError,
    ConfigurationError,
    Deferred,
    LimitError,
    MediaError,
    MissingExtraError,
    RefusedError,
    ToolError,
)
from multimodal_kit.events import AssetAdded, Event, ToolFinished, ToolStarted
from multimodal_kit.messages import Message, ToolCallPart

_MAX_ERROR = 2000
_UNSTORABLE = (
    ToolError,
    MediaError,
    MissingExtraError,
    AssetKeyError,
    AssetNotFoundError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class _CallOutcome:
    value: Any = None
    error: str | None = None
    inputs: Sequence[Asset] = ()
    deferred: Deferred | None = None
    made: Sequence[Asset] = ()
    """What a sub-agent had stored before it failed."""


class ToolRound:
    """Calls run together, and their results are stored in call order, each as soon as it can be."""

    def __init__(self, run: Run, approved: Collection[str] = ()) -> None:
        self._run, self._tools, self._approved = run, run.tools, approved
        self.deferred: dict[str, str] = {}
        """By call id, the token of each call whose result will come later."""
        self.misuse: ConfigurationError | None = None
        """A fault in a sub-agent's set-up. No model can mend that, so it ends the turn."""

    async def events(self, calls: Sequence[ToolCallPart]) -> AsyncGenerator[Event, None]:
        for batch in self._batches(calls):
            if self.deferred:
                return  # what must run after such a call is held until its result has come
            for call in batch:
                yield ToolStarted(call=call)
            running = [(call, asyncio.create_task(self._execute(call))) for call in batch]
            try:
                while running:
                    await asyncio.wait([running[0][1]])
                    call, task = running.pop(0)
                    storing = self._store(call, done := task.result())
                    # Text is one write, which a cancel cannot split; media takes several steps.
                    is_text = isinstance(done.value, str | int | float | None)
                    for event in await (storing if is_text else uninterrupted(storing)):
                        yield event
            finally:
                if running:
                    await uninterrupted(self._keep_finished(running))

    def _batches(self, calls: Sequence[ToolCallPart]) -> Iterator[list[ToolCallPart]]:
        batch: list[ToolCallPart] = []
        for call in calls:
            if call.name in self._tools and self._tools[call.name].options.get("sequential"):
                yield from (batch, [call])
                batch = []
            else:
                batch.append(call)
        yield batch

    async def _keep_finished(
        self, running: Sequence[tuple[ToolCallPart, "asyncio.Task[_CallOutcome]"]]
    ) -> None:
        """The turn is ending early: stop what still runs, and keep what has finished."""
        await cancel_and_wait(task for _, task in running)
        for call, task in running:
            if not task.cancelled() and task.exception() is None:
                await self._store(call, task.result())

    async def _execute(self, call: ToolCallPart) -> _CallOutcome:
        with tracing.span(call.name, "tool", call_id=call.id) as span:
            try:
                tool = self._tool(call)
                arguments, inputs = await tool.parse(call.arguments, self._run.validation_context())
                if call.id not in self._approved and await _needs_approval(
                    self._run, tool, arguments
                ):
                    # Nobody was asked, because it named an asset that this round had yet to make.
                    raise ToolError("Not run: it needs approval. Call it again, by itself.")
                span.attributes["assets"] = [asset.key for asset in inputs]
                span.call, span.assets = call, inputs
                before = await self._run.hook(
                    BeforeTool(self._run.context, call, arguments, inputs)
                )
                if tool.options.get("paid"):
                    self._run.count_generation()
                after = await self._run.hook(await self._invoke(tool, call, before.arguments))
            except Deferred as later:
                span.attributes["finish_reason"] = "deferred"
                return _CallOutcome(deferred=later)
            except (ToolError, RefusedError) as error:
                after, inputs = AfterTool(self._run.context, call, None, error), []
            if after.error is None:
                return _CallOutcome(after.result, inputs=inputs)
            span.end(after.error)
            if not isinstance(after.error, DelegationError):
                return _CallOutcome(error=self._describe(after.error))
            if isinstance(after.error.cause, ConfigurationError):
                self.misuse = after.error.cause
            return _CallOutcome(error=self._describe(after.error), made=after.error.assets)

    def _tool(self, call: ToolCallPart) -> Tool:
        if call.name not in self._tools:
            raise ToolError(
                f"There is no tool {call.name!r}. The tools are: {', '.join(self._tools) or 'none'}."
            )
        if call.malformed is not None:
            raise ToolError("The arguments were not a JSON object. Call the tool again.")
        return self._tools[call.name]

    async def _invoke(
        self, tool: Tool, call: ToolCallPart, arguments: Mapping[str, Any]
    ) -> AfterTool:
        context = self._run.context_of(call)
        seconds = tool.options.get("timeout", self._run.config.tool_timeout)
        try:
            async with asyncio.timeout(seconds) as deadline:
                return AfterTool(context, call, await tool.invoke(arguments, context))
        except Deferred:
            raise
        except Exception as error:  # the model may be able to work around it
            if not deadline.expired():
                return AfterTool(context, call, None, error)
        except (SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # The tool's own, as from argparse: it must not end the turn or the event loop.
            return AfterTool(context, call, None, ToolError(f"The tool stopped with {error!r}."))
        late = LimitError(
            f"The tool timed out after {seconds:g} seconds (tool_timeout). It may still have taken effect."
        )
        return AfterTool(context, call, None, late)

    async def _store(self, call: ToolCallPart, done: _CallOutcome) -> list[Event]:
        if done.deferred:
            self.deferred[call.id] = done.deferred.token
            return []
        try:
            message, new = await self._result(call, done)
        except _UNSTORABLE as error:
            text = f"The tool ran, but its result was not kept. {self._describe(error)}"
            message, new = Message.tool(call, text, is_error=True), []
        (message,) = await self._run.session.append(message)
        return self.finished(message, new)

    async def late_result(self, call: ToolCallPart, value: object) -> tuple[Message, list[Asset]]:
        """A deferred call's result. One that cannot be stored raises, and the call goes on waiting."""
        run, inputs = self._run, list[Asset]()
        if tool := self._tools.get(call.name):
            with suppress(ToolError):  # an input may have been deleted meanwhile
                _, inputs = await tool.parse(call.arguments, run.validation_context())
        context, error = run.context_of(call), None
        if isinstance(value, Exception):
            value, error = None, value
        try:
            after = await run.hook(AfterTool(context, call, value, error))
        except RefusedError as refusal:
            after = AfterTool(context, call, None, refusal)
        cause = self._describe(after.error) if after.error else None
        return await self._result(call, _CallOutcome(after.result, cause, inputs))

    def finished(self, stored: Message, new: Sequence[Asset]) -> list[Event]:
        """Add a result's assets to the reply, and return its events."""
        run, reported = self._run, self._run.tally.degradations
        run.result.assets += new
        return [
            *(event for _ in range(len(reported)) for event in run.degraded(reported.pop(0))),
            *(AssetAdded(asset=asset.info) for asset in new),
            ToolFinished(result=stored.tool_results[0]),
        ]

    async def _result(self, call: ToolCallPart, done: _CallOutcome) -> tuple[Message, list[Asset]]:
        """The result's message, with its media stored, and the assets that are new in it."""
        run = self._run
        if done.error is not None:
            return Message.tool(call, done.error, is_error=True), list(done.made)
        parts, new = await result_parts(
            done.value,
            run.session.assets,
            tool=call.name,
            parents=done.inputs,
            replaces=self._last_result(call.name),
            max_characters=run.config.max_tool_output,
        )
        if isinstance(done.value, Delegated):
            new += done.value.assets
        return Message.tool(call, *parts), new

    def _last_result(self, name: str) -> list[str] | None:
        """The keys that this tool's next result replaces, or `None` to leave that to the result."""
        if name not in self._tools or not (group := self._tools[name].options.get("replaces_last")):
            return None
        sharing = (
            n for n, tool in self._tools.items() if tool.options.get("replaces_last") == group
        )
        names = {name} if group is True else set(sharing)
        for row in reversed(self._run.turn.history.rows):
            if row.refs and any(result.name in names for result in row.message.tool_results):
                return [ref.key for ref in row.refs]
        return []

    def _describe(self, error: Exception) -> str:
        own_words = isinstance(error, ToolError | RefusedError) and str(error)
        text = own_words or f"{type(error).__name__}: {error}"
        # An address that the limit would cut must be replaced first.
        return self._run.turn.trace.redacted(text[: 4 * _MAX_ERROR])[:_MAX_ERROR]


async def run_calls(
    run: Run, calls: Sequence[ToolCallPart], approved: Collection[str] = ()
) -> AsyncGenerator[Event, None]:
    """Run the calls that can run now, and pause the turn if any call has to wait."""
    ready, asked = calls, [c for c in calls if c.id not in approved and await _must_ask(run, c)]
    named = (run.tools[call.name] for call in calls if call.name in run.tools)
    ordered = bool(asked) and any(tool.options.get("sequential") for tool in named)
    if asked:
        ready = calls[: calls.index(asked[0])] if ordered else [c for c in calls if c not in asked]
    round = ToolRound(run, approved)
    async with aclosing(round.events(ready)) as events:
        async for event in events:
            yield event
    if asked or round.deferred:
        await run.session.pause([] if ordered and round.deferred else asked, round.deferred)
    if round.misuse:
        raise round.misuse
    if run.turn.history.open_calls:
        await note_pause(run)


async def note_pause(run: Run) -> None:
    """End the run with the calls that are pending, if there are any."""
    if pending := await run.session.pending():
        run.result.pending = pending
        run.result.finish_reason = "approval" if run.turn.history.awaiting_approval else "deferred"


async def _must_ask(run: Run, call: ToolCallPart) -> bool:
    """Nobody is asked about a call that could not run: its error goes straight to the model."""
    tool = run.tools.get(call.name)
    if tool is None or not tool.options.get("needs_approval") or call.malformed is not None:
        return False
    try:
        arguments, _ = await tool.parse(call.arguments, run.validation_context())
    except ToolError:
        return False
    return await _needs_approval(run, tool, arguments)


async def _needs_approval(run: Run, tool: Tool, arguments: Mapping[str, Any]) -> bool:
    return bool(tool.options.get("needs_approval")) and await tool.needs_approval(
        arguments, run.context
    )
