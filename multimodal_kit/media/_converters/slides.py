"""Each slide as Markdown."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import groupby, zip_longest
from typing import Any

from pptx import Presentation
from pptx.shapes.group import GroupShape


def sections(data: bytes) -> Iterator[list[str]]:
    for number, slide in enumerate(Presentation(BytesIO(data)).slides, 1):
        blocks = [f"<!-- Slide number: {number} -->", *_blocks(slide.shapes, slide.shapes.title)]
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes and notes.text.strip():
            blocks.append(f"### Notes:\n{_text(notes)}")
        yield [f"{block}\n\n" for block in blocks if block]


def _blocks(shapes: Iterable[Any], title: Any) -> Iterator[str]:
    """In reading order. The file has them in the order of drawing."""
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if isinstance(shape, GroupShape):
            yield from _blocks(shape.shapes, title)
        elif shape.has_text_frame:
            text = _text(shape.text_frame)
            yield f"# {text.lstrip()}" if text and shape == title else text
        elif getattr(shape, "has_table", False):
            yield _table([cell.text for cell in row.cells] for row in shape.table.rows)
        elif shape.has_chart:
            yield _chart(shape)
        elif shape.element.tag.endswith(("}pic", "}graphicFrame")):
            yield _picture(shape)


def _text(frame: Any) -> str:
    lines = ("  " * paragraph.level + _line(paragraph) for paragraph in frame.paragraphs)
    return "\n".join(lines).replace("\v", "\n").rstrip()


def _line(paragraph: Any) -> str:
    line, end = "", 0
    text: str = paragraph.text  # with line breaks and fields, which are not among the runs
    for address, runs in groupby(paragraph.runs, _address):
        words = "".join(run.text for run in runs)
        if (start := text.find(words, end)) >= 0:
            line += text[end:start] + (f"[{words}]({address})" if address else words)
            end = start + len(words)
    return line + text[end:]


def _address(run: Any) -> str | None:
    try:
        address: str | None = run.hyperlink.address
    except KeyError:  # an action, such as "next slide"
        return None
    return address if address and ":" in address else None


def _table(rows: Iterable[Iterable[object]]) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    rule = [["---"] * len(row) for row in cells[:1]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [*cells[:1], *rule, *cells[1:]])


def _cell(value: object) -> str:
    text = f"{value:.15g}" if isinstance(value, float) else str(value or "")
    return " ".join(text.split()).replace("|", r"\|")


def _chart(shape: Any) -> str:
    try:
        chart = shape.chart
        titled = chart.has_title and chart.chart_title.has_text_frame
        title = f": {chart.chart_title.text_frame.text}" if titled else ""
        columns = [["Category", *chart.plots[0].categories]]
        columns += [[series.name, *series.values] for series in chart.series]
    except Exception:  # python-pptx reads only the common kinds, and fails on others in many ways
        return _picture(shape)
    return f"### Chart{title}\n\n{_table(zip_longest(*columns))}"


def _picture(shape: Any) -> str:
    described = "".join(shape.element.xpath("*/p:cNvPr/@descr"))
    return f"![{_cell(described or shape.name)}](picture)"
