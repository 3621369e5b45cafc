"""What a message points at by number: "page 12", "at 3:40", "the first picture", "version 3".

The patterns cover the languages of `languages.py`, and are written for folded text.
"""

import re
from dataclasses import dataclass
from functools import cache

from multimodal_kit.recall.words import fold

_MAX_PAGES = 12
_PAGE = (
    r"pages?|pp?\.|slides?|seiten?|folien?|paginas?|pagine|diapositiv\w+|bladzijde|sid(?:an?|orna)"
    r"|stron\w+|sayfa|halaman|страниц\w*|стр\.|слайд\w*|σελιδ\w+|(?:ال)?صفحة|पृष्ठ|पेज"
)
_PICTURE = (
    r"(?:picture|photo|photograph|image|pic|screenshot|scan|upload)s?|bild\w*|fotos?|imagen|imagem"
    r"|immagine|afbeelding|zdjeci\w+|resim|gambar|фото\w*|картинк\w+|изображени\w+|сним\w+|صورة|तस्वीर"
)
_VERSION = (
    r"version[ei]?|fassung|versao|versie|wersj\w+|surum|versi|edit|draft|верси\w+|вариант\w*|نسخة"
)
_UNSPACED_PICTURE = "照片|图|圖|相片|写真|画像|사진|이미지|그림"
# The first to the tenth. A picture or a version is seldom counted further in words.
_ORDINALS = (
    r"first|erste\w?|premiere?|primer[ao]?|primeir[ao]|prim[ao]|eerste|forsta|pierwsz\w+|ilk|перв\w+|पहली",
    r"second|zweite\w?|deuxieme|segund[ao]|second[aeo]|tweede|andra|drugi\w*|ikinci|втор\w+|दूसरी",
    r"third|dritte\w?|troisieme|tercer[ao]?|terceir[ao]|terz[ao]|derde|tredje|trzeci\w*|трет\w+",
    r"fourth|vierte\w?|quatrieme|[cq]uart[ao]|vierde|четверт\w+",
    r"fifth|funfte\w?|cinquieme|quint[ao]|vijfde|пят[аоуы]\w+",
    r"sixth|sechste\w?|sixieme|se[sx]t[ao]|шест[аоуы]\w+",
    r"seventh|siebte\w?|septieme|septim[ao]|седьм\w+",
    r"eighth|achte\w?|huitieme|octav[ao]|восьм\w+",
    r"ninth|neunte\w?|neuvieme|noven[ao]|девят[аоуы]\w+",
    r"tenth|zehnte\w?|dixieme|decim[ao]|десят[аоуы]\w+",
)
_LAST = r"last|latest|letzte\w?|derniere?|ultim[ao]|laatste|последн\w+"
_PREVIOUS = r"previous|prior|vorige\w?|vorherige\w?|precedente?|anterior|предыдущ\w+"
_CARDINALS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_HAN_DIGITS = {digit: value for value, digit in enumerate("〇一二三四五六七八九")} | {"两": 2}
_KOREAN_ORDINALS = ("첫", "두", "세", "네", "다섯", "여섯", "일곱", "여덟", "아홉", "열")
_MINUTE = r"min(?:ute[ns]?|ut[oia]s?|s)?\b|минут\w*|分|분|นาที"
_WHOLE = (
    r"\b(?:summar|overview|tl;?dr|gist|recap|outline|(?:main|key) (?:point|idea|finding|takeaway)"
    r"|(?:whole|entire) (?:doc|report|paper|book|file|pdf|recording|meeting|video|thing)"
    r"|what(?:'s| is| was) (?:it|this|that)(?: \w+)? about|zusammenfass|fass\w* .{0,60}zusammen"
    r"|uberblick|worum geht|resum(?:[eoia]|ir|er|en)\b|resumelo|synthes|riass[ua]|samenvat|sammanfatt"
    r"|podsum|stres[cz]|ozetl?e?|ringkas|резюм|суммир|кратко|переска|о чем|περιληψ|لخص|ملخص|सारांश)\w*"
    r"|总结|總結|概括|概述|摘要|要約|まとめ|概要|요약|สรุป"
)
_ORIGINAL = r"\b(?:(?:the |das |l'|el |o )original|оригинал|исходн)|原图|元の|원본"


@dataclass(frozen=True)
class Mentions:
    pages: list[int]
    seconds: list[float]
    pictures: list[int]
    """Counted from 1, or from the end: -1 is the last."""
    versions: list[int]
    """Counted in the same way."""
    original: bool
    """It speaks of what the edits started from."""
    whole: bool
    """It asks about the whole of something, as "summarise this" does."""
    rest: str
    """The folded message without the words that said these things."""


@cache
def _pattern(source: str) -> re.Pattern[str]:
    return re.compile(source)


class _Scanner:
    """Finds patterns in a text, and blanks what it has found."""

    def __init__(self, text: str) -> None:
        self.text = text

    def take(self, source: str) -> list[re.Match[str]]:
        found = list(_pattern(source).finditer(self.text))
        if found:
            self.text = _pattern(source).sub(" ", self.text)
        return found


def mentions_in(text: str, *, pages: bool, times: bool, versions: bool) -> Mentions:
    """The flags say what there is to point at, so that "at 3:40" is otherwise just words."""
    scanner = _Scanner(_with_digits(fold(text)))
    return Mentions(
        pages=_pages(scanner) if pages else [],
        seconds=_times(scanner) if times else [],
        versions=_versions(scanner) if versions else [],
        pictures=_numbered(scanner, _PICTURE, f"(?:{_UNSPACED_PICTURE})"),
        original=versions and bool(scanner.take(_ORIGINAL)),
        whole=(pages or times) and bool(scanner.take(_WHOLE)),
        rest=scanner.text,
    )


def _with_digits(text: str) -> str:
    """With digits for the numbers in words that stand before a Chinese or Korean counter."""
    if text.isascii():
        return text

    def han(match: re.Match[str]) -> str:
        total = digit = 0
        for character in match[0]:
            if character in _HAN_DIGITS:
                digit = _HAN_DIGITS[character]
            else:
                total, digit = total + (digit or 1) * (10 if character == "十" else 100), 0
        return str(total + digit)

    numerals = f"[{''.join(_HAN_DIGITS)}十百]+"
    text = _pattern(f"(?<=第){numerals}|(?<=版本){numerals}|{numerals}(?=枚目|番目)").sub(han, text)
    korean = _pattern(f"({'|'.join(_KOREAN_ORDINALS)}) ?번째")
    text = korean.sub(lambda match: f"{_KOREAN_ORDINALS.index(match[1]) + 1}번째", text)
    return text.replace("最初の", "1番目の")


def _pages(scanner: _Scanner) -> list[int]:
    dash = r"\s*(?:[-–~〜至到]|\b(?:to|through|bis|a)\b)\s*"
    numbers = (
        rf"\d{{1,5}}(?:(?:{dash}|\s*(?:[,、&和]|\b(?:and|und|et|y|e|и)\b)\s*)\d{{1,5}}){{0,11}}"
    )
    lists = scanner.take(rf"(?:\b(?:{_PAGE})|หน้า)\s*({numbers})")
    if not scanner.text.isascii():
        lists += scanner.take(rf"第?\s*({numbers})\s*(?:页|頁|ページ|페이지|쪽)")
    found = _ordinals(scanner, _PAGE)
    for match in lists:
        for first, last in _pattern(rf"(\d+)(?:{dash}(\d+))?").findall(match[1]):
            found += range(int(first), int(last or first) + 1)[:_MAX_PAGES]
    return list(dict.fromkeys(found))[:_MAX_PAGES]


def _times(scanner: _Scanner) -> list[float]:
    clocks = scanner.take(r"(?<![\d:])(?:(\d{1,2}):)?(\d{1,3}):([0-5]\d)(?![\d:]|\s*[ap]\.?m\b)")
    found = [int(m[1] or 0) * 3600 + int(m[2]) * 60 + float(m[3]) for m in clocks]
    number = r"(?<![\d.])(\d{1,5}(?:\.\d+)?)"
    minutes = scanner.take(rf"{number}(?:st|nd|rd|th|\.)?[\s-]*(?:{_MINUTE})(?:\s*(\d+)\s*[秒초])?")
    found += [float(m[1]) * 60 + int(m[2] or 0) for m in minutes]
    found += [float(m[1]) * 60 for m in scanner.take(rf"(?:\b(?:{_MINUTE})|นาทีที่)\s*{number}")]
    seconds = scanner.take(rf"{number}\s*(?:s\b|se[ckg](?:[ou]nd\w*|s)?\b|секунд\w*|秒|초)")
    return found + [float(m[1]) for m in seconds]


def _versions(scanner: _Scanner) -> list[int]:
    found = _numbered(scanner, _VERSION, "(?:版|バージョン|버전)")
    short = scanner.take(r"(?:(?<![a-z0-9_])v|版本|バージョン|버전|เวอร์ชัน)\s*(\d{1,4})(?!\d|\.\d)")
    return found + [int(match[1]) for match in short]


def _numbered(scanner: _Scanner, nouns: str, unspaced_noun: str) -> list[int]:
    """For "picture 3", "the third picture" and their like."""
    words = "|".join(_CARDINALS)
    after = scanner.take(
        rf"\b(?:{nouns})\s*(?:#|no\.|nr\.|number )?\s*(\d{{1,4}}|{words})\b(?!\.\d)"
    )
    found = [int(m[1]) if m[1].isdigit() else _CARDINALS.index(m[1]) + 1 for m in after]
    if not scanner.text.isascii():
        counters = r"第\s*(\d{1,4})\s*[张張个個幅]?|(\d{1,4})\s*(?:枚目|番目|번째)の?\s*"
        counted = f"(?:{counters}){unspaced_noun}"
        found += [int(match[1] or match[2]) for match in scanner.take(counted)]
    return found + _ordinals(scanner, nouns)


def _ordinals(scanner: _Scanner, nouns: str) -> list[int]:
    if not _pattern(rf"\b(?:{nouns})").search(scanner.text):
        return []  # most messages, for which the long pattern below need not be compiled
    words = "|".join(f"({each})" for each in (*_ORDINALS, _LAST, _PREVIOUS))
    values = (*range(1, len(_ORDINALS) + 1), -1, -2)
    # "The first and the third picture" names two, so the noun is only looked ahead for.
    ahead = rf"(?=(?:,? (?:and|or|und|et|y|и)(?: the)? \w+)? (?:{nouns})\b)"
    found = scanner.take(rf"\b(?:{words}|(\d{{1,4}})(?:st|nd|rd|th)){ahead}")
    return [
        values[match.lastindex - 1]
        if match.lastindex <= len(values)
        else int(match[match.lastindex])
        for match in found
        if match.lastindex
    ]
