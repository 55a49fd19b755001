"""W2S-OPD: weak-to-strong on-policy distillation (arXiv:2607.26246).

    shift_j = ln positive_j - ln negative_j                         `policy_shift`
    q       = softmax(ln start + sum over j of alpha_j * shift_j)   `shifted_target`
    loss    = mean over all sampled positions of KL(p || q)         `W2sOpd.token_loss`

Each symbol is a next-token distribution at a position of the student's own reply. p is the student,
start is the student when the phase began, and q is the target. Contrast j compares a positive and a
negative model: after and before RL, larger and smaller, or one model that is given a right and a
wrong hint (`show_hints`).
"""

from collections.abc import Iterable, Sequence
from functools import partial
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
from reflectory.training.losses.distillation import divergence_term, policy_shift
from reflectory.training.losses.divergences import Support, kl
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup

RIGHT_HINT, WRONG_HINT = "right_hint", "wrong_hint"


class Contrast(Settings):
    """A contrast compares two weaker models. It sets either `teacher` or `hinted`."""

    teacher: Annotated[str | None, Names("pair", scores_tokens=True)] = None
    """The entry of `teachers` whose two models are compared: after and before RL, or a larger and a
    smaller published model."""
    hinted: Annotated[str | None, Names("model", scores_tokens=True)] = None
    """The model that is compared with itself, when it is given the right answer and when it is
    given a wrong one."""
    alpha: float = 1.0
    """The factor by which this contrast's shift is multiplied."""
    domains: Domains = ()
    """The contrast applies only to problems with these domain tags. By default, it applies to
    all."""

    @model_validator(mode="after")
    def _is_one_contrast(self) -> Self:
        require_one_of(self, "teacher", "hinted")
        return self

    def views(self, setup: Setup) -> tuple[View, View]:
        """The positive and the negative model."""
        of_domains(setup.problems, self.domains)  # refuses a domain that no problem has
        model = setup.resources.model
        if self.teacher:
            return View(model(self.teacher)), View(model(before(self.teacher)))
        assert self.hinted
        return View(model(self.hinted), RIGHT_HINT), View(model(self.hinted), WRONG_HINT)

    def alphas(self, batch: Batch) -> Tensor:
        """[positions]: alpha on the problems of its domains, and 0 on the others."""
        domains = (trajectory.request.problem.domain for trajectory in batch.trajectories)
        return batch.spread([self.alpha * (not self.domains or d in self.domains) for d in domains])


class W2sOpd(Method):
    """W2S-OPD distils from the student's starting model, shifted by weaker models' contrasts."""

    paper: ClassVar[str] = "arXiv:2607.26246"
    offers: ClassVar[frozenset[Hook]] = DISTILLING

    name: str = "w2s_opd"
    contrasts: tuple[Contrast, ...] = Field(min_length=1)
    """The contrasts whose shifts are added to the starting model's logits."""
    rollouts: PositiveInt = 4
    """The number of replies that are sampled for each prompt."""
    top_k: PositiveInt | None = None
    """If set, student and target are compared only on this many of the target's likeliest tokens.
    By default, they are compared on the whole vocabulary."""
    hint_prompt: Annotated[str, with_placeholders("question", "answer")] = (
        "{question}\n\nHint: the working should lead to {answer}."
    )
    """The prompt that a `hinted` model reads. It must contain `{question}` and `{answer}`."""

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        self.support()  # refuses one on which nothing can be learnt
        return self

    def support(self) -> Support:
        return Support(self.top_k, of="teacher")

    def token_loss(self, student: Distribution, target: Distribution) -> Tensor:
        """[positions]: the reverse KL."""
        return kl(*self.support().restrict(student, target))

    def loss_term(self, batch: Batch, start: View, pairs: Sequence[tuple[View, View]]) -> Signal:
        start_scores = batch.scores(start)
        contrasts = [
            (contrast.alphas(batch), batch.scores(positive), batch.scores(negative))
            for contrast, (positive, negative) in zip(self.contrasts, pairs, strict=True)
        ]

        def target_at(at: Tensor) -> Distribution:
            shifts = (
                (alphas[at], policy_shift(positive.at(at), negative.at(at)))
                for alphas, positive, negative in contrasts
            )
            target = shifted_target(start_scores.at(at).logprobs, shifts)
            return Distribution(target, batch.tokens[at])

        return divergence_term(batch, target_at, self.token_loss)

    def objective(self, setup: Setup) -> Objective:
        pairs = [contrast.views(setup) for contrast in self.contrasts]
        term = partial(self.loss_term, start=View(setup.start), pairs=pairs)
        if not any(contrast.hinted for contrast in self.contrasts):
            return Objective(setup.problems, (term,), self.rollouts)
        problems = setup.answered_problems("The hint contrast")
        if len(answers := sorted({str(problem.answer) for problem in problems})) < 2:
            raise ReflectoryError("The hint contrast needs problems with different answers.")
        guide = partial(show_hints, self.hint_prompt, answers)
        return Objective(problems, (term,), self.rollouts, guides=(guide,))


def shifted_target(start: Tensor, shifts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The target's log-probabilities: ln softmax(ln start + sum over j of alpha_j * shift_j)."""
    logits = start  # [positions, vocabulary]
    for alpha, shift in shifts:  # [positions], and [positions, vocabulary]
        logits = logits + alpha[:, None] * shift
    return logits.log_softmax(-1)


def show_hints(
    prompt: str, answers: Sequence[str], step: Step, requests: list[Request]
) -> list[Request]:
    """The right hint is the problem's answer, and the wrong hint is another problem's."""
    hinted = []
    for request in requests:
        right = str(request.problem.answer)
        picks = step.random("hint", request.group).choice(len(answers), 2, replace=False)
        wrong = next(answers[pick] for pick in picks if answers[pick] != right)
        for reader, answer in ((RIGHT_HINT, right), (WRONG_HINT, wrong)):
            hint = in_context(prompt, "answer", answer, question=request.problem.question)
            request = request.showing(reader, hint)
        hinted.append(request)
    return hinted
