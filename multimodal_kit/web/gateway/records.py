"""The routes that read and erase what is kept of a user."""

from starlette.responses import Response

from multimodal_kit.assets import Erasure
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.web.admission import number
from multimodal_kit.web.failures import Refusal
from multimodal_kit.web.gateway.files import linked
from multimodal_kit.web.gateway.turns import abort_turns
from multimodal_kit.web.gateway.visit import Visit, json_response

_PAGE = 200  # messages
_PROVIDER_STATE = {"parts": {"__all__": {"echo"}}}


async def user(visit: Visit) -> Response:
    return json_response({"user": visit.user, "voice": visit.gateway.voice is not None})


async def conversations(visit: Visit) -> Response:
    after = visit.connection.query_params.get("after")
    try:
        page = await visit.gateway.store.maintenance.sessions(user=visit.user, after=after)
    except ConfigurationError:
        if after is None:
            raise
        raise Refusal("bad_request", "after takes the `next` of the page before.") from None
    fields = "id", "created_at", "updated_at", "turns", "busy"
    found = [{name: getattr(summary, name) for name in fields} for summary in page.items]
    return json_response({"conversations": found, "next": page.next})


async def history(visit: Visit) -> Response:
    """The latest messages, or those before an index. System messages are the application's own."""
    session = await visit.session()
    earlier = [message for message in await session.messages() if message.role != "system"]
    earlier = earlier[: number(visit.connection.query_params, "before")]
    messages = earlier[-_PAGE:]
    assets = await session.assets.find(part.key for message in messages for part in message.media)
    return json_response(
        {
            "messages": [
                m.model_dump(exclude=_PROVIDER_STATE, exclude_none=True) for m in messages
            ],
            "start": len(earlier) - len(messages),
            "assets": {key: linked(visit, asset) for key, asset in assets.items()},
            "pending": await session.pending(),
        }
    )


async def delete_asset(visit: Visit) -> Response:
    session = await visit.session()
    return _erased(await session.assets.delete(visit.connection.path_params["key"]))


async def delete_conversation(visit: Visit) -> Response:
    session = await visit.session()
    abort_turns(visit, session.id)
    return _erased(await session.delete())


async def delete_user(visit: Visit) -> Response:
    abort_turns(visit, None)
    return _erased(await visit.gateway.store.delete_user(visit.user))


def _erased(erasure: Erasure) -> Response:
    return json_response({"assets": erasure.assets, "pending_at_providers": len(erasure.pending)})
