import base64
import datetime
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import docx
import openpyxl
import pptx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multimodal_kit import Limits, MediaError, MediaLimitError, media
from tests.media import documents
from tests.media import fixtures as make


def pages(data, filename=None):
    found = media.inspect(BytesIO(data), filename=filename)
    read = media.document_pages(BytesIO(data), found.mime_type)
    assert (found.kind, found.pages) == ("document", len(read))
    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(
            ("name;price\nCafé crème à la française;3,50 €\nMüller, Größe;2\n", e)
            for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252")
        ),
        ("imię;miasto\nMałgorzata;Łódź\nPaweł;Gdańsk\n", "cp1250"),
        ("jméno;město\nJiří Dvořák;Plzeň\n", "cp1250"),
        ("Όνομα;Πόλη\nΓιώργος;Αθήνα\n", "cp1253"),
        ("ad;şehir\nAyşe Yılmaz;İstanbul\nÇağrı;Muğla\n", "cp1254"),
        ("שם;עיר\nדוד;ירושלים\n", "cp1255"),
        ("الاسم;المدينة\nمحمد;القاهرة\n", "cp1256"),
        ("vardas;miestas\nŽydrūnas;Klaipėda\n", "cp1257"),
        ("ชื่อ;เมือง\nสมชาย;กรุงเทพ\n", "cp874"),
        ("Total: £12.50\n", "cp1252"),
        *(("name,city\nJosé,Zürich\n", e) for e in ("utf-16-le", "utf-16-be", "utf-32")),
        ("\ufeffname,city\n", "utf-32-be"),
        ("10%\b\b\b20%\a\n", "ascii"),
        ("BMI,age\n22,40\n", "ascii"),
        ("姓名,城市\n张三,北京\n", "gbk"),
        ("Имя;Город\nИван;Москва\n", "cp1251"),
        ("名前,都市\n山田,東京です\n", "cp932"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(text, encoding):
    assert pages(text.replace("\n", "\r\n").encode(encoding), "table.csv")[0].text == text.lstrip(
        "\ufeff"
    )


@given(st.text("ab \né漢", min_size=1), st.integers(1, 900))
def test_paging_loses_nothing(text, times):
    read = pages((text * times).encode())
    assert "".join(page.text for page in read) == text * times
    assert max(len(page.text) for page in read) <= 3000


def test_source_code_is_text_and_unknown_bytes_are_a_file():
    assert pages(b"export const a = 1\n", "a.ts")[0].text == "export const a = 1\n"
    assert media.inspect(BytesIO(bytes(range(256))), filename="a.txt").kind == "file"


def test_a_pdfs_pages_are_text_or_scans():
    data = make.pdf(["First page", make.screenshot(), ""])
    assert [page[:3] for page in pages(data)] == [
        ("First page", False, False),
        ("", True, True),
        ("", False, False),
    ]
    assert [page.text for page in pages(media.sub_pdf(BytesIO(data), [3, 1]))] == ["", "First page"]

    def render(number):
        cuts, types = [media.Cut(None, (400, 600))], ["image/png"]
        return media.cut_page(BytesIO(data), number, lambda _: cuts, types=types, max_bytes=10**6)[
            0
        ]

    with ThreadPoolExecutor(4) as threads:
        assert {(page.width, page.height) for page in threads.map(render, [1, 2, 3] * 4)} == {
            (400, 566)
        }


def test_office_files_keep_their_tables_slides_and_values():
    word = docx.Document()
    word.add_heading("Offer")
    word.add_table(1, 2).rows[0].cells[1].text = "Größe"
    assert "# Offer" in pages(make.office(word))[0].text
    assert "Größe |" in pages(make.office(word))[0].text

    deck = pptx.Presentation()
    for title in "One", "Two":
        deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = title
    assert ["Two" in page.text for page in pages(make.office(deck))] == [False, True]

    book = openpyxl.Workbook()
    book.active.append(["007", "NA", None, 0.1 + 0.2, datetime.date(2026, 1, 2), 0.25, 501])
    book.active["F1"].number_format, book.active["G1"].number_format = "0%", "00000"
    assert pages(make.office(book))[0].text == "## Sheet\n007,NA,,0.3,2026-01-02,25%,00501\n"


@pytest.mark.parametrize(
    ("data", "filename", "cause"),
    [
        (make.pdf(["Secret"], password="key"), None, "password"),
        (make.pdf(["Text"])[:500], None, "damaged"),
        (b"<html>Not found</html>", "report.pdf", "error page"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "a.xlsx", "damaged"),
        (make.office(docx.Document())[:9000], "a.docx", "damaged"),
    ],
    ids=["locked-pdf", "cut-pdf", "not-a-pdf", "cut-xlsx", "cut-docx"],
)
def test_a_locked_or_damaged_file_names_the_cause(data, filename, cause):
    with pytest.raises(MediaError, match=cause):
        media.inspect(BytesIO(data), filename=filename)


def test_too_many_pages_or_unpacked_bytes_are_refused():
    with pytest.raises(MediaLimitError, match="max_pages"):
        media.inspect(BytesIO(make.pdf(["a"] * 3)), limits=Limits(max_pages=2))
    packed = BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * 2_000_000)
    with pytest.raises(MediaLimitError, match="unpacked"):
        media.inspect(packed, limits=Limits(max_decoded_bytes=1_000_000))


def test_whatever_has_a_picture_has_a_thumbnail():
    video = make.recording("mp4", video="libx264", pictures=make.slides(["a"], 3))
    for data, has_one in (
        (make.svg('<rect width="9" height="9"/>'), True),
        (make.pdf(["a"]), True),
        (video, True),
        (b"a", False),
    ):
        small = media.thumbnail(BytesIO(data), media.inspect(BytesIO(data)), max_side=100)
        assert 98 <= max(small.width, small.height) <= 100 if has_one else small is None


@pytest.mark.parametrize("padding", [1, 40])
def test_an_export_that_is_padded_with_nul_is_text(padding):
    text = "name,city\nJosé{},Zürich\n"
    assert pages(text.format("\0" * padding).encode(), "a.csv")[0].text == text.format("")


def test_what_comes_first_in_a_file_does_not_hide_its_type():
    assert pages(b"Warning: headers sent\n" + make.pdf(["Total"]), "a.pdf")[0].text == "Total"
    assert "# Title" in pages(make.svg("") + b"\n# Title", "README.md")[0].text


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (12, '0"%"', "12%"),
        (12.5, r"0.0\%", "12.5%"),
        (1234567890123450, "0", "1234567890123450"),
        (datetime.timedelta(hours=30, seconds=5), "[h]:mm:ss", "30:00:05"),
        ("=A1*2", "General", "=A1*2"),
    ],
)
def test_a_cell_is_neither_misread_nor_lost(value, number_format, shown):
    book = openpyxl.Workbook()
    book.active.append([1, value])
    book.active["B1"].number_format = number_format
    assert pages(make.office(book))[0].text == f"## Sheet\n1,{shown}\n"


def test_xml_is_read_in_the_encoding_that_it_declares():
    xml = '<?xml version="1.0" encoding="ISO-8859-2"?><a>Paweł Wąsik</a>'
    assert pages(xml.encode("iso8859-2"), "a.xml") == [media.Page(xml)]


@pytest.mark.parametrize("filename", ["a.html", "export.xls"])
def test_html_is_what_a_browser_shows(filename):
    html = """<html><title>Offer</title><style>p {color: red}</style><script>let a</script>
    <h1>Offer</h1><p>10<sup>6</sup> <a href="https://example.com/">cells</a><p hidden>SECRET
    <p><span style="display: none">SECRET</span><input type=checkbox checked>Yes<o:p>!</o:p>
    <table><tr><td rowspan=2>Both<td>1<tr><td>2</table><ol start=7><li>Seven</ol></html>After"""
    assert pages(html.encode(), filename)[0].text.strip().split("\n\n") == [
        "# Offer",
        "10<sup>6</sup> [cells](https://example.com/)",
        "[x] Yes!",
        "| Both | 1 |\n| --- | --- |\n|  | 2 |",
        "7. Seven",
        "After",
    ]


@pytest.mark.parametrize(
    ("html", "shown"),
    [
        ("0<div>12</div>\n<div>34</div><section>5</section><li>6<li>7", "0\n12\n34\n5\n6\n7"),
        ("<svg><text><tspan x=0>1</tspan><tspan x=0>2</tspan></text></svg>", "1\n2"),
        ("<dl><dt>1<dd>2</dl>", "1\n2"),
        ("<pre><div>1</div>2<br>3</pre>", "```\n1\n2\n3\n```"),
        ('<p style="display:flex"><span>1</span><span>2</span>', "1\n2"),
        ("<ul><li>1</li><ul><li>2</ul><li>3</ul>", "- 1\n  - 2\n- 3"),
        (
            "<table><form><tr><td><div>1</div><div>2</div><td>3</form></table>",
            "| 1<br>2 | 3 |\n| --- | --- |",
        ),
        ('5 <font face="Symbol, serif">m</font>g', "5 μg"),
        ('<span style="text-decoration:line-through">100</span>80', "~~100~~80"),
        ("<style>p .a {vertical-align:super}</style><p>10<span class=a>6</span>", "10<sup>6</sup>"),
        (
            "<style>.a {position:relative;top:.3em}</style>H<span class=a>2</span>O",
            "H<sub>2</sub>O",
        ),
        (
            "<style>#a {display:block} .a {display:none}</style><p class=a id=a>1<p class=a>2",
            "1\n\n[Hidden: 2]",
        ),
        ("<style>@media print {p {display:none}} p:::{</style><p>1", "1"),
        ("<style>ul {display:none}</style><ul><li>1</ul>", "- [Hidden: 1]"),
    ],
)
def test_boxes_and_styles_keep_a_pages_values_apart(html, shown):
    (page,) = pages(f"<html>{html}".encode(), "a.html")
    assert (page.text.strip(), page.losses) == (shown, ())


def test_a_picture_that_a_page_only_links_to_is_reported():
    (page,) = pages(b'<p>Sales <img alt="chart" src="sales.png">', "a.html")
    assert (page.text, len(page.losses)) == ("Sales ![chart]()\n", 1)


def test_a_frame_or_recording_in_a_page_is_reported():
    (page,) = pages(b'<p>See <iframe src="a.html"></iframe><iframe width=0></iframe>', "a.html")
    assert (page.text, len(page.losses)) == ("See [Embedded iframe]\n", 1)


def test_a_mail_that_claims_latin_1_keeps_its_euro_sign():
    head = b"From: a@example.com\nSubject: Fee\nContent-Type: text/plain; charset=ISO-8859-1\n\n"
    assert "“5 €”" in pages(head + "“5 €”".encode("cp1252"), "a.eml")[0].text


def test_an_e_book_is_read_in_the_order_of_its_spine():
    items = '<item id="a" href="a%20b.xhtml"/><item id="c" href="c.xhtml"/>'
    book = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfile full-path="text/book.opf"/></container>',
        "text/book.opf": f'<package>{items}<itemref idref="c"/><itemref idref="a"/></package>',
        "text/a b.xhtml": '<html><head><title/></head><body>End <img src="../p.png"/></body></html>',
        "text/c.xhtml": '<html><link rel="stylesheet" href="s.css"/><h1>Start<b>1</b></h1></html>',
        "text/s.css": "b {vertical-align: super}",
        "p.png": documents.PICTURE,
    }
    assert (
        pages(documents.zipped(book))[0].text == "# Start**<sup>1</sup>**\n\nEnd ![](picture-1)\n"
    )


def test_a_notebook_shows_its_cells_and_outputs_without_base64():
    plot = {"image/png": base64.b64encode(documents.PICTURE).decode(), "text/plain": "<Figure>"}
    outputs = [{"text": ["4", "\n"]}, {"data": plot}, {"ename": "E", "traceback": ["\x1b[31mOops"]}]
    cells = [{"cell_type": "code", "source": ["plot()"], "outputs": outputs}]
    notebook = {"cells": [*cells, {"cell_type": "markdown", "source": "Conclusion"}]}
    assert pages(json.dumps(notebook).encode())[0].text.strip().split("\n\n") == [
        "```\nplot()\n```",
        "Output:\n4",
        "Output:\n![](picture-1)",
        "Output:\nOops",
        "Conclusion",
    ]


@pytest.mark.parametrize(
    "text", [b"From: me\nReceived: 5 boxes\n\na=20b\n", b'{"cells": [{"cell_type": "T"}]}']
)
def test_text_that_only_begins_like_a_mail_or_a_notebook_stays_as_it_is(text):
    assert pages(text)[0].text == text.decode()


def test_a_long_exported_table_keeps_its_columns():
    html = "<table>" + "<tr><td colspan=2>a<br>b<td>10<sup>6</sup>" * 2500
    text = "".join(page.text for page in pages(html.encode()))
    assert text.count("| a b |  | 10<sup>6</sup> |\n") == 2500
