"""What is read from Word, Excel and PowerPoint files."""

import datetime
import re
import sys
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
from hypothesis import given, settings
from hypothesis import strategies as st
from pptx.chart.data import BubbleChartData, CategoryChartData

from multimodal_kit import Limits, MediaError, MediaLimitError, Message, Store, media
from multimodal_kit.errors import MissingExtraError
from multimodal_kit.testing import ScriptedModel
from tests.media import documents
from tests.media import fixtures as make

RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
RTF_BOX = (
    r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres%d\ffdefres1}}}{\fldrslt}} Paid"
)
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


def text_of(data, filename=None):
    pages = []
    media.inspect(BytesIO(data), filename=filename, on_pages=pages.extend)
    return "".join(page.text for page in pages), pages


def body(*blocks, numbering=""):
    """The text of a Word file that has this XML, and what it says that it lost."""
    spaces = (
        f'{nsdecls("w", "r", "wp", "a")} xmlns:v="urn:schemas-microsoft-com:vml" xmlns:x="urn:x"'
    )
    parts = {
        "word/document.xml": f"<w:document {spaces}><w:body>{''.join(blocks)}</w:body></w:document>",
        "word/numbering.xml": f"<w:numbering {spaces}>{numbering}</w:numbering>",
    }
    text, pages = text_of(documents.zipped(parts))
    return text.strip(), [loss for page in pages for loss in page.losses]


@pytest.mark.parametrize("suffix", ["docx", "doc", "rtf", "odt"])
def test_a_letter_says_the_same_in_every_format(suffix):
    text, pages = text_of(data := documents.sample(suffix))
    assert "Cells 10<sup>6</sup> in H<sub>2</sub>O, dose 5 μg" in text
    assert "Days:45,price:~~100~~80,m<sup>3</sup>Green" in text
    assert "Green[x]" in text or suffix == "rtf"  # LibreOffice saves no check box in RTF
    assert "[Header]\n\nInvoice 4471" in text
    assert "1. First\n2. Second\n\n![](picture-1)" in text
    assert all(words in text for words in ("Registered in Leeds", "Make it 14 days", "|  | Net |"))
    assert "SECRET" not in text
    assert not any(page.losses for page in pages)
    mime_type = media.inspect(BytesIO(data)).mime_type
    (picture,) = media.document_pictures(BytesIO(data), mime_type, [1])
    assert media.open_image(picture).size == (120, 80)


@pytest.mark.parametrize("suffix", ["pptx", "ppt", "odp"])
def test_a_deck_says_the_same_in_every_format(suffix):
    _, (one, two, three) = text_of(documents.sample(suffix))
    assert all(words in one.text for words in ("# One", "10<sup>6</sup>", "Speak slowly"))
    assert one.pictures
    assert two.losses if suffix == "ppt" else "| May | 1 |\n| June | 2.5 |" in two.text
    assert "| 2026-01-02 | 4 |" in two.text or suffix == "ppt"
    assert "μγ" in three.text
    assert not three.losses
    assert three.text.startswith("<!-- Slide number: 3 (hidden) -->")


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_a_workbook_says_the_same_in_every_format(suffix):
    text, (page,) = text_of(documents.sample(suffix))
    assert text.startswith("## Prices\nPen,2026-01-02,25%,$1200.00\nInk,7\n")
    assert "\n10<sup>6</sup>,μ,~~Sold~~,106\n" in text
    assert all(words in text for words in ("Excludes VAT", "1 hidden row", "1 hidden sheet"))
    assert "SECRET" not in text
    assert page.pictures


def test_clauses_are_numbered_as_word_numbers_them():
    def level(n, style, pattern, start=1):
        settings = f'<w:start w:val="{start}"/><w:numFmt w:val="{style}"/>'
        return f'<w:lvl w:ilvl="{n}">{settings}<w:lvlText w:val="{pattern}"/></w:lvl>'

    def clause(id, depth):
        settings = f'<w:ilvl w:val="{depth}"/><w:numId w:val="{id}"/>'
        return f"<w:p><w:pPr><w:numPr>{settings}</w:numPr></w:pPr>{run('x')}</w:p>"

    levels = level(0, "decimal", "%1", 7) + level(1, "decimalZero", "%1.%2")
    levels += level(2, "lowerRoman", "(%3)", 4)
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    for id, override in (1, ""), (2, ""), (3, restart):
        numbering += f'<w:num w:numId="{id}"><w:abstractNumId w:val="0"/>{override}</w:num>'
    order = [(1, 0), (1, 1), (1, 2), (1, 1), (2, 0), (2, 1), (3, 0), (3, 0)]
    text, _ = body(*(clause(*each) for each in order), numbering=numbering)
    assert text.replace("x", "").split() == ["7", "7.01", "(iv)", "7.02", "8", "8.01", "1", "2"]


@pytest.mark.parametrize(
    ("xml", "shown"),
    [
        (
            f'{run("Due ")}<w:fldSimple w:instr="DATE">{run("14 March")}</w:fldSimple>',
            "Due 14 March",
        ),
        (f"<w:dir><w:bdo><w:smartTag>{run('a')}</w:smartTag></w:bdo></w:dir>", "a"),
        ("<w:r><w:t>1</w:t><w:cr/><w:t>2</w:t><w:noBreakHyphen/><w:t>3</w:t></w:r>", "1\n2-3"),
        (
            f"<w:r><w:ruby><w:rt>{run('とう')}</w:rt><w:rubyBase>{run('東')}</w:rubyBase></w:ruby></w:r>{run('京')}",
            "東京 [東: とう]",
        ),
        (
            f"{run('Go ')}<w:r><w:pict><v:textbox><w:txbxContent><w:p>{run('Box')}</w:p>"
            f"</w:txbxContent></v:textbox></w:pict></w:r>{run('left')}",
            "Go left\n\nBox",
        ),
        ('<w:r><w:pict><v:shape><v:textpath string="DRAFT"/></v:shape></w:pict></w:r>', "DRAFT"),
        (
            '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:checked/></w:checkBox>'
            f'</w:ffData></w:fldChar></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>{run("Yes")}',
            "[x] Yes",
        ),
        ('<w:r><w:sym w:font="Wingdings" w:char="F0FC"/></w:r>', "✓"),
    ],
)
def test_text_arrives_from_any_wrapper(xml, shown):
    assert body(f"<w:p>{xml}</w:p>") == (shown, [])


def test_text_that_no_reader_knows_is_added_and_reported():
    text, (loss,) = body(f"<w:p>{run('Known')}<x:new>{run('Total 4471')}</x:new></w:p>")
    assert text == "Known\n\n[Text from elsewhere in the file]\nTotal 4471"
    assert "could not be put in its place" in loss


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.text("ab1 |*_é漢", min_size=1), st.booleans()), min_size=1))
def test_no_run_is_lost_or_falsely_reported(runs):
    xml = "".join(run(text, "<w:b/>" * bold) for text, bold in runs)
    text, losses = body(
        f"<w:p>{xml}</w:p><w:tbl><w:tr><w:tc><w:p>{xml}</w:p></w:tc><w:tc/></w:tr></w:tbl>"
    )
    assert not losses
    assert re.findall(r"\w", text) == 2 * re.findall(r"\w", "".join(text for text, _ in runs))


def test_a_chart_keeps_its_axes_dates_groups_points_and_labels():
    deck, kinds = pptx.Presentation(), pptx.enum.chart.XL_CHART_TYPE
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    dated, grouped, points = CategoryChartData("0%"), CategoryChartData(), BubbleChartData()
    dated.categories = [datetime.date(2026, 1, 31)]
    dated.add_series("Share", [0.25])
    year = grouped.add_category("2026")
    for quarter in "Q1", "Q2":
        year.add_sub_category(quarter)
    grouped.add_series("Cost", [None, 5])
    points.add_series("Yield").add_data_point(17, 3.5, 9)
    line = shapes.add_chart(kinds.LINE, 0, 0, 9, 9, dated).chart
    line.value_axis.axis_title.text_frame.text = "Of the market"
    line.series[0].points[0].data_label.text_frame.text = "Peak"
    shapes.add_chart(kinds.BAR_STACKED, 0, 0, 9, 9, grouped)
    shapes.add_chart(kinds.BUBBLE, 0, 0, 9, 9, points)
    text = read(deck)[0].text
    assert "Value axis (left): Of the market" in text
    assert "| 2026-01-31 | 25% | Peak |" in text
    assert "(stacked bar)" in text
    assert "| 2026 / Q1 |  |\n| 2026 / Q2 | 5 |" in text
    assert "| X | Yield | Yield (size) |\n| --- | --- | --- |\n| 17 | 3.5 | 9 |" in text


def test_a_workbook_from_another_exporter_is_read():
    with zipfile.ZipFile(BytesIO(make.office(sheet(["a_x000D_\nb", 12])))) as archive:
        parts = {name.replace("/", "\\"): archive.read(name) for name in archive.namelist()}
    usual, strict = (
        b"schemas.openxmlformats.org/spreadsheetml/2006",
        b"purl.oclc.org/ooxml/spreadsheetml",
    )
    parts = {
        name: xml.replace(usual, strict).replace(b"_x005F", b"") for name, xml in parts.items()
    }
    assert text_of(documents.zipped(parts))[0] == '## Sheet\n"a\nb",12\n'


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(-999, 999), st.sampled_from(["0.0", ";;;", "0%"])),
        min_size=1,
        max_size=250,
    )
)
def test_each_number_gets_its_own_format(cells):
    book = sheet(*(["x", number] for number, _ in cells))
    for row, (_, code) in enumerate(cells, 1):
        book.active.cell(row, 2).number_format = code
    shown = {"0.0": "x,{:.1f}".format, ";;;": lambda n: "x", "0%": "x,{:.0%}".format}
    lines = "".join(page.text for page in read(book)).splitlines()
    assert lines[1:] == [shown[code](number) for number, code in cells]


def test_a_password_is_named_as_the_cause():
    with pytest.raises(MediaError, match="password"):
        media.inspect(
            BytesIO(documents.compound_file({"EncryptedPackage": b"x"})), filename="a.xlsx"
        )


def test_without_the_extra_what_worked_before_still_does(monkeypatch):
    monkeypatch.setitem(sys.modules, "anydoc", None)
    monkeypatch.setattr(sys, "frozen", True, raising=False)  # so that it is read in this process
    for name in [name for name in sys.modules if "media._readers." in name]:
        monkeypatch.delitem(sys.modules, name)
    assert media.inspect(BytesIO(documents.sample("odt"))).kind == "file"
    assert text_of(b"<p>Hello</p>", "a.html")[0] == "<p>Hello</p>"
    assert "Сумма 4471" in text_of(documents.mail().as_bytes())[0]
    with pytest.raises(MissingExtraError, match="'office' extra"):
        media.inspect(BytesIO(documents.sample("xlsx")))


def test_a_chart_of_office_2016_and_a_diagram_are_read():
    def level(*values):
        return "<lvl>" + "".join(f'<pt idx="{n}">{v}</pt>' for n, v in enumerate(values)) + "</lvl>"

    def point(id, text):
        return f'<pt modelId="{id}"><t><p><r><t>{text}</t></r></p></t></pt>'

    data = f'<strDim type="cat">{level("Start", "Tax")}</strDim><numDim type="val">{level(9, -2)}</numDim>'
    series = '<series layoutId="waterfall"><tx><txData><v>Cash</v></txData></tx><dataId val="0"/></series>'
    links = "".join(f'<Relationship Id="{n}" Type="x" Target="{n}.xml"/>' for n in "abc")
    drawings = '<chart r:id="a"/><relIds r:dm="b"/><chart r:id="c"/>'
    parts = {
        "word/document.xml": f"<w:document {nsdecls('w', 'r')}><w:body><w:p><w:r>"
        f"<w:drawing>{drawings}</w:drawing></w:r></w:p></w:body></w:document>",
        "word/_rels/document.xml.rels": f"<Relationships>{links}</Relationships>",
        "word/a.xml": f'<chartSpace><data id="0">{data}</data><chart>{series}</chart></chartSpace>',
        "word/b.xml": f'<d>{point(2, "Clerk")}{point(1, "Head")}<cxn srcId="1" destId="2"/></d>',
        "word/c.xml": "<cut",
    }
    text, (page,) = text_of(documents.zipped(parts))
    assert "(waterfall)\n\n| Category | Cash |\n| --- | --- |\n| Start | 9 |\n| Tax | -2 |" in text
    assert "- Head\n  - Clerk" in text
    assert page.losses == ("A chart or diagram in it is damaged.",)


def test_a_struck_cell_and_a_hidden_column_are_not_taken_for_current():
    book = sheet(["Pen", "SECRET", 5])
    book.active["A1"].font = openpyxl.styles.Font(strike=True)
    book.active.column_dimensions["B"].hidden = True
    assert read(book)[0].text == "## Sheet\n~~Pen~~,5\n\n[Left out: 1 hidden column]\n"


@pytest.mark.parametrize(
    ("seconds", "code", "shown"),
    [
        (90.5, "mm:ss.0", "00:01:30.5"),
        (59.75, "mm:ss.00", "00:00:59.75"),
        (59.999, "mm:ss.00", "00:01:00.00"),
        (129_600.25, "[h]:mm:ss.00", "36:00:00.25"),
        (46_082 * 86_400 - 0.25, "yyyy-mm-dd hh:mm:ss.00", "2026-02-28 23:59:59.75"),
    ],
)
def test_a_time_keeps_the_fraction_that_its_format_shows(seconds, code, shown):
    book = sheet([seconds / 86_400])
    book.active["A1"].number_format = code
    assert read(book)[0].text.split("\n")[1] == shown


def test_a_struck_number_is_marked():
    book = sheet([100, 0.25, 80])
    book.active["B1"].number_format = "0%"
    book.active["A1"].font = book.active["B1"].font = openpyxl.styles.Font(strike=True)
    assert "~~100~~,~~25%~~,80" in read(book)[0].text


def test_a_sheets_text_in_an_unknown_shape_is_added_and_reported():
    book = sheet(["Plan"])
    book.active.add_image(openpyxl.drawing.image.Image(BytesIO(PICTURE)))
    shape = b'<odd><t xmlns="urn:x">Draft only</t></odd></wsDr>'
    file = changed(book, "xl/drawings/drawing1.xml", lambda xml: xml.replace(b"</wsDr>", shape))
    text, (page,) = text_of(file.getvalue())
    assert "Draft only" in text
    assert page.losses


@pytest.mark.parametrize(
    ("source", "shown", "is_out_of_place"),
    [
        (RTF_BOX % 25, "[x] Paid", False),
        (RTF_BOX % 0, "[ ] Paid", False),
        (r"{\*\do\dptxbx{\dptxbxtext Urgent\par}}", "Urgent", False),
        (r"Caf\'e9 cr\u232?me {\*\unknown data}{\v SECRET}au lait", "Café crème au lait", False),
        (r"{\mmathPr\mmathFont34\mdispDef1}End", "End", False),
        (r"{\object Stray words}", "Stray words", True),
    ],
)
def test_rtf_keeps_its_fields_and_boxes_and_reports_what_is_out_of_place(
    source, shown, is_out_of_place
):
    text, (page,) = text_of(rf"{{\rtf1\ansi Start\par {source}\par}}".encode())
    assert shown in text
    assert bool(page.losses) == is_out_of_place


def test_the_controls_of_an_opendocument_form_show_their_values():
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "text", "form", "drawing")
    )
    xml = f"""<office:document-content {spaces}><office:body><office:text><office:forms><form:form>
    <form:checkbox form:id="a" form:label="Paid" form:current-state="checked"/>
    <form:text form:id="b" form:current-value="4471"/></form:form></office:forms>
    <text:p>Sum<drawing:control drawing:control="b"/></text:p><drawing:control drawing:control="a"/>
    </office:text></office:body></office:document-content>"""
    parts = {"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": xml}
    assert text_of(documents.zipped(parts))[0].split() == ["Sum", "4471", "[x]", "Paid"]
