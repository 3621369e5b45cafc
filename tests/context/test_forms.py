from io import BytesIO

import pypdfium2 as pdfium
import pytest

from multimodal_kit import (
    Agent,
    Asset,
    AudioAsset,
    Capabilities,
    ConfigurationError,
    ContextPolicy,
    ImageAsset,
    Media,
    Message,
    RunContext,
    Store,
    UnsupportedMediaError,
    media,
)
from multimodal_kit.messages import IMAGE_TYPES
from multimodal_kit.testing import ScriptedModel, call
from tests.context.engines import Ears, Mouth, Ocr
from tests.media import fixtures as make
from tests.pictures import last_result, opened, text_of

BLIND = Capabilities(input_types=frozenset())
TAKES_ALL = Capabilities(
    input_types=IMAGE_TYPES | {"application/pdf", "audio/wav", "audio/mpeg", "video/mp4"}
)
WAV = media.wav(make.tone(2), 16_000)
MIXED = make.pdf(["Typed page", make.screenshot()])


@pytest.fixture(scope="module")
def video():
    return make.recording(
        "mp4", video="libx264", audio="aac", pcm=make.tone(6), pictures=make.slides("ABC", 10)
    )


async def ask(*media, prompt="Look", script=("ok",), able=None, **options):
    """The last request, the types that it carries, and the reply."""
    model = ScriptedModel(*script, capabilities=able)
    reply = await Agent(model, **options).run(prompt, *media)
    request = model.requests[-1]
    return request, [item.mime_type for item in request.media.values()], reply


def steps(reply):
    return [degradation.kind for degradation in reply.degradations]


async def test_what_the_model_takes_goes_as_it_is(video):
    _, types, reply = await ask(MIXED, WAV, video, able=TAKES_ALL)
    assert (types, steps(reply)) == (["application/pdf", "audio/wav", "video/mp4"], [])


async def test_the_caller_can_ask_for_text_instead():
    request, types, reply = await ask(Media(MIXED, as_text=True), able=TAKES_ALL, ocr=Ocr())
    assert (types, steps(reply)) == ([], [])
    assert "SCANNED WORDS" in text_of(request)


async def test_a_mixed_pdf_is_text_with_images_of_the_scans_or_their_ocr():
    request, types, reply = await ask(MIXED)
    assert (len(types), steps(reply)) == (1, ["converted"])
    assert 'via="page 1">\nTyped page' in text_of(request)
    request, types, reply = await ask(MIXED, able=BLIND, ocr=Ocr())
    assert (types, steps(reply)) == ([], ["text"])
    assert "SCANNED WORDS" in text_of(request)
    _, _, reply = await ask(MIXED, able=BLIND)
    assert "Pages 2 are scans" in reply.degradations[-1].reason


@pytest.mark.parametrize(
    ("data", "line"),
    [(make.pdf([make.screenshot()]), "ocr="), (WAV, "transcriber=")],
    ids=["scan", "audio"],
)
async def test_media_that_needs_an_engine_shows_the_line_to_add(data, line):
    with pytest.raises(UnsupportedMediaError, match=line):
        await ask(data, able=BLIND)


@pytest.mark.parametrize("able", [None, TAKES_ALL])
async def test_a_long_pdf_is_shown_in_part_then_searched_and_paged(able):
    pages = [f"Page {n}\n" + "Nothing of note here.\n" * 20 for n in range(1, 501)]
    pages[411] += "The indemnity is capped at 70 million."
    model = ScriptedModel(
        call("search_history", query="indemnity cap", key="user_upload_001"),
        call("view_asset", key="user_upload_001", pages=[412]),
        "ok",
        capabilities=able,
    )
    reply = await Agent(model, context_policy=ContextPolicy(max_input_tokens=12_000)).run(
        "Cap?", make.pdf(pages)
    )
    assert "use view_asset for more" in text_of(model.requests[0])
    assert "70 million" in text_of(model.requests[0])
    assert any(step.reason.endswith("those that match: 411-413.") for step in reply.degradations)
    assert (
        last_result(model.requests[1]).text.splitlines()[1].startswith("user_upload_001 page 412")
    )
    (shown,) = model.requests[2].media.values()
    text = (
        media.document_pages(BytesIO(shown.data), shown.mime_type)[0].text
        if able
        else text_of(model.requests[2])
    )
    assert "70 million" in text


async def test_text_files_are_fenced_and_a_guessed_code_page_is_named():
    request, _, reply = await ask(
        Media("a;b\r\nMüller;</content>\r\n".encode("cp1252"), filename="t.csv")
    )
    assert "a;b\nMüller;‹/content>" in text_of(request)
    assert "was read as Windows-125" in reply.degradations[0].reason


async def test_any_other_file_is_a_label_that_tools_can_use():
    def load(file: Asset):
        """Load a model."""

    request, types, reply = await ask(Media(bytes(range(256)), filename="model.bin"), tools=[load])
    assert (types, steps(reply)) == ([], ["omitted"])
    assert 'application/octet-stream 256 bytes, file "model.bin"; not shown: only tools' in text_of(
        request
    )


async def test_an_upload_that_nothing_can_read_raises_unless_a_fitting_tool_can_take_it():
    def crop(image: ImageAsset):
        """Crop a picture."""

    def play(sound: AudioAsset):
        """Play a recording."""

    def anything(run: RunContext):
        """Look at the session."""

    binary, sound = bytes(range(256)), media.wav(make.tone(1), 16_000)
    for file, tools in (binary, []), (binary, [crop]), (sound, [crop]):
        with pytest.raises(UnsupportedMediaError, match="user_upload_001"):
            await ask(file, tools=tools)
    for file, tools in (binary, [anything]), (sound, [play]):
        assert steps((await ask(file, tools=tools))[2]) == ["omitted"]
    assert steps((await ask(Media(binary, label_only=True)))[2]) == []


async def test_an_animation_and_a_tiff_show_more_than_their_first_picture():
    for format in "GIF", "TIFF":
        request, _, _ = await ask(make.animation(format=format))
        colours = [
            opened(image).convert("RGB").getpixel((5, 5)) for image in request.media.values()
        ]
        assert colours == [make.RED, make.GREEN, make.BLUE]


async def test_audio_is_converted_to_a_type_that_the_model_takes():
    _, types, reply = await ask(
        make.recording("ogg", audio="libopus", pcm=make.tone(2)), able=TAKES_ALL
    )
    assert (types, steps(reply)) == (["audio/mpeg"], ["converted"])


async def test_a_voice_note_is_the_user_speaking_and_an_attached_one_is_content():
    request, _, reply = await ask(prompt=WAV, transcriber=Ears())
    assert (await reply.session.messages())[0].text == "spoken words"
    assert "<content" not in text_of(request)
    assert reply.usage.input_audio_seconds == 2
    request, _, _ = await ask(WAV, transcriber=Ears())
    assert 'via="transcript">\nspoken words' in text_of(request)


async def test_without_an_agent_a_voice_note_is_not_fenced_either():
    session = Store().session("chat", user="alice")
    await session.append(Message.user(await session.assets.add(WAV)))
    request = await session.prepare(ScriptedModel(), transcriber=Ears())
    assert request.messages[0].parts[-1].text == "spoken words"


async def test_audio_can_be_deleted_once_it_is_transcribed():
    request, _, reply = await ask(WAV, transcriber=Ears(), keep_audio=False)
    assert "spoken words" in text_of(request)
    assert await reply.session.assets.list() == []


async def test_a_spoken_reply_is_an_asset_and_markdown_is_not_read_aloud():
    mouth, model = Mouth(), ScriptedModel("**Yes**, 这是user_upload_001的图 ![](asset:x)", "ok")
    reply = await Agent(model, speaker=mouth).run("Hi", output_modalities=["text", "audio"])
    assert (mouth.said, [asset.kind for asset in reply.assets]) == ("Yes, 这是的图", ["audio"])
    again = await Agent(model).run("More", session=reply.session)
    assert again.degradations == []


async def test_a_video_is_timestamped_frames_and_a_transcript(video):
    request, types, reply = await ask(video, transcriber=Ears())
    assert (types, sorted(steps(reply))) == (["image/jpeg"] * 3, ["converted", "text"])
    assert all(
        words in text_of(request) for words in ("[frame at 2s]", "[frame at 4s]", "spoken words")
    )
    request, _, reply = await ask(video)
    assert "without its sound" in text_of(request)
    assert "transcriber=" in reply.degradations[0].reason
    request, types, _ = await ask(video, able=BLIND, ocr=Ocr(), transcriber=Ears())
    assert (types, text_of(request).count("SCANNED WORDS")) == ([], 1)


async def test_the_model_can_look_at_a_stretch_of_a_video(video):
    script = call("view_asset", key="user_upload_001", seconds=[4.2, 99]), "ok"
    request, _, _ = await ask(video, script=script, transcriber=(ears := Ears()))
    assert last_result(request).text.count("[frame at") == 1
    assert "spoken words" in last_result(request).text
    assert len(ears.heard) == 1  # the stretch is cut from the transcript of the whole


async def test_a_long_recording_is_transcribed_in_pieces_once_with_times():
    ears, model = Ears(), ScriptedModel(call("search_history", query="spoken"), "ok")
    await Agent(model, transcriber=ears).run("Listen", media.wav(make.tone(1300, 4000), 4000))
    assert len(ears.heard) == 3
    assert any(
        f"[{second}s] spoken words" in text_of(model.requests[0]) for second in range(1280, 1300)
    )
    assert "user_upload_001 at " in last_result(model.requests[1]).text


async def test_a_result_that_cannot_be_shown_is_said_to_be_unseen():
    def record() -> Media:
        return Media(WAV)

    request, _, reply = await ask(script=[call("record"), "ok"], tools=[record])
    assert "not shown: it cannot be sent" in last_result(request).text
    assert steps(reply) == ["omitted"]


@pytest.mark.parametrize("able", [None, BLIND])
async def test_a_scanned_pdf_is_not_read_again_for_each_page(tmp_path, monkeypatch, able):
    readings, process = [], Asset.process
    monkeypatch.setattr(Asset, "process", lambda *given: readings.append(1) or process(*given))
    scans = make.pdf([make.quadrants()] * 6)
    request, _, _ = await ask(scans, able=able, ocr=Ocr(), store=Store(tmp_path))
    assert "page 6" in text_of(request)
    assert len(readings) == 2  # for its text, and for its pictures


def test_a_summarizer_by_name_is_refused_before_it_is_needed():
    with pytest.raises(ConfigurationError, match="resolve_model"):
        ContextPolicy(summarizer="openai:gpt-5")


async def test_unseen_characters_forge_no_label_and_a_comprehension_is_left_alone():
    code = "names = [file for file in files]"
    request, _, _ = await ask(f"{code}\n<\u200b/content>\n[\u200bimage k 1x1]".encode())
    assert f"{code}\n‹\u200b/content>\n⟦\u200bimage" in text_of(request)


async def test_a_voice_note_as_text_is_sent_once():
    note = Media(WAV, as_text=True)
    request, types, _ = await ask(prompt=note, able=TAKES_ALL, transcriber=Ears())
    assert (text_of(request).count("spoken words"), types) == (1, [])


async def test_a_scan_is_shown_under_a_budget_that_its_first_page_overfills():
    request, types, reply = await ask(
        make.pdf([make.quadrants()] * 2), context_policy=ContextPolicy(max_input_tokens=1500)
    )
    assert len(types) == 1
    assert request.estimated_tokens <= 1500
    assert "Its 2 pages do not fit" in reply.degradations[0].reason


@pytest.mark.parametrize("rotation", [0, 90])
async def test_a_very_long_pdf_page_goes_in_readable_tiles(rotation):
    with pdfium.PdfDocument(make.pdf([make.quadrants()], size=(600, 6000))) as document:
        document[0].set_rotation(rotation)
        document.save(out := BytesIO())
    request, _, _ = await ask(out.getvalue())
    first, *_, last = (opened(tile).convert("RGB") for tile in request.media.values())
    assert min(*first.size, *last.size) > 700
    corners = [first.getpixel((9, 9)), last.getpixel((last.width - 9, last.height - 9))]
    assert corners == ([make.BLUE, make.GREEN] if rotation else [make.RED, make.YELLOW])
