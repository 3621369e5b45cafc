import pytest

from multimodal_kit import Agent, ContextPolicy, Media, Message, Store
from multimodal_kit.testing import ScriptedModel, call
from tests.context.engines import Ocr, Topics
from tests.local.models import embedder  # noqa: F401
from tests.pictures import last_result, numbered, opened

ALL = ["view_asset", "list_assets", "search_history"]
NOTES = [
    "The contracts were signed in Zürich.",
    "我们昨天签了租房合同。",
    "My puppy is called Rex.",
    "Invoice 7 is paid.",
]


@pytest.fixture
async def session():
    session = Store().session("chat", user="alice", library="team")
    for note in NOTES * 1 + ["Nothing to see."] * 40:
        await session.append(Message.user(note), Message.assistant("Noted."))
    return session


async def told(session, tool, agent=None, **arguments):
    model = ScriptedModel(call(tool, **arguments), "ok")
    await Agent(model, **agent or {}).run("Find it", session=session)
    return last_result(model.requests[1]).text


@pytest.mark.parametrize(
    ("query", "note"),
    [("signing contract", 0), ("ZURICH", 0), ("哪份合同？", 1), ("invoice (7", 3)],
)
async def test_keywords_find_messages_with_no_set_up(session, query, note):
    assert (
        (await told(session, "search_history", query=query)).splitlines()[1].endswith(NOTES[note])
    )


async def test_a_picture_is_found_by_the_text_in_it_a_few_readings_at_a_time(session):
    for number in range(25):
        await session.assets.add(numbered(number))
    ocr = Ocr(
        lambda image: "RENTAL AGREEMENT" if opened(image).getpixel((0, 0))[0] == 1 else "other"
    )
    assert "5 images" in await told(session, "search_history", {"ocr": ocr}, query="agreement")
    assert "user_upload_002: RENTAL AGREEMENT" in await told(
        session, "search_history", {"ocr": ocr}, query="agreement"
    )
    assert ocr.calls == 25


async def test_the_library_is_listed_and_searched(session):
    await session.store.library("team").add(
        Media(numbered(1), description="Our winter logo"), key="asset_logo"
    )
    assert "[image asset_logo" in await told(session, "list_assets")
    assert "asset_logo: Our winter logo" in await told(session, "search_history", query="logos")


async def test_an_embedder_adds_search_by_meaning_and_full_blocks_are_embedded_once(session):
    assert await told(session, "search_history", query="dog") == "Nothing matches."
    topics = Topics()
    for _ in range(2):
        assert (
            NOTES[2]
            in (
                await told(session, "search_history", {"embedder": topics}, query="dog")
            ).splitlines()[1]
        )
    assert topics.texts.count(NOTES[2]) == 1


@pytest.mark.model
async def test_the_real_embedder_finds_what_shares_no_word(session, embedder):  # noqa: F811
    found = await told(session, "search_history", {"embedder": embedder}, query="pet dog's name")
    assert NOTES[2] in found.splitlines()[1]


async def test_built_in_tools_come_when_they_can_help_and_then_stay():
    session, model = (
        Store().session("chat", user="alice"),
        ScriptedModel("word " * 100, repeat=True),
    )
    agent = Agent(model, context_policy=ContextPolicy(max_input_tokens=2000))
    for number in range(30):
        await agent.run("Go on", *[numbered(1)] * (number == 2), session=session)
    offers = [tuple(tool.name for tool in request.tools) for request in model.requests]
    assert list(dict.fromkeys(offers)) == [(), ("view_asset",), tuple(ALL)]
    assert offers == sorted(offers, key=len)
    await Agent(model, builtin_tools=()).run("Go on", session=session)
    assert not model.requests[-1].tools


async def test_what_was_cut_from_a_long_turn_is_found_in_that_turn():
    def read(page: int):
        return "zebra " * (page == 0) + "word " * 600

    steps = [*(call("read", page=n) for n in range(8)), call("search_history", query="zebra"), "ok"]
    model, policy = ScriptedModel(*steps), ContextPolicy(max_input_tokens=3000)
    await Agent(model, tools=[read], context_policy=policy).run("Read it all")
    assert "zebra word" in last_result(model.requests[-1]).text


async def test_meaning_finds_a_late_page_of_a_long_document_which_is_embedded_once(session):
    await session.assets.add((("word " * 599 + "end.\n") * 200 + "A puppy.").encode())
    topics = Topics()
    for _ in range(2):
        found = await told(
            session, "search_history", {"embedder": topics}, query="dog", key="user_upload_001"
        )
        assert found.splitlines()[1] == "user_upload_001 page 201: A puppy."
    assert topics.texts.count("A puppy.") == 1
