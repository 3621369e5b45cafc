"""The routes that start and stop turns."""

from starlette.responses import Response

from multimodal_kit.agent import TurnStream
from multimodal_kit.agent.run import RunOptions
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.sessions import Session
from multimodal_kit.web.failures import Refusal
from multimodal_kit.web.gateway.forms import ResumeForm, StreamForm, TurnForm, prompt_of
from multimodal_kit.web.gateway.relay import Relay
from multimodal_kit.web.gateway.speech import turn_events
from multimodal_kit.web.gateway.visit import Visit, json_response


async def stream(visit: Visit) -> Response:
    visit.take_slot()
    form = await visit.form(StreamForm)
    session = await visit.session(form.conversation_id)
    prompt = await prompt_of(form.parts, session, visit.gateway.limits)
    turn = visit.gateway.agent.stream(prompt, session=session, **await _options(visit, form))
    return _relayed(visit, form, session, turn)


async def resume(visit: Visit) -> Response:
    visit.take_slot()
    form = await visit.form(ResumeForm)
    session = await visit.session(form.conversation_id)
    turn = visit.gateway.agent.resume_stream(session, form.decisions, **await _options(visit, form))
    return _relayed(visit, form, session, turn)


async def abort(visit: Visit) -> Response:
    return json_response({"aborted": abort_turns(visit, (await visit.session()).id)})


def abort_turns(visit: Visit, conversation: str | None) -> int:
    """Stop this worker's turns and calls in one of the user's conversations, or of them all."""
    turns = [
        turn
        for turn, session in visit.gateway.running.items()
        if session.user == visit.user and conversation in (None, session.id)
    ]
    for turn in turns:
        turn.abort()
    return len(turns)


async def _options(visit: Visit, form: TurnForm) -> RunOptions:
    try:
        visit.gateway.agent.router.check_outputs(form.output_modalities)
    except ConfigurationError as error:  # here it is the client's mistake, not the server's
        raise Refusal("bad_request", str(error)) from None
    return RunOptions(
        deps=await visit.deps(),
        output_modalities=form.output_modalities,
        request_id=visit.request_id,
        idempotency_key=form.idempotency_key,
    )


def _relayed(visit: Visit, form: TurnForm, session: Session, turn: TurnStream) -> Response:
    visit.gateway.allowances.turns.take(visit.user)
    visit.track(turn, session)
    return Relay(turn_events(turn, spoken="audio" in form.output_modalities), visit)
