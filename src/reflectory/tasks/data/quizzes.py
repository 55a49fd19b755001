"""Making quizzes of problems. It comes after splitting, so that each question is curated alone."""

from collections import defaultdict
from collections.abc import Sequence

from reflectory.errors import ReflectoryError
from reflectory.seeding import derive_seed
from reflectory.tasks.environments.quiz import Quiz
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.problems import Problem


def in_quizzes(
    problems: Sequence[Problem], seed: int, name: str, trains: bool
) -> dict[int, Problem]:
    """Each by the place of its first question. A problem of any other source stays as it is."""
    made, waiting = dict[int, Problem](), defaultdict[tuple[Quiz, str], list[int]](list)
    for place, problem in enumerate(problems):
        quiz = problem.environment and environment_of(problem.environment).own_settings
        if isinstance(quiz, Quiz):
            waiting[quiz, problem.source].append(place)
        else:
            made[place] = problem
    for (quiz, _), places in waiting.items():
        # `per_answer` leaves the labels taking turns, which a model could learn.
        places.sort(key=lambda place: derive_seed("quiz", seed, problems[place].id))
        size = quiz.questions
        if not (count := len(places) // size):
            raise ReflectoryError(
                f"A quiz takes {size} problems of one source, and {name} has only {len(places)}."
            )
        for number in range(count):
            own = places[number * size : (number + 1) * size]
            is_open = trains and number < quiz.open_book * count
            made[own[0]] = quiz.made_of([problems[place] for place in own], is_open)
    return dict(sorted(made.items()))
