"""All the text of assets, with where each piece is, for searching."""

from multimodal_kit.assets import Asset
from multimodal_kit.assets.pages import pages_of
from multimodal_kit.context.convert.drawing import Pdf
from multimodal_kit.context.convert.text import ocr_of, reading_name, timed_lines, transcript_of
from multimodal_kit.context.labels import clock
from multimodal_kit.errors import MultimodalKitError
from multimodal_kit.protocols import Engine, OcrEngine, Transcriber
from multimodal_kit.usage import UsageMeter

MAX_NEW_READINGS = 20  # engines are slow or paid for, and a library may hold thousands of scans


class AssetText:
    def __init__(
        self, ocr: OcrEngine | None, transcriber: Transcriber | None, meter: UsageMeter
    ) -> None:
        self._ocr, self._transcriber, self._meter = ocr, transcriber, meter
        self._allowance = MAX_NEW_READINGS
        self.unread = 0
        """Left for another time."""
        self.unreadable = 0
        """With no engine for them, or on which it failed."""

    async def passages(self, asset: Asset) -> list[tuple[str, str]]:
        found = [(asset.key, " ".join(filter(None, [asset.filename, asset.description])))]
        try:
            if asset.kind == "image":
                found += [
                    (
                        f"{asset.key} page {n}" if asset.info.pages else asset.key,
                        await self._scan(asset, n),
                    )
                    for n in range(1, (asset.info.pages or 1) + 1)
                ]
            elif asset.kind == "document":
                pdf = Pdf(asset)
                for number, page in enumerate(await pages_of(asset), 1):
                    scan = await self._scan(asset, number, pdf) if page.scanned else ""
                    found.append((f"{asset.key} page {number}", scan or page.text))
            elif asset.kind == "audio" or asset.info.has_audio:
                found += await self._speech(asset)
        except MultimodalKitError:  # one damaged asset must not spoil the search of the rest
            self.unreadable += 1
        return found

    async def _scan(self, asset: Asset, page: int, pdf: Pdf | None = None) -> str:
        if await self._may_read(self._ocr, asset, page) and self._ocr:
            return (await ocr_of(asset, self._ocr, self._meter, page, pdf=pdf)).text
        return ""

    async def _speech(self, asset: Asset) -> list[tuple[str, str]]:
        if await self._may_read(self._transcriber, asset, 1) and self._transcriber:
            lines = timed_lines(await transcript_of(asset, self._transcriber, self._meter))
            return [(f"{asset.key} at {clock(start)}", said) for start, said in lines]
        return []

    async def _may_read(self, engine: Engine | None, asset: Asset, piece: int) -> bool:
        if engine is None:
            self.unreadable += 1
            return False
        if await asset.derived(reading_name(engine, piece)):
            return True
        self._allowance -= 1
        self.unread += self._allowance < 0
        return self._allowance >= 0
