"""The pictures, charts and diagrams of Office files. A chart becomes a table of its values."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from multimodal_kit.media._readers.content import markdown_table, one_line
from multimodal_kit.media._readers.ooxml import (
    Element,
    Package,
    choose_alternatives,
    diagram,
    drawn_text,
    first,
    formatted,
    general,
    is_true,
    local_name,
)

_GRAPHICS = "{*}blip", "{*}imagedata", "{*}chart", "{*}relIds", "{*}textpath", "{*}contentPart"
_PLAIN_FORMAT = re.compile(r"General|[#0,.]*", re.IGNORECASE)  # it would only round what is drawn
_AXES = {
    "catAx": "Category axis",
    "dateAx": "Date axis",
    "valAx": "Value axis",
    "serAx": "Series axis",
    "axis": "Axis",
}
_SIDES = {"b": " (bottom)", "t": " (top)", "l": " (left)", "r": " (right)"}

Points = dict[int, str]


class _Series(NamedTuple):
    heading: str
    """Of the column of categories."""
    categories: Points
    columns: list[tuple[str, Points]]


def graphics(drawing: Element, package: Package, part: str) -> Iterator[str]:
    """The text for each picture, chart and diagram inside an element."""
    described: Element = next(drawing.iter("{*}docPr", "{*}cNvPr", "{*}shape"), {})
    alt = described.get("descr") or described.get("title") or described.get("alt") or ""
    for element in drawing.iter(*_GRAPHICS):
        name = local_name(element)
        attribute = {"blip": "embed", "relIds": "dm"}.get(name, "id")
        to = package.follow(part, element, attribute) or package.follow(part, element, "link")
        if name == "textpath":  # WordArt and watermarks
            yield element.get("string", "")
        elif name == "contentPart":
            yield "[Handwriting]" + package.content.loss("Handwriting in it was not read.")
        elif local_name(element.getparent()) == "buBlip":  # a list's bullet
            continue
        elif to is None or to.is_external:
            if to or name != "imagedata":
                lost = "A picture or chart is not stored in the file, and was not read."
                yield f"![{one_line(alt)}]()" + package.content.loss(lost)
        elif name in ("chart", "relIds"):
            try:
                yield (
                    _Chart(package, to.target).text()
                    if name == "chart"
                    else diagram(package, to.target)
                )
            except (
                SyntaxError,
                ValueError,
                RecursionError,
            ):  # the rest of the document is still good
                yield "[Chart]" + package.content.loss("A chart or diagram in it is damaged.")
        else:
            yield package.picture(to.target, alt)


class _Chart:
    """Reads both the classic charts and those of Office 2016, such as waterfalls and treemaps."""

    def __init__(self, package: Package, part: str) -> None:
        self._package, self._part, self._root = package, part, package.xml(part)
        choose_alternatives(self._root)
        system = first(self._root, "date1904")
        self._from_1904 = system is not None and is_true(system.get("val", "1"))

    def text(self) -> str:
        root = self._root
        plots = [e for e in root.iter("{*}ser", "{*}series") if not is_true(e.get("hidden"))]
        plots = [plot for plot in plots if "filtered" not in plot.getparent().tag]
        kinds = ", ".join(dict.fromkeys(map(_kind, plots)))
        title = self._title(root.find("{*}chart"))
        blocks = [f"### Chart{kinds and f' ({kinds})'}{title and f': {title}'}"]
        blocks.append(
            "\n".join(filter(None, map(self._axis, root.iter(*(f"{{*}}{a}" for a in _AXES)))))
        )
        series = [self._series(plot, number) for number, plot in enumerate(plots, 1)]
        for (heading, categories), group in groupby(series, lambda each: each[:2]):
            columns = [column for each in group for column in each.columns]
            indexes = sorted(set(categories).union(*(points for _, points in columns)))
            rows = [
                [categories.get(n, "" if categories else str(n + 1))]
                + [points.get(n, "") for _, points in columns]
                for n in indexes
            ]
            blocks.append(markdown_table([[heading, *(name for name, _ in columns)], *rows]))
        blocks += (self._words(label) for label in root.iter("{*}trendlineLbl"))
        for shapes in self._package.related(self._part, "chartUserShapes"):
            blocks.append(drawn_text(self._package.xml(shapes), self._package, shapes))
        return "\n\n".join(filter(None, blocks))

    def _words(self, element: Element) -> str:
        """Text that is either typed in the chart or taken from a cell."""
        if element is None:
            return ""
        cells = " ".join(value.text or "" for value in element.iter("{*}v"))
        return one_line(drawn_text(element, self._package, self._part) or cells)

    def _title(self, owner: Element) -> str:
        return "" if owner is None else self._words(owner.find("{*}title"))

    def _axis(self, axis: Element) -> str:
        facts = [self._title(axis)]
        for name, words in ("min", "from"), ("max", "to"), ("builtInUnit", "labelled in"):
            if (setting := first(axis, name)) is not None:
                facts.append(f"{words} {general(setting.get('val', ''))}")
        if first(axis, "logBase") is not None:
            facts.append("logarithmic")
        facts.append(self._words(first(axis, "dispUnitsLbl")))
        side = first(axis, "axPos")
        name = _AXES[local_name(axis)] + ("" if side is None else _SIDES.get(side.get("val"), ""))
        return f"{name}: {', '.join(filter(None, facts))}" if any(facts) else ""

    def _series(self, plot: Element, number: int) -> _Series:
        name = self._words(plot.find("{*}tx")) or plot.findtext("{*}tx//{*}f") or f"Series {number}"
        sources = {local_name(child): child for child in plot}
        if "dataId" in sources:
            for data in self._root.iter("{*}data"):
                if data.get("id") == sources["dataId"].get("val"):
                    sources |= {"cat" if d.get("type") == "cat" else "val": d for d in data}
        columns = [(name, self._points(sources.get("val", sources.get("yVal"))))]
        if "bubbleSize" in sources:
            columns.append((f"{name} (size)", self._points(sources["bubbleSize"])))
        labels = self._points(first(plot, "datalabelsRange"))
        for label in plot.iter("{*}dLbl"):
            typed = re.sub(r"\[[A-Z ]+\]", "", self._words(label.find("{*}tx")))  # less its fields
            if typed.strip(" ,;"):
                labels[int(first(label, "idx").get("val"))] = typed
        if labels:
            columns.append((f"{name} (label)", labels))
        if "xVal" in sources:
            return _Series("X", self._points(sources["xVal"]), columns)
        dates = "yyyy-mm-dd" if first(self._root, "dateAx") is not None else ""
        return _Series("Category", self._points(sources.get("cat"), dates), columns)

    def _points(self, source: Element, usual_format: str = "") -> Points:
        """The values that the chart keeps of some cells, by index."""
        if source is None:
            return {}
        if first(source, "pt") is None:  # a script wrote it, and only named the cells
            cells = source.findtext(".//{*}f")
            return {0: f"the cells {cells}"} if cells else {}
        levels = [self._level(level, usual_format) for level in source.iter("{*}lvl")]
        points, *groups = levels or [self._level(source, usual_format)]
        for group in groups:  # a group's name is stored once, at its first category
            name = ""
            for index in sorted(points):
                name = group.get(index, name)
                points[index] = " / ".join(filter(None, (name, points[index])))
        return points

    def _level(self, level: Element, usual_format: str) -> Points:
        points = {int(p.get("idx", 0)): "".join(p.itertext()).strip() for p in level.iter("{*}pt")}
        holder = first(level, "pt")
        if holder is None or not any(
            "num" in e.tag.rpartition("}")[2] for e in holder.iterancestors()
        ):
            return points
        code = level.get("formatCode") or level.findtext(".//{*}formatCode") or ""
        if not (code := usual_format if _PLAIN_FORMAT.fullmatch(code) else code):
            return {index: general(value) for index, value in points.items()}
        shown = formatted(((value, code) for value in points.values()), from_1904=self._from_1904)
        return {n: text or points[n] for n, text in zip(points, shown, strict=True)}


def _kind(plot: Element) -> str:
    chart = plot.getparent()
    kind: str = plot.get("layoutId") or local_name(chart).removesuffix("Chart")
    grouping = chart.find("{*}grouping")
    stacking = {"stacked": "stacked ", "percentStacked": "100% stacked "}
    return ("" if grouping is None else stacking.get(grouping.get("val"), "")) + kind
