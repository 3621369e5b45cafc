"""Documents that have one of everything that readers tend to lose.

No Python package writes the older formats, so `saved_by_libreoffice.zip` holds these same three
documents as LibreOffice saves them. To make it again, run `python -m tests.media.documents`.
"""

import datetime
import struct
import subprocess
import tempfile
import zipfile
from email.message import EmailMessage
from io import BytesIO
from pathlib import Path

import docx
import openpyxl
import pptx
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from pptx.chart.data import CategoryChartData

from tests.media import fixtures as make

PICTURE = make.saved(make.quadrants())
SAVED = Path(__file__).with_name("saved_by_libreoffice.zip")
SOURCES = {"docx": ("doc", "rtf", "odt"), "pptx": ("ppt", "odp"), "xlsx": ("xls", "ods")}


def form_field(kind, settings):
    return (
        f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:name w:val="{kind}"/>{settings}'
        f"</w:ffData></w:fldChar></w:r><w:r><w:instrText> {kind} </w:instrText></w:r>"
        '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


TERMS = (
    '<w:r><w:t>Days:</w:t></w:r><w:del w:id="7" w:author="Ann"><w:r><w:delText>30</w:delText></w:r>'
    "</w:del><w:r><w:t>45,price:</w:t></w:r><w:r><w:rPr><w:dstrike/></w:rPr><w:t>100</w:t></w:r>"
    '<w:r><w:t>80,m</w:t></w:r><w:r><w:rPr><w:position w:val="8"/></w:rPr><w:t>3</w:t></w:r>'
    + form_field(
        "FORMDROPDOWN",
        '<w:ddList><w:result w:val="1"/><w:listEntry w:val="Red"/><w:listEntry w:val="Green"/></w:ddList>',
    )
    + form_field("FORMCHECKBOX", "<w:checkBox><w:sizeAuto/><w:checked/></w:checkBox>")
)


def letter():
    word = docx.Document()
    word.sections[0].header.paragraphs[0].text = "Invoice 4471"
    word.sections[0].footer.paragraphs[0].text = "Registered in Leeds"
    line = word.add_paragraph("Cells 10")
    line.add_run("6").font.superscript = True
    line.add_run(" in H")
    line.add_run("2").font.subscript = True
    line.add_run("O, dose 5 ")
    line.add_run("m").font.name = "Symbol"
    word.add_comment(line.add_run("g"), "Make it 14 days", author="Ann")
    line.add_run("SECRET").font.hidden = True
    word.element.body.insert(-1, parse_xml(f"<w:p {nsdecls('w')}>{TERMS}</w:p>"))
    for item in "First", "Second":
        word.add_paragraph(item, "List Number")
    word.add_picture(BytesIO(PICTURE))
    word.add_table(2, 2).cell(1, 1).text = "Net"
    return word


def deck():
    slides, values = pptx.Presentation(), CategoryChartData()
    one, two, three = (slides.slides.add_slide(slides.slide_layouts[1]) for _ in range(3))
    for slide, title in (one, "One"), (two, "Two"), (three, "Three"):
        slide.shapes.title.text = title
    one.placeholders[1].text = "Cells 10"
    power = one.placeholders[1].text_frame.paragraphs[0].add_run()
    power.text = "6"
    power.font._element.set("baseline", "30000")
    one.notes_slide.notes_text_frame.text = "Speak slowly"
    one.shapes.add_picture(BytesIO(PICTURE), 0, 0)
    values.categories = ["May", "June"]
    values.add_series("Units", [1, 2.5])
    kind = pptx.enum.chart.XL_CHART_TYPE.COLUMN_CLUSTERED
    two.shapes.add_chart(kind, 0, 4_000_000, 3_000_000, 2_000_000, values)
    daily = CategoryChartData()
    daily.categories = [datetime.date(2026, 1, 2), datetime.date(2026, 1, 3)]
    daily.add_series("Visits", [4, 5])
    two.shapes.add_chart(kind, 4_000_000, 4_000_000, 3_000_000, 2_000_000, daily)
    dose = three.placeholders[1].text_frame.paragraphs[0].add_run()
    dose.text, dose.font.name = "mg", "Symbol"
    three.element.set("show", "0")
    return slides


def book():
    workbook = openpyxl.Workbook()
    prices, draft = workbook.active, workbook.create_sheet("Draft")
    prices.title, draft.sheet_state = "Prices", "hidden"
    for row in ["Pen", datetime.date(2026, 1, 2), 0.25, 1200], ["SECRET", 5], ["Ink", 7]:
        prices.append(row)
    for cell, code in ("B1", "dd/mm/yy"), ("C1", "0%"), ("D1", '"$"0.00'):
        prices[cell].number_format = code
    # So long that an XLS file stores it in several records.
    draft.append(["x" * 9000 + "я"])
    power = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6"))
    prices.append([power, "m", "Sold", 106])
    prices["B4"].font = openpyxl.styles.Font(name="Symbol")
    prices["C4"].font = openpyxl.styles.Font(strike=True)
    prices.row_dimensions[2].hidden = True
    prices["A1"].comment = openpyxl.comments.Comment("Excludes VAT", "Bo")
    prices.add_image(openpyxl.drawing.image.Image(BytesIO(PICTURE)), "F5")
    draft.append(["SECRET"])
    return workbook


def sample(suffix):
    if made := {"docx": letter, "pptx": deck, "xlsx": book}.get(suffix):
        return make.office(made())
    with zipfile.ZipFile(SAVED) as archive:
        return archive.read(f"sample.{suffix}")


def zipped(files):
    with zipfile.ZipFile(out := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()


def mail(subject="Счёт", body="Сумма 4471", attachments=None):
    message = EmailMessage()
    message["From"], message["Subject"] = "Anna <anna@example.com>", subject
    message.set_content(body, cte="base64")
    for name, data in (attachments or {}).items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message


def compound_file(tree):
    """Microsoft's container, as in an MSG file. `tree` maps names to bytes or to another tree."""
    end, none = 0xFFFFFFFE, 0xFFFFFFFF
    entries, small, small_links = [], b"", []

    def add(name, value):
        nonlocal small
        entry = {"name": name, "kind": 1, "right": none, "child": none, "start": 0, "size": 0}
        entries.append(entry)
        index = len(entries) - 1
        if isinstance(value, dict):
            for child in reversed([add(*item) for item in value.items()]):
                entries[child]["right"], entry["child"] = entry["child"], child
        else:
            assert 0 < len(value) < 4096
            first, count = len(small) // 64, -(-len(value) // 64)
            entry |= {"kind": 2, "start": first, "size": len(value)}
            small += value.ljust(count * 64, b"\0")
            small_links.extend([*range(first + 1, first + count), end])
        return index

    add("Root Entry", tree)
    entries[0] |= {"kind": 5, "start": 1, "size": len(small)}
    directory = b"".join(
        struct.pack(
            "<64sHBBIII36xIQ",
            *(e["name"].encode("utf-16-le"), 2 * len(e["name"]) + 2, e["kind"], 1),
            *(none, e["right"], e["child"], e["start"], e["size"]),
        )
        for e in entries
    )
    links, sectors, starts = [0xFFFFFFFD], b"", []
    for data in small, struct.pack(f"<{len(small_links)}I", *small_links), directory:
        count = -(-len(data) // 512)
        starts.append(len(links))
        links += [*range(len(links) + 1, len(links) + count), end]
        sectors += data.ljust(count * 512, b"\0")
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack(
        "<16x5H10x9I",
        *(0x3E, 3, 0xFFFE, 9, 6),
        *(1, starts[2], 0, 4096, starts[1], starts[2] - starts[1], end, 0, 0),
    )
    table = struct.pack(f"<{len(links)}I", *links)
    return header.ljust(512, b"\xff") + table.ljust(512, b"\xff") + sectors


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for source, suffixes in SOURCES.items():
            (path := Path(folder, f"sample.{source}")).write_bytes(sample(source))
            for suffix in suffixes:
                command = ["soffice", "--headless", "--convert-to", suffix, "--outdir", folder]
                subprocess.run([*command, path], check=True)
                files[f"sample.{suffix}"] = path.with_suffix(f".{suffix}").read_bytes()
    SAVED.write_bytes(zipped(files))
