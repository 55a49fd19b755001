"""The problems that environments pose themselves."""

import json

from reflectory.errors import ReflectoryError
from reflectory.seeding import derive_seed
from reflectory.tasks.environments.crafting import Crafting
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.environments.journey import Journey
from reflectory.tasks.environments.sessions import describe, task_of
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.environments.wrappers import TextWorld
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.entries import Entry
from reflectory.tasks.reading.paths import matching_files


def posed_by(environment: Environment, count: int, seed: int, for_test: bool) -> list[Entry]:
    match environment.own_settings:
        case Crafting() as crafting:
            quests = enumerate(crafting.quests(count, seed, for_test).items(), 1)
            return [
                Entry(f"quest {n}", question, "", transcript(shown), dialogue=shown)
                for n, (question, shown) in quests
            ]
        case TextWorld(games=pattern):
            if not (games := matching_files(pattern)):
                raise ReflectoryError(f"There is no game '{pattern}'.")
            entries = [Entry(game, "", "", row=json.dumps({"game": game})) for game in games]
        case _:
            # Even seeds are for training and odd ones for tests, so that they never meet.
            seeds = (derive_seed(seed, n) % 2**30 * 2 + for_test for n in range(count))
            entries = [Entry(f"seed {number}", "", "", seed=number) for number in seeds]
    for entry in entries:
        task = task_of(Problem("", row=entry.row, seed=entry.seed))
        entry.question = describe(environment, task)["opening"]
        if not isinstance(entry.question, str) or not entry.question.strip():
            raise ReflectoryError(
                f"The environment {environment.title} gave no first message. Return one from its "
                "`reset`, or give the source a `file` of questions."
            )
        if isinstance(journey := environment.own_settings, Journey):
            entry.dialogue = journey.demonstration(task["seed"])
            entry.solution = transcript(entry.dialogue)
    return entries
