"""What only a file's answers as a whole can settle: its numbers, options and short replies."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from reflectory.errors import ReflectoryError
from reflectory.progress import note
from reflectory.tasks.graders.base import Grader
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.numbers import parse_number, with_plain_signs
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.fields import LETTERS

DecimalMark = Literal["point", "comma"]
ChoiceAnswers = Literal["text", "from_0", "from_1"]

_NUMERIC = re.compile(r"[-+(]?\d[\d., ]*(?:[eE][-+]?\d{1,2})?[-)]?")
_WITH_POINT = re.compile(r"-?(?:[1-9]\d{0,2}(?:([, ])\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,2})?")
_WITH_COMMA = re.compile(r"-?(?:[1-9]\d{0,2}(?:[. ]\d{3})+|\d+)(?:,\d+)?(?:[eE][-+]?\d{1,2})?")
_ACCOUNTANTS = re.compile(r"\((\d+(?:\.\d+)?|\d{1,3}(?:,\d{3})+\.\d+)\)|([\d.,]+)-")
_MONTHS = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
# What a spreadsheet or pandas leaves where a value was lost. 1/2 typed into a cell becomes 2-Jan.
# NuminaMath writes "proof" or "notfound" where it has no answer.
_DAMAGED = re.compile(rf"#(?:N/A|[A-Z/0]+[!?])|#+|NaN|nan|<NA>|proof|notfound|\d\d?-(?:{_MONTHS})")
_NAMED_CHOICE = re.compile(
    r"(?:(?:option|choice) )?\(? ?([a-j]) ?(?:\)?\.?|[).:] (.+))", re.I | re.S
)
_BETWEEN_CHOICES = re.compile(
    r",? and |\s*[,;|&/]\s*|(?<=^[A-J]) (?=[A-J]\b)|(?<= [A-J]) (?=[A-J]\b)"
)
_FENCED = re.compile(r"```\w*\n(.*?)\s*```", re.S)
_MISSING = {"n/a", "na", "null", "-", "?", "tbd"}


def settle_replies(entries: Sequence[Entry], grader: Grader) -> None:
    """Decide which solutions give the reference, in rows that have no field for one."""
    replied = [entry for entry in entries if entry.solution]
    inferred = [entry for entry in replied if entry.is_answer_inferred]
    readers = [reward for reward in grader.leaves() if reward.needs_answer]
    if readers and not any(reward.grades_final_answer for reward in readers):
        for entry in inferred:
            whole = visible_reply(str(entry.solution)).strip()
            forms = filter(None, [whole, *_FENCED.findall(whole)[:1]])
            entry.answer = next(filter(grader.can_use, forms), None)
    # A short reply is its own answer in a file of answers. In a log of chats, "Bye!" is none.
    elif 2 * sum(entry.answer is not None for entry in replied) < len(replied):
        for entry in inferred:
            entry.answer = None if entry.answer == entry.solution else entry.answer


def settle_numbers(
    entries: Sequence[Entry], delimiter: str | None, mark: DecimalMark | None
) -> None:
    """Write each answer that is a number in the one plain way. Leading zeros stay."""
    numbers, others = [], []
    for entry in entries:
        if entry.choices:
            continue  # its answer names options, and 1,3 is two of them
        if entry.answer and not (entry.answer.isdecimal() and entry.answer.isascii()):
            if _NUMERIC.fullmatch(plain := with_plain_signs(entry.answer)):
                numbers.append((entry, plain))
            else:
                others.append(entry)
    words = [e for e in others if str(e.answer).casefold() not in _MISSING and not _is_damaged(e)]
    # Only a table's column of numbers has been through a spreadsheet's formats.
    is_column = delimiter is not None and len(words) <= len(entries) // 4
    for entry in others:
        if _is_damaged(entry) or (not words and len(others) < len(entries)):
            entry.fault = "unreadable_answer"
    if is_column:
        numbers = _with_minus_signs(numbers)
        mark = mark or _decimal_mark(numbers, delimiter)
    for entry, text in numbers:
        if mark == "comma" and _WITH_COMMA.fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
        if _WITH_POINT.fullmatch(text := text.removeprefix("+")):
            text = text.replace(",", "").replace(" ", "")
            if "e" in text.lower():
                text = f"{Decimal(text).normalize():f}" if len(text) < 28 else text
            entry.answer = re.sub(r"\.0+$", "", text)


def _is_damaged(entry: Entry) -> bool:
    return bool(_DAMAGED.fullmatch(str(entry.answer)))


def _with_minus_signs(numbers: list[tuple[Entry, str]]) -> list[tuple[Entry, str]]:
    odd = [(entry, text) for entry, text in numbers if _ACCOUNTANTS.fullmatch(text)]
    if odd and odd[0][1].endswith("-"):
        note(f"{odd[0][0].place}: answers like {odd[0][1]} are read as negative numbers.")
    for entry, text in odd:
        if text.startswith("("):
            raise ReflectoryError(
                f"{entry.place}: the answer {text} could be a negative number or a label. Write it "
                "with a minus sign, or without the brackets."
            )
    return [(entry, re.sub(r"^(.+)-$", r"-\1", text)) for entry, text in numbers]


def _decimal_mark(numbers: list[tuple[Entry, str]], delimiter: str | None) -> DecimalMark:
    readings = [
        (bool(_WITH_POINT.fullmatch(t)), bool(_WITH_COMMA.fullmatch(t))) for _, t in numbers
    ]
    if (True, False) in readings and (False, True) not in readings:
        return "point"
    # Spreadsheets part cells with semicolons where the comma is the decimal mark.
    if delimiter == ";" and (False, True) in readings and (True, False) not in readings:
        entry, text = numbers[readings.index((False, True))]
        note(f"{entry.place}: answers like {text} are read with a decimal comma.")
        return "comma"
    for (entry, text), (as_point, as_comma) in zip(numbers, readings, strict=True):
        if as_comma and (not as_point or (delimiter == ";" and re.search("[.,]", text))):
            raise ReflectoryError(
                f"{entry.place}: the answer {text} depends on whether the decimal mark is a point "
                "or a comma. Say which, with `decimal: point` or `decimal: comma`."
            )
    return "point"


def settle_choices(entries: Sequence[Entry], given: ChoiceAnswers | None) -> None:
    """Turn each multiple-choice answer into its option's letter, or letters as in "A, C"."""
    asked = [e for e in entries if e.choices and e.answer and not e.fault]
    asked = [entry for entry in asked if entry.choice_naming != "letter"]
    if not given and all(_letters(entry, None) for entry in asked):
        readings = {"letters": [_letters(entry, None) for entry in asked]}
    else:
        ways: Sequence[ChoiceAnswers] = [given] if given else ["text", "from_0", "from_1"]
        readings = {way: [_letters(entry, way) for entry in asked] for way in ways}
    fewest = min(letters.count(None) for letters in readings.values())
    best = {way: letters for way, letters in readings.items() if letters.count(None) == fewest}
    # Where the answers fit either way of counting, the options' columns show which is meant.
    if {"from_0", "from_1"} <= best.keys() and asked and asked[0].choice_naming:
        del best["from_0" if asked[0].choice_naming == "from_1" else "from_1"]
    for entry, *letters in zip(asked, *best.values(), strict=True):
        if len(set(letters)) > 1:
            raise ReflectoryError(
                f"{entry.place}: the answer {entry.answer} could name more than one option. Set "
                f"`choice_answers` to one of: {', '.join(best)}."
            )
        entry.answer, entry.fault = (
            letters[0] or entry.answer,
            None if letters[0] else "no_such_choice",
        )


def lacks_its_options(entries: Sequence[Entry]) -> bool:
    answered = [entry for entry in entries[:100] if entry.answer]
    if not answered or not all(re.fullmatch("[A-Ea-e]", str(entry.answer)) for entry in answered):
        return False
    return not any(re.search(r"\b[Bb] ?[).:]", entry.question) for entry in answered)


def _letters(entry: Entry, way: ChoiceAnswers | None) -> str | None:
    answer = str(entry.answer)
    if letter := _letter(answer, entry.choices, way):
        return letter
    is_run = re.fullmatch("[A-J]+", answer) and list(answer) == sorted(set(answer))
    parts = list(answer) if is_run else _BETWEEN_CHOICES.split(answer.strip("[]"))
    letters = [_letter(part, entry.choices, way) for part in parts]
    return ", ".join(sorted(set(filter(None, letters)))) if all(letters) else None


def _letter(answer: str, choices: Sequence[str], way: ChoiceAnswers | None) -> str | None:
    letters = LETTERS[: len(choices)]
    if way == "text":
        for plain in (str, _as_typed):
            if plain(answer) in (texts := [plain(choice) for choice in choices]):
                return letters[texts.index(plain(answer))]
    if named := _NAMED_CHOICE.fullmatch(with_plain_signs(answer)):
        position = letters.find(named[1].upper())
        if position >= 0 and (not named[2] or _as_typed(named[2]) == _as_typed(choices[position])):
            return letters[position]
    numbers = {"from_0": range(10), "from_1": range(1, 11)}.get(way or "", ())
    return dict[object, str](zip(numbers, letters, strict=False)).get(_as_typed(answer))


def _as_typed(text: str) -> object:
    """Equal for spellings of one option that differ in case, or in how a number is written."""
    number = parse_number(text)
    return with_plain_signs(text).casefold().rstrip(".") if number is None else number
