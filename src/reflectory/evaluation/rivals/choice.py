"""Trying prompts on validation problems, and choosing the one that a start is tested with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from reflectory.engine.generation.generator import Generator
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.evaluation.rivals.examples import given_examples, own_examples
from reflectory.evaluation.rivals.pools import Pool, can_be_graded
from reflectory.evaluation.rivals.prompts import RivalPrompt, attempts_with, fits
from reflectory.evaluation.scores import Scores
from reflectory.progress import note
from reflectory.settings import Settings
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.measures import ACCURACY, SCORE, Measure
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import fill

ROUND = 64  # problems that every prompt answers before the clearly worse ones are dropped

_Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
_Wording = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass(frozen=True)
class Choice:
    prompt: RivalPrompt
    # By name, each prompt's `value` on the validation problems, and on how many `problems`.
    # It is empty if there was no choice to make, or nothing to make it on.
    tried: Mapping[str, Mapping[str, float]]

    def described(self) -> dict[str, Any]:
        """As it is stored."""
        prompt = self.prompt
        return {
            "name": prompt.name,
            "instruction": prompt.instruction,
            "examples": len(prompt.examples),
            "validation": self.tried,
            "messages": prompt.messages(Problem("{question}")),
        }


class Rivals(Settings):
    """The prompts that each start is also tested with, and that a trained model has to beat."""

    examples: NonNegativeInt = 4
    """How many solved training problems are shown. If the answers are up to 24 labels, there is at
    least one example of each. With 0, no prompt has examples."""
    brief: _Wording | None = "Keep your reply brief."
    """The request to be brief. Reword it in your task's language, or set it to `null`."""
    instructions: dict[_Name, _Wording] = Field(default_factory=dict)
    """Further instructions to try, by name. Each is tried alone and with the examples. It follows
    the question, unless it says where that goes with `{question}`."""
    problems: PositiveInt = 64
    """The most validation problems that the prompts are compared on. If there are fewer, training
    problems that are not shown as examples make up the number."""

    @model_validator(mode="after")
    def _has_distinct_prompts(self) -> Self:
        for name in self.instructions:
            if name in ("brief", "examples") or name.endswith("_with_examples"):
                raise ValueError(f"instructions: the name '{name}' is taken. Choose another")
        if not (self.examples or self.brief or self.instructions):
            raise ValueError(
                "no prompt is left to try. To switch rivals off, write `rivals: false`"
            )
        return self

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
                wanted = measure or grader_of(tested[0]).headline
                by = None if wanted == ACCURACY.name else SCORE
                choices |= dict.fromkeys(names, _best(prompts, problems, generator, once, by))
            else:
                note(
                    f"There is no rival prompt for {', '.join(names)}: the model cannot read the "
                    "instructions, and there is no solved example that fits in its context."
                )
        return choices

    def _prompts(
        self, generator: Generator, evaluation: Evaluation, pool: Pool, tested: Sequence[Problem]
    ) -> list[RivalPrompt]:
        """Those that show the model something new. Of two that tie, the earlier one is chosen."""
        chat, examples = generator.chat, self._examples(generator, evaluation, pool)
        given = {"brief": self.brief} | dict(sorted(self.instructions.items()))
        # A tokenizer that knows only the words of its task cannot spell an instruction.
        readable = {
            name: text
            for name, text in given.items()
            if text and chat.tokenizer.unk_token_id not in chat.encode(fill(text, question=""))
        }
        shown = {"examples": ""} | {f"{name}_with_examples": t for name, t in readable.items()}
        shortest = min(tested, key=lambda problem: len(problem.earlier + problem.question))

        def fitted(*parts: Any) -> RivalPrompt:
            return RivalPrompt(*parts).fitted(shortest, generator, evaluation.max_new_tokens)

        return [
            *(one for parts in shown.items() if (one := fitted(*parts, examples)).examples),
            *(one for parts in readable.items() if (one := fitted(*parts)).instruction),
        ]

    def _examples(
        self, generator: Generator, evaluation: Evaluation, pool: Pool
    ) -> tuple[Problem, ...]:
        if not self.examples:
            return ()
        if given := given_examples(pool.to_show, self.examples, generator):
            return tuple(given)
        to_try = [*filter(can_be_graded, pool.to_show)][: self.problems]
        to_try = _answerable(to_try, generator, evaluation)
        return tuple(own_examples(to_try, self.examples, generator, evaluation) if to_try else ())


def _answerable(
    problems: Sequence[Problem], generator: Generator, evaluation: Evaluation
) -> list[Problem]:
    """Curation leaves room for a test's replies only after test problems."""
    return [p for p in problems if fits(p.messages, p, generator, evaluation.max_new_tokens)]


def _best(
    prompts: Sequence[RivalPrompt],
    problems: Sequence[Problem],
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
    return Choice(max(left, key=lambda one: scores[one.name].value) if scores else left[0], tried)
