"""The lineage of a session's assets: which was made from which, and in which turn.

The graph is laid out here, so the browser needs no library to draw it. An asset's own record of its
parents is erased with it, so a deleted step is placed by the call that made it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from multimodal_kit import media
from multimodal_kit.assets import Asset
from multimodal_kit.messages import MediaPart, ToolCallPart
from multimodal_kit.sessions import Session
from multimodal_kit.web.viewer.context import HtmlPage, ViewerRequest, link
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.html import Child, Html, badge, facts, tag
from multimodal_kit.web.viewer.rendering import side_by_side
from multimodal_kit.web.viewer.replay import LoggedTurn, session_heading, title_of, turns_of

_WIDTH, _HEIGHT, _ACROSS, _DOWN = 160, 136, 204, 152  # a node, and the grid, in pixels


class _Origin(NamedTuple):
    """Where a key first appears."""

    turn: LoggedTurn
    call: ToolCallPart | None
    """The call whose result it is in."""


class _Node(NamedTuple):
    found: Asset | Html
    gallery: Gallery
    parents: tuple[str, ...]
    origin: _Origin | None

    @property
    def maker(self) -> str:
        if isinstance(self.found, Asset):
            return self.found.info.tool or "upload"
        return self.origin.call.name if self.origin and self.origin.call else ""


async def lineage_page(request: ViewerRequest) -> HtmlPage:
    session = request.session()
    info = await session.info()
    nodes = await _nodes(request, session, _origins(await turns_of(session, info)))
    title, heading = title_of(session, info), session_heading(session, info, "lineage")
    if not nodes:
        return HtmlPage(title, [heading, tag("p.panel.empty", "It has no assets.")], "sessions")
    made = [key for key, node in nodes.items() if node.parents] or list(nodes)
    chosen = requested if (requested := request.param("key")) in nodes and requested else made[-1]
    graph = tag("div.panel.graph", _graph(session, nodes, chosen, focus=chosen == requested))
    about = [tag("h2", chosen), _provenance(session, nodes[chosen])]
    comparison = tag("section.panel.detail", about, _before_and_after(nodes, chosen))
    return HtmlPage(title, [heading, tag("div.split.even", graph, comparison)], "sessions")


def _origins(turns: Sequence[LoggedTurn]) -> dict[str, _Origin]:
    origins, calls = dict[str, _Origin](), dict[str, ToolCallPart]()
    for turn in turns:
        for message in (each.message for each in turn.messages):
            calls.update((call.id, call) for call in message.tool_calls)
            for result in message.tool_results:
                for key in (part.key for part in result.content if isinstance(part, MediaPart)):
                    origins.setdefault(key, _Origin(turn, calls.get(result.call_id)))
            for part in message.media:
                origins.setdefault(part.key, _Origin(turn, None))
    return origins


async def _nodes(
    request: ViewerRequest, session: Session, origins: Mapping[str, _Origin]
) -> dict[str, _Node]:
    """The graph's nodes, parents before children. Deleted, rewound and the library's are included."""
    own, found = Gallery(request, session, None), dict[str, _Node]()
    live = {asset.key: asset for asset in await session.assets.list(rewound=True)}

    async def node_of(key: str, seen_with: str) -> _Node:
        origin = origins.get(key)
        if asset := live.get(key):
            return _Node(own.permitted(asset), own, asset.parents, origin)
        near = origin or origins.get(seen_with)
        gallery = await Gallery.of(request, session, near.turn.trace_id if near else None)
        shown = await gallery.find(key)
        if origin and origin.call and not isinstance(shown, Asset):
            named = (
                word for word in _strings(origin.call.arguments) if word in origins or word in live
            )
            given = await _given_to(request, session, origin.turn, origin.call) or named
            return _Node(shown, gallery, tuple(k for k in dict.fromkeys(given) if k != key), origin)
        return _Node(shown, gallery, (), origin)

    nodes: dict[str, _Node] = {}
    waiting = [(key, key) for key in reversed([*origins, *live])]
    while waiting:  # depth first; a node is placed when it comes up again, after its parents
        key, child = waiting.pop()
        if key not in found:
            found[key] = await node_of(key, child)
            waiting += [(key, child), *((p, key) for p in found[key].parents if p not in found)]
        elif key not in nodes:
            parents = tuple(parent for parent in found[key].parents if parent in nodes)
            nodes[key] = found[key]._replace(parents=parents)
    return nodes


async def _given_to(
    request: ViewerRequest, session: Session, turn: LoggedTurn, call: ToolCallPart
) -> list[str]:
    """The keys of the assets that a call received, if its trace is there to say."""
    trace = await request.store.traces.get(turn.trace_id or "", user=session.user)
    spans = (s for s in (trace.spans if trace else ()) if s.attributes.get("call_id") == call.id)
    return [key for span in spans for key in span.attributes.get("assets", ())]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _provenance(session: Session, node: _Node) -> Html:
    if node.origin is None:
        return facts([node.maker, "in no message"])
    turn = node.origin.turn
    return facts(
        [
            node.maker,
            tag("a", f"Turn {turn.number}", href=turn.address(session)),
            tag("a", "Trace", href=link("trace", id=turn.trace_id)) if turn.has_trace else None,
            badge("rewound") if turn.is_rewound else None,
        ]
    )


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
            data_focus=focus and key == chosen,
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
    asset, turn = node.found, node.origin and node.origin.turn
    when = f"turn {turn.number}{', rewound' * turn.is_rewound}" if turn else ""
    made = tag("small", " · ".join(filter(None, (node.maker, when))))
    if not isinstance(asset, Asset):
        return [asset, made]
    face = badge(asset.kind, asset.kind)
    if asset.kind in ("image", "video") or asset.mime_type == media.PDF:
        face = tag("img", src=f"{node.gallery.address(asset)}&side=small", alt="", loading="lazy")
    return [tag("span.face", face), tag("code", key), made]


def _before_and_after(nodes: Mapping[str, _Node], key: str) -> Child:
    def shown(node: _Node) -> Html:
        return node.gallery.original(node.found) if isinstance(node.found, Asset) else node.found

    node = nodes[key]
    parents = [nodes[parent] for parent in node.parents]
    if not parents:
        return tag("div.parts", shown(node))
    pair = side_by_side(("Before", [*map(shown, parents)]), ("After", shown(node)))
    return [pair, _wipe([parents[0], node])]


def _wipe(nodes: Sequence[_Node]) -> Child:
    """Two pictures of one shape, one over the other, with a slider between them."""
    layers, shapes = [], set()
    for asset, gallery, *_ in nodes:
        if not isinstance(asset, Asset) or asset.kind != "image":
            return None
        shapes.add(round((asset.info.width or 1) / (asset.info.height or 1), 2))
        layers.append(tag("img", src=f"{gallery.address(asset)}&side=medium", alt=asset.key))
    if len(shapes) > 1:
        return None
    slider = tag("input", type="range", aria_label="Wipe between before and after")
    wipe = tag("div.wipe", layers, slider, style=f"--ratio:{shapes.pop()}")
    return [tag("h3", "One over the other"), wipe]
