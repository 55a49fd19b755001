"""A teacher's turn in place of the student's worst, kept if the student then goes on better."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from reflectory.engine.generation.episodes import (
    append_turns,
    encode_prompts,
    propose,
    run_episodes,
)
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import TEACHER, Author, Ending, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import BASIC, ON_WRITTEN_TOKENS, Hook, Method
from reflectory.methods.baselines.sft import solved_problems
from reflectory.settings import Names, ScorerName
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.worker import GradingFault
from reflectory.training.batch import Step, as_if_sampled, logprobs_under
from reflectory.training.losses.distillation import always, sampled_opd
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts

ROUNDING = 1e-5  # of a log-probability


@dataclass(frozen=True)
class Bridges:
    teacher: View
    look_ahead: int  # turns

    def __call__(self, step: Step, episodes: list[Trajectory]) -> list[Trajectory]:
        rewards = self._rewards(step, episodes)
        worst = [(t, _worst_turn(t, r)) for t, r in zip(episodes, rewards, strict=True)]
        forks = self._forks(step, [(t, turn) for t, turn in worst if turn is not None])
        # Both branches of a fork have the same luck.
        originals, bridged = (self._approval(step, [f[side] for f in forks]) for side in (0, 1))
        pairs = zip(forks, originals, bridged, strict=True)
        kept = [fork[1] for fork, old, new in pairs if old is not None and (new or 0) > old]
        step.log("bridge_share", len(kept) / len(episodes))
        return [*episodes, *as_if_sampled(step, [t.only_turn(t.trained_turns[0]) for t in kept])]

    def _forks(
        self, step: Step, places: list[tuple[Trajectory, int]]
    ) -> list[tuple[Trajectory, Trajectory]]:
        """Each episode just after that turn, and the same with the teacher's turn in its place."""
        teacher, sampling, forks = self.teacher.model, step.training.sampling, []
        starts = encode_prompts(teacher, [t.request for t, _ in places], sampling.max_new_tokens)
        histories = [
            append_turns(start, teacher.chat, t.dialogue[: 2 * turn], Author.HISTORY)
            for start, (t, turn) in zip(starts, places, strict=True)
        ]
        offers = propose(LocalGenerator(teacher), histories, sampling, step.seed("bridges"))
        for (episode, turn), offer in zip(places, offers, strict=True):
            if offer.ending is Ending.STOPPED and (seen := _tried(offer)) is not None:
                exchange = offer.text, seen
                bridged = append_turns(
                    episode.history(turn), step.policy.chat, exchange, Author.DEMONSTRATION
                )
                if len(bridged.tokens) + sampling.max_new_tokens <= step.policy.max_length:
                    forks.append((episode.history(turn + 1), bridged))
        return forks

    def _approval(self, step: Step, branches: list[Trajectory]) -> list[float | None]:
        """The share of the next turns' tokens that the teacher rewards; None if they go astray."""
        starts = [branch.history(len(branch.dialogue) // 2) for branch in branches]
        sampling, seed = step.training.sampling, step.seed("continuations")
        played = assign_rewards(
            run_episodes(step.generator, starts, sampling, seed, turns=self.look_ahead)
        )
        sound = (Ending.STOPPED, Ending.OUT_OF_TURNS)
        return [
            float((rewards > ROUNDING).float().mean())
            if len(t.trained_turns) == self.look_ahead and t.ending in sound and not t.invalid_turns
            else None
            for t, rewards in zip(played, self._rewards(step, played), strict=True)
        ]

    def _rewards(self, step: Step, episodes: list[Trajectory]) -> list[Tensor]:
        if not episodes:
            return []
        sampled = [t.sampler_logprobs[p] for t in episodes for p in t.trained_positions]
        scored = logprobs_under(self.teacher, step, episodes)
        return [*(scored - scored.new_tensor(sampled)).split(_lengths(episodes))]


def _lengths(trajectories: list[Trajectory]) -> list[int]:
    return [len(trajectory.trained_positions) for trajectory in trajectories]


def _worst_turn(episode: Trajectory, rewards: Tensor) -> int | None:
    turns = rewards.new_tensor([episode.turns[p] for p in episode.trained_positions])
    candidates = [turn for turn in episode.trained_turns[:-1] if turn not in episode.invalid_turns]
    return min(candidates, key=lambda turn: float(rewards[turns == turn].mean()), default=None)


def _tried(offer: Trajectory) -> str | None:
    """The observation that this turn leads to, if it is valid and the episode goes on."""
    session = Session(offer.request.problem, offer.dialogue[::2])
    try:
        outcome = session.step(offer.text)
        return None if outcome.invalid or outcome.done else outcome.observation
    except GradingFault:
        return None
    finally:
        session.close()


class FutureBridge(Method):
    """Multi-turn distillation, plus teacher's turns that set the student on a better course."""

    paper: ClassVar[str] = "arXiv:2608.01953"
    offers: ClassVar[frozenset[Hook]] = BASIC | ON_WRITTEN_TOKENS | {Hook.TEACHER}

    name: str = "future_bridge"
    teacher: ScorerName
    """The model that scores the student and rewrites its turns."""
    rollouts: PositiveInt = 1
    """Episodes for each prompt."""
    look_ahead: NonNegativeInt = 3
    """Turns that judge a bridge. 0 builds none."""
    shrink_every: PositiveInt | None = 5
    """Steps after which the replayed prefix loses a turn. Null replays none."""
    demonstrations: Annotated[str | None, Names("traces")] = None
    """The `traces` whose successes are replayed. By default, the problems' demonstrations."""

    def objective(self, setup: Setup) -> Objective:
        teacher = View(setup.resources.model(self.teacher), TEACHER)
        term = sampled_opd(teacher_of := always(teacher))
        reviews = (Bridges(teacher, self.look_ahead),) if self.look_ahead else ()
        plain = Objective(
            setup.problems, (term,), self.rollouts, reviews=reviews, teacher_of=teacher_of
        )
        if self.shrink_every is None:
            return plain
        known = {
            p.id: p.dialogue for p in solved_problems(setup, self.demonstrations) if p.dialogue
        }
        if not known:
            raise ReflectoryError("future_bridge has no episode to replay. Set `demonstrations`.")
        return replace(plain, source=ShrinkingPrefix(known, self.shrink_every))


@dataclass(frozen=True)
class ShrinkingPrefix:
    references: Mapping[str, tuple[str, ...]]  # dialogues, by problem id
    every: int

    def __call__(self, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        policy, sampling, starts = step.policy, step.training.sampling, []
        for start in encode_prompts(policy, rollouts.choose_prompts(), sampling.max_new_tokens):
            reference = self.references.get(start.request.problem.id, ())
            turns = max(len(reference) // 2 - 1 - step.number // self.every, 0)
            starts.append(append_turns(start, policy.chat, reference[: 2 * turns], Author.HISTORY))
            step.log("replayed_turns", turns)
        return rollouts.reward(
            run_episodes(step.generator, starts, sampling, step.seed("rollouts", 0))
        )
