"""The pages of one session: its replay turn by turn, and the lineage of its assets.

The replay comes from history, so it is whole even where traces were off or have expired. The
lineage graph is laid out here, so the browser needs no library to draw it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from multimodal_kit import media
from multimodal_kit.assets import Asset
from multimodal_kit.sessions import HistoryMessage, Session
from multimodal_kit.tracing import Trace
from multimodal_kit.web.viewer.context import HtmlPage, ViewerRequest, link
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.html import Child, Html, badge, counted, facts, moment, tag
from multimodal_kit.web.viewer.rendering import media_badges, outcome, side_by_side

_TURNS_A_PAGE = 20
_TABS = {"session": "Replay", "lineage": "Lineage", "traces": "Traces"}


async def session_page(request: ViewerRequest) -> HtmlPage:
    session = request.session()
    rows = (await session.history()).rows
    turns = [list(turn) for _, turn in groupby(rows, lambda row: row.trace_id or row.turn)]
    wanted = request.param("turn")
    at = next((n for n, turn in enumerate(turns) if wanted and turn[0].trace_id == wanted), 0)
    last = max(len(turns) - 1, 0) // _TURNS_A_PAGE + 1
    page = min(max(request.number("page", at // _TURNS_A_PAGE + 1), 1), last)
    first = (page - 1) * _TURNS_A_PAGE
    shown = [
        await _turn(request, session, number, turn)
        for number, turn in enumerate(turns[first : first + _TURNS_A_PAGE], first + 1)
    ]
    steps = ("« First", 1), ("← Earlier", page - 1), ("Later →", page + 1), ("Last »", last)
    pager = tag(
        "p.pager",
        tag("span.quiet", counted(len(turns), "turn")),
        (
            tag("a.button", words, href=link("session", session, page=to))
            for words, to in steps
            if 1 <= to <= last and to != page
        ),
    )
    empty = tag("p.panel.empty", "This session has no messages.")
    body = [session_heading(session, "session"), shown or empty, pager]
    return HtmlPage(session.id, body, "sessions")


def session_heading(session: Session, current: str) -> Child:
    tabs = (
        tag("a", title, href=link(page, session), aria_current=page == current and "page")
        for page, title in _TABS.items()
    )
    return [
        tag("h1", tag("bdi", session.id), " ", tag("small", "of ", session.user)),
        tag("nav.tabs", tabs, aria_label="Session"),
    ]


async def _turn(
    request: ViewerRequest, session: Session, number: int, rows: Sequence[HistoryMessage]
) -> Html:
    trace_id = rows[0].trace_id
    trace = await request.store.traces.get(trace_id) if trace_id else None
    gallery = await Gallery.of(request, session, trace_id)
    began = moment(rows[0].message.created_at)
    about = _traced(trace, began) if trace else facts([began, badge("trace not captured")])
    return tag(
        "section.panel.turn",
        tag("header", tag("h2", f"Turn {number}"), about),
        await gallery.renderer.messages(row.message for row in rows),
        id=trace_id and f"turn-{trace_id}",
        tabindex=-1,
        data_step=True,
    )


def _traced(trace: Trace, began: Html) -> Child:
    calls = [span.attributes.get("media", []) for span in trace.spans if span.kind == "model"]
    fell_back = any(span.kind == "route" and span.name == "fallback" for span in trace.spans)
    marks = [*media_badges(calls[-1] if calls else []), *[badge("fallback", "route")] * fell_back]
    return [
        outcome(trace.spans[0], began, marks),
        tag("a.button", "Open trace", href=link("trace", id=trace.id)),
    ]


# Lineage.

_WIDTH, _HEIGHT, _ACROSS, _DOWN = 160, 136, 216, 152  # a node, and the grid, in pixels


class _Node(NamedTuple):
    found: Asset | Html
    gallery: Gallery
    parents: tuple[str, ...] = ()


async def lineage_page(request: ViewerRequest) -> HtmlPage:
    session = request.session()
    nodes = await _nodes(request, session)
    heading = session_heading(session, "lineage")
    if not nodes:
        return HtmlPage(
            session.id, [heading, tag("p.panel.empty", "It has no assets.")], "sessions"
        )
    made = [key for key, node in nodes.items() if node.parents] or list(nodes)
    chosen = requested if (requested := request.param("key")) in nodes and requested else made[-1]
    graph = tag("div.panel.graph", _graph(session, nodes, chosen, focus=chosen == requested))
    comparison = tag("section.panel.detail", _before_and_after(nodes, chosen))
    return HtmlPage(session.id, [heading, tag("div.split.even", graph, comparison)], "sessions")


async def _nodes(request: ViewerRequest, session: Session) -> dict[str, _Node]:
    """The graph's nodes, parents before children. Deleted parents and the library's are included."""
    rows = (await session.history()).rows
    first_trace = {ref.key: row.trace_id for row in reversed(rows) for ref in row.refs}
    own, nodes = Gallery(request, session, None), dict[str, _Node]()

    async def add_foreign(keys: Iterable[str], seen_with: str) -> None:
        for key in keys:
            if key not in nodes:
                gallery = await Gallery.of(request, session, first_trace.get(seen_with))
                nodes[key] = _Node(await gallery.find(key), gallery)

    for asset in await session.assets.list():
        await add_foreign(asset.parents, asset.key)
        nodes[asset.key] = _Node(own.permitted(asset), own, asset.parents)
    for key in reversed(first_trace):
        await add_foreign([key], key)
    return nodes


def _layout(nodes: Mapping[str, _Node]) -> dict[str, tuple[int, int]]:
    """Each node's position: right of all its parents, and in the rows of the rightmost one."""
    columns, children = dict[str, int](), defaultdict[str | None, list[str]](list)
    for key, node in nodes.items():
        parent = max(node.parents, key=columns.__getitem__, default=None)
        columns[key] = columns[parent] + 1 if parent else 0
        children[parent].append(key)
    places, row, waiting = {}, 0, children[None][::-1]
    while waiting:
        key = waiting.pop()
        places[key] = columns[key] * _ACROSS, row * _DOWN
        waiting += reversed(children[key])
        row += not children[key]
    return places


def _graph(session: Session, nodes: Mapping[str, _Node], chosen: str, focus: bool) -> Html:
    places = _layout(nodes)
    edges = [
        tag("path", d=_curve(places[parent], places[key]), data_chosen=key == chosen)
        for key, node in nodes.items()
        for parent in node.parents
    ]
    boxes = [
        tag(
            "a.node",
            _thumbnail(key, node),
            href=link("lineage", session, key=key),
            style="left:{}px;top:{}px;width:{}px;height:{}px".format(*places[key], _WIDTH, _HEIGHT),
            aria_current=key == chosen and "true",
            title=f"{key}, from {', '.join(node.parents)}" if node.parents else key,
            autofocus=focus and key == chosen,
            data_step=True,
        )
        for key, node in nodes.items()
    ]
    right, bottom = map(max, zip(*places.values(), strict=True))
    lines = tag("svg", edges, width=right + _WIDTH, height=bottom + _HEIGHT, aria_hidden="true")
    return tag("div", lines, boxes)


def _curve(start: tuple[int, int], end: tuple[int, int]) -> str:
    """The SVG path of an arrow from one node to another."""
    x1, y1, x2, y2 = start[0] + _WIDTH, start[1] + _HEIGHT // 2, end[0] - 2, end[1] + _HEIGHT // 2
    return f"M{x1} {y1}C{x1 + 40} {y1} {x2 - 40} {y2} {x2} {y2}m-6 -5l6 5l-6 5"


def _thumbnail(key: str, node: _Node) -> Child:
    asset = node.found
    if not isinstance(asset, Asset):
        return asset
    face = badge(asset.kind, asset.kind)
    if asset.kind in ("image", "video") or asset.mime_type == media.PDF:
        face = tag("img", src=f"{node.gallery.address(asset)}&side=small", alt="", loading="lazy")
    return [tag("span.face", face), tag("code", key), tag("small", asset.info.tool or "upload")]


def _before_and_after(nodes: Mapping[str, _Node], key: str) -> Child:
    def shown(node: _Node) -> Html:
        return node.gallery.original(node.found) if isinstance(node.found, Asset) else node.found

    node = nodes[key]
    parents = [nodes[parent] for parent in node.parents]
    if not parents:
        return [tag("h2", key), tag("div.parts", shown(node))]
    pair = side_by_side(("Before", [*map(shown, parents)]), ("After", shown(node)))
    return [tag("h2", key), pair, _wipe([parents[0], node])]


def _wipe(nodes: Sequence[_Node]) -> Child:
    """Two pictures of one shape, one over the other, with a slider between them."""
    layers, shapes = [], set()
    for asset, gallery, _ in nodes:
        if not isinstance(asset, Asset) or asset.kind != "image":
            return None
        shapes.add(round((asset.info.width or 1) / (asset.info.height or 1), 2))
        layers.append(tag("img", src=f"{gallery.address(asset)}&side=medium", alt=asset.key))
    if len(shapes) > 1:
        return None
    slider = tag("input", type="range", aria_label="Wipe between before and after")
    wipe = tag("div.wipe", layers, slider, style=f"--ratio:{shapes.pop()}")
    return [tag("h3", "One over the other"), wipe]
