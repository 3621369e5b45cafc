"""What one model call was shown of each asset, beside the original."""

from itertools import pairwise

from multimodal_kit.assets import Asset, Derived
from multimodal_kit.context.forms.keeping import Manifest
from multimodal_kit.messages import Sighting
from multimodal_kit.tracing import Span
from multimodal_kit.web.viewer import figures
from multimodal_kit.web.viewer.figures import absent, badge, counted
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.markup import Child, Html, tag
from multimodal_kit.web.viewer.visit import link

_LABELS = 20  # a long session has thousands
_CAPTION = 40  # a shorter text before a file, such as a frame's time, is kept with it
_FORMS = {
    "original": "sent as it is",
    "rendition": "sent as a rendition",
    "text": "sent as text",
    "label": "label only",
}


async def what_was_sent(gallery: Gallery, span: Span) -> Child:
    sightings = [Sighting.model_validate(seen) for seen in span.attributes.get("media", ())]
    sightings.reverse()  # the newest is the likeliest to matter
    labels = [seen for seen in sightings if seen.form == "label"]
    listed = labels if gallery.visit.asked("labels") else labels[:_LABELS]
    shown = [seen for seen in sightings if seen.form != "label"] + listed
    altered = bool(span.attributes.get("media_altered"))
    cards = [await _card(gallery, seen, altered) for seen in shown]
    if altered:
        cards.insert(0, figures.altered())
    if older := len(labels) - len(listed):
        everything = link("trace", id=span.trace.id, span=span.id, labels="all")
        cards.append(
            tag("h3", tag("a", f"Show {older:,} more that were not sent", href=everything))
        )
    return [tag("h3", "What the model saw"), cards or tag("p.quiet", "No media was in this call.")]


async def _card(gallery: Gallery, seen: Sighting, altered: bool) -> Html:
    found = await gallery.find(seen.key)
    if seen.form == "label":
        sent: Child = absent("not-sent", f"The model got only a label: {seen.reason}.")
    else:
        sent = await _sent(gallery, found, seen) if isinstance(found, Asset) else found
    original = gallery.original(found) if isinstance(found, Asset) else found
    cost = tag("small", f"about {counted(seen.tokens, 'token')}") if seen.tokens else None
    form = badge(_FORMS[seen.form], "plain" if seen.form == "label" else seen.kind)
    return tag(
        "section.card",
        tag("header", tag("code", seen.key), form, cost),
        side_by_side(("Original", original), ("Prepared" if altered else "Sent", sent)),
        data_key=seen.key,
    )


def side_by_side(*sides: tuple[str, Child]) -> Html:
    return tag(
        "div.pair",
        (tag("div", tag("h4", title), tag("div.parts", x), data_side=title) for title, x in sides),
    )


async def _sent(gallery: Gallery, asset: Asset, seen: Sighting) -> Child:
    if seen.form == "original":
        return gallery.original(asset)
    shown: list[Child] = []
    for name in seen.renditions:
        if kept := await asset.derived(name):
            shown.append(await _rendition(gallery, asset, name, kept))
        else:
            shown.append(absent("not-captured", "It was sent, but the store has lost its copy."))
    return shown or absent("not-captured", "It was sent, but no copy was kept.")


async def _rendition(gallery: Gallery, asset: Asset, name: str, kept: Derived) -> Child:
    files = [await gallery.piece(asset, name, *numbered) for numbered in enumerate(kept.pieces)]
    items = [*[None] * len(files), kept.text]
    if name.startswith("showing/"):
        items = list(Manifest.model_validate_json(kept.text).items)
    remaining, shown, caption = iter(files), list[Child](), None
    for item, following in pairwise([*items, ""]):
        if item is None:
            shown.append(tag("div.piece", caption, next(remaining)))
            caption = None
        elif following is None and len(item) < _CAPTION:
            caption = tag("pre", item)
        elif item:
            shown.append(tag("pre", item))
    return tag("div.parts.many", shown) if len(files) > 2 else shown
