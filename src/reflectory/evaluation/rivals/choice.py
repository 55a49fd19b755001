"""Trying prompts on validation problems, and choosing the one that a start is tested with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from reflectory.engine.generation.generator import Generator
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.rivals.answers import calls_for_working, labels_of, shows_working
from reflectory.evaluation.rivals.examples import given_examples, own_examples
from reflectory.evaluation.rivals.pools import Pool, can_be_graded
from reflectory.evaluation.rivals.prompts import RivalPrompt, attempts_with, fits
from reflectory.evaluation.scores import Scores
from reflectory.progress import note
from reflectory.settings import Settings
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.measures import ACCURACY, MEASURES, SCORE, Measure
from reflectory.tasks.messages import Message
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import fill

ROUND = 64  # problems that every prompt answers before the clearly worse ones are dropped

_BUILT_IN = ("examples", "bare_answers", "brief", "working", "labels")
_Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
_Wording = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass(frozen=True)
class Choice:
    prompt: RivalPrompt
    # By name, each prompt's `value` on the validation problems, and on how many `problems`.
    # It is empty if there was no choice to make, or nothing to make it on.
    tried: Mapping[str, Mapping[str, float]]
    chosen_on: Mapping[str, int]  # how many were `validation` problems, and how many `training`
    messages: Sequence[Message] = ()  # as one of the benchmark's problems is shown

    def shown_with(self, problem: Problem, generator: Generator, reply: int) -> Self:
        """The prompt depends on a conversation's own system prompt, and on the room it leaves."""
        prompt = self.prompt.fitted(problem, generator, reply)
        messages = prompt.messages(replace(problem, question="{question}"))
        if (system := generator.chat.settings.system) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return replace(self, messages=messages)

    def described(self) -> dict[str, Any]:
        """As it is stored."""
        prompt = self.prompt
        return {
            "name": prompt.name,
            "instruction": prompt.instruction,
            "examples": len(prompt.examples),
            "validation": self.tried,
            "chosen_on": self.chosen_on,
            "messages": self.messages,
        }


class Rivals(Settings):
    """The prompts that each start is also tested with, and that a trained model has to beat."""

    examples: NonNegativeInt = 4
    """How many solved training problems are shown. If the answers are up to 24 labels, there is at
    least one example of each. With 0, no prompt has examples."""
    brief: _Wording | None = "Keep your reply brief."
    """The request to be brief. Reword it in your task's language, or set it to `null`."""
    working: _Wording | None = "Show your working step by step, and end with the answer."
    """The request to show the working, which is tried alone if the answers are checked and are not
    labels. Reword it, or set it to `null`."""
    labels: _Wording | None = "Reply with exactly one of these labels:"
    """The words before a list of all the labels, which is tried if the examples do not cover them.
    Reword it, or set it to `null`."""
    instructions: dict[_Name, _Wording] = Field(default_factory=dict)
    """Further instructions to try, by name. Each is tried alone and with the examples. It follows
    the question, unless it says where that goes with `{question}`."""
    problems: PositiveInt = 64
    """The most validation problems that the prompts are compared on. If there are fewer, training
    problems that are not shown as examples make up the number."""

    @model_validator(mode="after")
    def _has_distinct_prompts(self) -> Self:
        for name in self.instructions:
            if name in _BUILT_IN or name.endswith("_with_examples"):
                raise ValueError(f"instructions: the name '{name}' is taken. Choose another")
        if not (self.examples or self.brief or self.working or self.labels or self.instructions):
            raise ValueError(
                "no prompt is left to try. To switch rivals off, write `rivals: false`"
            )
        return self

    @property
    def most_replies(self) -> int:
        """That a start writes for one choice, whatever the task is."""
        shows = bool(self.examples)
        crossed = (bool(self.brief) + len(self.instructions)) * (1 + shows)
        of_its_kind = max(bool(self.working) + shows, bool(self.labels) * (1 + shows))
        # Examples take one round as a prompt, and may take another to be found.
        return self.problems * (crossed + of_its_kind + 2 * shows)

    def choose(
        self,
        generator: Generator,
        evaluation: Evaluation,
        benchmarks: Mapping[str, Sequence[Problem]],
        train: Sequence[Problem],
        validation: Sequence[Problem] = (),
        measure: str | None = None,  # in place of the benchmarks' own
    ) -> dict[str, Choice]:
        """By benchmark. No test problem is answered. Benchmarks of one kind share their choice."""
        sharing: dict[Pool, list[str]] = {}
        for name, tested in benchmarks.items():
            sharing.setdefault(Pool.like(tested, train, validation, self.problems), []).append(name)
        once, choices = evaluation.model_copy(update={"samples": 1}), dict[str, Choice]()
        for pool, names in sharing.items():
            tested = [problem for name in names for problem in benchmarks[name]]
            if prompts := self._prompts(generator, once, pool, tested):
                problems = _answerable(pool.to_choose_on, generator, once)
                # If either the test or the training grader goes by scores, so does the choice.
                by = None if grader_of(tested[0]).headline == ACCURACY.name else SCORE
                by = MEASURES[measure] if measure else by
                best = _best(prompts, problems, pool, generator, once, by)
                for name in names:
                    shortest = _shortest(benchmarks[name])
                    choices[name] = best.shown_with(shortest, generator, once.max_new_tokens)
            else:
                note(
                    f"There is no rival prompt for {', '.join(names)}: the model can read no "
                    "instruction that applies, and no solved example fits in its context."
                )
        return choices

    def _prompts(
        self, generator: Generator, evaluation: Evaluation, pool: Pool, tested: Sequence[Problem]
    ) -> list[RivalPrompt]:
        """Those that show the model something new. Of two that tie, the earlier one is chosen."""
        chat, shortest, known = generator.chat, _shortest(tested), pool.to_show + pool.to_choose_on
        has_working = calls_for_working(known or tested)
        examples, bare = self._examples(generator, evaluation, pool, has_working)

        def fitted(*parts: Any) -> RivalPrompt:
            return RivalPrompt(*parts).fitted(shortest, generator, evaluation.max_new_tokens)

        labels, covered = labels_of(known), fitted("examples", "", examples).examples
        lacks_labels = {*map(str.casefold, labels)} - {(p.answer or "").casefold() for p in covered}
        given = {
            "labels": "\n".join([self.labels, *labels]) if self.labels and lacks_labels else None,
            "working": self.working if has_working else None,
            "brief": self.brief,
            **dict(sorted(self.instructions.items())),
        }
        # A tokenizer that knows only the words of its task cannot spell an instruction.
        readable = {
            name: text
            for name, text in given.items()
            if text and chat.tokenizer.unk_token_id not in chat.encode(fill(text, question=""))
        }
        shown = [
            ("examples", "", examples),
            *((f"{n}_with_examples", t, examples) for n, t in readable.items() if n != "working"),
            ("bare_answers", "", bare),
        ]
        return [
            *(one for parts in shown if (one := fitted(*parts)).examples),
            *(one for parts in readable.items() if (one := fitted(*parts)).instruction),
        ]

    def _examples(
        self, generator: Generator, evaluation: Evaluation, pool: Pool, has_working: bool
    ) -> tuple[tuple[Problem, ...], tuple[Problem, ...]]:
        """Those to show, and bare answers if they are to be tried apart from those.

        Bare answers tell a model to skip its working, so they must not be its only examples.
        """
        if not self.examples:
            return (), ()
        whole = [p for p in pool.to_show if shows_working(p) or not has_working]
        if given := given_examples(whole, self.examples, generator):
            return tuple(given), ()
        to_try = [*filter(can_be_graded, pool.to_show)][: self.problems]
        to_try = _answerable(to_try, generator, evaluation)
        own = own_examples(to_try, self.examples, generator, evaluation) if to_try else []
        others = [p for p in pool.to_show if has_working and not shows_working(p)]
        bare = given_examples(others, self.examples, generator)
        return (tuple(own), tuple(bare)) if own else (tuple(bare), ())


def _shortest(problems: Sequence[Problem]) -> Problem:
    return min(problems, key=lambda problem: len(problem.earlier + problem.question))


def _answerable(
    problems: Sequence[Problem], generator: Generator, evaluation: Evaluation
) -> list[Problem]:
    """Curation leaves room for a test's replies only after test problems."""
    return [p for p in problems if fits(p.messages, p, generator, evaluation.max_new_tokens)]


def _best(
    prompts: Sequence[RivalPrompt],
    problems: Sequence[Problem],
    pool: Pool,
    generator: Generator,
    evaluation: Evaluation,
    measure: Measure | None,
) -> Choice:
    left, scores = list(prompts), dict[str, Scores]()
    attempts: dict[str, list[Attempt]] = {prompt.name: [] for prompt in prompts}
    for first in range(0, len(problems), ROUND):
        if len(left) == 1:
            break
        some, label = problems[first : first + ROUND], f"Trying {len(left)} rival prompts"
        made = attempts_with(left, generator, some, evaluation, label)
        for prompt, own in zip(left, made, strict=True):
            attempts[prompt.name] += own
            scores[prompt.name] = Scores.of(attempts[prompt.name], measure=measure)
        leader = max((scores[prompt.name] for prompt in left), key=lambda own: own.value)
        left = [prompt for prompt in left if scores[prompt.name].gain_over(leader).high >= 0]
    tried = {name: {"value": own.value, "problems": own.problems} for name, own in scores.items()}
    best = max(left, key=lambda one: scores[one.name].value) if scores else left[0]
    asked = {attempt.problem_id for attempt in attempts[best.name]}
    validated = len(asked & pool.validation_ids)
    return Choice(best, tried, {"validation": validated, "training": len(asked) - validated})
