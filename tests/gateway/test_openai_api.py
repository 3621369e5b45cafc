"""`/v1`, through the `openai` package."""

import asyncio
import re
from contextlib import asynccontextmanager

import docx
import openai
import pytest

from multimodal_kit import (
    Agent,
    ContentFilterError,
    ImageAsset,
    Media,
    Message,
    ProviderError,
    RefusedError,
    Store,
)
from multimodal_kit.agent import BeforeInput
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.messages import Capabilities
from multimodal_kit.testing import ScriptedModel, call
from tests.gateway.hosting import MEDIA, UPLOAD, gateway, serving
from tests.interop.hosting import invert
from tests.interop.posting import answer, data_url, result, said, user
from tests.media.fixtures import office, phone_photo, quadrants
from tests.pictures import last_result, numbered, picture, text_of

BOTH = pytest.mark.parametrize("stream", [False, True])


def tools(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


class Chat:
    def __init__(self, http, store, stream):
        self.http, self.store, self.stream = http, store, stream
        self.client = openai.AsyncOpenAI(
            base_url=f"{http.base_url}/v1", api_key="alice", max_retries=0
        )

    async def ask(self, *messages, **options):
        """The answer, as the client would post it again."""
        options = {"model": "any", "messages": messages, **options}
        if self.stream:
            usage = {"include_usage": True}
            async with self.client.chat.completions.stream(
                stream_options=usage, **options
            ) as events:
                self.last = await events.get_final_completion()
        else:
            self.last = await self.client.chat.completions.create(**options)
        return self.last.choices[0].message.model_dump(include={"role", "content", "tool_calls"})

    async def sessions(self):
        page = await self.store.maintenance.sessions(user="alice")
        return [self.store.session(summary.id, user="alice") for summary in page.items]


@asynccontextmanager
async def chatting(agent, stream=False, **options):
    store = Store()
    async with serving(gateway(agent, store, **options)) as http:
        chat = Chat(http, store, stream)
        async with chat.client:
            yield chat


@BOTH
async def test_upload_follow_up_edit_and_regenerate(stream):
    model = ScriptedModel("Red.", "Small.", "Title", "Plain.", "Very plain.", "Bye.")
    async with chatting(Agent(model, instructions="Own."), stream) as chat:
        first = [user("Colour?", picture())]
        first.append(await chat.ask(*first))
        assert chat.last.usage.prompt_tokens > 0
        system = {"role": "system", "content": "Theirs."}
        second = [*first, user("Size?"), await chat.ask(system, *first, user("Size?"))]
        assert model.requests[-1].messages[0].text.startswith("Own.\n\nTheirs.")
        (session,) = await chat.sessions()
        await chat.ask(*second, user("Give this chat a title."))
        assert (await chat.ask(*first, user("Pattern?")))["content"] == "Plain."
        assert (await chat.ask(*first, user("Pattern?")))["content"] == "Very plain."
        assert not re.search("Size|Plain", text_of(model.requests[-1]))
        await chat.ask(*second, user("Thanks"))
        assert "title" not in text_of(model.requests[-1])
        assert (await said(session))[:4] == ["Colour?", "Red.", "Size?", "Small."]
        assert all(list(request.media) == [UPLOAD] for request in model.requests)
        assert [model.id async for model in chat.client.models.list()] == ["scripted:model"]


async def test_heic_office_files_and_video_reach_a_model_that_takes_only_pictures():
    (document := docx.Document()).add_paragraph("The rent is 900.")
    files = {
        "photo.heic": phone_photo(quadrants(), format="HEIF"),
        "lease.docx": office(document),
        "tour.mp4": (MEDIA / "video.mp4").read_bytes(),
    }
    parts = [
        {"type": "file", "file": {"filename": name, "file_data": data_url(data, "")}}
        for name, data in files.items()
    ]
    capabilities = Capabilities(input_types=frozenset({"image/jpeg", "image/png"}))
    model = ScriptedModel("Seen.", capabilities=capabilities)
    async with chatting(Agent(model)) as chat:
        await chat.ask({"role": "user", "content": parts})
    assert "The rent is 900." in text_of(model.requests[0])
    assert "[frame at 0s]" in text_of(model.requests[0])
    assert UPLOAD in model.requests[0].media
    assert "user_upload_003" in [each["key"] for each in chat.last.degradations]


async def test_a_named_conversation_is_rewound_but_not_by_a_side_request():
    async with chatting(Agent(ScriptedModel("A", "B", "Title", "C"))) as chat:
        named = {"extra_headers": {"x-conversation-id": "c"}}
        first = [user("One"), await chat.ask(user("One"), **named)]
        await chat.ask(*first, user("Two"), **named)
        await chat.ask(user("A title, please"), **named)
        await chat.ask(*first, user("Other"), **named)
        assert await said(chat.store.session("c", user="alice")) == ["One", "A", "Other", "C"]


async def test_old_pictures_stay_home_and_a_named_one_comes_back():
    model = ScriptedModel("Seen.", repeat=True)
    async with chatting(Agent(model)) as chat:
        messages = []
        for number in range(14):
            messages.append(user(f"Number {number}", numbered(number, (1024, 768))))
            messages.append(await chat.ask(*messages))
        assert UPLOAD not in model.requests[-1].media
        await chat.ask(*messages[4:], user("And the first picture?"))
        assert UPLOAD in model.requests[-1].media
        assert len(await chat.sessions()) == 1


@BOTH
async def test_made_pictures_are_links_which_tell_equal_answers_apart(stream):
    edit = call("invert", image=UPLOAD)
    model = ScriptedModel(
        edit, "Here.", edit, "Here.", "As in ![it](asset:gen_v1_invert) [sic]", "Ok"
    )
    async with chatting(Agent(model, tools=[invert]), stream) as chat:
        asked = user("Invert it", picture())
        kept = await chat.ask(asked)
        (session,) = await chat.sessions()
        await chat.ask(asked)
        url = re.fullmatch(r"Here\.\n\n!\[gen_v1_invert\]\((.*)\)", kept["content"])[1]
        assert (await chat.http.get(url)).headers["content-type"] == "image/png"
        named = await chat.ask(asked, kept, user("Again?"))
        assert re.fullmatch(r"As in !\[it\]\(http://\S+\) \[sic\]", named["content"])
        await chat.ask(asked, kept, user("Again?"), named, user("Good"))
        assert (await said(session))[-2:] == ["Good", "Ok"]


@BOTH
async def test_the_clients_tools_pass_through_beside_the_servers(stream):
    calls = [call("weather", city="Oslo"), call("invert", image=UPLOAD)]
    model = ScriptedModel(calls, "Cold.", "Bye.")
    offered = tools("weather")
    async with chatting(Agent(model, tools=[invert]), stream) as chat:
        messages = [user("Weather?", picture())]
        messages.append(await chat.ask(*messages, tools=offered))
        (made,) = messages[-1]["tool_calls"]
        assert chat.last.choices[0].finish_reason == "tool_calls"
        assert made["function"]["arguments"] == '{"city":"Oslo"}'
        messages.append(result(made["id"], "-5"))
        messages.append(await chat.ask(*messages, tools=offered))
        assert last_result(model.requests[-1]).text == "-5"
        await chat.ask(*messages, user("Thanks"), tools=offered)
        assert len(await chat.sessions()) == 1
        with pytest.raises(openai.BadRequestError, match="tool of the server's"):
            await chat.ask(user("Hi"), answer(None, "x", tool="invert"), result("x", "Done"))


async def test_a_picture_from_the_clients_tool_descends_from_the_key_that_it_was_given():
    model = ScriptedModel(call("paint", image=UPLOAD), "Done.")
    offered = tools("paint")
    async with chatting(Agent(model)) as chat:
        asked = user("Paint it", picture())
        calling = await chat.ask(asked, tools=offered)
        painted = result(calling["tool_calls"][0]["id"], user("Here", picture("blue"))["content"])
        await chat.ask(asked, calling, painted, tools=offered)
        (session,) = await chat.sessions()
        assert (await session.assets.get("gen_v1_paint")).info.parents == (UPLOAD,)


async def test_edits_by_the_clients_tool_replace_each_other_though_they_come_as_user_messages():
    sources = [UPLOAD, "gen_v1_paint", "gen_v2_paint"]
    model = ScriptedModel(*[step for key in sources for step in (call("paint", image=key), "Ok")])
    async with chatting(Agent(model)) as chat:
        messages = []
        for number in range(3):
            messages.append(user("Paint it", *[picture()] * (number == 0)))
            messages.append(await chat.ask(*messages, tools=tools("paint")))
            done = result(messages[-1]["tool_calls"][0]["id"], "Done.")
            messages += [done, user("Here are the tool's images.", numbered(number))]
            messages.append(await chat.ask(*messages, tools=tools("paint")))
        assert list(model.requests[-1].media) == [UPLOAD, "gen_v3_paint"]
        assert len(await chat.sessions()) == 1


async def test_made_pictures_outlast_a_question_that_the_client_rewrites():
    """Open WebUI puts retrieved text before the last question, and takes it out again afterwards."""
    edits = [call("invert", image=key) for key in (UPLOAD, "gen_v1_invert")]
    model = ScriptedModel(edits[0], "Here.", edits[1], "Again.", "Good.", "Who?")

    async def invert(image: ImageAsset) -> Media:
        return Media(numbered(len(model.requests)))

    async with chatting(Agent(model, tools=[invert])) as chat:
        messages = []
        for text, *files in [("Invert", picture()), ("More",), ("Is it good?",)]:
            made = await chat.ask(*messages, user(f"<context>Notes</context> {text}", *files))
            messages += [user(text, *files), made]
        assert list(model.requests[-1].media) == [UPLOAD, "gen_v2_invert"]
        assert text_of(model.requests[-1]).count("Notes") == 1
        await chat.ask(*messages, user("Mine?"), extra_headers={"authorization": "Bearer bob"})
        assert list(model.requests[-1].media) == [UPLOAD]


async def test_a_chat_is_not_taken_for_the_middle_of_another():
    model = ScriptedModel("Noted.", "Welcome.", "Nothing.")
    async with chatting(Agent(model)) as chat:
        first = [user("My PIN is 1234"), await chat.ask(user("My PIN is 1234")), user("Thanks")]
        await chat.ask(user("Thanks"), await chat.ask(*first), user("What do you know?"))
    assert "PIN" not in text_of(model.requests[-1])


@BOTH
async def test_json_is_all_that_the_content_holds(stream):
    remark = Message.assistant("Let me see.", call("invert", image=UPLOAD))
    model = ScriptedModel(remark, '```json\n{"a": 1}\n```', '{"b": 2}')
    async with chatting(Agent(model, tools=[invert]), stream) as chat:
        asked, options = user("Go", picture()), {"response_format": {"type": "json_object"}}
        first = await chat.ask(asked, **options)
        assert first["content"] == '{"a": 1}'
        assert stream or list(chat.last.assets) == ["gen_v1_invert"]
        first["content"] = "<think>Hm.</think>\n" + first["content"]
        assert (await chat.ask(asked, first, user("More"), **options))["content"] == '{"b": 2}'
        assert len(await chat.sessions()) == 1


async def test_a_required_call_is_one_that_the_client_gets():
    model = ScriptedModel(call("invert", image=UPLOAD), [call("a", n=1), call("a", n=2)])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools("a")}}
    async with chatting(Agent(model, tools=[invert])) as chat:
        options = {"tools": tools("a", "b"), "tool_choice": allowed, "parallel_tool_calls": False}
        (made,) = (await chat.ask(user("Go", picture()), **options))["tool_calls"]
        assert made["function"]["arguments"] == '{"n":1}'
        last = model.requests[-1]
        assert ([tool.name for tool in last.tools], last.settings.tool_choice) == (
            ["a"],
            "required",
        )
        for choice in (tools("c")[0], "required"):
            with pytest.raises(openai.BadRequestError, match="not in tools"):
                await chat.ask(user("Go"), tool_choice=choice)


async def test_the_clients_own_retries_do_not_run_a_tool_again():
    model = ScriptedModel(call("invert", image=UPLOAD), ProviderError("Down."))
    async with chatting(Agent(model, tools=[invert])) as chat:
        chat.client = chat.client.with_options(max_retries=2)
        with pytest.raises(openai.InternalServerError):
            await chat.ask(user("Go", picture()))
    assert len(model.requests) == 2


async def test_a_refused_first_message_does_not_end_the_chat():
    model = ScriptedModel(ContentFilterError("No."), "Fine.")
    async with chatting(Agent(model)) as chat:
        with pytest.raises(openai.UnprocessableEntityError):
            await chat.ask(user("Bad"))
        await chat.ask(user("Bad"), user("Good"))
    assert text_of(model.requests[-1]) == "Good"


async def test_hooks_screen_earlier_messages_too():
    def guard(event):
        if isinstance(event, BeforeInput):
            if "bad" in event.text:
                raise RefusedError("No.")
            event.inputs = [event.text.replace("1234", "****")]

    model = ScriptedModel("Ok.", repeat=True)
    async with chatting(Agent(model, hooks=[guard])) as chat:
        messages = [user("bad"), user("PIN 1234"), answer("Noted."), user("Again 1234")]
        await chat.ask(*messages, await chat.ask(*messages), user("More"))
        (session,) = await chat.sessions()
        assert await said(session) == ["PIN ****", "Noted.", "Again ****", "Ok.", "More", "Ok."]


@BOTH
async def test_errors_have_openais_form(stream):
    model = ScriptedModel(ProviderError("At /srv/private."))
    async with chatting(Agent(model), stream, limits=GatewayLimits(max_history_bytes=2000)) as chat:
        for messages, status, code in [
            ([user("Hi")], 502, "provider"),
            ([user("x" * 3000)], 413, "too_large"),
            ([user("Hi"), answer("Hello")], 400, "bad_request"),
            ([{"role": "narrator"}], 400, "bad_request"),
            ([user("Look", picture()[:40])], 422, "media"),
        ]:
            with pytest.raises(openai.APIStatusError) as caught:
                await chat.ask(*messages)
            assert (caught.value.status_code, caught.value.code) == (status, code)
            assert "private" not in caught.value.message
        response = await chat.http.get("/v1/models", headers={"authorization": ""})
        assert response.json()["error"]["type"] == "authentication_error"


async def test_a_slow_stream_is_kept_alive():
    async def slowly(request):
        await asyncio.sleep(0.1)
        return "Late."

    limits = GatewayLimits(keep_alive=0.01)
    async with chatting(Agent(ScriptedModel(slowly)), True, limits=limits) as chat:
        assert (await chat.ask(user("Hi")))["content"] == "Late."


@pytest.mark.model
async def test_with_the_real_local_model():
    async with Agent("local") as agent, chatting(agent, True) as chat:
        ask = user("What colour is this picture?", picture("red", (256, 256)))
        options = {"temperature": 0, "max_tokens": 40}
        first = await chat.ask(ask, **options)
        assert "red" in first["content"].lower()
        for text in ("Is it bright?", "Is it dark?", "Is it dark?"):
            assert (await chat.ask(ask, first, user(text), **options))["content"]
        sessions = await chat.sessions()
        assert [len(await session.messages()) for session in sessions] == [4, 4, 4]
