"""Recall: what a message names or matches is in its first request, and nothing else is added."""

from decimal import Decimal
from itertools import count, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from multimodal_kit import (
    Agent,
    Box,
    Capabilities,
    ContextPolicy,
    ImageAsset,
    Media,
    MediaRejectedError,
    Message,
    ProviderError,
    Store,
    Usage,
    media,
    tool,
)
from multimodal_kit.messages import DocumentPart, Finding, ImagePart, Reading, View
from multimodal_kit.testing import ScriptedModel, call, check_request
from tests.context.engines import Ocr, Topics
from tests.media import fixtures as make
from tests.pictures import numbered, opened, text_of

SIZE = (300, 250)  # 100 tokens
FIRST = "user_upload_001"
made = count(1000)


class Chat:
    """A session whose window holds three pictures, with a model that never asks to look."""

    def __init__(self, store=None, capabilities=None, policy=None, **options):
        self.session = (store or Store()).session("chat", user="alice", library="team")
        self.options, self.capabilities = options, capabilities
        self.policy = ContextPolicy(**{"max_media_tokens": 300, **(policy or {})})

    async def say(self, *prompt, script=("Noted.",)):
        self.model = ScriptedModel(*script, capabilities=self.capabilities)
        agent = Agent(self.model, context_policy=self.policy, **self.options)
        self.reply = await agent.run(list(prompt), session=self.session)
        return self.model.requests[0]

    async def show(self, text="", **options):
        await self.say(text, Media(numbered(next(made), SIZE), **options))

    async def move_on(self, pictures=6):
        for _ in range(pictures):
            await self.show("Ok")

    async def recalled(self, text):
        return [item.key for item in (await self.say(text)).recalled]

    @property
    def reasons(self):
        return " ".join(step.reason for step in self.reply.degradations)


def sent(request):
    """All that a provider would cache, part by part."""
    parts = (part for message in request.messages for part in message.parts)
    return [request.media[p.key].data if p.type == "image" else p for p in parts]


def edit(image: ImageAsset, instruction: str = "") -> Media:
    return Media(numbered(next(made), SIZE))


async def edited(chat, source, words="Change it"):
    await chat.say(words, script=[call("edit", image=source, instruction=words), "Done."])
    return chat.reply.assets[0].key


@pytest.mark.parametrize(
    ("said", "asked", "small_talk"),
    [
        ("We went camping by the lake. Thanks!", "Where had we camped?", "Thanks, why?"),
        ("Das sind unsere alten Fahrräder, danke", "Wo steht das Fahrrad?", "Danke, sehr gut"),
        ("Voici les chevaux de ma sœur, merci", "De quelle couleur est le cheval ?", "Merci !"),
        ("Estas son mis canciones, gracias", "¿Cómo se llama la canción?", "Gracias, ¿por qué?"),
        ("Это наша красная машина, спасибо", "Какой номер у машины?", "Спасибо большое"),
        ("这是我家的猫，谢谢", "那只猫是什么颜色的？", "好的，谢谢"),
        (
            "京都のお寺で撮りました。ありがとう",
            "京都の写真には何がありますか？",
            "ありがとうございます",
        ),
        ("우리 강아지가 해변에 있어요", "강아지는 무슨 색이었어?", "고마워요 좋은 생각이 있어요"),
        ("Lunch today", "What was for lunch?", "How are you today?"),
        ("우리 강아지가 공원에 있어요 감사합니다", "강아지는 무슨 색이에요?", "감사합니다"),
        ("นี่คือจักรยานของฉัน ขอบคุณ", "จักรยานสีอะไร", "ขอบคุณครับ"),
        ("यह मेरी नई साइकिल है धन्यवाद", "साइकिल किस रंग की है?", "धन्यवाद"),
        ("هذه السيارة الجديدة شكرا", "ما لون السيارة؟", "شكرا"),
    ],
)
async def test_a_picture_comes_back_for_its_words_and_never_for_small_talk(said, asked, small_talk):
    chat = Chat()
    await chat.show(said)
    await chat.move_on()
    assert await chat.recalled(small_talk) == []
    request = await chat.say(asked)
    assert [item.key for item in request.recalled] == [FIRST]
    assert request.messages[-1].parts[-1].key == FIRST
    assert "; shown again]" in request.messages[-1].text


@pytest.mark.parametrize(
    ("words", "number"),
    [
        ("Look at user_upload_002.", 2),
        ("What is in Holiday Pic.PNG?", 1),
        ("Open img_0042 again", 2),
        ("Describe the first picture", 1),
        ("And in photo #3?", 3),
        ("Zeig das zweite Bild", 2),
        ("第三张照片里有什么？", 3),
        ("2枚目の写真は？", 2),
        ("첫 번째 사진", 1),
        ("الصورة الأولى", 1),
        ("İkinci fotoğraf", 2),
        ("USER_UPLOAD_002?", 2),
    ],
)
async def test_what_is_named_comes_back(words, number):
    chat = Chat()
    await chat.show(filename="Holiday pic.png")
    await chat.show(filename="IMG_0042.png")
    await chat.move_on(8)
    (item,) = (await chat.say(words)).recalled
    assert (item.key, item.reason) == (f"user_upload_{number:03}", "the message names it")


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("Compare pictures 1 and 3", [1, 3]),
        ("Photos 2-4, please", [2, 3, 4]),
        ("The first two pictures", [1, 2]),
        ("I printed the photos 2 days ago", []),
    ],
)
async def test_several_pictures_are_named_at_once(words, numbers):
    chat = Chat()
    await chat.move_on(10)
    assert await chat.recalled(words) == [f"user_upload_{n:03}" for n in numbers]


async def test_the_caller_is_told_of_what_is_named_and_cannot_come():
    chat = Chat()
    await chat.move_on(14)
    assert len(await chat.recalled("Pictures 1 to 9")) == 8
    assert "did not get user_upload_009" in chat.reasons


async def test_pictures_that_were_sent_together_come_back_together():
    chat = Chat()
    await chat.say("The flat on Elm Street", *(numbered(n, SIZE) for n in range(6)))
    await chat.move_on()
    keys = await chat.recalled("Was there mould at Elm Street?")
    assert keys == [f"user_upload_00{n}" for n in range(1, 7)]


async def test_the_weakest_picture_is_sent_first_and_what_is_named_last():
    chat = Chat()
    for words in ("A blue lake", "The red barn", "A red car", "Ok"):
        await chat.show(words)
    await chat.move_on()
    await chat.say("The lake?")
    keys = await chat.recalled("The red barn?")
    assert (keys[0], keys[-1]) == (FIRST, "user_upload_002")
    assert [key[-1] for key in await chat.recalled("Picture 4, in detail")] == ["2", "4"]


async def test_the_assistants_habits_of_speech_match_nothing():
    chat = Chat()
    for thing in ("dog", "boat", "cake", "barn", "lake", "car", "tree", "hat"):
        answer = f"A fine {thing}. I can help you write a caption for it."
        await chat.say("Look", numbered(next(made), SIZE), script=[answer])
    assert await chat.recalled("Can you help me write an email?") == []
    assert await chat.recalled("Help me write about the dog") == [FIRST]


async def test_a_question_is_heard_after_a_long_preamble():
    chat = Chat()
    await chat.say("My car", numbered(1, SIZE), script=["The rear bumper is dented."])
    await chat.move_on()
    preamble = "I am writing to my insurers, who are picky and rejected a claim two years ago."
    assert await chat.recalled(f"{preamble} What did you think?") == []
    assert await chat.recalled(f"{preamble} Could you describe the damage to the bumper?") == [
        FIRST
    ]


@pytest.mark.parametrize("budget", range(500, 1500, 150))
async def test_under_a_small_budget_the_best_match_comes_and_never_overflows(budget):
    chat = Chat(policy={"max_input_tokens": budget, "max_media_tokens": None})
    await chat.say("The red barn", numbered(1, (1200, 900)))
    await chat.say("Ok", numbered(2, (1200, 900)))
    assert FIRST in (await chat.say("How old is the barn?")).media
    await chat.say("How long is parental leave?", handbook())
    for words in ("And parental leave again?", "The deposit?", "Page 7", "Summarise it"):
        assert (await chat.say(words)).estimated_tokens <= budget


async def test_what_is_needed_again_does_not_give_way_as_if_it_were_stale():
    chat = Chat()
    await chat.show("The red barn")
    await chat.show("The blue lake")
    await chat.move_on()
    assert await chat.recalled("The barn and the lake?") == [FIRST, "user_upload_002"]
    chat.capabilities = Capabilities(max_images=1)
    assert list((await chat.say("The barn?")).media) == [FIRST]


async def test_a_library_key_is_named_in_a_first_message():
    chat = Chat()
    await chat.session.store.library("team").add(numbered(1), key="asset_logo")
    assert list((await chat.say("What colour is asset_logo?")).media) == ["asset_logo"]


async def test_the_prefix_stands_through_recall_and_small_talk_in_any_process(tmp_path):
    chat = Chat(Store(tmp_path))
    await chat.show("The red barn")
    await chat.move_on()
    requests = [await chat.say("Fine"), await chat.say("How old is the barn?")]
    chat = Chat(Store(tmp_path))
    requests += [await chat.say("Thanks"), await chat.say("Why?"), await chat.say("Paint the barn")]
    for before, after in pairwise(requests):
        assert sent(after)[: len(sent(before))] == sent(before)
    assert [FIRST in request.media for request in requests] == [False, True, True, True, True]


async def test_the_choice_holds_for_the_turn_and_the_trace_says_why():
    chat = Chat(tools=[edit])
    await chat.show("The red barn")
    await chat.move_on()
    await chat.say("Brighten the barn", script=[call("edit", image=FIRST), "Done."])
    first, second = chat.model.requests
    assert sent(second)[: len(sent(first))] == sent(first)
    trace = await chat.session.store.traces.get(chat.reply.trace_id)
    span = next(span for span in trace.spans if span.kind == "model")
    assert span.attributes["recalled"] == [
        {"key": FIRST, "where": "", "reason": "it matches the message (barn)"}
    ]


async def test_at_most_four_matches_come_and_nothing_is_evicted_for_them():
    chat = Chat()
    for _ in range(6):
        await chat.show("A giraffe")
    for number in range(40):
        await chat.say(f"Filler {number}")
    await chat.move_on()
    before = await chat.say("Ok")
    window = set(before.media) - {item.key for item in before.recalled}
    request = await chat.say("Which giraffe?")
    assert (len(request.recalled), window <= set(request.media)) == (4, True)
    assert "no room for user_upload_00" in chat.reasons


@pytest.mark.parametrize("way", ["label_only", "current_turn", "off", "deleted", "this_turn_only"])
async def test_what_must_not_come_back_does_not_and_is_not_read(way):
    ocr = Ocr(lambda image: "barn")
    policy = {"current_turn": {"media": "current_turn"}, "off": {"recall": False}}.get(way)
    chat = Chat(policy=policy, ocr=ocr)
    await chat.show("The red barn", **{way: True} if way.endswith("only") else {})
    if way == "deleted":
        await chat.session.assets.delete(FIRST)
    for _ in range(6):
        await chat.show(label_only=True)
    request = await chat.say(f"Is the barn in {FIRST}, the first picture?")
    assert (request.recalled, ocr.calls) == ([], 0)
    assert (FIRST in request.media) == (way == "off")  # which is still in the window


async def test_a_recalled_picture_that_is_refused_takes_the_blame_alone():
    chat = Chat()
    await chat.show("The red barn")
    await chat.move_on()
    await chat.say("The barn?", script=[MediaRejectedError("no", status=400), "Ok."])
    first, second = chat.model.requests
    assert set(first.media) - set(second.media) == {FIRST}
    assert await chat.recalled(f"And {FIRST}?") == []


def receipts(names):
    return Ocr(lambda image: f"{names[opened(image).getpixel((0, 0))[0]]}\nTOTAL 9.00")


async def test_ocr_finds_a_scan_of_which_nothing_was_said_and_erasure_forgets_it():
    names = ["CORNERBAKERYLTD", *(f"SHOP {n}" for n in range(8))]
    chat = Chat(ocr=(ocr := receipts(names)))
    for number in range(9):
        await chat.say("Another one", numbered(number, SIZE))
    request = await chat.say("What was the total at the Corner Bakery?")
    assert [item.key for item in request.recalled] == [FIRST]
    assert 'begins "CORNERBAKERYLTD TOTAL 9.00"; not shown' in text_of(request)
    assert ocr.calls == 9 - len(request.media) + 1  # once each, and only once out of view
    await chat.session.assets.delete(FIRST)
    request = await chat.say("And at the bakery?")
    assert "BAKERYLTD" not in text_of(request)
    hits = (await chat.session.search("cornerbakeryltd", ocr=ocr)).hits
    assert not any("TOTAL" in hit.text for hit in hits)


async def test_reading_is_bounded_and_what_is_left_is_told():
    chat = Chat(policy={"max_recall_readings": 2})
    await chat.move_on(9)
    chat.options["ocr"] = ocr = Ocr()
    await chat.say("Where is the invoice?", script=[call("list_assets"), "Noted."])
    assert (ocr.calls, "Recall has yet to read" in chat.reasons) == (2, True)


@pytest.mark.parametrize("opted_in", [False, True])
async def test_a_paid_engine_reads_only_if_the_application_opts_in(opted_in):
    ocr = Ocr(lambda image: "invoice")
    ocr.cost = lambda usage: Decimal("0.01")
    chat = Chat(policy={"paid_recall": opted_in}, ocr=ocr)
    await chat.move_on()
    await chat.say("Where is the invoice?")
    assert (ocr.calls > 0, "paid_recall=True" in chat.reasons) == (opted_in, not opted_in)


async def test_an_engine_that_is_down_does_not_end_the_turn():
    def fail(image):
        raise ProviderError("down", retryable=True)

    chat = Chat(ocr=Ocr(fail))
    await chat.move_on()
    await chat.say("Where is the invoice?")
    assert (chat.reply.text, "could not read" in chat.reasons) == ("Noted.", True)


async def test_a_caption_is_made_once_for_a_picture_of_which_nothing_was_said():
    captioner = ScriptedModel("A purple circle.", "A blur.", repeat=True, id="scripted:captions")
    chat = Chat(policy={"captioner": captioner, "max_media_tokens": 100})
    await chat.show("Here")
    await chat.show("Our team won the regional final on Saturday, after extra time and penalties")
    await chat.move_on(2)
    request = await chat.say("What colour is the circle?")
    assert [item.key for item in request.recalled] == [FIRST]
    assert 'shows "A purple circle."' in text_of(request)
    assert len(captioner.requests) == 2


async def test_the_caller_is_told_when_a_question_may_be_about_a_picture_that_nothing_describes():
    chat = Chat()
    await chat.move_on()
    await chat.say("What colour is the circle?")
    assert "nothing is known of pictures" in chat.reasons


async def test_an_embedder_brings_what_shares_no_word():
    chat = Chat(embedder=Topics())
    await chat.show("Our puppy")
    await chat.move_on()
    assert await chat.recalled("What breed is the dog?") == [FIRST]


async def test_the_current_work_follows_the_user():
    chat = Chat(policy={"max_media_tokens": 600}, tools=[edit])
    await chat.show()
    versions = [FIRST]
    for number in range(10):
        versions.append(await edited(chat, versions[-1], f"Warmer light, step {number}0"))
        assert chat.model.requests[0].recalled == []
    assert versions[3] in (await chat.say("Go back to version 3")).media
    assert '[image gen_v2_edit 300x250, made with "Warmer light, step 10", from' in text_of(
        chat.model.requests[0]
    )
    assert versions[3] in (await chat.say("Yes, that one")).media
    new = await edited(chat, versions[3])
    assert list((await chat.say("Good")).media) == [FIRST, new]


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("Undo that", [3]),
        ("Undo the last two edits", [3, 2]),
        ("As it was two versions ago", [2]),
        ("Revert to version 1", [1]),
        ("Compare versions 1 and 3", [1, 3]),
    ],
)
async def test_earlier_versions_are_named_as_people_name_them(words, numbers):
    chat, key = Chat(tools=[edit]), FIRST
    await chat.show()
    for _ in range(4):
        key = await edited(chat, key)
    assert await chat.recalled(words) == [f"gen_v{n}_edit" for n in numbers]


async def test_old_versions_neither_follow_a_named_one_nor_outlast_the_next_edit():
    chat, key = Chat(policy={"max_media_tokens": 600}, tools=[edit]), FIRST
    await chat.show()
    for words in ("Make the circle blue", "Change the word", "Another shape and colour", "Warmer"):
        key = await edited(chat, key, words)
    assert await chat.recalled("The blue circle?") == ["gen_v1_edit"]
    assert await chat.recalled("Change the word?") == ["gen_v2_edit"]  # and v1 is not kept
    request = await chat.say("What colour is the shape in the last picture?")
    assert list(request.media) == [FIRST, key]
    assert await chat.recalled("The blue circle?") == ["gen_v1_edit"]
    key = await edited(chat, key, "Sharper")
    assert list((await chat.say("Good")).media) == [FIRST, key]


async def test_an_old_screenshot_does_not_come_back_for_what_the_screen_still_shows():
    shoot = tool(lambda: Media(numbered(next(made), SIZE)), name="shoot", replaces_last=True)
    chat = Chat(tools=[shoot], ocr=Ocr(lambda image: "Settings Printers Network"))
    await chat.say("Go", script=[call("shoot"), call("shoot"), "Done."])
    assert await chat.recalled("Click Printers") == []


async def test_what_was_named_stays_when_later_turns_recall_other_things():
    chat = Chat()
    await chat.show()
    await chat.show("The red barn")
    await chat.move_on()
    await chat.say("Take the first picture")
    await chat.say("How old is the barn?")
    await chat.move_on()
    assert FIRST in (await chat.say("Ok")).media


async def test_what_the_model_views_whole_stays_and_a_region_does_not():
    chat = Chat()
    await chat.move_on(8)
    views = (
        call("view_asset", key=FIRST),
        call("view_asset", key="user_upload_002", region=[0, 0, 99, 99]),
    )
    await chat.say("Ok", script=[list(views), "Seen."])
    assert {FIRST, "user_upload_002"} & set((await chat.say("Ok")).media) == {FIRST}


async def test_tools_that_photograph_one_screen_keep_one_picture():
    def shoot():
        return Media(numbered(next(made), SIZE))

    names = "click", "scroll", "type"
    chat = Chat(tools=[tool(shoot, name=name, replaces_last="screen") for name in names])
    await chat.say("Go", script=[*map(call, names), "Done."])
    assert list(chat.model.requests[-1].media) == ["gen_v3_type"]


def handbook(pages=60):
    texts = [
        f"Chapter {n}\n" + f"Routine matters, section {n}x.\n" * 30 for n in range(1, pages + 1)
    ]
    texts[40] += "Parental leave lasts nineteen weeks."
    texts[52] += "The deposit is refunded within ten days."
    return Media(make.pdf(texts), filename="handbook.pdf")


def pages_in(request):
    return [n for n in range(1, 61) if f"section {n}x" in text_of(request)]


async def test_a_long_document_is_shown_by_what_each_message_needs():
    chat = Chat(policy={"max_input_tokens": 6000, "max_media_tokens": None})
    first = await chat.say("How long is parental leave?", handbook())
    assert (pages_in(first), "those that match: 40-42" in chat.reasons) == ([1, 40, 41, 42], True)
    assert pages_in(await chat.say("Thanks")) == [1, 40, 41, 42]
    second = await chat.say("When is the deposit refunded?")
    assert pages_in(second) == [1, 52, 53, 54]
    assert pages_in(await chat.say("What is on pages 7 and 9?")) == [1, 7, 9]
    whole = await chat.say("Summarise this")
    assert (pages_in(whole)[-1], "an even spread" in text_of(whole)) == (60, True)
    assert len(pages_in(whole)) > 8
    assert max(request.estimated_tokens for request in (first, second, whole)) <= 6000


async def test_a_document_that_has_left_the_window_comes_back_by_its_text():
    chat = Chat()
    await chat.say("For later", handbook())
    await chat.move_on()
    assert await chat.recalled("Is it raining in Bergen?") == []
    assert 41 in pages_in(await chat.say("How long is parental leave?"))


@pytest.mark.parametrize("before", [[], ["Thanks"]])
async def test_a_follow_up_gets_the_pages_of_a_document_that_has_just_left(before):
    chat = Chat()
    await chat.say("How long is parental leave?", handbook())
    for words in before:
        assert await chat.recalled(words) == []
    assert 41 in pages_in(await chat.say("Why?"))


async def with_two_documents(*, attached_with="For later"):
    chat = Chat(policy={"max_input_tokens": 12000})
    files = [
        Media(
            make.pdf([f"{name[0]} {n}\n" + "Routine matters.\n" * 45 for n in range(40)]),
            filename=name,
        )
        for name in ("lease.pdf", "work_contract.pdf")
    ]
    return chat, await chat.say(attached_with, *files)


@pytest.mark.parametrize(
    ("words", "places"),
    [
        ("Page 12 of the contract", [(2, "12")]),
        ("P. 12 of the second document", [(2, "12")]),
        ("Page 12 of lease.pdf and page 3 of work_contract.pdf", [(1, "12"), (2, "3")]),
        ("work_contract.pdf page 3, lease.pdf pages 5-6", [(2, "3"), (1, "5-6")]),
        ("Page 7 of both files", [(2, "7"), (1, "7")]),
        ("The last page of the lease", [(1, "40")]),
        ("What does page 3 of lease.pdf say about work?", [(1, "3")]),
    ],
)
@pytest.mark.parametrize("at_once", [False, True])
async def test_a_page_comes_from_the_document_that_it_is_named_with(words, places, at_once):
    chat, request = await with_two_documents(attached_with=words if at_once else "For later")
    request = request if at_once else await chat.say(words)
    named = [(it.key, it.where) for it in request.recalled if it.reason == "the message names it"]
    assert named == [(f"user_upload_{n:03}", f"pages {pages}") for n, pages in places]


async def test_pages_are_turned_and_one_that_is_not_there_is_told():
    chat, _ = await with_two_documents()
    await chat.say("Page 12 of the contract")
    (item,) = (await chat.say("And the next page?")).recalled
    assert (item.key, item.where) == ("user_upload_002", "pages 13")
    await chat.say("Page 90 of the lease")
    assert f"page 90, which is not in {FIRST}" in chat.reasons
    await chat.say("Pages 1-30")
    assert "only the first 12 pages" in chat.reasons


@pytest.mark.parametrize("words", ["Compare both documents", "Summarise them"])
async def test_several_documents_share_the_room(words):
    chat, _ = await with_two_documents()
    assert sorted(await chat.recalled(words)) == [FIRST, "user_upload_002"]


@pytest.mark.parametrize("has_left", [False, True])
async def test_pages_that_were_never_attached_never_come(has_left):
    chat = Chat(policy={"max_media_tokens": 900})
    asset = await chat.session.assets.add(handbook())
    part = DocumentPart(key=asset.key, view=View(pages=(2, 5), as_text=True))
    await chat.session.append(Message.user("My rights", part), Message.assistant("Noted."))
    await chat.move_on(12 * has_left)
    for words in ("Sure?", "Parental leave?", "Summarise handbook.pdf", "Page 41", "My rights?"):
        request = await chat.say(words)
        assert set(pages_in(request)) <= {2, 5}
    assert (pages_in(request), text_of(request).count("Chapter 2")) == ([2, 5], 1)


async def test_a_region_comes_back_as_that_region_and_the_rest_is_not_read():
    chat = Chat(ocr=Ocr(lambda image: "SECRET" * (opened(image).width > 300)))
    asset = await chat.session.assets.add(numbered(1, (600, 600)))
    part = ImagePart(key=asset.key, view=View(region=(0, 0, 200, 100)))
    await chat.session.append(Message.user("The red barn", part), Message.assistant("Noted."))
    await chat.move_on()
    request = await chat.say("The barn?")
    image = request.media[FIRST]
    assert (image.width / image.height, "SECRET" in text_of(request)) == (2, False)


async def test_a_long_document_from_a_tool_is_shown_by_what_matches():
    chat = Chat(policy={"max_input_tokens": 6000}, tools=[tool(lambda: handbook(), name="fetch")])
    await chat.say("How long is parental leave?", script=[call("fetch"), "Nineteen weeks."])
    assert 41 in pages_in(chat.model.requests[1])


async def test_without_recall_a_long_document_is_shown_from_its_start():
    chat = Chat(policy={"max_input_tokens": 6000, "recall": False})
    shown = pages_in(await chat.say("How long is parental leave?", handbook()))
    assert shown == list(range(1, len(shown) + 1))


class Lecture:
    id, calls = "fake:lecture", 0

    async def transcribe(self, audio, *, language=None):
        self.calls += 1
        said = dict.fromkeys(range(0, 590, 5), "and so it goes on as before, " * 4)
        said[400] = "The exam is on Friday."
        segments = [Finding(text=text, seconds=(at, at + 5)) for at, text in said.items()]
        return Reading(text=" ".join(said.values()), segments=segments, usage=Usage.zero())


async def test_a_long_recording_is_shown_by_the_stretches_that_match_from_one_transcript():
    chat = Chat(policy={"max_input_tokens": 4000}, transcriber=(ears := Lecture()))
    lecture = media.wav(make.tone(595, 4000), 4000)
    assert "exam is on Friday" in text_of(await chat.say("When is the exam?", lecture))
    (item,) = (await chat.say("What is said at 3:20?")).recalled
    assert (item.where, ears.calls) == ("185s to 245s", 1)
    for words, where in (
        ("Between 2:00 and 4:00?", "120s to 240s"),
        ("The last two minutes", "475s to 595s"),
        ("From 5:00 to 6:30", "300s to 390s"),
        ("How does the recording end?", "475s to 595s"),
    ):
        assert [item.where for item in (await chat.say(words)).recalled] == [where]


async def test_trimming_is_told_and_a_trimmed_message_comes_back_with_its_answer():
    chat, told = Chat(policy={"max_input_tokens": 1500}), []
    await chat.say("My dog's name is Biscuit", script=["A fine name for a terrier."])
    for number in range(40):
        await chat.say(f"Filler {number} " + "word " * 40)
        told += [step.kind for step in chat.reply.degradations]
    assert 0 < told.count("trimmed") == len(told) < 6
    assert "Biscuit" not in text_of(await chat.say("Thanks"))
    assert "Biscuit" in text_of(await chat.say("What was my first message?"))
    await chat.say("Filler 1?")
    asked = (await chat.say("What is my dog called?")).messages[-1].text
    assert all(words in asked for words in ("message 1, user: My dog's name is Biscuit", "terrier"))


async def test_recall_serves_an_application_with_its_own_loop():
    session, model = Store().session("chat", user="alice"), ScriptedModel()
    for number, words in enumerate(["The red barn", *"abcdefgh"]):
        photo = await session.assets.add(numbered(number, SIZE))
        await session.append(Message.user(words, photo), Message.assistant("Noted."))
    await session.append(Message.user("How old is the barn?"))
    policy = ContextPolicy(max_media_tokens=300)
    first, again = [await session.prepare(model, policy=policy) for _ in range(2)]
    assert (FIRST in first.media, sent(first)) == (True, sent(again))


async def test_places_are_asked_for_and_mapped_in_the_models_own_convention():
    def crop(image: ImageAsset, box: Box):
        boxes.append(box.bounds)

    boxes = []
    chat = Chat(capabilities=Capabilities(coordinates="thousandths"), tools=[crop])
    script = [call("crop", image=FIRST, box=[500, 0, 1000, 250]), "Done."]
    request = await chat.say("Crop it", numbered(1, (4000, 3000)), script=script)
    assert boxes == [(2000, 0, 4000, 750)]
    assert "from 0 to 1000" in text_of(request)
    assert "pixels" not in str(request.tools[0].parameters)


WORDS = [
    "barn",
    "lake",
    "leave",
    "page 3",
    "the first picture",
    "version 1",
    "summarise",
    "both files",
    "undo",
    "next page",
    "?",
    "猫",
]
STEPS = st.tuples(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=3),
    st.sampled_from(
        [None, None, "picture", "picture", "document", "edit", "view", "delete", "long"]
    ),
)


@settings(max_examples=25)
@given(
    st.lists(STEPS, min_size=4, max_size=16), st.sampled_from([1000, 1500, 4000]), st.integers(2, 6)
)
async def test_any_conversation_gives_valid_requests_within_every_limit(steps, budget, max_images):
    able = Capabilities(max_images=max_images)
    chat = Chat(capabilities=able, policy={"max_input_tokens": budget}, tools=[edit])
    for words, step in steps:
        assets = await chat.session.assets.list()
        keys = [asset.key for asset in assets if asset.kind == "image"]
        if step == "delete" and assets:
            await chat.session.assets.delete(assets[0].key)
        extra = {
            "picture": [numbered(next(made), SIZE)],
            "document": [("Annual leave by the lake. " * 900).encode()],
            "long": ["word " * 300],
        }
        calls = {
            "edit": [call("edit", image=k) for k in keys[-1:]],
            "view": [call("view_asset", key=k) for k in keys[:1]],
        }
        await chat.say(" ".join(words), *extra.get(step, ()), script=[*calls.get(step, ()), "Ok."])
        live = {asset.key for asset in await chat.session.assets.list()}
        for request in chat.model.requests:
            check_request(request, able)
            assert request.estimated_tokens <= budget
            assert {key.partition("#")[0] for key in request.media} <= live
