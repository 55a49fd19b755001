"""The usual names of a row's fields, and finding them however they are spelt."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator

from reflectory.settings import Settings
from reflectory.tasks.reading.values import is_blank, unpacked

Row = dict[str, Any]
Field = tuple[str, Any]  # a key and its value
Notes = dict[str, str]  # on a file as a whole, one for each topic

LETTERS = "ABCDEFGHIJ"

# In order of preference. A dot leads into a nested object.
USUAL = {
    "question": "question problem prompt query instruction input inputs messages conversations "
    "conversation question_text question_stem problem_text problem_statement "
    "s_question q chat contents body.messages user_prompt user_message human",
    # These hold a question only if they hold a whole chat.
    "transcript": "chosen text dialogue dialog",
    "answer": "final_answer reward_model.ground_truth answer answer_key target ground_truth "
    "correct_answer expected_answer gold_answer gt_answer gtruth_answer reference_answer "
    "golden_answers answers targets l_solutions gold gt best_answer right_answer correct_answers "
    "answer_number answer_value numeric_answer numerical_answer short_answer final_result "
    "answer_text answer_letter answer_index answer_idx expected_output expected "
    "reference correct_option correct_choice correct_index cop label correct a",
    "solution": "solution gt_cot cot_content rationale explanation extra_info.answer",
    "reply": "response output completion chosen chosen_response response_chosen preferred_output "
    "generated_solution assistant reply",
    "verdict": "is_correct correct correctness is_right label kto_tag desirable accepted "
    "is_chosen chosen preferred passed verdict thumbs_up thumbs thumb vote feedback rating reward "
    "score",
    "aliases": "aliases answer_aliases alternative_answers",
    "choices": "choices options answer_choices question.choices answer_options endings",
    "wrong_choices": "",
    "context": "",
    "system": "",
    "history": "",
    "tools": "tools functions tool_definitions available_tools body.tools input.tools",
    "images": "",
    "ignore": "",
    "domain": "",
    # Of stored attempts.
    "response": "generations responses response completions completion generation "
    "message_content reply output outputs generated_solution model_response attempt content",
    "thinking": "message_thinking thinking reasoning reasoning_content thought",
    "correct": "is_correct correctness_math_verify correctness_llama correctness correct score "
    "scores reward rewards",
    "finished": "is_reasoning_complete finish_reasons finish_reason finished",
}


def _as_paths(given: Any) -> Any:
    paths = [given] if isinstance(given, str | int) else given
    return [str(p) if type(p) is int else p for p in paths] if isinstance(paths, list) else paths


Paths = Annotated[
    tuple[str, ...],
    BeforeValidator(_as_paths, json_schema_input_type=str | int | list[str | int]),
]


class Columns(Settings):
    """Says where each field is, if it is not under a usual name. Give a column's name (`Frage`), a
    path into a nested object (`meta.answers.0`), or its position counted from 0."""

    question: Paths = ()
    """The column with the problem's text. Several columns are joined as paragraphs."""
    context: Paths = ()
    """Further columns that the answer depends on. They are put before the question."""
    system: Paths = ()
    """The column with each problem's own system prompt."""
    history: Paths = ()
    """The column with the earlier turns, as messages or as pairs of a question and its reply."""
    tools: Paths = ()
    """The column with the JSON schemas of the tools that the model may call."""
    images: Paths = ()
    """The columns with the images that the question is about."""
    answer: Paths = ()
    """The column with the reference answer."""
    solution: Paths = ()
    """The column with a worked solution."""
    aliases: Paths = ()
    """The column with other answers that also count as right."""
    choices: Paths = ()
    """The columns with the options of a multiple-choice question."""
    wrong_choices: Paths = ()
    """The columns with wrong options, which are shuffled together with the answer."""
    ignore: Paths = ()
    """Columns that have no bearing on the answer. They are left out without a note. With
    `system`, the system prompts of chats are left out too."""
    domain: Paths = ()
    """The column with a tag for each problem."""
    response: Paths = ()
    """In imported traces, the column with the reply or with a list of replies."""
    thinking: Paths = ()
    """In imported traces, the column with the reasoning, if that is stored apart from the reply."""
    correct: Paths = ()
    """The column that says whether the reply is right or good."""
    finished: Paths = ()
    """In imported traces, the column that says whether the reply came to its end."""

    def paths(self, role: str) -> tuple[str, ...]:
        named = self.correct if role == "verdict" else getattr(self, role, ())
        return named or tuple(USUAL[role].split())

    def known(self, *roles: str) -> set[str]:
        """The plain keys that a row may have these fields under."""
        paths = [path for role in roles for path in self.paths(role)]
        return {plain_key(key) for path in paths for key in (path, path.partition(".")[0])}


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", key).casefold()) or key


@lru_cache(maxsize=4096)
def words_of(key: str) -> tuple[str, ...]:
    """Of `imageURL_2`: image, url and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key)
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


class Finder:
    """Remembers where each role is for each set of keys, which nearly all rows share."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.plan = lru_cache(maxsize=256)(self._plan)

    def _plan(self, keys: tuple[str, ...]) -> dict[str, list[tuple[str, list[str]]]]:
        def ways(path: str) -> Iterator[tuple[str, list[str]]]:
            first, *inner = path.split(".")
            for key in keys:
                if plain_key(key) == plain_key(path):
                    yield key, []
                elif inner and plain_key(key) == plain_key(first):
                    yield key, inner
            if path.isdecimal() and path not in keys and int(path) < len(keys):
                yield keys[int(path)], []

        return {
            role: [w for path in self.columns.paths(role) for w in ways(path)] for role in USUAL
        }

    def fields(self, row: Row, role: str) -> list[Field]:
        """The keys and values that are filled in, best first."""
        return [field for field in self.all_fields(row, role) if not is_blank(field[1])]

    def all_fields(self, row: Row, role: str) -> list[Field]:
        found = []
        for key, inner in self.plan(tuple(row))[role]:
            value = row[key]
            if inner and isinstance(value, str) and not value.startswith(("{", "[")):
                continue
            for part in inner:
                value = inside(value, part)
            found.append((key, value))
        return found


def inside(value: Any, *names: str) -> Any:
    """What an object has under the first of these names, or a list at that index."""
    value = unpacked(value)
    for name in names:
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            return value[int(name)]
        for key in value if isinstance(value, dict) else ():
            if plain_key(key) == plain_key(name) and value[key] is not None:
                return value[key]
    return None
