"""What is inside a document: its pictures, and the files in a mail or an archive."""

import base64
import struct
from dataclasses import replace
from io import BytesIO

import docx
import pytest

from multimodal_kit import (
    Agent,
    Capabilities,
    ContextPolicy,
    Limits,
    Media,
    MediaError,
    MediaLimitError,
    Message,
    Store,
    UnsupportedMediaError,
    media,
)
from multimodal_kit.assets import Derived
from multimodal_kit.messages import Attachment
from multimodal_kit.testing import ScriptedModel
from tests.context.engines import Ocr
from tests.media import documents
from tests.media import fixtures as make
from tests.media.documents import PICTURE, mail, zipped

BLIND = Capabilities(input_types=frozenset())


def assets(**limits):
    return Store(limits=Limits(**limits)).session("chat", user="alice").assets


async def shown(data, capabilities=None, **options):
    """The user's message as it was sent, with `<picture>` for each image, and the degradations."""
    model = ScriptedModel("Done.", capabilities=capabilities or Capabilities())
    reply = await Agent(model, **options).run("Read this.", data)
    parts = model.requests[0].messages[-1].parts
    text = "\n".join(part.text if part.type == "text" else "<picture>" for part in parts)
    return text, reply.degradations


def illustrated(*pictures, words="Paragraph"):
    word = docx.Document()
    for number, picture in enumerate(pictures):
        word.add_paragraph(words and f"{words} {number}")
        word.add_picture(BytesIO(picture))
    return make.office(word)


async def test_pictures_are_seen_in_their_places_and_a_repeat_once():
    text, degradations = await shown(illustrated(PICTURE, make.saved(make.screenshot()), PICTURE))
    assert [part.count("Paragraph") for part in text.split("<picture>")] == [1, 1, 1]
    assert text.index("[picture-1]") < text.index("[picture-2]")
    assert not degradations


async def test_a_model_with_no_vision_gets_ocr_or_hears_of_the_loss():
    text, (read,) = await shown(illustrated(PICTURE), BLIND, ocr=Ocr())
    assert ('via="ocr of picture-1"' in text, read.kind) == (True, "text")
    text, (lost,) = await shown(illustrated(PICTURE), BLIND)
    assert ("not shown" in text, lost.kind) == (True, "omitted")
    with pytest.raises(UnsupportedMediaError, match="only pictures"):
        await shown(illustrated(PICTURE, words=""), BLIND)


async def test_pictures_give_way_to_the_text_and_stay_in_the_budget():
    photos = [make.saved(make.photo((1200, 900), seed), "JPEG") for seed in range(6)]
    small = replace(Capabilities(), max_images=4)
    text, degradations = await shown(
        illustrated(*photos), small, context_policy=ContextPolicy(recall=False)
    )
    assert (text.count("Paragraph"), text.count("<picture>")) == (6, 4)
    assert "not shown" in degradations[-1].reason
    text, (shrunk,) = await shown(
        illustrated(*photos), replace(Capabilities(), context_tokens=12_000)
    )
    assert (text.count("<picture>"), shrunk.kind) == (6, "shrunk")


async def test_a_loss_is_told_to_the_model_and_the_caller():
    page = b'<p>Sales<img src="sales.png"><img src="data:image/png;base64,AAAA">'
    text, degradations = await shown(Media(page, filename="a.html"))
    assert all(words in text for words in ("were not fetched", "cannot be shown"))
    assert [each.kind for each in degradations] == ["omitted", "omitted"]


async def test_a_document_of_an_older_store_is_read_again():
    session = Store().session("chat", user="alice")
    letter = await session.assets.add(Media(b"Dose 5 \xce\xbcg", filename="a.txt"))

    async def stale():
        return Derived([Attachment(b'[["Dose 5 mg",false,false,null]]', "application/json")])

    await letter.derive("page-texts", stale)
    await session.append(Message.user(letter))
    assert "Dose 5 μg" in (await session.prepare(ScriptedModel())).messages[-1].text
    # That release also stored a mail as plain text.
    assert "Сумма" in media.document_pages(BytesIO(mail().as_bytes()), "text/plain")[0].text


async def test_a_mail_shows_its_pictures_and_its_attachments_become_assets():
    message = mail()
    message.add_alternative('<p>Сумма <b>4471</b></p><img src="cid:logo">', subtype="html")
    message.get_payload(1).add_related(PICTURE, "image", "png", cid="<logo>")
    message.add_attachment(zipped({"in/a.csv": "Pens,12"}), "application", "zip", filename="a.zip")
    message.add_attachment(mail("Older", attachments={"b.png": PICTURE}))
    registry = assets()
    container = await registry.add(Media(message.as_bytes(), key="mail", expires_in=60))
    added = {asset.key: asset for asset in await registry.list()}
    members = [added[key] for key in container.info.members]
    assert [(each.filename, each.kind, each.parents) for each in members] == [
        ("a.zip", "document", ("mail",)),
        ("a.csv", "document", (members[0].key,)),
        ("Older.eml", "document", ("mail",)),
        ("b.png", "image", (members[2].key,)),
    ]
    assert {each.info.expires_at for each in members} == {container.info.expires_at}
    assert await members[3].read() == PICTURE
    text, _ = await shown(message.as_bytes())
    assert "Subject: Счёт\nAttachments: a.zip, Older.eml\n\nСумма **4471**" in text
    assert "[picture-1]\n<picture>" in text
    assert (await registry.delete("mail")).assets == 5


async def test_an_outlook_message_is_read_with_the_message_that_it_forwards():
    def folder(header_size, numbers=(), **strings):
        table = b"".join(struct.pack("<HHIQ", 3, id, 0, value) for id, value in numbers)
        streams = {
            f"__substg1.0_{id[1:]}001F": text.encode("utf-16-le") for id, text in strings.items()
        }
        return {"__properties_version1.0": bytes(header_size) + table, **streams}

    message = folder(32, x0037="Счёт", x1000="Сумма 4471") | {
        "__recip_version1.0_#00000000": folder(
            8, [(0x0C15, 2)], x3001="Bo", x39FE="bo@example.com"
        ),
        "__attach_version1.0_#00000000": folder(8, x3707="a.png")
        | {"__substg1.0_37010102": PICTURE},
        "__attach_version1.0_#00000001": folder(8, [(0x3705, 5)])
        | {"__substg1.0_3701000D": folder(24, x0037="Früher", x1000="Größe 12")},
    }
    registry = assets()
    await registry.add(documents.compound_file(message))
    outer, picture, inner = await registry.list()
    assert (picture.kind, inner.filename) == ("image", "Früher.eml")
    assert "Cc: Bo <bo@example.com>\nSubject: Счёт" in (await shown(outer))[0]
    assert "Subject: Früher\n\nGröße 12" in (await shown(inner))[0]


async def test_one_bad_member_does_not_spoil_an_archive():
    files = {"../a.txt": "Hello", "b.png": PICTURE[:40], "empty": "", "__MACOSX/._a.txt": "x"}
    registry = assets()
    await registry.add(zipped(files))
    _, good, bad = await registry.list()
    assert (good.filename, good.kind, bad.kind) == ("a.txt", "document", "file")
    assert "damaged" in bad.description


async def test_members_go_when_their_turn_ends():
    session = Store().session("chat", user="alice")
    async with session.turn():
        await session.assets.add(Media(zipped({"a.txt": "Hello"}), this_turn_only=True))
        assert len(await session.assets.list()) == 2
    assert not await session.assets.list()


@pytest.mark.parametrize(
    ("limit", "data"),
    [
        ({"max_members": 3}, zipped({f"{n}.txt": "a" for n in range(4)})),
        ({"max_members": 3}, zipped({f"{n}.zip": zipped({"a.txt": "a"}) for n in range(2)})),
        ({"max_nesting": 2}, zipped({"a.zip": zipped({"b.zip": zipped({"c.txt": "c"})})})),
        (
            {"max_decoded_bytes": 9000},
            zipped({f"{n}.zip": zipped({"a": "a" * 5000}) for n in "ab"}),
        ),
    ],
    ids=["count", "nested-count", "depth", "nested-size"],
)
async def test_an_archive_past_a_limit_is_refused_unless_it_is_only_for_tools(limit, data):
    registry = assets(**limit)
    with pytest.raises(MediaLimitError, match=next(iter(limit))):
        await registry.add(data)
    assert not await registry.list()
    kept = [await registry.add(Media(data, label_only=True)), await registry.add(data, tool="pack")]
    assert kept == await registry.list()
    assert {(each.kind, each.mime_type) for each in kept} == {("file", "application/zip")}


async def test_a_locked_archive_names_the_cause_and_a_jar_stays_a_file():
    data = bytearray(zipped({"a.txt": "Hello"}))
    assert (await assets().add(Media(data, filename="a.jar"))).kind == "file"
    data[data.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(MediaError, match="password"):
        await assets().add(data)


async def test_a_copy_expires_with_its_original():
    original = await assets().add(Media(PICTURE, expires_in=60))
    copy = await assets().add(original)
    assert abs(copy.info.expires_at - original.info.expires_at).total_seconds() < 5


async def test_the_files_in_an_archive_reach_the_model_with_it():
    archive = zipped({"total.txt": "Total 4471", "a.png": PICTURE, "run.bin": bytes(range(256))})
    text, (unread,) = await shown(archive)
    assert (text.count("Total 4471"), text.count("<picture>"), unread.kind) == (1, 1, "omitted")


async def test_a_pdf_page_whose_text_may_mislead_goes_as_an_image_or_with_a_warning(monkeypatch):
    doubted = [media.Page("700.00", unreliable="Its columns may be out of line.")]
    monkeypatch.setattr(media, "document_pages", lambda *_: doubted)
    images_only = Capabilities(input_types=frozenset({"image/png", "image/jpeg"}))
    assert "<picture>" in (await shown(make.pdf(["700.00"]), images_only))[0]
    text, degradations = await shown(make.pdf(["700.00"]), BLIND)
    assert "columns may be out of line" in text
    assert degradations[-1].reason == doubted[0].unreliable


async def test_a_metafile_gives_its_bitmap_or_else_its_words():
    def page(kind, fields, tail):
        header = struct.pack("<II32x4s20x", 1, 64, b" EMF")
        record = struct.pack("<II36x5I", kind, 64 + len(tail), *fields) + tail
        return b'<html><img src="data:image/emf;base64,%s">' % base64.b64encode(header + record)

    bitmap = make.saved(make.quadrants(), "BMP")[14:]
    assert "<picture>" in (await shown(page(81, (0, 64, 40, 104, 0), bitmap)))[0]
    text, (lost,) = await shown(page(84, (4, 64, 0, 0, 0), "4471".encode("utf-16-le")))
    assert ("![4471](picture-1)" in text, "EMF" in lost.reason) == (True, True)
