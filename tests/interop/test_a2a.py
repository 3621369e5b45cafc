import asyncio
import io
from contextlib import asynccontextmanager
from uuid import uuid4

import httpx
import pytest
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import Part, TaskState
from a2a.utils.errors import A2AError, InvalidParamsError, TaskNotFoundError
from PIL import Image
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount

from multimodal_kit import (
    Agent,
    ConfigurationError,
    Deferred,
    GenerateResponse,
    Message,
    ProviderError,
    Store,
    tool,
)
from multimodal_kit.interop import a2a_app, remote_agent
from multimodal_kit.interop.a2a_parts import joined
from multimodal_kit.limits import GatewayLimits, Limits
from multimodal_kit.testing import ScriptedModel, call
from tests.images.services import b64
from tests.interop.hosting import (
    ALICE,
    BOB,
    UPLOAD,
    authenticate,
    fail_storage,
    hosted,
    invert,
    use,
)
from tests.net.server import serving
from tests.pictures import picture, text_of

RED, CYAN = picture(), (0, 255, 255)
INVERTING = (call("invert", image=UPLOAD), "Here: ![](asset:gen_v1_invert)")


def colour(data):
    return Image.open(io.BytesIO(data)).getpixel((0, 0))


@asynccontextmanager
async def served(model, store=None, keep_tasks=600, tools=(invert,), limits=None, **settings):
    def make(url):
        app = a2a_app(
            Agent(model, tools=tools, **settings),
            store or Store(),
            authenticate=authenticate,
            url=f"{url}/a2a",
            name="Photo lab",
            description="Edits photographs.",
            keep_tasks=keep_tasks,
            limits=limits,
        )
        return Starlette(routes=[Mount("/a2a", app)])

    async with hosted(make) as url:
        yield f"{url}/a2a"


@asynccontextmanager
async def sdk_client(url, headers, **settings):
    async with httpx.AsyncClient(headers=headers) as http:
        yield await create_client(
            url, ClientConfig(httpx_client=http, **{"streaming": False, **settings})
        )


async def events(client, *parts, **fields):
    fields = {"message_id": str(uuid4()), "context_id": "chat", **fields}
    message = types.Message(role=types.Role.ROLE_USER, parts=parts, **fields)
    return [event async for event in client.send_message(types.SendMessageRequest(message=message))]


async def send(client, *parts, **fields):
    return (await events(client, *parts, **fields))[-1].task


async def test_the_sdks_client_sends_a_file_and_gets_one_back():
    model = ScriptedModel(*INVERTING, "The same.")
    async with served(model) as url, sdk_client(url, ALICE) as client:
        task = await send(client, Part(text="Invert"), Part(raw=RED, filename="red.png"))
        again = await send(client, Part(text="And this?"), Part(url="asset:gen_v1_invert"))
    text, file = task.artifacts[0].parts
    assert task.status.state == again.status.state == TaskState.TASK_STATE_COMPLETED
    assert (text.text, file.metadata["key"]) == (INVERTING[1], "gen_v1_invert")
    assert (colour(file.raw), file.media_type) == (CYAN, "image/png")
    assert "red.png" in text_of(model.requests[-1])


async def test_a_stream_ends_with_typed_output():
    class Count(BaseModel):
        apples: int

    model = ScriptedModel('{"apples": 3}')
    async with served(model, output_type=Count) as url, sdk_client(url, ALICE, streaming=True) as c:
        *_, answer, end = await events(c, Part(text="How many?"))
    assert answer.artifact_update.artifact.parts[0].data.struct_value["apples"] == 3
    assert end.status_update.status.state == TaskState.TASK_STATE_COMPLETED


async def test_a_client_of_version_0_3_is_served():
    part = {"kind": "file", "file": {"bytes": b64(RED), "mimeType": "image/png"}}
    message = {"kind": "message", "messageId": "1", "role": "user", "parts": [part]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    async with served(ScriptedModel(*INVERTING)) as url, httpx.AsyncClient() as http:
        assert (await http.post(f"{url}/", json=body)).status_code == 401
        task = (await http.post(f"{url}/", json=body, headers=ALICE)).json()["result"]
    assert [part["kind"] for part in task["artifacts"][0]["parts"]] == ["text", "file"]


async def test_a_message_that_is_sent_twice_runs_once():
    async with served(ScriptedModel("Once.")) as url, sdk_client(url, ALICE) as client:
        tasks = [await send(client, Part(text="Hi"), message_id="m") for _ in range(2)]
    assert [task.artifacts[0].parts[0].text for task in tasks] == ["Once.", "Once."]


async def test_a_second_user_reaches_nothing_of_the_first():
    model = ScriptedModel("Hello.", repeat=True)
    async with served(model) as url, sdk_client(url, ALICE) as alice, sdk_client(url, BOB) as bob:
        task = await send(alice, Part(text="My secret"), Part(raw=RED))
        assert not (await bob.list_tasks(types.ListTasksRequest())).tasks
        with pytest.raises(TaskNotFoundError):
            await bob.get_task(types.GetTaskRequest(id=task.id))
        by_key = await send(bob, Part(url=f"asset:{UPLOAD}"))
        await send(bob, Part(text="What was said?"))
    assert by_key.status.state == TaskState.TASK_STATE_FAILED
    assert "secret" not in text_of(model.requests[-1])


async def test_a_caller_names_no_path_or_private_address(tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(RED)
    model = ScriptedModel(RuntimeError("/srv/private"))
    with serving() as private:
        async with served(model) as url, sdk_client(url, ALICE) as client:
            for place in (str(secret), secret.as_uri(), private.url):
                task = await send(client, Part(url=place))
                assert task.status.state == TaskState.TASK_STATE_FAILED
            assert model.requests == private.seen == []
            task = await send(client, Part(text="Hi"))
    assert task.status.message.parts[0].text.startswith("The server failed.")


async def test_the_servers_own_faults_go_to_its_log_and_not_to_the_caller(monkeypatch, caplog):
    store, model = Store(), ScriptedModel("Hello.", ProviderError("No credit in /srv/private."))
    async with served(model, store) as url, sdk_client(url, ALICE) as client:
        task = await send(client, Part(raw=RED))
        failed = await send(client, Part(text="Again"))
        fail_storage(store, monkeypatch)
        with pytest.raises(A2AError) as failure:
            await client.get_task(types.GetTaskRequest(id=task.id))
    assert failed.status.state == TaskState.TASK_STATE_FAILED
    assert "/srv/private" not in f"{failed} {failure.value!r} {failure.value}"
    assert "No credit in /srv/private" in caplog.text


@pytest.mark.parametrize("erased", ["user", UPLOAD, "gen_v1_invert"])
async def test_a_task_goes_when_what_it_holds_is_erased(erased):
    store = Store()
    async with served(ScriptedModel(*INVERTING), store) as url, sdk_client(url, ALICE) as client:
        task = await send(client, Part(raw=RED))
        assert (await client.get_task(types.GetTaskRequest(id=task.id))).artifacts
        assets = store.session("a2a-chat", user="alice").assets
        await (store.delete_user("alice") if erased == "user" else assets.delete(erased))
        assert not (await client.list_tasks(types.ListTasksRequest())).tasks


async def test_an_ended_task_is_not_kept_for_ever():
    async with (
        served(ScriptedModel("Hi."), keep_tasks=0.01) as url,
        sdk_client(url, ALICE) as client,
    ):
        assert (await send(client, Part(text="Hi"))).artifacts
        async with asyncio.timeout(30):
            while (await client.list_tasks(types.ListTasksRequest())).tasks:
                await asyncio.sleep(0.01)


async def test_a_caller_cannot_approve_a_tool():
    ran = []
    pay = tool(lambda: ran.append(1), name="pay", needs_approval=True)
    model = ScriptedModel(call("pay"), "Not paid.")
    async with served(model, tools=[pay]) as url, sdk_client(url, ALICE) as client:
        task = await send(client, Part(text="Pay"))
        assert task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
        task = await send(client, Part(text="Approved"), task_id=task.id)
    assert (task.status.state, ran) == (TaskState.TASK_STATE_COMPLETED, [])


async def test_a_result_that_comes_later_is_no_failure():
    def render() -> str:
        raise Deferred("job-81")

    model = ScriptedModel(call("render"))
    async with served(model, tools=[render]) as url, sdk_client(url, ALICE) as client:
        task = await send(client, Part(text="Render"))
    assert task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    assert task.status.message.parts[0].text.startswith("render will give its result later.")


async def test_our_tool_and_server_map_keys_and_keep_sessions_apart():
    model = ScriptedModel(*INVERTING, "Yes.", "No.")
    async with served(model) as url:
        lab = await remote_agent(url, headers=ALICE)
        first = call("ask_photo_lab", message="Invert my cat", files=[UPLOAD])
        reply, (result,) = await use([lab], first, media=[RED])
        await use([lab], call("ask_photo_lab", message="Remember?"), session=reply.session)
        await use([lab], call("ask_photo_lab", message="Remember?"))
    assert lab.spec.description == "Edits photographs."
    assert (colour(await reply.assets[0].read()), reply.assets[0].parents) == (CYAN, (UPLOAD,))
    assert "gen_v1_invert" not in result.text
    assert ["my cat" in text_of(request) for request in model.requests[-2:]] == [True, False]


async def test_cancelling_our_turn_cancels_the_remote_one(monkeypatch):
    from multimodal_kit.interop import a2a_client

    started, known, stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()
    apply = a2a_client._apply
    monkeypatch.setattr(a2a_client, "_apply", lambda *both: (apply(*both), known.set()))

    async def think(request):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with served(ScriptedModel(think)) as url, asyncio.timeout(30):
        lab = await remote_agent(url, headers=ALICE, name="lab")
        turn = asyncio.create_task(use([lab], call("lab", message="Think")))
        await asyncio.gather(started.wait(), known.wait())
        turn.cancel()
        await asyncio.wait([turn])
        await stopped.wait()
    assert turn.cancelled()


class Framer(AgentExecutor):
    """Written with the SDK alone. It asks a question, and then sends the file back in chunks."""

    async def execute(self, context, event_queue):
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        text = context.get_user_input()
        if text.startswith(("http", "file")):
            parts = [Part(text="See this."), Part(url=text)]
            await event_queue.enqueue_event(task.new_agent_message(parts))
        elif context.current_task is None:
            self.file = context.message.parts[1].raw
            status = types.TaskStatus(state=TaskState.TASK_STATE_SUBMITTED)
            await event_queue.enqueue_event(
                types.Task(id=task.task_id, context_id=task.context_id, status=status)
            )
            await task.requires_input(task.new_agent_message([Part(text="Which wood?")]))
        else:
            halves = [Part(raw=half, filename="a.png") for half in (self.file[:50], self.file[50:])]
            for index, part in enumerate([Part(text="Framed in "), Part(text=text), *halves]):
                await task.add_artifact([part], "frame", append=index > 0)
            await task.complete()

    async def cancel(self, context, event_queue):
        raise NotImplementedError


def sdk_app(url, streaming=True, handler=DefaultRequestHandler):
    interface = types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
    card = types.AgentCard(
        name="Framer",
        description="Frames.",
        supported_interfaces=[interface],
        capabilities={"streaming": streaming},
    )
    handler = handler(Framer(), InMemoryTaskStore(), card)
    return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])


@pytest.mark.parametrize("streaming", [True, False])
async def test_the_sdks_server_gets_a_file_asks_back_and_returns_one(streaming):
    calls = [call("ask_framer", message="Frame", files=[UPLOAD]), call("ask_framer", message="oak")]
    async with hosted(lambda url: sdk_app(url, streaming)) as url:
        reply, (question, answer) = await use([await remote_agent(url)], *calls, media=[RED])
    assert question.text.startswith("Which wood?")
    assert answer.text == "Framed in oak"
    assert [await asset.read() for asset in reply.assets] == [RED]


@pytest.mark.parametrize("streaming", [True, False])
async def test_an_answer_past_the_download_limit_is_refused(streaming):
    session = Store(limits=Limits(max_download_bytes=50)).session("chat", user="alice")
    async with hosted(lambda url: sdk_app(url, streaming)) as url:
        asking = call("ask_framer", message="Frame", files=[UPLOAD])
        _, (result,) = await use([await remote_agent(url)], asking, media=[RED], session=session)
    assert result.is_error
    assert "max_download_bytes" in result.text


async def test_a_remote_agent_cannot_make_us_fetch_a_path_or_a_private_address(tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(RED)
    with serving() as private:
        calls = [call("ask_framer", message=place) for place in (private.url, secret.as_uri())]
        async with hosted(sdk_app) as url:
            reply, results = await use([await remote_agent(url)], *calls)
        async with hosted(lambda _: sdk_app(private.url)) as url:
            with pytest.raises(ConfigurationError, match="endpoint"):
                await remote_agent(url, headers=ALICE)
    assert reply.assets == private.seen == []
    assert all("was not followed" in result.text for result in results)


def test_two_files_of_one_name_are_not_taken_for_chunks():
    files = [RED, picture("blue"), b"a,b", b"c,d"]
    parts = [Part(raw=data, filename="out" if data[0] > 127 else "out.csv") for data in files]
    assert [part.raw for part in joined(parts)] == files


async def test_an_answer_that_ends_for_an_unknown_reason_is_a_failed_task():
    cut = GenerateResponse(Message.assistant("The total is"), finish_reason="unknown")
    async with served(ScriptedModel(cut)) as url, sdk_client(url, ALICE) as client:
        task = await send(client, Part(text="Total?"))
    assert task.status.state == TaskState.TASK_STATE_FAILED
    assert "unknown reason" in task.status.message.parts[0].text


@pytest.mark.parametrize("streaming", [True, False])
async def test_the_remote_server_chooses_the_context_and_any_process_carries_it_on(
    tmp_path, streaming
):
    given, assigned = [], set()

    class Strict(DefaultRequestHandler):
        """Refuses a context that it did not assign, as the specification allows."""

        def check(self, message):
            given.append(message.context_id)
            if message.context_id and message.context_id not in assigned:
                raise InvalidParamsError("No such context.")
            message.context_id = message.context_id or str(uuid4())
            assigned.add(message.context_id)

        async def on_message_send(self, params, context):
            self.check(params.message)
            return await super().on_message_send(params, context)

        def on_message_send_stream(self, params, context):
            self.check(params.message)
            return super().on_message_send_stream(params, context)

    async def ask(message, **arguments):
        async with Store(tmp_path) as store:
            session, asking = (
                store.session("chat", user="alice"),
                call("ask_framer", message=message, **arguments),
            )
            _, (result,) = await use(
                [await remote_agent(url)], asking, media=[RED], session=session
            )
        return result

    async with hosted(lambda url: sdk_app(url, streaming, Strict)) as url:
        assert (await ask("Frame", files=[UPLOAD])).text.startswith("Which wood?")
        assert (await ask("oak")).text == "Framed in oak"
        context = assigned.pop()  # it expires
        assert "new conversation" in (await ask("Again", files=[UPLOAD])).text
        assert not (await ask("file:a")).is_error  # answered by a message, with no task
        assert not (await ask("file:b")).is_error
    assert given == ["", context, context, "", *assigned]


@pytest.mark.parametrize("setting", ["requests_per_minute", "turns_per_minute", "max_concurrent"])
async def test_a_users_messages_are_limited_even_if_they_do_not_wait_for_their_answers(setting):
    async def slow(request):
        await go.wait()
        return "ok"

    async def post(number):
        message = {"messageId": str(number), "role": "ROLE_USER", "parts": [{"text": "Hi"}]}
        params = {"message": message, "configuration": {"returnImmediately": True}}
        call = {"jsonrpc": "2.0", "id": number, "method": "SendMessage", "params": params}
        return await http.post(f"{url}/", json=call, headers={**ALICE, "a2a-version": "1.0"})

    go, model = asyncio.Event(), ScriptedModel(slow, repeat=True)
    async with (
        served(model, limits=GatewayLimits(**{setting: 2})) as url,
        httpx.AsyncClient() as http,
    ):
        statuses = [(await post(number)).status_code for number in range(4)]
        await asyncio.sleep(0.2)
        assert len(model.requests) == 2
        assert setting == "max_concurrent" or statuses == [200, 200, 429, 429]
        go.set()
