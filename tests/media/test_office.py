"""What is read from Word, Excel and PowerPoint files."""

import zipfile
from io import BytesIO

import docx
import openpyxl
import pptx
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pptx.chart.data import CategoryChartData

from multimodal_kit import Limits, MediaError, MediaLimitError, Message, Store, media
from multimodal_kit.testing import ScriptedModel
from tests.media import fixtures as make

RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PICTURE = make.saved(make.quadrants())


def read(document, **options):
    pages = []
    media.inspect(BytesIO(make.office(document)), on_pages=pages.extend, **options)
    return pages


def run(text, style="", prefix="w"):
    return f"<{prefix}:r>{style and f'<w:rPr>{style}</w:rPr>'}<{prefix}:t>{text}</{prefix}:t></{prefix}:r>"


def math(name, settings="", **parts):
    inside = "".join(f"<m:{k}>{run(text, prefix='m')}</m:{k}>" for k, text in parts.items())
    return f"<m:{name}><m:{name}Pr>{settings}</m:{name}Pr>{inside}</m:{name}>"


def sheet(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def changed(document, part, change):
    out = BytesIO()
    with zipfile.ZipFile(BytesIO(make.office(document))) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == part else old.read(name))
    return out


def test_a_word_paragraph_keeps_its_meaning():
    word = docx.Document()
    link = word.part.relate_to("https://example.com/", f"{RELATION}/hyperlink", is_external=True)
    note = f'<w:footnote w:id="2"><w:p>{run("Net")}</w:p></w:footnote>'
    notes = f"<w:footnotes {nsdecls('w')}>{note}</w:footnotes>"
    part = Part(PackURI("/word/footnotes.xml"), "text/xml", notes.encode(), word.part.package)
    word.part.relate_to(part, f"{RELATION}/footnotes")
    ticked = '<w14:checkbox><w14:checked w14:val="1"/></w14:checkbox>'
    box = f"<w:sdt><w:sdtPr>{ticked}</w:sdtPr><w:sdtContent>{run('☒')}</w:sdtContent></w:sdt>"
    sigma = math("nary", '<m:chr m:val="∑"/>', sub="i", sup="n", e="x") + math("rad", e="2")
    cases = {
        run("10") + run("6", '<w:vertAlign w:val="superscript"/>'): "10<sup>6</sup>",
        run("a", '<w:u w:val="single"/>') + run("b", "<w:dstrike/>"): "<u>a</u>~~b~~",
        f"<w:ins>{run('new')}</w:ins><w:del>{run('old')}</w:del>": "new",
        '<w:r><w:sym w:font="Symbol" w:char="F0B3"/><w:t>5_a</w:t></w:r>': "≥5_a",
        box + run("Yes"): "☒Yes",
        f'<w:hyperlink r:id="{link}" w:anchor="b">{run("a")}</w:hyperlink>': "[a](https://example.com/#b)",
        f"<m:oMath>{math('f', num='a', den='b')}{math('d', e='c')}</m:oMath>": r"$\frac{a}{b}\left(c\right)$",
        f"<m:oMathPara><m:oMath>{sigma}</m:oMath></m:oMathPara>": r"$$\sum_{i}^{n}{x}\sqrt{2}$$",
        '<w:r><w:footnoteReference w:id="2"/></w:r>': "[^1]",
    }
    for xml in cases:
        paragraph = parse_xml(f"<w:p {nsdecls('w', 'm', 'r', 'w14')}>{xml}</w:p>")
        word.element.body.sectPr.addprevious(paragraph)
    *paragraphs, note = read(word)[0].text.split("\n\n")
    assert paragraphs == list(cases.values())
    assert note.startswith("[^1]: Net")


def test_a_word_file_keeps_its_lists_merged_cells_and_the_places_of_pictures():
    word = docx.Document()
    style = word.add_heading("Terms", 2).style.element
    for item in "One", "Two":
        word.add_paragraph(item, "List Number")
    table = word.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(1, 0)).text = "Both"
    table.cell(1, 1).text = "a|b"
    word.add_paragraph("word " * 700)
    word.add_picture(BytesIO(PICTURE))
    del style.attrib[docx.oxml.ns.qn("w:type")]  # it is optional
    first, second = read(word)
    assert first.text.startswith("## Terms\n\n1. One\n2. Two\n")
    assert "| Both |  |\n| --- | --- |\n|  | a\\|b |" in first.text
    assert (first.pictured, second.pictured) == (False, True)


def test_a_slide_is_read_from_the_top_with_its_links_table_chart_and_notes():
    deck, values = pptx.Presentation(), CategoryChartData()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    shapes, low = slide.shapes, 2_000_000
    shapes.title.text, slide.notes_slide.notes_text_frame.text = "Sales", "Speak slowly"
    values.categories = ["May", "June"]
    values.add_series("Units", [0, 2.5])
    shapes.add_picture(BytesIO(PICTURE), 0, low + 3)
    shapes.add_chart(pptx.enum.chart.XL_CHART_TYPE.PIE, 0, low + 2, 9, 9, values)
    shapes.add_table(1, 2, 0, low + 1, 9, 9).table.cell(0, 1).text = "a\nb"
    frame = shapes.add_group_shape().shapes.add_textbox(0, low, 9, 9).text_frame
    frame.text = "See\vhere"
    frame.paragraphs[0].runs[1].hyperlink.address = "https://example.com/"
    (page,) = read(deck)
    assert page.pictured
    assert page.text.strip().split("\n\n") == [
        "<!-- Slide number: 1 -->",
        "# Sales",
        "See\n[here](https://example.com/)",
        "|  | a<br>b |\n| --- | --- |",
        "### Chart (pie)",
        "| Category | Units |\n| --- | --- |\n| May | 0 |\n| June | 2.5 |",
        "![image.png](picture-1)",
        "### Notes:\nSpeak slowly",
    ]


async def test_an_office_file_is_converted_once(tmp_path, monkeypatch):
    async with Store(tmp_path) as store:
        session = store.session("chat", user="alice")
        await session.append(Message.user(await session.assets.add(make.office(sheet(["Paid"])))))
    monkeypatch.setattr(media, "document_pages", None)
    async with Store(tmp_path) as store:
        request = await store.session("chat", user="alice").prepare(ScriptedModel())
    assert "## Sheet\nPaid" in request.messages[-1].text


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 3)])
async def test_all_is_shown_when_a_later_converter_makes_other_pages(before, after, monkeypatch):
    session = Store().session("chat", user="alice")
    await session.append(Message.user(await session.assets.add(b"word " * 600 * before)))
    pages = [media.Page(f"Text {n}.") for n in range(after)]
    monkeypatch.setattr(media, "document_pages", lambda *_: pages)
    shown = (await session.prepare(ScriptedModel())).messages[-1].text
    assert all(page.text in shown for page in pages)


def test_a_small_file_that_would_make_endless_text_is_refused():
    with pytest.raises(MediaLimitError, match="max_decoded_bytes"):
        read(sheet(*[{"XFD": 1}] * 500), limits=Limits(max_decoded_bytes=100_000))
    with pytest.raises(MediaError, match="damaged"):
        media.inspect(changed(docx.Document(), "word/document.xml", lambda xml: xml[:-40]))


def test_an_entity_cannot_bring_in_a_local_file(tmp_path):
    (secret := tmp_path / "secret").write_text("Hidden")
    word, pages = docx.Document(), []
    word.add_paragraph("HERE")
    entity = f'?><!DOCTYPE d [<!ENTITY e SYSTEM "{secret.as_uri()}">]>'.encode()
    file = changed(
        word, "word/document.xml", lambda xml: xml.replace(b"?>", entity).replace(b"HERE", b"&e;")
    )
    with pytest.raises(MediaError, match="damaged"):
        media.inspect(file, on_pages=pages.extend)


def test_a_large_text_file_reads_as_a_small_one_does():
    text = "id,note\n" * 300_000 + "1,Größe\n"
    pages = media.document_pages(BytesIO(text.encode()), "text/csv")
    assert "".join(page.text for page in pages) == text
