"""A user's own function as a grader. The names of its parameters say what it is given."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, field_validator

from reflectory.errors import ReflectoryError, suggest
from reflectory.images.references import without_images
from reflectory.images.store import path_of
from reflectory.progress import note
from reflectory.tasks.graders import calling
from reflectory.tasks.graders.base import Grade, Grader, MeasureName, Response, failed
from reflectory.tasks.grading.final_answer import final_text
from reflectory.tasks.problems import Problem
from reflectory.tasks.worker import GradingFault, GradingTimeout, Signature, Worker

_OF_THE_PROBLEM = ("answer", "aliases", "question", "row")
OF_ONE_REPLY = (
    "response",
    "final_answer",
    "messages",
    "truncated",
    "image_files",
    *_OF_THE_PROBLEM,
)
OF_A_BATCH = ("completions", "prompts", "completion_ids")

# The training step, and what gives the number of steps. A run that reads that cannot be extended.
_STEP: ContextVar[tuple[int, Callable[[], int]]] = ContextVar("step", default=(0, lambda: 1))


@contextmanager
def at_step(number: int, length: Callable[[], int]) -> Iterator[None]:
    """Within the block, TRL's `trainer_state` shows this step."""
    earlier = _STEP.set((number, length))
    try:
        yield
    finally:
        _STEP.reset(earlier)


class FunctionGrader(Grader):
    """A function of your own scores each reply, or a whole batch as in TRL."""

    can_be_negative: ClassVar[bool] = True
    of_a_batch: ClassVar[tuple[str, ...]] = OF_A_BATCH

    name: Literal["function"] = "function"
    """You can leave it out if you set `function`."""
    function: str
    """The function, named by its file, as in `graders.py:check`."""
    processes: int = Field(default=1, ge=1, le=64)
    """How many replies a function of one reply is called for at once, each in its own process."""
    conversational: bool | None = None
    """Whether a function that was written for TRL gets its `prompts` and `completions` as lists of
    messages. By default it does if the row's prompt is one, as in TRL."""

    # Of all the rows that were checked, so that every batch has the same.
    _columns: dict[str, None] = PrivateAttr(default_factory=dict)
    _noted: set[str] = PrivateAttr(default_factory=set)

    @field_validator("function")
    @classmethod
    def _names_a_file(cls, function: Any) -> Any:
        if isinstance(function, str) and not re.fullmatch(r".+\.py:\w+", function):
            raise ValueError("name a file and a function in it, as in graders.py:check")
        return function

    @property
    def title(self) -> str:
        return f"The grader {self.function}"

    @property
    def signature(self) -> Signature:
        try:
            return _worker(self.function, 0).signature()
        except GradingFault as fault:
            raise ReflectoryError(f"Cannot load the grader {self.function}: {fault}.") from fault

    @property
    def is_batched(self) -> bool:
        return any(name in self.of_a_batch for name in self.signature.names)

    @property
    def headline(self) -> MeasureName:
        return self.measure or ("score" if self.is_batched else "accuracy")

    @property
    def has_open_measure(self) -> bool:
        return not (self.measure or self.is_batched)

    @property
    def needs_answer(self) -> bool:
        return not self.is_batched and "answer" in self.signature.names

    @property
    def reads_rows(self) -> bool:
        return self.is_batched or self.signature.takes("row")

    @property
    def checks_reference(self) -> bool:
        """One for TRL takes its reference as a column, such as `solution`."""
        own = {*self.of_a_batch, *calling.FROM_TRL}
        return bool({*self.signature.required} - own) if self.is_batched else self.needs_answer

    @property
    def grades_final_answer(self) -> bool:
        return not self.is_batched

    @property
    def decides_cut_offs(self) -> bool:
        return self.is_batched or "truncated" in self.signature.names

    @property
    def batch_size(self) -> int | None:
        return None if self.is_batched else super().batch_size

    def require_usable(self) -> None:
        if not self.is_batched:
            self.check([])
        elif self.processes > 1:
            raise ReflectoryError(
                f"{self.title} takes a whole batch, so `processes` has no effect."
            )

    def check(self, problems: Sequence[Problem]) -> None:
        columns = dict.fromkeys(column for problem in problems for column in _row_of(problem))
        self._columns.update(columns)
        of_a_batch = [*self.of_a_batch, *calling.FROM_TRL, *self._columns]
        known = of_a_batch if self.is_batched else OF_ONE_REPLY
        for name in (name for name in self.signature.required if name not in known):
            advice = suggest(name, known)
            if name in columns:
                advice = f'Take `row`, and read the column as row["{name}"].'
            raise ReflectoryError(
                f"{self.title} takes '{name}', which it cannot be given. {advice}"
            )

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        self.require_usable()
        grades = self._grade_batch(responses) if self.is_batched else self._grade_each(responses)
        is_unclear = any(grade.verdict is None and grade.score not in (0, 1) for grade in grades)
        if is_unclear and self.headline == "accuracy":
            self.note_once(
                f"{self.title} gives scores other than 0 and 1. Accuracy counts a reply as correct "
                'if its score is at least 1. To decide that yourself, return {"score": ..., '
                '"correct": ...}. If accuracy hides most of how replies differ, models are '
                "compared by their mean score. To choose, set `measure` to `accuracy` or `score`."
            )
        return grades

    def note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            note(message)

    def run(self, process: int, **request: Any) -> dict[str, Any]:
        """`calling.call` with these arguments, in the process that holds the function."""
        seconds = self.timeout_seconds * (request.get("replies") or 1)
        return dict(_worker(self.function, process).call(seconds, **request))

    def batch_arguments(self, responses: Sequence[Response]) -> dict[str, Any]:
        rows = [_row_of(response.problem) for response in responses]
        columns = [*self._columns, *(column for row in rows for column in row)]
        own = (*self.of_a_batch, *calling.FROM_TRL)
        columns += [name for name in self.signature.required if name not in own]
        prompts = [self._prompt(r.problem, row) for r, row in zip(responses, rows, strict=True)]
        arguments = {name: [row.get(name) for row in rows] for name in dict.fromkeys(columns)}
        arguments["prompts"] = prompts
        arguments["completions"] = [
            response.messages if isinstance(prompt, list) else response.text
            for response, prompt in zip(responses, prompts, strict=True)
        ]
        if all(response.tokens for response in responses):
            arguments["completion_ids"] = [list(response.tokens) for response in responses]
        elif "completion_ids" in self.signature.required:
            raise ReflectoryError(
                f"{self.title} takes `completion_ids`, but replies from a file or an endpoint "
                "have no token ids. Score `completions` instead."
            )
        return arguments

    def _prompt(self, problem: Problem, row: dict[str, Any]) -> Any:
        own = row.get("prompt", problem.messages if problem.is_conversation else problem.question)
        if self.conversational in (None, isinstance(own, list)):
            return own
        return problem.messages if self.conversational else problem.question

    def _grade_batch(self, responses: Sequence[Response]) -> list[Grade]:
        (step, length), count = _STEP.get(), len(responses)
        arguments = self._taken(self.batch_arguments(responses))
        from_trl = list(filter(self.signature.takes, calling.FROM_TRL))
        request = {"arguments": arguments, "replies": count, "from_trl": from_trl}
        try:
            if "needs_length" in (found := self.run(0, **request, progress=(step, None))):
                found = self.run(0, **request, progress=(step, length()))
        except GradingFault as fault:
            return [_failure(fault)] * count
        if "returned" in found:
            raise ReflectoryError(
                f"{self.title} was given {count} replies, so it must return a list of {count} "
                f"rewards. It returned {found['returned']}."
            )
        return [Grade(**fields) for fields in found["grades"]]

    def _grade_each(self, responses: Sequence[Response]) -> list[Grade]:
        def grade_one(process: int, arguments: dict[str, Any]) -> Grade:
            try:
                return Grade(**self.run(process, arguments=arguments)["grades"][0])
            except GradingFault as fault:
                return _failure(fault)

        calls = [self._taken(_arguments_for(response)) for response in responses]
        if self.processes == 1:  # in this thread, where a function may set an alarm
            return [grade_one(0, arguments) for arguments in calls]
        with ThreadPoolExecutor(self.processes) as pool:
            processes = [place % self.processes for place in range(len(responses))]
            return list(pool.map(grade_one, processes, calls))

    def _taken(self, arguments: dict[str, Any]) -> dict[str, Any]:
        takes = self.signature.takes
        return {name: value for name, value in arguments.items() if takes(name)}


@cache
def _worker(function: str, process: int) -> Worker:
    return Worker(function, through=f"{calling.__name__}:call")


def _failure(fault: GradingFault) -> Grade:
    return failed("timeout" if isinstance(fault, GradingTimeout) else "error", str(fault))


def _arguments_for(response: Response) -> dict[str, Any]:
    problem = response.problem
    return {
        "response": response.visible,
        "final_answer": final_text(response.visible, without_images(problem.question)),
        "answer": problem.answer,
        "aliases": problem.aliases,
        "question": problem.question,
        "image_files": [str(path_of(image)) for image in problem.images],
        "row": _row_of(problem),
        "messages": [*problem.messages, *response.messages],
        "truncated": response.truncated,
    }


def _row_of(problem: Problem) -> dict[str, Any]:
    """A problem that was not read from a row has its own fields as one."""
    if problem.row:
        return dict(json.loads(problem.row))
    row = {"question": problem.question, "answer": problem.answer, "solution": problem.solution}
    return {**row, "prompt": problem.messages} if problem.is_conversation else row
