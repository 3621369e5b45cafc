"""Word's equations as LaTeX. Symbols stay as they are, in Unicode."""

from collections import defaultdict
from string import Template
from typing import Any

_FORMS = {
    "f": r"\frac{$num}{$den}",
    "rad": r"\sqrt[$deg]{$e}",
    "sSup": "{$e}^{$sup}",
    "sSub": "{$e}_{$sub}",
    "sSubSup": "{$e}_{$sub}^{$sup}",
    "sPre": "{}_{$sub}^{$sup}{$e}",
    "nary": "${chr}_{$sub}^{$sup}{$e}",
    "limLow": "{$e}_{$lim}",
    "limUpp": "{$e}^{$lim}",
    "func": "$fName{$e}",
    "acc": "{$e$chr}",
    "bar": r"\overline{$e}",
    "groupChr": r"\underset{$chr}{$e}",
    "d": "$begChr$e$endChr",
    "m": r"\begin{matrix}$mr\end{matrix}",
    "mr": "$e",
    "eqArr": r"\begin{array}{c}$e\end{array}",
}
_SEPARATORS = {"m": r" \\ ", "eqArr": r" \\ ", "mr": " & "}
_USUAL_SIGNS = {"nary": "∫", "acc": "\u0302", "groupChr": "⏟"}


def latex(element: Any) -> str:
    name = _name(element)
    if name == "t":
        return element.text or ""
    if name == "del":
        return ""
    if name not in _FORMS:
        return "".join(map(latex, element.iterfind("*")))
    signs = {"chr": _USUAL_SIGNS.get(name, ""), "begChr": "(", "endChr": ")", "sepChr": "|"}
    for setting in element.iterfind(f"{{*}}{name}Pr/*"):
        signs[_name(setting)] = "".join(setting.values())
    parts = defaultdict(list)
    for child in element.iterfind("*"):
        parts[_name(child)].append(latex(child))
    separator = _SEPARATORS.get(name, signs["sepChr"])
    fields = defaultdict(str, signs | {part: separator.join(each) for part, each in parts.items()})
    form = r"{$num \atop $den}" if signs.get("type") == "noBar" else _FORMS[name]
    return Template(form).substitute(fields).replace(r"\sqrt[]", r"\sqrt")


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]
