"""Each turn of some traced episodes, with what the environment made of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import Ending
from reflectory.errors import ReflectoryError
from reflectory.images.references import images_in
from reflectory.mining.traces import PROBLEMS, TracesName, read_attempts
from reflectory.mining.verdicts import JudgeModel, Question, about
from reflectory.mining.writers import ShortSampling, TextGenerator
from reflectory.seeding import derive_seed
from reflectory.settings import Settings
from reflectory.tables import read_table, write_table
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.environments.turns import as_seen
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import with_placeholders

TRANSITIONS = "transitions.parquet"


@dataclass(frozen=True)
class Transition:
    problem_id: str
    history: tuple[str, ...]  # the earlier actions and observations
    action: str
    observation: str
    is_done: bool = False
    reward: float | None = None  # the environment's own, and only at an episode's last turn
    is_held_out: bool = False
    reason: str = ""


class Transitions(Settings):
    """The turns of traced episodes, from which a world model is learnt."""

    kind: Literal["transitions"]
    traces: TracesName
    """The entry of `traces` that holds the episodes. Failures and invalid actions are kept, or the
    world model would believe that everything works."""
    held_out: float = Field(default=0.1, gt=0, lt=1)
    """The share of the problems whose episodes are kept aside, to check the world model on."""
    annotator: TextGenerator | None = None
    """A model or endpoint that explains each transition. The world model then learns to write such
    a reason before it predicts."""
    prompt: Annotated[str, with_placeholders("history", "action", "observation")] = (
        "{question}\n\nSo far:\n{history}\n\nThe next action:\n{action}\n\n"
        "The environment answered:\n{observation}\n\nSay briefly why this action had this result."
    )
    """The prompt that asks for an explanation, with `{history}`, `{action}` and `{observation}`."""
    sampling: ShortSampling = ShortSampling(max_new_tokens=128)
    """How explanations are sampled. One that is cut off is not used."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        folder = resources.folder(self.traces)
        problems = {problem.id: problem for problem in read_table(folder / PROBLEMS, Problem)}
        found = [one for attempt in read_attempts(folder) for one in transitions_of(attempt)]
        played = sorted(
            {one.problem_id for one in found}, key=lambda key: derive_seed("aside", key)
        )
        if len(played) < 2:
            raise ReflectoryError(f"'{self.traces}' needs episodes of at least two problems.")
        if any(images_in(one.observation) for one in found):
            raise ReflectoryError(f"'{self.traces}' observes images, which no world model writes.")
        aside = {*played[: min(max(round(self.held_out * len(played)), 1), len(played) - 1)]}
        found = [replace(one, is_held_out=one.problem_id in aside) for one in found]
        counts = Counter("held_out" if one.is_held_out else "kept" for one in found)
        if self.annotator:
            rows = [row for row, one in enumerate(found) if not one.is_held_out]
            asked = [self.question(problems[found[row].problem_id], found[row]) for row in rows]
            replies = JudgeModel(self.annotator, resources).write(asked, self.sampling, 0)
            for row, reply in zip(rows, replies, strict=True):
                found[row] = replace(found[row], reason="" if reply.truncated else reply.text)
            counts["without_a_reason"] = sum(not found[row].reason for row in rows)
        write_table(out / TRANSITIONS, Transition, found)
        write_table(out / PROBLEMS, Problem, [problems[key] for key in played])
        return counts

    def question(self, problem: Problem, one: Transition) -> Question:
        told = {"action": one.action, "observation": one.observation}
        return about(self.prompt, problem, history=transcript(one.history), **told)


def transitions_of(episode: Attempt) -> Iterator[Transition]:
    """Without thinking, which an environment never sees, or a last turn that it never answered."""
    turns, is_done = as_seen(episode.dialogue), episode.ending == Ending.STOPPED.value
    is_answered = is_done or episode.ending in ("out_of_turns", "context_full")
    for end in range(2, len(turns) + is_answered, 2):
        one = Transition(episode.problem_id, turns[: end - 2], turns[end - 2], turns[end - 1])
        is_last = end == len(turns)
        yield replace(one, is_done=is_done, reward=episode.environment_reward) if is_last else one


def read_transitions(folder: Path) -> list[tuple[Problem, Transition]]:
    problems = {problem.id: problem for problem in read_table(folder / PROBLEMS, Problem)}
    return [(problems[one.problem_id], one) for one in read_table(folder / TRANSITIONS, Transition)]
