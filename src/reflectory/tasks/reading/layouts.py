"""Making sense of one row: its question, answer and solution, in the common layouts."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectory.errors import ReflectoryError
from reflectory.images.references import images_in
from reflectory.images.store import BadImage
from reflectory.tasks.grading.final_answer import boxed_answer
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.chats import Turn, as_chat_of_reply
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.fields import LETTERS, Columns, Field, Finder, Notes, Row, plain_key
from reflectory.tasks.reading.images import PLACE, RowImages, placed
from reflectory.tasks.reading.media import links_to_image, marks_media
from reflectory.tasks.reading.options import (
    Options,
    read_options,
    shuffled_with_wrong,
    wrong_columns,
)
from reflectory.tasks.reading.other_fields import OtherFields, is_metadata
from reflectory.tasks.reading.questions import (
    Question,
    add_if_referred_to,
    read_question,
    require_agreement,
)
from reflectory.tasks.reading.references import (
    answer_of_solution,
    answer_within,
    answers_in,
    answers_of_list,
    as_reference_json,
    asks_for_json,
    is_record,
    is_whole,
    is_working,
    results_beside,
)
from reflectory.tasks.reading.replies import read_solution
from reflectory.tasks.reading.values import Unusable, as_text, unpacked
from reflectory.tasks.reading.verdicts import Verdicts

# The roles by whose names a header or a row is recognised.
ROLES = (
    *("question", "transcript", "context", "answer", "solution", "reply", "aliases"),
    *("choices", "wrong_choices", "domain"),
)

# Names that can only mean the reference, where `answer` may be a model's.
_SURELY_REFERENCE = re.compile("groundtruth|(?:correct|expected|gold|gt|gtruth|reference)answer")


class Layout:
    """Reads the rows of one file. Its first rows show what its columns hold."""

    def __init__(
        self,
        columns: Columns,
        first_rows: Sequence[Row] = (),
        whole_lists: bool = False,
        image_folders: Sequence[Path] = (),
    ) -> None:
        self.whole_lists = whole_lists
        self.columns, self.finder, self.notes = columns, Finder(columns), Notes()
        self._images = RowImages(self.finder, image_folders)
        self._verdicts = Verdicts(self.finder, first_rows)
        self._others = OtherFields(self.finder, self.notes)
        answers = [v for row in first_rows for _, v in self.finder.fields(row, "answer")[:1]]
        self._holds_records = 2 * sum(map(is_record, answers)) > len(answers)

    def entry_and_row(self, place: str, row: Row) -> tuple[Entry, Row]:
        """The row has a reference in place of each image."""
        if not self.columns.images:
            notes, entry = dict(self.notes), self.entry(place, row)
            if entry.fault != "not_text":  # so a row of text is never searched for images
                return entry, row
            self.notes.clear()
            self.notes.update(notes)
        try:
            worded, images = self._images.taken_from(row)
            has_some = images or any(images_in(str(value)) for value in worded.values())
            read = self._images.without_images(worded) if has_some else worded
            return self.entry(place, read, images), worded
        except BadImage as error:
            remark = f"{place.rpartition(', ')[2]} is dropped for its image: {error}"
            self.notes.setdefault(error.reason, remark)
            return Entry(place, "", fault=error.reason), row

    def entry(self, place: str, row: Row, images: Sequence[str] = ()) -> Entry:
        # Ignored fields are only blanked, so that the other columns keep their positions.
        ignored = {key: None for key, inner in self.finder.plan(tuple(row))["ignore"] if not inner}
        try:
            return self._read(place, row | ignored, images)
        except Unusable as reason:
            return Entry(place, "", fault=str(reason))
        except RecursionError:
            raise ReflectoryError(f"{place}: a cell holds JSON that nests too deep.") from None
        except (TypeError, UnicodeError) as error:
            cause = "its text holds half of a Unicode surrogate pair"
            raise ReflectoryError(
                f"{place}: {error if type(error) is TypeError else cause}."
            ) from None

    def _read(self, place: str, row: Row, images: Sequence[str]) -> Entry:
        question, options = read_question(self.finder, row), read_options(self.finder, row)
        solution = read_solution(self.finder, row, question)
        entry = Entry(place, "", solution=solution.text, choices=options.texts)
        entry.domain = next((as_text(v) for _, v in self.finder.fields(row, "domain")), "")

        taken = {*question.keys, *options.keys}
        answers = self.finder.fields(row, "answer")
        answers = [field for field in answers if self.columns.answer or field[0] not in taken]
        others = self._others.of(row, taken)
        if judged := self._verdicts.find(row, solution, answers, others, bool(options.texts)):
            answers = self._heed_verdict(entry, *judged, answers)
            taken.add(judged[0])
        if solution.is_reply and not (self.columns.answer or options.texts):
            answers = [field for field in answers if not self._verdicts.judges.get(field[0])]
        if answers and len(row) > 2 and not self.columns.answer:
            answers = self._likeliest_answers(entry, row, answers)
        self._add_answer(entry, row, answers, question, options)
        if not options.keys:
            options = shuffled_with_wrong(self.finder, row, question.stem, entry.answer)

        others = self._others.of(row, taken | {*options.keys, *dict(answers[:1])})
        self._others.require_no_media(others)
        for key, value in others if entry.answer and not self.columns.question else ():
            if not is_metadata(key) and str(value) != entry.answer:
                add_if_referred_to(question, key, value)
        self._others.name_unread(others, question, entry.solution)
        self._pose(entry, question, options, images, row)
        return entry

    def _pose(
        self, entry: Entry, question: Question, options: Options, images: Sequence[str], row: Row
    ) -> None:
        entry.question, entry.choices = options.added_to(str(question)), options.texts
        if images:
            self._show(entry, question, images, row)
        beside = [*options.texts, *question.parts.get("context", ())]
        if any(map(self._images.names_an_image, beside)):
            self.notes["image as text"] = (
                "rows whose options or context are image files are dropped"
            )
            raise Unusable("not_text")
        if "system" in self.columns.ignore:
            question.system = []
        turns, entry.tools = question.turns, question.tools
        if len(turns) > 1:
            whole = Problem.from_messages([turn.message for turn in turns])
            entry.earlier, entry.later = whole.earlier, whole.later
        # Calls and tools have not been through `as_text`, which refuses half a surrogate pair.
        f"{entry.earlier}{entry.later}{entry.tools}{entry.solution}".encode()
        asked = [turn.text for turn in question.earlier if turn.role == "user"]
        replies = [turn.text for turn in turns if turn.role == "assistant"]
        if any(map(images_in, [*replies, entry.solution or ""])):
            raise Unusable("not_text")  # a model writes no image
        if any(map(marks_media, [*asked, entry.question])):
            self.notes["marker"] = (
                "questions that have a place for an image, but no image, are dropped"
            )
            raise Unusable("not_text")
        if "link" not in self.notes and links_to_image(entry.question):
            self.notes["link"] = (
                f"some questions link to an image, which a model will not see, first {entry.place}"
            )
        if options.right:
            entry.answer, entry.aliases, entry.choice_naming = options.right, (), "letter"
        elif entry.answer in options.labels:
            entry.answer = LETTERS[options.labels.index(entry.answer)]
            entry.choice_naming = "letter"
        elif options.first_number is not None:
            entry.choice_naming = f"from_{options.first_number}"
        for key, text in question.left_out.items():
            if (topic := f"boilerplate in {key}") not in self.notes:
                self.notes[topic] = (
                    f"the system prompt or instruction in '{key}' is stock wording, and is left "
                    f'out: "{textwrap.shorten(text, 80)}". To use one, set `chat.system`'
                )

    def _show(self, entry: Entry, question: Question, images: Sequence[str], row: Row) -> None:
        """Those without a mark go before the first user turn."""
        turns = [*question.earlier, Turn("user", entry.question), *question.later]
        replies = [turn.text for turn in turns if turn.role == "assistant"]
        if any(PLACE in text for text in (*replies, entry.solution or "", *question.system)):
            raise Unusable("not_text")
        texts, unmarked = placed([turn.text for turn in turns], images, row)
        first = [turn.role for turn in turns].index("user")
        texts[first] = "\n".join(filter(None, [unmarked, texts[first]]))
        turns, asked = (
            [t._replace(text=text) for t, text in zip(turns, texts, strict=True)],
            len(question.earlier),
        )
        question.earlier, entry.question, question.later = (
            turns[:asked],
            texts[asked],
            turns[asked + 1 :],
        )
        if marks_media(entry.solution or ""):
            entry.solution = None  # it points to an image that only it has

    def _heed_verdict(
        self, entry: Entry, key: str, verdict: bool, answers: list[Field]
    ) -> list[Field]:
        """What a row calls wrong is no solution. Returns the fields that may still be answers."""
        entry.verdict = verdict
        self.notes[f"verdict in {key}"] = (
            f"'{key}' is read as a verdict on each row's reply, and a reply that it rejects gives "
            f"no answer. If it is the answer, set `columns: {{answer: {key}}}`"
        )
        if not verdict and entry.solution:
            entry.rejected, entry.solution = entry.solution, None
        elif not verdict and not self.columns.answer:
            return []  # the answer itself is what was rejected
        return [field for field in answers if field[0] != key]

    def _likeliest_answers(self, entry: Entry, row: Row, found: list[Field]) -> list[Field]:
        """Some of the usual names mean other things too."""

        def means_another_thing(key: str, value: Any) -> bool:
            match plain_key(key):
                case "correct":
                    has_options = entry.choices or wrong_columns(tuple(row))
                    return not has_options and not re.fullmatch("[A-Ja-j]", str(value))
                case "label" | "reference":
                    return bool(entry.solution and boxed_answer(entry.solution))
            return False

        found = [field for field in found if not means_another_thing(*field)]
        sure = [
            f for f in found if _SURELY_REFERENCE.fullmatch(plain_key(f[0])) and len(str(f[1])) < 80
        ]
        if sure and sure[0] != found[0] and str(sure[0][1]) not in str(found[0][1]):
            self.notes["answer"] = f"where they differ, '{sure[0][0]}' is read, not '{found[0][0]}'"
            return sure
        # `answer` may hold the working, beside a field for its result.
        named = (field for field in found if plain_key(field[0]) == "answer")
        key, working = next(named, found[0] if found else ("", None))
        if entry.choices or not isinstance(working, str) or not is_working(working):
            return found
        if results := results_beside(working, key, row):
            entry.solution = entry.solution or as_text(working)
        return results if results and not answer_within(working) and key == found[0][0] else found

    def _is_whole(self, key: str, value: Any, question: Question) -> bool:
        if self.whole_lists:
            return isinstance(unpacked(value), list | dict)
        return is_whole(key, value, question.all_text, self._holds_records)

    def _add_answer(
        self, entry: Entry, row: Row, found: list[Field], question: Question, options: Options
    ) -> None:
        if found:
            require_agreement(found)
            key, value = found[0]
            is_list = isinstance(unpacked(value), list)
            if (is_list or self.columns.answer) and (chat := as_chat_of_reply(value)):
                answers: tuple[str, ...] = (chat.reply,) if chat.reply else ()
            elif not options.texts and self._is_whole(key, value, question):
                answers = (as_reference_json(value),)
            elif is_list and not self.columns.aliases:
                answers = answers_of_list(key, value, question.all_text, options, self.notes)
            else:
                answers = answers_in(value, key)
            entry.answer, entry.aliases = next(iter(answers), None), answers[1:]
        elif self.whole_lists or self._holds_records or asks_for_json(question.all_text):
            # To find nothing can be right.
            empty = (v for _, v in self.finder.all_fields(row, "answer") if v in ([], {}))
            entry.answer = next(map(as_reference_json, empty), None)
        if entry.answer and (within := answer_within(entry.answer)):
            entry.solution, entry.answer = entry.solution or entry.answer, within
        elif entry.answer is None and entry.solution:
            entry.answer, entry.is_answer_inferred = answer_of_solution(entry.solution), True
        for _, listed in self.finder.fields(row, "aliases"):
            every = (*filter(None, [entry.answer]), *entry.aliases, *answers_in(listed))
            entry.answer, *others = dict.fromkeys(every or [""])
            entry.aliases = tuple(others)
