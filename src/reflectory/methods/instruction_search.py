"""Finding a text on training problems that a frozen model is then shown with every question."""

import sys
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Annotated, ClassVar, Self

from pydantic import PositiveInt

from reflectory.engine.attempts import as_attempt
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Ending, Request
from reflectory.errors import ReflectoryError
from reflectory.methods.asking import BARE, Ask, Writer, writer_of
from reflectory.methods.solver import Solver
from reflectory.methods.strategy import Preparation, Strategy
from reflectory.mining.writers import TextGenerator
from reflectory.progress import note
from reflectory.seeding import derive_seed, random_stream
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.measures import measure_of
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import with_placeholders

Revision = Annotated[str, with_placeholders("instruction", "failures")]
SHOWN_FAILURES = 3
_WRITERS_ROLE = {"role": "system", "content": "You write instructions for a language model."}


class InstructionSearch(Strategy):
    """The keys of every method that searches for an instruction."""

    plays_episodes: ClassVar[bool] = True
    adds_context: ClassVar[bool] = True

    instruction: str = ""
    """The instruction that the search begins from. In a saved arm, it is the one that was found."""
    annotator: TextGenerator | None = None
    """The model or endpoint that writes the instructions. By default, the model itself does."""
    prompt: Annotated[str, with_placeholders("question", "instruction")] = (
        "{instruction}\n\n{question}"
    )
    """The prompt that shows the instruction. It must contain `{question}` and `{instruction}`."""
    problems: PositiveInt = 32
    """The number of training problems that the search uses."""
    sampling: Sampling = Sampling(max_new_tokens=512, temperature=0)
    """How the model answers those problems. Give it as many tokens as the test does. A reply takes
    at most half of the model's context."""
    writing: Sampling = Sampling(max_new_tokens=512)
    """How instructions are sampled. One that is cut off is not used."""
    tried: tuple[tuple[str, float], ...] = ()
    """In a saved arm, each trial's instruction and score, in order. Leave it out of params."""

    @property
    def needs_training_problems(self) -> bool:
        return True

    @abstractmethod
    def search(self, bench: "Bench") -> str:
        """The instruction to show from now on."""

    def prepared(self, given: Preparation) -> Self:
        found = self.search(bench := Bench(self, given))
        note(f"The instruction is: {found!r}" if found else "No instruction was found to help.")
        for key, cut_off in bench.cut_off.items():
            if sum(cut_off) > len(cut_off) / 2:
                note(
                    f"{sum(cut_off):,} of {len(cut_off):,} replies in the search were cut off, so "
                    f"it could find little. Raise `{key}.max_new_tokens`."
                )
        tried = tuple((one.text, one.score) for one in bench.trials)
        return self.model_copy(update={"instruction": found, "tried": tried, "annotator": None})

    async def solve(self, solver: Solver) -> None:
        wording = self.prompt if self.instruction else BARE
        solver.keep(await solver.play("reply", wording, instruction=self.instruction))


@dataclass(frozen=True)
class Trial:
    text: str
    score: float
    attempts: Sequence[Attempt]


@dataclass
class Bench:
    """What a search works with. Instructions that it compares get the same random numbers."""

    settings: InstructionSearch
    given: Preparation
    trials: list[Trial] = field(default_factory=list)
    cut_off: dict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))  # by key
    _writings: "count[int]" = field(default_factory=count)

    @property
    def sampling(self) -> Sampling:
        return _within(self.settings.sampling, self.given.generator)

    def some_of(self, problems: Sequence[Problem]) -> list[Problem]:
        order = random_stream(self.given.seed, "problems").permutation(len(problems))
        usable = filter(self._is_usable, (problems[place] for place in order))
        if not (chosen := [*islice(usable, self.settings.problems)]):
            raise ReflectoryError(
                f"{self.settings.name} needs training problems that are graded, and that leave "
                "room for a reply."
            )
        return chosen

    def _is_usable(self, problem: Problem) -> bool:
        if problem.answer is None or not (generator := self.given.generator):
            return problem.answer is not None
        prompt = generator.chat.encode_messages(problem.messages, sys.maxsize, tools=problem.tools)
        return len(prompt.ids) + self.sampling.max_new_tokens <= generator.max_length

    def trial(self, text: str, problems: Sequence[Problem], write: Writer | None = None) -> Trial:
        """The mean grade with this instruction. An empty one is the bare question."""
        wording, write = self.settings.prompt if text else BARE, write or self.given.write
        asks = [Ask(problem, wording, {"instruction": text}) for problem in problems]
        made = write(asks, self.sampling, self.given.seed, "Trying an instruction")
        bare = [replace(t, request=Request(p)) for t, p in zip(made, problems, strict=True)]
        attempts = [*map(as_attempt, assign_rewards(bare))]
        self.cut_off["sampling"] += (t.ending is Ending.TRUNCATED for t in made)
        self.trials.append(Trial(text, measure_of(attempts).mean(attempts), attempts))
        return self.trials[-1]

    def written(self, wording: str, texts: Sequence[Mapping[str, str]]) -> list[str]:
        """The annotator's replies. One that was cut off is empty."""
        own, given = self.settings.annotator, self.given
        write = writer_of(own, given.resources) if own else given.write
        # With a system prompt of its own, it is not told to answer as the task's replies must be.
        asked = Problem.from_messages([_WRITERS_ROLE, {"role": "user", "content": "Write."}])
        seed = derive_seed(given.seed, "writing", next(self._writings))
        local = given.resources.generator(own) if isinstance(own, str) else None
        sampling = _within(self.settings.writing, local if own else given.generator)
        made = write([Ask(asked, wording, filling) for filling in texts], sampling, seed, None)
        self.cut_off["writing"] += (t.ending is not Ending.STOPPED for t in made)
        return [visible_reply(t.text).strip() * (t.ending is Ending.STOPPED) for t in made]

    def revision(self, wording: str, last: Trial) -> str:
        """A new instruction, in view of some of the last one's worst attempts."""
        random = random_stream(self.given.seed, "failures", len(self.trials))
        failed = [a for a in last.attempts if a.has_verdict and not a.correct] or last.attempts
        mixed = (failed[place] for place in random.permutation(len(failed)))
        worst = sorted(mixed, key=lambda attempt: attempt.score or 0)[:SHOWN_FAILURES]
        said = (
            (a.question, a.response if a.dialogue else visible_reply(a.response)) for a in worst
        )
        failures = "\n\n".join(f"Task: {task}\nAttempt: {reply}" for task, reply in said)
        texts = {"instruction": last.text or "None.", "failures": failures}
        return self.written(wording, [texts | {"score": f"{last.score:.2f}"}])[0]


def _within(sampling: Sampling, generator: Generator | None) -> Sampling:
    most = min(sampling.max_new_tokens, generator.max_length // 2 if generator else sys.maxsize)
    return sampling.model_copy(update={"max_new_tokens": most})
