"""FutureBridge-OPD: a teacher's turn replaces the student's worst one (arXiv:2608.01953).

    replay max(N - 1 - floor(n / shrink_every), 0) turns of a success       `FutureBridge.play`
    r    = ln q(y) - ln p_old(y)                                            `teacher_log_ratios`
    the teacher rewrites the turn with the lowest mean r, as the bridge     `worst_turn`
    f    = the share of tokens with r > 0 in the next look_ahead turns      `Bridges`
    keep the bridge if f is higher after it than after the student's turn   `Bridges`
    loss = mean of PPO's loss with the advantage r                          `sampled_opd_term`
           over the student's tokens and those of the kept bridges

q is the teacher, y is a token, and p_old is the student when it sampled. N is the number of turns
in a stored success at the same task, and n is the step, counted from 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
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
from reflectory.training.losses.distillation import one_teacher, sampled_opd_term
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import Rollouts

ROUNDING = 1e-5  # a smaller difference of log-probabilities is rounding error


class FutureBridge(Method):
    """FutureBridge adds to distillation the teacher's turns after which the student does better."""

    paper: ClassVar[str] = "arXiv:2608.01953"
    offers: ClassVar[frozenset[Hook]] = BASIC | ON_WRITTEN_TOKENS | {Hook.TEACHER}

    name: str = "future_bridge"
    teacher: ScorerName
    """The model that scores the student's tokens and rewrites its worst turn."""
    rollouts: PositiveInt = 1
    """The number of episodes that are sampled for each prompt."""
    look_ahead: NonNegativeInt = 3
    """The number of turns that the student plays on to judge a teacher's turn. With 0, the teacher
    rewrites no turn."""
    shrink_every: PositiveInt | None = 5
    """The number of steps after which the replayed part of a success loses one turn. With null,
    nothing is replayed."""
    demonstrations: Annotated[str | None, Names("traces")] = None
    """The entry of `traces` whose successful episodes are replayed. By default, the problems' own
    demonstrations are used."""

    def objective(self, setup: Setup) -> Objective:
        teacher = View(setup.resources.model(self.teacher), TEACHER)
        teacher_of = one_teacher(teacher)
        term = partial(sampled_opd_term, teacher_of=teacher_of)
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
        return replace(plain, source=partial(self.play, known))

    def play(
        self, successes: Mapping[str, tuple[str, ...]], step: Step, rollouts: Rollouts
    ) -> list[Trajectory]:
        """Each episode starts after a prefix of the dialogue that its problem id maps to."""
        assert self.shrink_every
        policy, sampling, starts = step.policy, step.training.sampling, []
        for start in encode_prompts(policy, rollouts.choose_prompts(), sampling.max_new_tokens):
            success = successes.get(start.request.problem.id, ())
            turns = max(len(success) // 2 - 1 - step.number // self.shrink_every, 0)
            starts.append(append_turns(start, policy.chat, success[: 2 * turns], Author.HISTORY))
            step.log("replayed_turns", turns)
        seed = step.seed("rollouts", 0)
        return rollouts.reward(run_episodes(step.generator, starts, sampling, seed))


@dataclass(frozen=True)
class Bridges:
    """Adds to a step's episodes the teacher's turns that pass the look-ahead test."""

    teacher: View
    look_ahead: int  # turns

    def __call__(self, step: Step, episodes: list[Trajectory]) -> list[Trajectory]:
        rewards = self._rewards(step, episodes)
        worst = [(t, worst_turn(t, r)) for t, r in zip(episodes, rewards, strict=True)]
        forks = self._forks(step, [(t, turn) for t, turn in worst if turn is not None])
        # Both branches of a fork use the same random numbers.
        originals, bridged = (
            self._rewarded_share(step, [f[side] for f in forks]) for side in (0, 1)
        )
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
        proposals = propose(LocalGenerator(teacher), histories, sampling, step.seed("bridges"))
        for (episode, turn), proposal in zip(places, proposals, strict=True):
            if (
                proposal.ending is Ending.STOPPED
                and (seen := _observation_after(proposal)) is not None
            ):
                exchange = proposal.text, seen
                bridged = append_turns(
                    episode.history(turn), step.policy.chat, exchange, Author.DEMONSTRATION
                )
                if len(bridged.tokens) + sampling.max_new_tokens <= step.policy.max_length:
                    forks.append((episode.history(turn + 1), bridged))
        return forks

    def _rewarded_share(self, step: Step, branches: list[Trajectory]) -> list[float | None]:
        """The share f for each branch, or None if it ends early or takes an invalid action."""
        starts = [branch.history(len(branch.dialogue) // 2) for branch in branches]
        sampling, seed = step.training.sampling, step.seed("continuations")
        played = assign_rewards(
            run_episodes(step.generator, starts, sampling, seed, extra_turns=self.look_ahead)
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
        lengths = [len(episode.trained_positions) for episode in episodes]
        return [*(scored - scored.new_tensor(sampled)).split(lengths)]


def worst_turn(episode: Trajectory, rewards: Tensor) -> int | None:
    """The valid turn, other than the last, whose tokens have the lowest mean reward."""
    turns = rewards.new_tensor([episode.turns[p] for p in episode.trained_positions])
    candidates = [turn for turn in episode.trained_turns[:-1] if turn not in episode.invalid_turns]
    return min(candidates, key=lambda turn: float(rewards[turns == turn].mean()), default=None)


def _observation_after(proposal: Trajectory) -> str | None:
    """The observation that this turn leads to, if it is valid and the episode goes on."""
    session = Session(proposal.request.problem, proposal.dialogue[::2])
    try:
        outcome = session.step(proposal.text)
        return None if outcome.invalid or outcome.done else outcome.observation
    except GradingFault:
        return None
    finally:
        session.close()
