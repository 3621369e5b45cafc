"""What a message points at by number: "page 12", "at 3:40", "the first picture", "version 3".

The patterns cover the languages of `languages.py`, and are written for folded text.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from multimodal_kit.recall.words import fold

BLANK = "\0"
"""Stands for each character that has been understood, so that the rest keep their positions."""
_MAX_NUMBERS = 50
_PAGE = (
    r"pages?|pp?\.|slides?|seiten?|folien?|paginas?|pagine|diapositiv\w+|bladzijde|sid(?:an?|orna)"
    r"|stron\w+|sayfa|halaman|страниц\w*|стр\.|слайд\w*|σελιδ\w+|(?:ال)?صفحة|पृष्ठ|पेज"
)
_PICTURE = (
    r"(?:picture|photo|photograph|image|pic|screenshot|scan|upload)s?|bild\w*|fotos?|imagen|imagem"
    r"|immagine|afbeelding|zdjeci\w+|resim|gambar|фото\w*|картинк\w+|изображени\w+|сним\w+"
    r"|fotograf\w*|(?:ال)?صورة|तस्वीर"
)
_DOCUMENT = (
    r"(?:doc|file|pdf|deck|attachment|fichier|archivo|arquivo)s?|do[ck]ument\w{0,3}|datei(?:en)?"
    r"|документ\w*|файл\w*"
)
_VERSION = (
    r"version(?:[eis]|e[ns])?|fassung|versao|versie|wersj\w+|surum|versi|edits?|drafts?|верси\w+"
    r"|вариант\w*|(?:ال)?نسخة"
)
_UNSPACED_PICTURE = "照片|图|圖|相片|写真|画像|사진|이미지|그림"
_UNSPACED_DOCUMENT = "(?:文件|文档|文檔|文書|ファイル|문서|파일)"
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
# Arabic and Indonesian put them after the noun.
_ORDINALS_AFTER = ("ال[اأ]ول[ىي]?|pertama", "الثانية?|kedua", "الثالثة?|ketiga", "الرابعة?|keempat")
_NEXT = r"next|following|nachste\w?|siguiente|proxim[ao]|volgende|следующ\w+"
_LAST = r"last|latest|final|letzte\w?|derniere?|ultim[ao]|laatste|последн\w+"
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
_UNDO = r"\b(?:undo|revert|ruckgangig|desha[zc]|desfa[zc]|отмени)\w*|撤销|撤銷|元に戻|되돌"
_EVERY = r"all|both|each|every|alle[nr]?|beiden?|tous|todos|ambos|tutti|все\w{0,2}|об[ао]\w{0,2}"
_FIRST_MESSAGE = (
    r"\bfirst (?:message|question|thing (?:that )?i (?:said|told|asked|wrote))"
    r"|\b(?:erste\w? (?:nachricht|frage)|premiere? (?:message|question)|primera? (?:mensaje|pregunta))"
    r"|\bперв\w+ (?:сообщени|вопрос)\w*|第1[条个](?:消息|问题)"
)
_DASH = r"\s?(?:[-–~〜至到]|\b(?:to|through|bis|a)\b)\s?"
_AND = r"\s?(?:,? ?\b(?:and|or|und|et|y|e|и)\b|[,、&和])\s?"
_NUMBERS = rf"\d{{1,5}}(?:(?:{_DASH}|{_AND})#?\d{{1,5}}){{0,20}}"
_COUNT = rf"\d{{1,2}}|{'|'.join(_CARDINALS)}"
_ORIGINAL = r"\b(?:(?:the |das |l'|el |o )original|оригинал|исходн)|原图|元の|원본"


class NamedPart(NamedTuple):
    """Some pages, or a stretch of time. Negative numbers count from the end."""

    at: int
    """Where the message says it."""
    pages: tuple[int, ...] = ()
    step: int = 0
    """1 for "the next page", and -1 for the one before."""
    seconds: tuple[float, float] | None = None


@dataclass(frozen=True)
class Mentions:
    places: list[NamedPart]
    pictures: list[int]
    """Counted from 1, or from the end: -1 is the last."""
    versions: list[int]
    """Counted in the same way."""
    documents: list[tuple[int, int]]
    """Where the message counts one, and its number. 0 stands for all of them."""
    first_message: bool
    original: bool
    """It speaks of what the edits started from."""
    whole: bool
    """It asks about the whole of something, as "summarise this" does."""
    rest: str
    """The folded message with spaces for the words that said these things."""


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
            self.text = _pattern(source).sub(lambda match: BLANK * len(match[0]), self.text)
        return found


def mentions_in(text: str, *, pages: bool, times: bool, versions: bool) -> Mentions:
    """The flags say what there is to point at, so that "at 3:40" is otherwise just words.

    The text must have no runs of white space.
    """
    scanner = _Scanner(_with_digits(fold(text)))
    return Mentions(
        places=[*(_pages(scanner) if pages else ()), *(_times(scanner) if times else ())],
        versions=_versions(scanner) if versions else [],
        pictures=[n for _, n in _numbered(scanner, _PICTURE, f"(?:{_UNSPACED_PICTURE})")],
        documents=_documents(scanner) if pages else [],
        first_message=bool(scanner.take(_FIRST_MESSAGE)),
        original=versions and bool(scanner.take(_ORIGINAL)),
        whole=(pages or times) and bool(scanner.take(_WHOLE)),
        rest=scanner.text.replace(BLANK, " "),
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


def _listed(numbers: str) -> list[int]:
    """For "3, 7 and 9-12"."""
    found: list[int] = []
    for first, last in _pattern(rf"(\d+)(?:{_DASH}#?(\d+))?").findall(numbers):
        found += range(int(first), max(int(last or 0), int(first)) + 1)[:_MAX_NUMBERS]
    return found[:_MAX_NUMBERS]


def _count(word: str) -> int:
    return int(word) if word.isdigit() else _CARDINALS.index(word) + 1


def _pages(scanner: _Scanner) -> list[NamedPart]:
    lists = scanner.take(rf"(?:\b(?:{_PAGE})|หน้า)\s?({_NUMBERS})")
    if not scanner.text.isascii():
        lists += scanner.take(rf"第?\s?({_NUMBERS})\s?(?:页|頁|ページ|페이지|쪽)")
    found = [NamedPart(match.start(), tuple(_listed(match[1]))) for match in lists]
    for step, words, unspaced in (
        (1, _NEXT, r"下一[页頁]|次のページ|다음 ?페이지"),
        (-1, _PREVIOUS, r"上一[页頁]|前のページ|이전 ?페이지"),
    ):
        turns = scanner.take(rf"\b(?:{words}) (?:{_PAGE})\b|{unspaced}")
        found += [NamedPart(match.start(), step=step) for match in turns]
    return found + [NamedPart(at, (number,)) for at, number in _ordinals(scanner, _PAGE)]


def _times(scanner: _Scanner) -> list[NamedPart]:
    def seconds_of(clock: str) -> float:
        return sum(float(part) * 60**n for n, part in enumerate(reversed(clock.split(":"))))

    clock = r"(?<![\d:])((?:\d{1,2}:)?\d{1,3}:[0-5]\d)(?![\d:]|\s?[ap]\.?m\b)"
    spans = scanner.take(f"{clock}{_DASH}{clock}")
    spans += scanner.take(rf"\b(?:between|zwischen|entre|между) {clock}{_AND}{clock}")
    stretches = [(m.start(), *sorted((seconds_of(m[1]), seconds_of(m[2])))) for m in spans]
    for m in scanner.take(rf"\b(?:({_ORDINALS[0]})|{_LAST}) (?:({_COUNT}) )?(?:{_MINUTE})"):
        length = 60 * _count(m[2] or "1")
        stretches.append((m.start(), 0, length) if m[1] else (m.start(), -length, 0))
    media = "(?:recording|meeting|call|video|audio|clip|episode|interview|lecture|talk)"
    endings = scanner.take(rf"\bend(?= of (?:the|this|that) {media})|\b{media} end(?:s|ed)?\b")
    stretches += [(match.start(), -120, 0) for match in endings]
    moments = [(m.start(), seconds_of(m[1])) for m in scanner.take(clock)]
    number = r"(?<![\d.])(\d{1,5}(?:\.\d+)?)"
    minutes = scanner.take(
        rf"{number}(?:st|nd|rd|th|\.)?[\s-]?(?:{_MINUTE})(?:\s?(\d{{1,2}})\s?[秒초])?"
    )
    moments += [(m.start(), float(m[1]) * 60 + int(m[2] or 0)) for m in minutes]
    minutes = scanner.take(rf"(?:\b(?:{_MINUTE})|นาทีที่)\s?{number}")
    moments += [(m.start(), float(m[1]) * 60) for m in minutes]
    seconds = scanner.take(rf"{number}\s?(?:s\b|se[ckg](?:[ou]nd\w*|s)?\b|секунд\w*|秒|초)")
    moments += [(m.start(), float(m[1])) for m in seconds]
    stretches += [(at, max(moment - 15, 0), moment + 45) for at, moment in moments]
    return [NamedPart(int(at), seconds=(start, end)) for at, start, end in stretches]


def _versions(scanner: _Scanner) -> list[int]:
    back = scanner.take(rf"\b({_COUNT}) (?:{_VERSION}|steps?) (?:ago|back|earlier)\b")
    back += scanner.take(rf"\bback ({_COUNT}) (?:{_VERSION}|steps?)\b")
    found = [-1 - _count(match[1]) for match in back]
    found += [number for _, number in _numbered(scanner, _VERSION, "(?:版|バージョン|버전)")]
    short = scanner.take(r"(?:(?<![a-z0-9_])v|版本|バージョン|버전|เวอร์ชัน)\s?(\d{1,4})(?!\d|\.\d)")
    found += [int(match[1]) for match in short]
    # Undoing some edits needs the version before them.
    if scanner.take(_UNDO) and max(found, default=-1) < 0 and not back:
        found.append(min(found, default=-1) - 1)
    return found


def _documents(scanner: _Scanner) -> list[tuple[int, int]]:
    between = rf"(?: (?:of|the|these|those|my|les|los|os|i|{_COUNT})){{0,3}}"
    every = scanner.take(
        rf"\b(?:{_EVERY}){between} (?:{_DOCUMENT})\b|(?:所有|全部|すべての|모든 ?){_UNSPACED_DOCUMENT}"
    )
    counted = _numbered(scanner, _DOCUMENT, _UNSPACED_DOCUMENT)
    return [(match.start(), 0) for match in every] + counted


def _numbered(scanner: _Scanner, nouns: str, unspaced_noun: str) -> list[tuple[int, int]]:
    """For "picture 3", "the third picture" and their like: where each stands, and its number."""
    words = "|".join(_CARDINALS)
    no_amount = r"(?!\.\d| (?:day|week|month|year|hour|minute|time|more)s?\b)"
    after = scanner.take(
        rf"\b(?:{nouns})\s?(?:#|no\.|nr\.|number )?\s?(?:({_NUMBERS})|({words}))\b{no_amount}"
    )
    found = [(m.start(), n) for m in after for n in (_listed(m[1]) if m[1] else [_count(m[2])])]
    if not scanner.text.isascii():
        counters = r"第\s?(\d{1,4})\s?[张張个個幅份]?|(\d{1,4})\s?(?:枚目|番目|번째)の?\s?"
        counted = f"(?:{counters}){unspaced_noun}"
        found += [(match.start(), int(match[1] or match[2])) for match in scanner.take(counted)]
    return found + _ordinals(scanner, nouns)


def _ordinals(scanner: _Scanner, nouns: str) -> list[tuple[int, int]]:
    if not _pattern(rf"\b(?:{nouns})").search(scanner.text):
        return []  # most messages, for which the long patterns below need not be compiled
    found: list[tuple[int, int]] = []
    for m in scanner.take(rf"\b(?:({_ORDINALS[0]})|{_LAST}) ({_COUNT}) (?:{nouns})\b"):
        count = _count(m[2])
        found += [(m.start(), n) for n in (range(1, count + 1) if m[1] else range(-count, 0))]
    words = "|".join(f"({each})" for each in _ORDINALS_AFTER)
    found += [(m.start(), m.lastindex or 1) for m in scanner.take(rf"\b(?:{nouns}) (?:{words})\b")]
    words = "|".join(f"({each})" for each in (*_ORDINALS, _LAST, _PREVIOUS))
    values = (*range(1, len(_ORDINALS) + 1), -1, -2)
    # "The first and the third picture" names two, so the noun is only looked ahead for.
    ahead = rf"(?=(?:,? (?:and|or|und|et|y|и)(?: the)? \w+)? (?:{nouns})\b)"
    for match in scanner.take(rf"\b(?:{words}|(\d{{1,4}})(?:st|nd|rd|th)){ahead}"):
        group = match.lastindex or 1
        found.append(
            (match.start(), values[group - 1] if group <= len(values) else int(match[group]))
        )
    return found
