"""A teacher's turn in place of the student's worst, kept if the student then goes on better."""

from dataclasses import dataclass

from torch import Tensor

from reflectory.engine.episodes import openings, play, propose, scripted
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Author, Ending, Trajectory
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.worker import GradingFault
from reflectory.training.batch import Step
from reflectory.training.rescoring import as_if_sampled, logprobs_under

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
        starts = openings(teacher, [t.request for t, _ in places], sampling.max_new_tokens)
        histories = [
            scripted(start, teacher.chat, t.dialogue[: 2 * turn], Author.HISTORY)
            for start, (t, turn) in zip(starts, places, strict=True)
        ]
        offers = propose(teacher, histories, sampling, step.seed("bridges"))
        for (episode, turn), offer in zip(places, offers, strict=True):
            if offer.ending is Ending.STOPPED and (seen := _tried(offer)) is not None:
                exchange = offer.text, seen
                bridged = scripted(
                    episode.history(turn), step.policy.chat, exchange, Author.DEMONSTRATION
                )
                if len(bridged.tokens) + sampling.max_new_tokens <= step.policy.max_length:
                    forks.append((episode.history(turn + 1), bridged))
        return forks

    def _approval(self, step: Step, branches: list[Trajectory]) -> list[float | None]:
        """The share of the next turns' tokens that the teacher rewards; None if they go astray."""
        starts = [branch.history(len(branch.dialogue) // 2) for branch in branches]
        sampling, seed = step.training.sampling, step.seed("continuations")
        played = play(step.policy, starts, sampling, seed, turns=self.look_ahead)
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
