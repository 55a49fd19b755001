"""One spelling for each piece of mathematical notation."""

import re

from reflectory.tasks.numbers import with_plain_signs

_SYMBOLS = str.maketrans(
    {
        "π": r"\pi ",
        "∞": r"\infty ",
        "×": r"\times ",
        "·": r"\cdot ",
        "÷": r"\div ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∪": r"\cup ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "θ": r"\theta ",
        "ℝ": r"\mathbb{R}",
        "⟨": "(",
        "⟩": ")",
    }
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<!\\)\\[()\[\]]|(?<!\\)\$": "",
        r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])\.?": "",
        r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",
        r"\\(?:mbox|text(?:bf|it|rm|normal)|mathrm) ?\{": r"\\text{",
        r"\\(?:mathbf|boldsymbol)\{([^{}]*)\}": r"\1",
        r"\\[dtc]frac": r"\\frac",
        r"\\langle": "(",
        r"\\rangle": ")",
        r"\\(le|ge|ne)q(?:slant)?": r"\\\1",
        "<=": r"\\le ",
        ">=": r"\\ge ",
        r"\\varnothing|\\\{ *\\\}": r"\\emptyset",
        r"(?<=[\w)])\*\*(?=[\w(-])": "^",
        r"(?:√|(?<!\\)sqrt) ?(?:\(([^()]*)\)|(\d+|\w))": r"\\sqrt{\1\2}",
        r"\^(-?\d{2,}|-\d)": r"^{\1}",
        r"(?<![\\a-zA-Z])pi\b": r"\\pi ",
        r"(?<![\\a-zA-Z])(?:inf|infinity|oo)\b": r"\\infty ",
        r"\+ ?(?=\\infty)": "",
        r"(?<=[)\]]) ?U ?(?=[(\[])": r" \\cup ",
        r"\s+": " ",
    }.items()
]


def tidied(text: str) -> str:
    text = with_plain_signs(text).translate(_SYMBOLS).strip().removesuffix(".").strip("*` ")
    text = re.sub(r"^\$(?=[\d.,]+(?: \w+)?$)", r"\\$", text)  # money, not a formula
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip().removesuffix(".").strip("*` ")
    return re.sub(r"^\\text\{ ?([^{}]*?) ?\}$", r"\1", text)


def split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, depth, start = [], 0, 0
    for found in re.finditer(rf"(?P<cut>{separator})|[(\[{{}}\])]", text):
        if found["cut"] is None:
            depth += 1 if found[0] in "([{" else -1
        elif depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def unbracketed(text: str) -> tuple[str, str]:
    """The pair of brackets around all of the text, if there is one, and what is inside."""
    if found := re.fullmatch(r"\\?([(\[{])(.*?)\\?([)\]}])", text):
        depth = 0
        for character in found[2]:
            if (depth := depth + (character in "([{") - (character in ")]}")) < 0:
                return "", text
        return found[1] + found[3], found[2].strip()
    return "", text
