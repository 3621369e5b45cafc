"""Ending a turn on a response."""

from multimodal_kit.agent.run import Run
from multimodal_kit.errors import OutputError, ToolError
from multimodal_kit.messages import FinishReason, GenerateResponse, Message

_CUT_OFF = "not run: the answer was cut off before this call was complete"


async def conclude(run: Run, response: GenerateResponse) -> None:
    """Set the run's result, unless the model must try its output again."""
    run.text, reason = response.message.text, response.finish_reason
    if unrun := response.message.tool_calls:
        await run.session.append(*(Message.tool(call, _CUT_OFF, is_error=True) for call in unrun))
    try:
        if run.agent.output:
            run.output = await run.agent.output.load(run.text, run.scene())
        run.finish_reason = "stop" if reason == "tool_calls" else reason
    except ToolError as problem:
        await _ask_again(run, reason, problem)


async def _ask_again(run: Run, reason: FinishReason, problem: ToolError) -> None:
    if reason == "refusal":
        raise OutputError(f"The model refused to give the output: {run.text[:300]}")
    if reason == "length":
        raise OutputError("The output was cut off. Raise ModelSettings.max_output_tokens.")
    if run.bad_outputs == run.agent.output_retries:
        raise OutputError(
            f"The model gave no valid output in {run.bad_outputs + 1} tries (output_retries). {problem}"
        )
    run.bad_outputs += 1
    await run.session.append(Message.user(f"{problem} Answer again, with JSON alone."))
