"""A few of a step's rollouts with what each token earned, for people to read."""

from collections.abc import Sequence
from typing import Any

from reflectory.training.batch import Batch
from reflectory.training.objective import Signal

MOST_TOKENS = 400
MOST_CHARACTERS = 2000


def choose_specimens(batch: Batch, signals: Sequence[Signal]) -> list[dict[str, Any]]:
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
        chosen.setdefault((bool(trajectory.request.contexts), trajectory.reward == 1), row)

    specimens = []
    for row in chosen.values():
        trajectory = batch.trajectories[row]
        written = [trajectory.tokens[p] for p in trajectory.trained_positions[:MOST_TOKENS]]
        contexts = trajectory.request.contexts.items()
        specimens.append(
            {
                "question": trajectory.request.problem.question[:MOST_CHARACTERS],
                "contexts": {reader: text.private[:MOST_CHARACTERS] for reader, text in contexts},
                "reward": trajectory.reward,
                "length": lengths[row],
                "pieces": batch.step.policy.chat.pieces(written),
                "signals": {
                    name: [round(value, 3) for value in rows[row][:MOST_TOKENS].tolist()]
                    for name, rows in by_row.items()
                },
            }
        )
    return specimens
