"""What is read from a PDF page, and which pages ask for their image."""

import random
import re
from collections import Counter
from io import BytesIO

import pypdfium2
import pytest
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from multimodal_kit import media
from tests.media import fixtures as make
from tests.media.pdfs import raw_pdf

HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica{}>>"
LEDGER = [
    ["Item", "Debit", "Credit"],
    ["Rental", "700.00", ""],
    ["Refund", "", "55.00"],
    ["Late fee", "1,310.25", ""],
]
LEDGER_TEXT = "Item | Debit | Credit\nRental | 700.00 |\nRefund | | 55.00\nLate fee | 1,310.25 |"


def pages(data):
    return media.document_pages(BytesIO(data), media.PDF)


def drawn(*painters, **options):
    """A PDF with a page from each function of a canvas."""
    canvas = Canvas(out := BytesIO(), (600, 800), **options)
    for paint in painters:
        canvas.setFont("Helvetica", 10)
        paint(canvas)
        canvas.showPage()
    canvas.save()
    return out.getvalue()


def page_of(paint):
    return pages(drawn(paint))[0]


def written(*texts):
    """A page of (x, y, text), drawn in this order."""
    return page_of(lambda canvas: [canvas.drawString(*text) for text in texts])


def needs_image(page):
    return page.pictured or page.unreliable is not None


def mapped(shown, meanings, font=HELVETICA):
    """A page that shows these codes, in a font that says that they are `meanings`."""
    pairs = "".join(f"<{ord(c):02x}><{m.encode('utf-16-be').hex()}>" for c, m in meanings.items())
    table = (
        "/CIDInit/ProcSet findresource begin 12 dict begin begincmap 1 begincodespacerange<00><FF>"
        f"endcodespacerange {len(meanings)} beginbfchar {pairs} endbfchar endcmap end end"
    )
    content = f"BT /F 12 Tf 20 700 Td <{shown.encode('latin-1').hex()}> Tj ET"
    objects = [font.format("/ToUnicode 6 0 R"), ("", table)]
    return pages(raw_pdf(content, "/Font<</F 5 0 R>>", objects))[0]


def plain(content, **entries):
    objects = [HELVETICA.format(""), *entries.pop("objects", ())]
    return pages(raw_pdf(content, "/Font<</F 5 0 R>>", objects, **entries))[0]


@pytest.mark.parametrize("order", ["rows", "columns", "right to left"])
@pytest.mark.parametrize("headings", ["right", "left", "centred"])
@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_value_stays_in_its_column_however_the_table_was_drawn(order, headings, turn):
    cells = [(r, c, text) for r, row in enumerate(LEDGER) for c, text in enumerate(row) if text]
    cells.sort(key=lambda cell: {"rows": 0, "columns": cell[1]}.get(order, (cell[0], -cell[1])))

    def paint(canvas):
        canvas.translate(300, 400)
        canvas.rotate(turn)
        for row, column, text in cells:
            left, y = -250 + 150 * column, -18 * row
            if column and (row or headings == "right"):
                canvas.drawRightString(left + 130, y, text)
            elif column and headings == "centred":
                canvas.drawCentredString(left + 65, y, text)
            else:
                canvas.drawString(left, y, text)

    page = page_of(paint)
    assert (page.text, needs_image(page)) == (LEDGER_TEXT, False)


def test_cells_that_only_character_spacing_or_a_border_parts_stay_apart():
    assert plain("BT /F 10 Tf 50 700 Td (310.2) Tj 60 Tc (53) Tj ET").text == "310.25 | 3"

    def paint(canvas):
        canvas.grid([50, 84, 104, 124], [712, 698, 684, 670])
        for y, row in (701, ["Price", "Qty", "No."]), (687, ["310.25", "333", "120"]):
            for x, text in zip([52, 86, 106], row, strict=True):
                canvas.drawString(x, y, text)
        canvas.drawString(52, 673, "480.75")
        canvas.drawString(106, 673, "140")

    page = page_of(paint)
    assert page.text == "Price | Qty | No.\n310.25 | 333 | 120\n480.75 | | 140"
    assert not needs_image(page)


def test_a_cell_of_several_lines_stays_in_its_row():
    page = written(
        *((x, 700, text) for x, text in [(50, "Date"), (120, "Item"), (300, "Out"), (400, "In")]),
        (50, 680, "1 May"),
        (120, 680, "Rental of the hall for"),
        (120, 668, "the spring party"),
        (300, 680, "700.00"),
        *((x, 648, text) for x, text in [(50, "2 May"), (120, "Refund"), (400, "55.00")]),
    )
    assert page.text.splitlines()[1:] == [
        "1 May | Rental of the hall for the spring party | 700.00 |",
        "2 May | Refund | | 55.00",
    ]


def test_currency_signs_and_rows_of_dots_make_no_cells():
    page = written(
        *((x, 700, text) for x, text in [(230, "2025"), (300, "2024")]),
        *((x, 686, text) for x, text in [(50, "Sales" + "." * 44), (200, "$"), (235, "1,777")]),
        *((x, 686, text) for x, text in [(265, "$"), (305, "(20"), (330, ")")]),
    )
    assert page.text == "| 2025 | 2024\nSales ... | $1,777 | $(20)"


def test_a_table_whose_columns_cannot_be_told_asks_for_its_image():
    rows = [
        ("Rent", 200, "700.00"),
        ("Fee", 260, "5.00"),
        ("Tax", 200, "9.00"),
        ("Tip", 260, "2.00"),
    ]
    texts = [
        text
        for n, (label, x, amount) in enumerate(rows)
        for text in [(50, 700 - 14 * n, label), (x, 700 - 14 * n, amount)]
    ]
    assert "columns" in written(*texts).unreliable


def test_two_columns_of_prose_are_read_one_after_the_other():
    lines = [f"line {n} of the story goes on and on across its column" for n in range(40)]
    page = written(*((50 + 270 * (n // 20), 700 - 12 * (n % 20), t) for n, t in enumerate(lines)))
    assert (page.text.splitlines(), needs_image(page)) == (lines, False)


def test_an_exponent_is_not_fused_with_its_number():
    raised = "/F 7 Tf 4 Ts ({}) Tj /F 10 Tf 0 Ts".format
    content = f"BT /F 10 Tf 50 700 Td (10) Tj {raised(6)} ( or 2) Tj {raised(-3)} (.) Tj ET"
    assert plain(content).text == "10^6 or 2^-3."


def test_an_axis_title_is_one_line_and_what_is_off_the_page_is_left_out():
    page = plain(
        "BT /F 10 Tf 50 700 Td (A report that has a chart with a title on its side in it) Tj ET "
        "BT /F 10 Tf 0 1 -1 0 60 400 Tm (Net Sales 2025) Tj ET BT /F 10 Tf 900 50 Td (Draft) Tj ET"
    )
    assert page.text.splitlines()[1:] == ["Net Sales 2025"]


@pytest.mark.parametrize(
    ("shown", "meanings", "text"),
    [
        ("abc", {"a": "م", "b": "لا", "c": "س"}, "سلام"),
        ("abc", {"a": "م", "b": "\ufefc", "c": "س"}, "سلام"),
        ("ab", {"a": "لم", "b": "ع"}, "علم"),
        ("ab 1,250.75 cd", {"a": "ل", "b": "ك", "c": "ي", "d": "ف"}, "في 1,250.75 كل"),
        ("(ab) PDF 2 cd", {"a": "ם", "b": "ש", "c": "ל", "d": "ע"}, "על PDF 2 (שם)"),
        ("It is cd ab in this", {"a": "ם", "b": "ש", "c": "ל", "d": "ע"}, "It is שם על in this"),
    ],
)
def test_arabic_and_hebrew_are_in_the_order_of_reading(shown, meanings, text):
    assert mapped(shown, meanings).text == text


def test_signs_in_the_symbol_font_and_beyond_the_basic_plane_are_read():
    symbol = "<</Type/Font/Subtype/Type1/BaseFont/Symbol{}>>"
    assert mapped("5m", {"5": "5", "m": "\uf06d"}, symbol).text == "5μ"
    assert mapped("a x", {"x": "😀"}).text == "a 😀"


SENTENCE = "the total that is due for the rental of the hall is given below in full"


@pytest.mark.parametrize(
    "garble",
    [
        lambda letter: chr(0xE000 + ord(letter)),
        lambda letter: chr(ord(letter) - 94),
        lambda letter: chr(ord(letter) + 127),  # Cyrillic, taken for Latin-1
    ],
)
def test_a_page_whose_text_layer_is_junk_is_a_scan(garble):
    page = mapped(SENTENCE, {letter: garble(letter) for letter in set(SENTENCE) - {" "}})
    assert (page.pictured, page.scanned) == (True, True)
    assert page.unreliable or not page.text


def test_one_unreadable_digit_is_reported_but_a_bullet_is_not():
    page = mapped(f"{SENTENCE} 4471", {"7": "\ue037"})
    assert (page.text[-4:], page.scanned, bool(page.unreliable)) == ("44\ufffd1", False, True)
    assert mapped(f"* {SENTENCE}", {"*": "\ue001"}) == media.Page(f"• {SENTENCE}")


def test_the_values_of_a_form_stand_beside_their_labels():
    def paint(canvas):
        for row, label in enumerate(["Amount:", "Paid:", "Urgent:", "City:", "PIN:", "Notes:"]):
            canvas.drawString(50, 704 - 30 * row, label)
        form, at = canvas.acroForm, lambda row: {"x": 150, "y": 700 - 30 * row}
        form.textfield(name="amount", value="4471.20", height=16, **at(0))
        form.checkbox(name="paid", checked=True, size=14, **at(1))
        form.checkbox(name="c2", tooltip="Is urgent", size=14, **at(2))
        form.choice(
            name="city", value="2", options=[("Rome", "1"), ("Oslo", "2")], height=16, **at(3)
        )
        form.textfield(name="pin", value="1234", fieldFlags="password", height=16, **at(4))
        form.textfield(name="notes", height=16, **at(5))

    assert page_of(paint).text.splitlines() == [
        "Amount: | [amount: 4471.20]",
        "Paid: | [☑ paid]",
        "Urgent: | [☐ Is urgent]",
        "City: | [city: Oslo]",
        "PIN: | [pin: (hidden)]",
        "Notes:",
    ]


def test_notes_and_marks_are_read_and_only_ink_needs_the_image():
    def annotated(*annotations):
        listed = "".join(f"<</Type/Annot/Rect[50 695 75 712]{each}>>" for each in annotations)
        return plain("BT /F 10 Tf 50 700 Td (Never pay late) Tj ET", page=f"/Annots[{listed}]")

    page = annotated(
        "/Subtype/Text/T(Ann)/Contents(Check this)",
        "/Subtype/StrikeOut/QuadPoints[50 710 77 710 50 697 77 697]",
        "/Subtype/Text/F 2/Contents(Hidden)",
    )
    assert page == media.Page('Never pay late\n[Note by Ann: Check this]\n[Struck out: "Never"]')
    assert annotated("/Subtype/Ink/InkList[[50 700 70 710]]").pictured


def test_files_inside_a_pdf_are_reported_as_unread():
    document = pypdfium2.PdfDocument(make.pdf(["See the attachment"]))
    document.new_attachment("invoice.xml").set_data(b"<a/>")
    document.save(out := BytesIO())
    assert "attached" in pages(out.getvalue())[0].losses[0]


def bars(canvas):
    canvas.setFillColorRGB(0.1, 0.3, 0.8)
    for n, height in enumerate([40, 90, 65]):
        canvas.rect(100 + 40 * n, 300, 25, height, stroke=0, fill=1)


def flow_chart(canvas):
    for y in 500, 400, 300:
        canvas.rect(100, y, 120, 40)
    for y in 440, 340:
        canvas.line(160, y + 60, 160, y)
        canvas.lines([(156, y + 8, 160, y), (164, y + 8, 160, y)])


def shaded_table(canvas):
    canvas.setFillGray(0.9)
    for n in range(20):
        canvas.rect(50, 600 - 24 * n, 200 + 30 * (n % 4), 12, stroke=0, fill=1)
    canvas.grid(list(range(50, 500, 50)), list(range(130, 620, 12)))


@pytest.mark.parametrize(
    ("paint", "is_needed"),
    [
        (bars, True),
        (flow_chart, True),
        (lambda c: c.lines([(100, 300, 200, 380), (200, 380, 300, 320)]), True),
        (lambda c: c.drawImage(ImageReader(make.photo((60, 40))), 100, 300, 240, 160), True),
        (shaded_table, False),
        (lambda c: c.roundRect(40, 680, 400, 40, 6), False),
        (lambda c: [c.circle(45, 600 - 14 * n, 1.5, fill=1) for n in range(20)], False),
        (lambda c: c.drawImage(ImageReader(make.photo((60, 40))), 500, 740, 45, 30), False),
    ],
)
def test_only_a_picture_or_a_chart_asks_for_the_pages_image(paint, is_needed):
    page = page_of(lambda canvas: (canvas.drawString(50, 700, SENTENCE), paint(canvas)))
    assert (page.text, page.pictured, page.scanned) == (SENTENCE, is_needed, False)


def test_a_letterhead_is_shown_once_but_each_scan_is_a_scan():
    def under(seed, text):
        image = ImageReader(make.photo((60 + seed, 80), seed))
        return lambda c: (c.drawImage(image, 0, 0, 600, 800), c.drawString(50, 700, text))

    letter = pages(drawn(under(0, SENTENCE * 4), under(0, "Yours truly")))
    assert [(page.pictured, page.scanned) for page in letter] == [(True, False), (False, False)]
    assert all(page.scanned for page in pages(drawn(under(1, ""), under(2, ""), under(1, ""))))


@pytest.mark.parametrize("strength", [40, 128])
def test_a_pdf_with_only_an_owners_password_is_sent_decrypted(strength):
    lock = StandardEncryption("", "owner", canCopy=0, strength=strength)
    locked = drawn(lambda canvas: canvas.drawString(50, 700, "Total 4471"), encrypt=lock)
    for copy in media.unlocked_pdf(locked), media.sub_pdf(BytesIO(locked), [1]):
        assert (b"/Encrypt" in copy, pages(copy)[0].text) == (False, "Total 4471")
    never_locked = drawn(lambda canvas: canvas.drawString(0, 0, "/Encrypt"), pageCompression=0)
    assert media.unlocked_pdf(never_locked) is never_locked


def test_a_page_of_a_large_pdf_is_drawn_without_reading_the_rest():
    class Counted(BytesIO):
        total = 0

        def read(self, size):
            self.total += len(data := super().read(size))
            return data

    noise = "%" + random.Random(0).randbytes(4_000_000).hex()
    file = Counted(raw_pdf("1 0 0 rg 0 0 600 800 re f", objects=[("", noise)]))
    small = media.thumbnail(file, media.inspect(BytesIO(file.getvalue())), max_side=40)
    assert media.open_image(small.data).getpixel((5, 5)) == (255, 0, 0)
    assert file.total < 2_000_000


@pytest.mark.parametrize("seed", range(8))
def test_no_word_is_lost_or_repeated_wherever_it_is_drawn(seed):
    chance, drawn_words = random.Random(seed), []

    def paint(canvas):
        words = []
        for _ in range(chance.randrange(4)):
            xs, ys = (sorted(chance.sample(range(40, 560, 20), 4)) for _ in "xy")
            canvas.grid(xs, ys)
        spots = [(x, y) for y in range(500, 380, -12) for x in range(40, 540, 70)]
        spots = chance.sample(spots, chance.randrange(1, 60))
        spots.sort(key=chance.choice([lambda s: 0, lambda s: (-s[1], s), lambda s: (s[0], -s[1])]))
        for number, (x, y) in enumerate(spots):
            words.append(
                chance.choice(["{}", "w{}", "W{} $", "({})", "{} %", "• W{}"]).format(number)
            )
            canvas.setFontSize(chance.choice([6, 10, 10, 10]))
            canvas.drawString(
                x + chance.choice([0, 0, 18]), y + chance.choice([0, 0, 3]), words[-1]
            )
            if chance.random() < 0.1:
                canvas.drawString(x + 58, y, chance.choice("$%)•-"))
        drawn_words.append(" ".join(words))

    for page, text in zip(pages(drawn(*[paint] * 40)), drawn_words, strict=True):
        assert Counter(re.findall(r"\d+", page.text)) == Counter(re.findall(r"\d+", text))
