"""The usual names of a row's fields, and finding them however they are spelt."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Annotated, Any

from pydantic import BeforeValidator

from reflectory.settings import Settings

Row = dict[str, Any]

# In order of preference. A dot leads into a nested object.
USUAL = {
    "question": "question problem prompt query instruction input inputs messages conversations "
    "conversation question_text question_stem problem_text problem_statement "
    "s_question q",
    "body": "body context passage story paragraph article premise",
    "answer": "final_answer reward_model.ground_truth answer answer_key target ground_truth "
    "correct_answer expected_answer gold_answer gt_answer gtruth_answer reference_answer "
    "golden_answers answers targets l_solutions gold gt reference correct_option label correct a",
    "solution": "solution gt_cot rationale explanation extra_info.answer response output "
    "completion",
    "aliases": "aliases answer_aliases alternative_answers",
    "choices": "choices options answer_choices question.choices",
    "domain": "",
    # Of stored attempts.
    "response": "generations responses response completions completion generation "
    "message_content reply output outputs generated_solution model_response attempt content",
    "thinking": "message_thinking thinking reasoning reasoning_content thought",
    "correct": "is_correct correctness_math_verify correctness_llama correctness correct score "
    "scores reward rewards",
    "finished": "is_reasoning_complete finish_reasons finish_reason finished",
}

Paths = Annotated[
    tuple[str, ...],
    BeforeValidator(
        lambda given: [given] if isinstance(given, str) else given,
        json_schema_input_type=str | list[str],
    ),
]


class Columns(Settings):
    """Where fields are, if not under their usual names: `Frage`, or `meta.answers.0`."""

    question: Paths = ()
    """The problem's text. Several are joined, as paragraphs."""
    answer: Paths = ()
    """The reference."""
    solution: Paths = ()
    """A worked solution."""
    aliases: Paths = ()
    """Other answers that count as right."""
    choices: Paths = ()
    """The options of a multiple-choice question."""
    domain: Paths = ()
    """A tag for each problem."""
    response: Paths = ()
    """Of imported traces: the reply, or a list of them."""
    thinking: Paths = ()
    """Of imported traces: the reasoning, if it has a field of its own."""
    correct: Paths = ()
    """Of imported traces: the verdict."""
    finished: Paths = ()
    """Of imported traces: whether the reply came to its end."""

    def paths(self, role: str) -> tuple[str, ...]:
        return getattr(self, role, ()) or tuple(USUAL[role].split())

    def known(self, *roles: str) -> set[str]:
        """The plain keys that a row may have these fields under."""
        paths = [path for role in roles for path in self.paths(role)]
        return {plain_key(key) for path in paths for key in (path, path.partition(".")[0])}


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", key).casefold()) or key


class Finder:
    """Remembers where each role is for each set of keys, which nearly all rows share."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.plan = lru_cache(maxsize=256)(self._plan)

    @staticmethod
    @lru_cache(maxsize=256)
    def lettered(keys: tuple[str, ...]) -> list[str]:
        """Columns of options, named A, B and so on, or like option_a or choice1."""
        named = {
            re.sub("^(?:option|choice|op|answer(?=[a-j]$))", "", plain_key(k)): k for k in keys
        }
        numbered = {label: key for label, key in named.items() if not key.isdecimal()}
        runs = (
            takewhile(numbered.get, labels) for labels in ("abcdefghij", "0123456789", "123456789")
        )
        found = max(([numbered[label] for label in run] for run in runs), key=len)
        return found if len(found) > 1 else []

    def _plan(self, keys: tuple[str, ...]) -> dict[str, list[tuple[str, list[str]]]]:
        def ways(path: str) -> Iterator[tuple[str, list[str]]]:
            first, *inner = path.split(".")
            for key in keys:
                if plain_key(key) == plain_key(path):
                    yield key, []
                elif inner and plain_key(key) == plain_key(first):
                    yield key, inner

        return {
            role: [w for path in self.columns.paths(role) for w in ways(path)] for role in USUAL
        }

    def fields(self, row: Row, role: str) -> list[tuple[str, Any]]:
        """The keys and values that are filled in, best first."""
        found = []
        for key, inner in self.plan(tuple(row))[role]:
            value = row[key]
            if inner and isinstance(value, str) and not value.startswith(("{", "[")):
                continue
            for part in inner:
                value = inside(value, part)
            if value is not None and value != [] and (not isinstance(value, str) or value.strip()):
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


def unpacked(value: Any) -> Any:
    """A table's cell can hold a list or an object, written out as JSON or as Python prints it."""
    if isinstance(value, str) and value.startswith(('["', "['", "[{", '{"', "{'")):
        for parse in (json.loads, _as_python)[: 2 if len(value) < 100_000 else 1]:
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return parse(value)
    return value


def _as_python(text: str) -> Any:
    # numpy prints ['a' 'b'], whose items Python would join into one.
    quoted = r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?"""
    return ast.literal_eval(re.sub(quoted, lambda found: found[1] + "," * bool(found[2]), text))
