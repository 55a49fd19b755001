"""A few rollouts with the signal on each of their tokens, for the report."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from reflectory.engine.chat.encoding import Chat
from reflectory.engine.trajectory import Trajectory
from reflectory.training.batch import Batch
from reflectory.training.losses.signals import Signal

MOST_TOKENS = 400
MOST_CHARACTERS = 2000


def select_samples(batch: Batch, signals: Sequence[Signal]) -> list[dict[str, Any]]:
    """The right and the wrong one with the strongest signal, with and without private context."""
    rewards = {s.name: (s.rewards() * s.mask).cpu() for s in signals if s.rewards}
    if not rewards:
        return []
    lengths = [len(trajectory.trained_positions) for trajectory in batch.trajectories]
    by_row = {name: values.split(lengths) for name, values in rewards.items()}
    strengths = [
        sum(float(rows[row].abs().mean()) for rows in by_row.values())
        for row in range(len(lengths))
    ]
    chosen: dict[tuple[bool, bool], int] = {}
    for row in sorted(range(len(lengths)), key=lambda row: -strengths[row]):
        trajectory = batch.trajectories[row]
        chosen.setdefault((bool(trajectory.request.contexts), trajectory.correct), row)

    specimens = []
    for row in chosen.values():
        trajectory = batch.trajectories[row]
        pieces, observations = _turn_by_turn(trajectory, batch.step.policy.chat)
        contexts = trajectory.request.contexts.items()
        specimens.append(
            {
                "question": trajectory.request.problem.question[:MOST_CHARACTERS],
                "contexts": {reader: text.private[:MOST_CHARACTERS] for reader, text in contexts},
                "reward": trajectory.reward,
                "length": lengths[row],
                "pieces": pieces,
                "observations": observations,
                "signals": {
                    name: [round(value, 3) for value in rows[row][:MOST_TOKENS].tolist()]
                    for name, rows in by_row.items()
                },
            }
        )
    return specimens


def _turn_by_turn(trajectory: Trajectory, chat: Chat) -> tuple[list[str], dict[str, str]]:
    """The text of each token, and each observation by the number of tokens before it."""
    pieces: list[str] = []
    observations, heard = {}, trajectory.dialogue[1::2]
    shown = trajectory.trained_positions[:MOST_TOKENS]
    for turn, positions in groupby(shown, trajectory.turns.__getitem__):
        pieces += chat.pieces([trajectory.tokens[position] for position in positions])
        if turn < len(heard) and heard[turn]:
            observations[str(len(pieces))] = heard[turn][:MOST_CHARACTERS]
    return pieces, observations
