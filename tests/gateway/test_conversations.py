"""Going back, branching, titles, the library, the choice of agent, following a turn, late results."""

import json

import pytest

from multimodal_kit import Agent, RunContext, Store
from multimodal_kit.errors import Deferred, ProviderError
from multimodal_kit.events import parse_event
from multimodal_kit.testing import ScriptedModel, call
from tests.gateway.hosting import (
    LOGO,
    MEDIA,
    UPLOAD,
    Client,
    events_of,
    form,
    gateway,
    inline,
    key,
    refusal,
    serving,
    text,
    until,
)
from tests.gateway.test_turns import Paused, first_word

HERE = "/conversations/c"


async def words(client, conversation="c"):
    messages = (await client.history(conversation))["messages"]
    return [part["text"] for message in messages for part in message["parts"] if "text" in part]


async def ids(client):
    return [message["id"] for message in (await client.history())["messages"]]


def retry(client):
    return client.post("/retry", json={"conversation_id": "c"})


async def test_a_failed_turn_is_told_later_and_tried_again_without_doubling():
    async with serving(gateway(Agent(ScriptedModel(ProviderError("secret"), "A logo.")))) as client:
        failed = await client.send_parts("What?", inline(LOGO), idempotency_key="k")
        history = await client.history(sent=["k", "lost"])
        request_id = failed.headers["x-request-id"]
        assert history["failure"] == {"code": "provider", "request_id": request_id}
        assert history["received"] == ["k"]
        assert events_of(await retry(client))[-1].text == "A logo."
        history = await client.history()
        assert (history["failure"], list(history["assets"])) == (None, [UPLOAD])
        assert [each["finish_reason"] for each in history["details"].values()] == [None, "stop"]
        assert refusal(await retry(client)) == (409, "history")


async def test_rewind_regenerates_and_erases_and_a_fork_stands_alone():
    async with serving(gateway(Agent(ScriptedModel("One", "Two", "Other")))) as client:
        await client.say("First")
        await client.say("Second", inline(LOGO))
        _, _, second, answer = await ids(client)
        await client.post(f"{HERE}/rewind", json={"message_id": answer})
        await retry(client)
        assert await words(client) == ["First", "One", "Second", "Other"]
        forked = await client.post(f"{HERE}/fork", json={"id": "d", "before": second})
        assert (forked.status_code, forked.json()["forked_from"]) == (201, "c")
        erased = await client.post(f"{HERE}/rewind", json={"message_id": second, "erase": True})
        assert erased.json()["assets"] == 1
        for path, body, status in [
            (f"{HERE}/rewind", {"message_id": second}, 409),
            (f"{HERE}/fork", {"id": "d"}, 409),
            (f"{HERE}/fork", {"id": "a/b"}, 400),
            ("/conversations/none/fork", {"id": "e"}, 404),
        ]:
            assert refusal(await client.post(path, json=body))[0] == status, body
        await client.delete(HERE)
        assert await words(client, "d") == ["First", "One"]


async def test_a_title_is_listed_and_changed_and_metadata_stays_private():
    store = Store()
    async with serving(gateway(store=store)) as client:
        await client.say("Plan a trip")
        await store.session("c", user="alice").update(metadata={"note": "private"})
        assert (await client.history())["conversation"]["title"] == "Plan a trip"
        assert (await client.patch(HERE, json={"title": "Lakes"})).json()["title"] == "Lakes"
        assert refusal(await client.patch(HERE, json={"title": "x" * 201}))[0] == 400
        listed = await client.get("/conversations")
        assert listed.json()["conversations"][0]["title"] == "Lakes"
        assert "private" not in listed.text


async def test_a_shared_library_is_read_by_all_and_changed_only_by_those_who_may():
    app = gateway(library=lambda user: "team", may_edit_library=lambda user: user == "alice")
    photo, named = (MEDIA / "landscape.jpg").read_bytes(), {"alias": "asset_logo"}
    async with serving(app) as alice, Client(alice.base_url, "bob") as bob:
        await alice.post("/library", content=photo, params=named)
        new = (await alice.post("/library", content=LOGO, params=named)).json()["asset"]["key"]
        listed = (await bob.get("/library")).json()
        assert listed["aliases"] == {"asset_logo": new}
        assert [(await bob.media(link)).content for link in listed["assets"]] == [photo, LOGO]
        await bob.say("Look", key("asset_logo"))
        assert list((await bob.history())["assets"]) == [new]
        assert refusal(await bob.post("/library", content=LOGO)) == (403, "refused")
        assert refusal(await bob.delete(f"/library/{new}")) == (403, "refused")
        assert (await alice.delete(f"/library/{new}")).json()["assets"] == 1
    async with serving(gateway(library=lambda user: user)) as client:
        assert refusal(await client.post("/library", content=LOGO)) == (403, "refused")
    async with serving(gateway()) as client:
        assert refusal(await client.get("/library")) == (404, "not_found")


async def test_an_agent_is_chosen_for_each_request():
    async def choose(request, session):
        if "model" in request.query_params:
            return Agent(ScriptedModel(f"{request.query_params['model']} for {session.user}"))
        return None

    async with serving(gateway(choose_agent=choose)) as client:
        chosen = await client.post("/stream?model=large", json=form("Hi"))
        assert events_of(chosen)[-1].text == "large for alice"
        assert (await client.say("Hi"))[-1].text == "Hello there."


@pytest.mark.parametrize("finishes", [True, False])
async def test_a_second_client_follows_a_turn_from_its_start(finishes):
    model = Paused()
    async with serving(gateway(Agent(model))) as client, Client(client.base_url, "bob") as bob:
        async with client.stream("POST", "/stream", json=form("Hi")) as first:
            _kept_open = await first_word(first)
            assert (await bob.get(f"{HERE}/events")).status_code == 204
            async with client.stream("GET", f"{HERE}/events") as second:
                rest = await first_word(second)
                model.go.set() if finishes else await first.aclose()
                last = [parse_event(line) async for line in rest][-1]
        assert last.text == "First second" if finishes else last.code == "cancelled"
        assert (await client.get(f"{HERE}/events")).status_code == 204
    assert len(model.requests) == 1


def rendering(model, store=None):
    """A gateway whose tool defers, and the paths that its jobs were given."""

    def render(run: RunContext) -> str:
        """Render it."""
        paths.append(app.result_path(run))
        raise Deferred()

    app, paths = gateway(Agent(model, tools=[render]), store), []
    return app, paths


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"json": {"parts": [text("Done")]}}, '"text": "Done"'),
        ({"json": {"parts": [text("Done"), inline(LOGO)]}}, '"key": "gen_v1_render"'),
        ({"content": LOGO}, '"key": "gen_v1_render"'),
        ({"json": {"error": "No memory"}}, '"text": "No memory"}], "is_error": true'),
    ],
)
async def test_a_late_result_reaches_another_worker_once_and_only_by_its_token(body, expected):
    store, model = Store(), ScriptedModel(call("render"), "Here it is.")
    (first, paths), (second, _) = rendering(model, store), rendering(model, store)
    async with serving(first) as alice, serving(second) as job:
        del job.headers["authorization"]
        paused = await alice.send_parts("Render it")
        history = await alice.history()
        (path,), (call_id,) = paths, history["deferred"]
        assert path.rpartition("/")[2] not in paused.text + json.dumps(history)
        forged = {"conversation_id": "c", "decisions": {call_id: "Done"}}
        assert refusal(await alice.post("/resume", json=forged)) == (409, "history")
        link = (await alice.upload(LOGO)).json()["url"].replace("media", "results")
        for wrong in (path + "A", link):
            assert refusal(await alice.post(wrong, **body)) == (403, "refused")
        assert refusal(await job.post(path, json={})) == (400, "bad_request")
        accepted = await job.post(path, **body)
        assert (accepted.status_code, accepted.text) == (202, "")
        await until(lambda: not second.running)
        assert expected in json.dumps((await alice.history())["messages"][2])
        assert await words(alice) == ["Render it", "Here it is."]
        assert refusal(await job.post(path, **body)) == (409, "history")


async def test_an_old_token_does_not_answer_a_later_call_with_the_same_id():
    app, paths = rendering(ScriptedModel(call("render"), repeat=True))
    async with serving(app) as client:
        await client.say("Render it")
        await client.post(f"{HERE}/rewind", json={"message_id": (await ids(client))[1]})
        await retry(client)
        assert refusal(await client.post(paths[0], content=LOGO)) == (409, "history")
        assert len((await client.history())["deferred"]) == 1
