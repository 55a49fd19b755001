from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from reflectory.engine.loading.resources import before
from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.methods.base import DISTILLING, Hook, Method
from reflectory.settings import Domains, Names, Settings, require_one_of
from reflectory.tasks.problems import of_domains
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.distillation import Divergence, Shift
from reflectory.training.losses.divergences import Support
from reflectory.training.objective import Objective, Setup

RIGHT_HINT, WRONG_HINT = "right_hint", "wrong_hint"


class Contrast(Settings):
    """One of `w2s_opd`'s contrasts. It has a `teacher` or a `hinted` model."""

    teacher: Annotated[str | None, Names("pair", scores_tokens=True)] = None
    """A pair: after and before RL, or a larger and a smaller published model."""
    hinted: Annotated[str | None, Names("model", scores_tokens=True)] = None
    """One model, given the right answer and given a wrong one."""
    alpha: float = 1.0
    """The strength of its shift."""
    domains: Domains = ()
    """Apply it only to problems with these tags; by default, to all."""

    @model_validator(mode="after")
    def _is_one_contrast(self) -> Self:
        require_one_of(self, "teacher", "hinted")
        return self

    def shift(self, setup: Setup) -> Shift:
        of_domains(setup.problems, self.domains)  # refuses one that no problem has
        model = setup.resources.model
        if self.teacher:
            return Shift(View(model(self.teacher)), View(model(before(self.teacher))))
        assert self.hinted
        return Shift(View(model(self.hinted), RIGHT_HINT), View(model(self.hinted), WRONG_HINT))


class W2sOpd(Method):
    """Distil from the student's own start, shifted by contrasts between weaker models."""

    paper: ClassVar[str] = "arXiv:2607.26246"
    offers: ClassVar[frozenset[Hook]] = DISTILLING

    name: str = "w2s_opd"
    contrasts: tuple[Contrast, ...] = Field(min_length=1)
    """What the start is shifted by."""
    rollouts: PositiveInt = 4
    """Replies for each prompt."""
    top_k: PositiveInt | None = None
    """Compare on the shifted start's top k only; by default, on the whole vocabulary."""
    hint_prompt: Annotated[str, with_placeholders("question", "answer")] = (
        "{question}\n\nHint: the working should lead to {answer}."
    )
    """The wording of a `hinted` contrast, with `{question}` and `{answer}`."""

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        self.support()  # refuses one on which nothing can be learnt
        return self

    def support(self) -> Support:
        return Support(self.top_k, of="teacher")

    def objective(self, setup: Setup) -> Objective:
        shifts = [(contrast, contrast.shift(setup)) for contrast in self.contrasts]
        target = ShiftedStart(View(setup.start), shifts)
        term = Divergence(target, support=self.support())
        if not any(contrast.hinted for contrast in self.contrasts):
            return Objective(setup.problems, (term,), self.rollouts)
        problems = setup.answered_problems("The hint contrast")
        hints = ShowHints(self.hint_prompt, sorted({str(problem.answer) for problem in problems}))
        if len(hints.answers) < 2:
            raise ReflectoryError("The hint contrast needs problems with different answers.")
        return Objective(problems, (term,), self.rollouts, guides=(hints,))


@dataclass(frozen=True)
class ShiftedStart:
    start: View
    shifts: Sequence[tuple[Contrast, Shift]]

    def __call__(self, batch: Batch) -> Callable[[Tensor], Distribution]:
        start = batch.scores(self.start)
        domains = [trajectory.request.problem.domain for trajectory in batch.trajectories]
        routed = [
            (batch.spread([c.alpha * (d in (c.domains or domains)) for d in domains]), shift(batch))
            for c, shift in self.shifts
        ]

        def at(positions: Tensor) -> Distribution:
            logits = start.at(positions).logprobs
            for alphas, shift_at in routed:
                logits += alphas[positions, None] * shift_at(positions)
            return Distribution(logits.log_softmax(-1), batch.tokens[positions])

        return at


@dataclass(frozen=True)
class ShowHints:
    """The wrong hint is another problem's answer."""

    wording: str
    answers: Sequence[str]

    def __call__(self, step: Step, requests: list[Request]) -> list[Request]:
        return [self._hinted(step, request) for request in requests]

    def _hinted(self, step: Step, request: Request) -> Request:
        right = str(request.problem.answer)
        picks = step.random("hint", request.group).choice(len(self.answers), 2, replace=False)
        wrong = next(self.answers[pick] for pick in picks if self.answers[pick] != right)
        for reader, answer in ((RIGHT_HINT, right), (WRONG_HINT, wrong)):
            hint = in_context(self.wording, "answer", answer, question=request.problem.question)
            request = request.showing(reader, hint)
        return request
