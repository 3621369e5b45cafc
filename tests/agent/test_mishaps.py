"""What a turn does when something that it relies on gives way."""

from decimal import Decimal

import pytest

from multimodal_kit import (
    Agent,
    AssetNotFoundError,
    Capabilities,
    ContextPolicy,
    GenerateResponse,
    ImageAsset,
    LimitError,
    Media,
    Message,
    ProviderConnectionError,
    ProviderError,
    Store,
    TextDelta,
    ToolFinished,
    Usage,
    media,
)
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import picture

UPLOAD = "user_upload_001"


@pytest.fixture
def session():
    return Store().session("chat", user="alice")


async def test_no_model_answers_about_an_upload_that_went_before_it_looked(session):
    async def instructions(run):
        await run.assets.delete(UPLOAD)

    model = ScriptedModel("Hello.")
    with pytest.raises(AssetNotFoundError, match="before the model saw it"):
        await Agent(model, instructions=instructions).run("What?", picture(), session=session)
    assert (await Agent(model).run("Never mind", session=session)).text == "Hello."


async def test_an_upload_that_goes_during_its_turn_is_a_degradation(session):
    async def shred():
        await session.assets.delete(UPLOAD)

    agent = Agent(ScriptedModel(call("shred"), "Gone."), tools=[shred])
    reply = await agent.run("Shred it", picture(), session=session)
    assert [(step.kind, step.key) for step in reply.degradations] == [("omitted", UPLOAD)]


async def test_an_asset_that_is_given_a_life_or_a_description_is_copied(session):
    kept = await session.assets.add(picture())
    brief = await session.assets.add(Media(kept, expires_in=60, description="A draft"))
    assert (brief.description, brief.digest) == ("A draft", kept.digest)
    assert brief.info.expires_at
    assert await session.assets.add(Media(kept, max_side=100)) == kept != brief


async def test_a_signed_url_reaches_neither_events_nor_history():
    async def send(image: ImageAsset):
        return f"sent {await image.signed_url()}"

    async def fail(image: ImageAsset):
        raise OSError(f"no {await image.signed_url()}")

    store = Store(url_signer=lambda asset, seconds: "https://files.example/a?signature=secret")
    model = ScriptedModel([call("send", image=UPLOAD), call("fail", image=UPLOAD)], "Done.")
    async with Agent(model, tools=[send, fail], store=store).stream("Go", picture()) as events:
        told = [event.result.text async for event in events if isinstance(event, ToolFinished)]
    assert told == [f"sent asset:{UPLOAD}", f"OSError: no asset:{UPLOAD}"]
    assert [message.text for message in model.requests[1].messages[-2:]] == told


async def test_summaries_stop_at_the_ceiling(session):
    used = Usage(input_tokens=900, output_tokens=1, cost=Decimal(1))
    summarizer = ScriptedModel(
        GenerateResponse(Message.assistant("So far."), usage=used),
        repeat=True,
        capabilities=Capabilities(context_tokens=2000),
    )
    await session.append(*[say("word " * 400) for say in (Message.user, Message.assistant) * 30])
    policy = ContextPolicy(max_input_tokens=4000, summarizer=summarizer)
    with pytest.raises(LimitError, match="max_tokens"):
        await Agent(ScriptedModel(), context_policy=policy).run(
            "On", session=session, max_tokens=1500
        )
    assert len(summarizer.requests) == 2


async def test_a_model_that_hears_does_without_a_transcriber_that_is_down():
    class Down:
        id = "down"

        async def transcribe(self, audio, *, language=None):
            raise ProviderError("down", status=500)

    model = ScriptedModel("Heard.", capabilities=Capabilities(input_types=frozenset({"audio/wav"})))
    reply = await Agent(model, transcriber=Down()).run(media.wav(bytes(32_000), 16_000))
    assert list(model.requests[0].media) == [UPLOAD]
    assert "no transcript" in reply.degradations[0].reason


@pytest.mark.parametrize("cut", [5, 15, 61, 64])
async def test_an_answer_that_another_model_finishes_joins_up_wherever_it_was_cut(cut):
    whole = "The total is 12 dollars, and with the tip it comes to fifteen dollars in all."

    class Cut(ScriptedModel):
        async def stream(self, request):
            yield TextDelta(text=whole[:cut])
            raise ProviderConnectionError("cut")

    def go_on(request):
        return whole[whole.index(request.messages[-1].text.rpartition("\n")[2]) :].strip()

    async with Agent([Cut(id="test:cut"), ScriptedModel(go_on)]).stream("Total?") as events:
        assert "".join([e.text async for e in events if isinstance(e, TextDelta)]) == whole


async def test_a_provider_that_is_down_is_asked_once_to_delete_its_copies(session):
    class Host:
        account, calls = "acme", 0

        async def delete_file(self, file):
            self.calls += 1
            raise ProviderError("down", status=500)

    host, asset = Host(), await session.assets.add(picture())
    for name in "abc":
        await asset.uploads(name).put(host, ProviderFile(account="acme", id=name))
    assert (len((await session.delete()).pending), host.calls) == (3, 1)
