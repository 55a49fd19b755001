"""Making sense of one row: its question, answer and solution, in the common layouts."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.tasks.grading.final_answer import boxed_answer, visible_reply
from reflectory.tasks.reading.fields import Columns, Finder, Row, inside, plain_key, unpacked
from reflectory.tasks.reading.text import MAX_ROW_CHARACTERS

ROLES = ("question", "body", "answer", "solution", "aliases", "choices", "domain")
LETTERS = "ABCDEFGHIJ"

_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_CLOSING_ANSWER = re.compile(
    r"(?:\n(?:A|(?:Final )?Answer): *|[Tt]he (?:final |correct )?answer is:? +(?:[Oo]ption )?)"
    r"((?![A-Za-z]{2,} )[^\n]{1,80}?)(?:\.?$|\.\s+[A-Z][a-z][^\d]*$)"
)
# Names that can only mean the reference, where `answer` may be a model's.
_SURELY_REFERENCE = re.compile("groundtruth|(?:correct|expected|gold|gt|gtruth|reference)answer")
_LABEL = re.compile(r"\(?([A-Ja-j])[).:] *")


@dataclass(slots=True)
class Entry:
    """A problem as it was read, before curation decides on it."""

    place: str
    question: str
    answer: str | None = None
    solution: str | None = None
    domain: str = ""
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    row: str | None = None
    fault: str | None = None  # why it cannot be used
    seed: int | None = None
    dialogue: tuple[str, ...] = ()


class Unusable(Exception):
    """A row that is sound, but holds no single question in text. The argument is the reason."""


class Layout:
    def __init__(self, columns: Columns) -> None:
        self.columns, self.finder = columns, Finder(columns)
        self.notes: dict[str, None] = {}  # on the file as a whole, each once

    def entry(self, place: str, row: Row) -> Entry:
        try:
            return self._read(place, row)
        except Unusable as reason:
            return Entry(place, "", fault=str(reason))
        except (TypeError, UnicodeError) as error:
            cause = "its text holds half of a Unicode surrogate pair"
            raise ReflectoryError(
                f"{place}: {error if type(error) is TypeError else cause}."
            ) from None

    def _read(self, place: str, row: Row) -> Entry:
        plan, fields = self.finder.plan(tuple(row)), self.finder.fields
        question, reply = self._question_and_reply(row)
        entry = Entry(place, question, solution=reply)
        if plan["body"] and not self.columns.question:
            for key, body in fields(row, "body"):
                if isinstance(body, list) and all(isinstance(part, str) for part in body):
                    body = "\n".join(body)
                if not isinstance(body, str):
                    self.notes[f"its '{key}' is not text, and is not read"] = None
                elif (body := as_text(body)) not in entry.question:
                    gap = " " if plain_key(key) == "body" else "\n\n"
                    entry.question = body + gap + entry.question
        if plan["solution"]:
            written = (as_text(v) for _, v in fields(row, "solution") if isinstance(v, str | int))
            entry.solution = next(written, entry.solution)
        labels = self._add_choices(entry, row) if len(row) > 3 or fields(row, "choices") else []
        self._add_answer(entry, row)
        if entry.answer and entry.answer in labels:
            entry.answer = LETTERS[labels.index(entry.answer)]
        if plan["aliases"]:
            for _, listed in fields(row, "aliases"):
                every = (*filter(None, [entry.answer]), *entry.aliases, *answers_in(listed))
                entry.answer, *others = dict.fromkeys(every or [""])
                entry.aliases = tuple(others)
        if plan["domain"]:
            entry.domain = next((as_text(value) for _, value in fields(row, "domain")), "")
        return entry

    def _question_and_reply(self, row: Row) -> tuple[str, str | None]:
        if not (found := self.finder.fields(row, "question")):
            raise Unusable("no_question")
        key, value = found[0]
        _require_agreement(found)
        if isinstance(value := unpacked(value), list) and isinstance(value[0], dict):
            return self._conversation(value)
        if self.columns.question:
            return "\n\n".join(as_text(part, name) for name, part in found), None
        question = as_text(inside(value, "text", "stem") or found[0][1], key)
        if len(found) > 1 and plain_key(key) in ("instruction", "prompt"):
            other, given = found[1]
            if plain_key(other) == "input" and isinstance(given, str) and given not in question:
                question += f"\n\n{as_text(given)}"
        return question, None

    def _conversation(self, messages: list[Any]) -> tuple[str, str | None]:
        said: dict[str, list[str]] = {"user": [], "assistant": [], "system": []}
        for message in messages:
            speaker = str(inside(message, "role", "from") or "user").casefold()
            content = inside(message, "content", "value", "text") or ""
            if isinstance(content, list):
                if None in (content := [inside(part, "text") for part in content]):
                    raise Unusable("not_text")
                content = "\n".join(content)
            if thinking := inside(message, "reasoning_content", "thinking"):
                content = f"<think>\n{as_text(thinking)}\n</think>\n\n{as_text(content)}"
            said.setdefault(_SPEAKERS.get(speaker, speaker), []).append(as_text(content))
        if len(said) > 3 or len(said["user"]) > 1 or len(said["assistant"]) > 1:
            raise Unusable("several_turns")
        if not any(said["user"]):
            raise Unusable("no_question")
        if any(said["system"]):
            self.notes["its system messages are not read. Set one in `chat.system`"] = None
        return said["user"][0], next(iter(said["assistant"]), None)

    def _add_choices(self, entry: Entry, row: Row) -> list[str]:
        """Returns the file's own labels for them."""
        found = [value for _, value in self.finder.fields(row, "choices")]
        is_one = len(found) == 1 or (found and not self.columns.choices)
        listed = (unpacked(found[0]) if is_one else found) or self._option_columns(row)
        if isinstance(listed, str) and re.fullmatch(r"\[[-\d.,\s]+\]", listed):
            listed = listed[1:-1].replace(",", " ").split()
        if not isinstance(listed, list | dict):  # already written out
            written = as_text(listed, "choices")
            entry.question += "" if written in entry.question else f"\n{written}"
            return []
        if isinstance(listed, dict):
            own = inside(listed, "label") or ([] if inside(listed, "text") else [*listed])
            listed = inside(listed, "text") or [*listed.values()]
        else:
            own = [inside(choice, "label") for choice in listed]
        texts = ["" if c is None else as_text(inside(c, "text") or c, "choices") for c in listed]
        while texts and not texts[-1]:  # a gap further up keeps its letter
            texts.pop()
        labels = [_LABEL.match(text) for text in texts]
        if all(label and label[1].upper() == n for label, n in zip(labels, LETTERS, strict=False)):
            texts = [_LABEL.sub("", text, count=1) for text in texts]
        if len(texts) > len(LETTERS):
            raise Unusable("too_many_choices")
        entry.choices = tuple(texts)
        lettered = [f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False)]
        if not all(line in entry.question for line in lettered):
            entry.question = "\n".join([entry.question, *lettered])
        return [str(label) for label in own[: len(texts)] if label is not None]

    def _option_columns(self, row: Row) -> list[Any]:
        keys = self.finder.lettered(tuple(row))
        # Columns named a and b may as well be the numbers of a sum.
        if keys and len(keys[0]) == 1 and (len(keys) < 3 or keys[0].islower()):
            answers = (value for key, value in self.finder.fields(row, "answer") if key not in keys)
            if not re.fullmatch(r"\(?[A-Ja-j]\)?", str(next(answers, "")).strip()):
                return []
        return [row[key] for key in keys]

    def _add_answer(self, entry: Entry, row: Row) -> None:
        found = self.finder.fields(row, "answer")
        if found and not self.columns.answer and (len(found) > 1 or len(row) > 2):
            found = self._likeliest_answers(entry, found)
        if found:
            _require_agreement(found)
            key, value = found[0]
            if answers := answers_in(value, key):
                entry.answer, entry.aliases = answers[0], answers[1:]
            if entry.aliases and not self._are_alternatives(key, value, answers):
                raise TypeError(
                    f"'{key}' is a list, which could be one answer in parts or several right "
                    f"answers. Write it as text, or set `columns: {{aliases: {key}}}`"
                )
        if entry.answer and (within := answer_within(entry.answer)):
            entry.solution, entry.answer = entry.solution or entry.answer, within
        elif entry.answer is None and entry.solution:
            is_bare = len(entry.solution) <= 40 and not re.search(
                r"\w{2} +\w{2}|\n", entry.solution
            )
            entry.answer = answer_within(entry.solution) or (entry.solution if is_bare else None)

    def _likeliest_answers(
        self, entry: Entry, found: list[tuple[str, Any]]
    ) -> list[tuple[str, Any]]:
        """Some of the usual names mean other things too."""

        def means_another_thing(key: str, value: Any) -> bool:
            match plain_key(key):
                case "a":
                    return bool(entry.choices)
                case "correct":
                    return not entry.choices and not re.fullmatch("[A-Ja-j]", str(value))
                case "label" | "reference":
                    return bool(entry.solution and boxed_answer(entry.solution))
            return False

        found = [field for field in found if not means_another_thing(*field)]
        sure = [
            f for f in found if _SURELY_REFERENCE.fullmatch(plain_key(f[0])) and len(str(f[1])) < 80
        ]
        if sure and sure[0] != found[0] and str(sure[0][1]) not in str(found[0][1]):
            self.notes[f"where they differ, '{sure[0][0]}' is read, not '{found[0][0]}'"] = None
            return sure
        return found

    def _are_alternatives(self, key: str, value: Any, answers: tuple[str, ...]) -> bool:
        said = (
            bool(self.columns.aliases)
            or isinstance(value, dict)
            or plain_key(key).endswith("answers")
        )
        return said or any(re.search(r"[^\W\d]{2}", answer) for answer in answers)


def answer_within(solution: str) -> str | None:
    """The answer that a worked solution marks as such."""
    if len(solution) < 6:
        return None
    solution = visible_reply(solution)
    if solution.endswith("</answer>") and "<answer>" in solution:
        tagged = solution.removesuffix("</answer>").rpartition("<answer>")[2].strip()
        return boxed_answer(tagged) or tagged
    _, marked, rest = solution.rpartition("####")
    if marked and "\n" not in (rest := rest.strip()) and rest:
        return boxed_answer(rest) or rest
    if boxed := boxed_answer(solution):
        return boxed
    closing = _CLOSING_ANSWER.search(solution[-200:])
    return closing and re.sub(r"^\$(.+)\$$", r"\1", closing[1].strip())


def as_text(value: Any, key: str = "a field") -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise TypeError(f"'{key}' is longer than {MAX_ROW_CHARACTERS:,} characters")
        if not value.isascii():
            value = unicodedata.normalize("NFC", value.encode().decode())
        return str(value.strip().strip("\0"))
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()
    if isinstance(value, list) and len(value) == 1:
        return as_text(value[0], key)
    raise TypeError(f"'{key}' must be text or a number, not {value!r:.60}. See `columns`")


def answers_in(value: Any, key: str = "aliases") -> tuple[str, ...]:
    value, more = unpacked(value), list[Any]()
    if isinstance(value, dict):
        main = inside(value, "text", "value", "target", "answer", "ground_truth")
        value, more = value if main is None else main, inside(value, "aliases") or []
    items = [*(value if isinstance(value, list) else [value]), *more]
    return tuple(dict.fromkeys(text for i in items if i is not None and (text := as_text(i, key))))


def _require_agreement(found: list[tuple[str, Any]]) -> None:
    if len(found) > 1:
        (key, value), (other, its_value) = found[:2]
        if key != other and plain_key(key) == plain_key(other) and value != its_value:
            raise TypeError(f"'{key}' and '{other}' differ. Remove or rename one")
