"""Several models answer from the same state, and then again with each other's answers in view."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from reflectory.engine.generation.episodes import append_turns, propose, with_prompt
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import POLICY, Author, Request, Trajectory
from reflectory.methods.base import DISTILLING, Hook, Method
from reflectory.settings import Names
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import in_context, with_placeholders
from reflectory.training.batch import Batch, Step
from reflectory.training.losses.distillation import Divergence, always, target_of
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup

_CONFIDENCE = re.compile(r"confidence[^\w\n-]{0,6}(\d{1,3}(?:\.\d+)?)(?!\d)", re.IGNORECASE)

State = tuple[Problem, tuple[str, ...]]  # with the dialogue so far


def confidences(replies: Sequence[str]) -> list[float]:
    """The last that each reply states, from 0 to 100. None at all, unless every reply has one."""
    stated = [float(found[-1]) for reply in replies if (found := _CONFIDENCE.findall(reply))]
    return stated if len(stated) == len(replies) and max(stated, default=0) <= 100 else []


def turn_by_turn(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Each turn of an episode by itself, with the episode's reward. A single answer stays whole."""
    return [
        replace(whole.only_turn(turn), reward=whole.reward) if whole.dialogue else whole
        for whole in trajectories
        for turn in whole.trained_turns
    ]


@dataclass(frozen=True)
class Debate:
    speakers: Sequence[LanguageModel]
    rounds: int
    wording: str
    sampling: Sampling

    def before(self, step: Step, turns: Sequence[Trajectory]) -> list[list[str]]:
        """All that was said about the state before each turn, which is debated only once."""
        states = [(turn.request.problem, turn.dialogue) for turn in turns]
        said: dict[State, list[str]] = {state: [] for state in states}
        for number in range(self.rounds):
            heard = {state: "\n".join(replies) for state, replies in said.items()}
            for seat, speaker in enumerate(self.speakers):
                starts = [self._start(speaker, *pair) for pair in heard.items()]
                made = propose(
                    LocalGenerator(speaker),
                    starts,
                    self.sampling,
                    step.seed("debate", number, seat),
                )
                for replies, reply in zip(said.values(), made, strict=True):
                    replies.append(visible_reply(reply.text).strip())
        return [said[state] for state in states]

    def _start(self, speaker: LanguageModel, state: State, heard: str) -> Trajectory:
        problem, history = state
        context = in_context(self.wording, "debate", heard, question=problem.question)
        body = append_turns(Trajectory(Request(problem)), speaker.chat, history, Author.HISTORY)
        contexts = {POLICY: context} if heard else {}
        return with_prompt(speaker, body, contexts, self.sampling.max_new_tokens)


DEBATE = "debate"
Wording = Annotated[str, with_placeholders("question", "debate")]


class MadOpd(Method):
    """Teachers debate, then score the student with the debate in view, weighted by confidence."""

    paper: ClassVar[str] = "arXiv:2605.01347"
    offers: ClassVar[frozenset[Hook]] = DISTILLING

    name: str = "mad_opd"
    teachers: Annotated[tuple[str, ...], Names("model", scores_tokens=True)] = Field(min_length=1)
    """The models that debate."""
    rollouts: PositiveInt = 1
    """Replies for each prompt."""
    rounds: NonNegativeInt = 2
    """Of the debate."""
    divergence: Literal["jsd", "reverse_kl"] = "jsd"
    """Between the student and each teacher."""
    confidence_temperature: PositiveFloat = 1.0
    """Of the softmax that turns the teachers' confidences into weights."""
    sampling: Sampling = Sampling(temperature=0.7)
    """Of the debate."""
    revise_prompt: Wording = (
        "{question}\n\nAnswers so far:\n{debate}\n\nWeigh them and answer again. End with "
        "'Confidence:' and a number from 0 to 100."
    )
    """The prompt of later rounds, with `{question}` and `{debate}`."""
    prompt: Wording = "{question}\n\nOthers have discussed this:\n{debate}"
    """What a teacher reads as it scores, with `{question}` and `{debate}`."""

    def objective(self, setup: Setup) -> Objective:
        models = [setup.resources.model(name) for name in self.teachers]
        beta = {"jsd": 0.5, "reverse_kl": 1.0}[self.divergence]
        terms = tuple(Weighted(seat, model, beta) for seat, model in enumerate(models))
        review = HoldDebates(self, Debate(models, self.rounds, self.revise_prompt, self.sampling))
        return Objective(setup.problems, terms, self.rollouts, reviews=(review,))

    def weights(self, last_words: list[str]) -> list[float]:
        rated = torch.tensor(confidences(last_words) or [0.0] * len(self.teachers))
        return [*map(float, (rated / (100 * self.confidence_temperature)).softmax(0))]


@dataclass(frozen=True)
class HoldDebates:
    settings: MadOpd
    debate: Debate

    def __call__(self, step: Step, sampled: list[Trajectory]) -> list[Trajectory]:
        turns, told = turn_by_turn(sampled), []
        for turn, said in zip(turns, self.debate.before(step, turns), strict=True):
            request, last = turn.request, said[-len(self.settings.teachers) :]
            if said:
                question, wording = request.problem.question, self.settings.prompt
                context = in_context(wording, DEBATE, "\n".join(said), question=question)
                request = request.showing(DEBATE, context)
                step.log("usable_confidences", bool(confidences(last)))
            weights = {f"weight/{seat}": w for seat, w in enumerate(self.settings.weights(last))}
            told.append(replace(turn, request=request, notes=weights))
        return told


@dataclass(frozen=True)
class Weighted:
    seat: int
    teacher: LanguageModel
    beta: float

    def __call__(self, batch: Batch) -> Signal:
        weights = batch.spread([t.notes[f"weight/{self.seat}"] for t in batch.trajectories])
        plain = Divergence(target_of(always(View(self.teacher, DEBATE))), self.beta)(batch)
        name = f"divergence_{self.seat + 1}"
        return replace(plain, name=name, loss=lambda p, at: weights[at] * plain.loss(p, at))
