"""MAD-OPD: on-policy distillation from teachers that debate (arXiv:2605.01347).

    the teachers answer, and then answer again with all answers in view   `MadOpd.debate`
    w    = softmax(c / (100 * confidence_temperature))                    `MadOpd.weights`
    loss = mean over all tokens of the sum over k of w_k * D(p, q_k)      `MadOpd.teacher_term`

c_k is the confidence, from 0 to 100, that teacher k states last. The weights are equal if any
confidence is unreadable. p is the student, which never sees the debate, and q_k is teacher k with
the debate in its prompt. D is the Jensen-Shannon divergence or the reverse KL (`generalised_jsd`).
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from reflectory.engine.generation.episodes import append_turns, propose, with_prompt
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import POLICY, Author, Request, Trajectory
from reflectory.methods.base import DISTILLING, Hook, Method
from reflectory.settings import Names
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.distillation import divergence_term
from reflectory.training.losses.divergences import Support, generalised_jsd
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup

DEBATE = "debate"  # the reader of the debate's transcript
_CONFIDENCE = re.compile(r"confidence[^\w\n-]{0,6}(\d{1,3}(?:\.\d+)?)(?!\d)", re.IGNORECASE)

State = tuple[Problem, tuple[str, ...]]  # with the dialogue so far
DebatePrompt = Annotated[str, with_placeholders("question", "debate")]


class MadOpd(Method):
    """In MAD-OPD, teachers debate and then score the student with the debate in view."""

    paper: ClassVar[str] = "arXiv:2605.01347"
    offers: ClassVar[frozenset[Hook]] = DISTILLING

    name: str = "mad_opd"
    teachers: Annotated[tuple[str, ...], Names("model", scores_tokens=True)] = Field(min_length=1)
    """The models that debate and then score the student."""
    rollouts: PositiveInt = 1
    """The number of replies that are sampled for each prompt."""
    rounds: NonNegativeInt = 2
    """The number of rounds in the debate. The teachers are asked for their confidence from the
    second round on."""
    divergence: Literal["jsd", "reverse_kl"] = "jsd"
    """The divergence between the student and each teacher that is minimised."""
    confidence_temperature: PositiveFloat = 1.0
    """The temperature of the softmax that turns the teachers' confidences into weights."""
    sampling: Sampling = Sampling(temperature=0.7)
    """The sampling settings for the teachers' answers in the debate."""
    revise_prompt: DebatePrompt = (
        "{question}\n\nAnswers so far:\n{debate}\n\nWeigh them and answer again. End with "
        "'Confidence:' and a number from 0 to 100."
    )
    """The teachers' prompt in the second and later rounds. It must contain `{question}` and
    `{debate}`."""
    prompt: DebatePrompt = "{question}\n\nOthers have discussed this:\n{debate}"
    """The prompt that a teacher reads when it scores the student. It must contain `{question}` and
    `{debate}`."""

    def objective(self, setup: Setup) -> Objective:
        models = [setup.resources.model(name) for name in self.teachers]
        views = (View(model, DEBATE) for model in models)
        terms = tuple(partial(self.teacher_term, k=k, teacher=view) for k, view in enumerate(views))
        review = partial(self.add_debates, models)
        return Objective(setup.problems, terms, self.rollouts, reviews=(review,))

    def token_loss(self, student: Distribution, teacher: Distribution) -> Tensor:
        beta = {"jsd": 0.5, "reverse_kl": 1.0}[self.divergence]
        return generalised_jsd(*Support().restrict(student, teacher), beta)

    def teacher_term(self, batch: Batch, k: int, teacher: View) -> Signal:
        weights = batch.spread([t.notes[f"weight/{k}"] for t in batch.trajectories])  # [positions]
        unweighted = divergence_term(batch, batch.scores(teacher).at, self.token_loss)
        return replace(
            unweighted,
            name=f"divergence_{k + 1}",
            loss=lambda policy, at: weights[at] * unweighted.loss(policy, at),
        )

    def weights(self, last_answers: list[str]) -> list[float]:
        stated = torch.tensor(confidences(last_answers) or [0.0] * len(self.teachers))
        return [*map(float, (stated / (100 * self.confidence_temperature)).softmax(0))]

    def add_debates(
        self, models: Sequence[LanguageModel], step: Step, sampled: list[Trajectory]
    ) -> list[Trajectory]:
        """Each turn by itself, with its debate for the teachers to read and with their weights."""
        turns, debated = turn_by_turn(sampled), []
        for turn, answers in zip(turns, self.debate(models, step, turns), strict=True):
            request, last = turn.request, answers[-len(models) :]
            if answers:
                question = request.problem.question
                context = in_context(self.prompt, DEBATE, "\n".join(answers), question=question)
                request = request.showing(DEBATE, context)
                step.log("usable_confidences", bool(confidences(last)))
            weights = {f"weight/{k}": weight for k, weight in enumerate(self.weights(last))}
            debated.append(replace(turn, request=request, notes=weights))
        return debated

    def debate(
        self, models: Sequence[LanguageModel], step: Step, turns: Sequence[Trajectory]
    ) -> list[list[str]]:
        """All the teachers' answers at the state before each turn. A state is debated once."""
        states = [(turn.request.problem, turn.dialogue) for turn in turns]
        answers: dict[State, list[str]] = {state: [] for state in states}
        for round_number in range(self.rounds):
            transcripts = {state: "\n".join(so_far) for state, so_far in answers.items()}
            for k, model in enumerate(models):
                starts = [self._debate_prompt(model, *pair) for pair in transcripts.items()]
                seed = step.seed("debate", round_number, k)
                replies = propose(LocalGenerator(model), starts, self.sampling, seed)
                for so_far, reply in zip(answers.values(), replies, strict=True):
                    so_far.append(visible_reply(reply.text).strip())
        return [answers[state] for state in states]

    def _debate_prompt(self, model: LanguageModel, state: State, transcript: str) -> Trajectory:
        problem, history = state
        context = in_context(self.revise_prompt, DEBATE, transcript, question=problem.question)
        body = append_turns(Trajectory(Request(problem)), model.chat, history, Author.HISTORY)
        contexts = {POLICY: context} if transcript else {}
        return with_prompt(model, body, contexts, self.sampling.max_new_tokens)


def confidences(replies: Sequence[str]) -> list[float]:
    """The last confidence that each reply states. The list is empty unless all are readable."""
    stated = [float(found[-1]) for reply in replies if (found := _CONFIDENCE.findall(reply))]
    return stated if len(stated) == len(replies) and max(stated, default=0) <= 100 else []


def turn_by_turn(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Each turn of an episode by itself, with the episode's reward. A single answer stays whole."""
    return [
        replace(whole.only_turn(turn), reward=whole.reward) if whole.dialogue else whole
        for whole in trajectories
        for turn in whole.trained_turns
    ]
