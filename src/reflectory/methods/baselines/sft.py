"""Supervised fine-tuning: next-token prediction on written solutions.

    take the solutions that fit in the model's context   `solved_problems`
    add the earlier replies of each conversation         `with_earlier_replies`
    loss = mean over their tokens of -ln p(y)            `likelihood`

p is the policy, and y is a token of a reply or the stop token after it. Prompts, users' turns and
tools' results carry no loss. The method is standard, so it cites no paper.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from reflectory.engine.chat.context_length import (
    SEAM_TOKENS,
    UNLIMITED,
    demonstrations_that_fit,
    most_tokens,
)
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import Author, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Hook, Method
from reflectory.mining.traces import DEMONSTRATIONS
from reflectory.progress import note
from reflectory.settings import Names
from reflectory.tables import read_table
from reflectory.tasks.labels import solved_by_labels
from reflectory.tasks.problems import Problem, evenly_if_mixed
from reflectory.training.batch import Step
from reflectory.training.losses.policy_gradient import likelihood
from reflectory.training.objective import Objective, Setup
from reflectory.training.rollouts import demonstrated, demonstrations

DemonstrationsName = Annotated[str | None, Names("demonstrations")]
NO_SOLUTION = (
    "no training problem has a `solution`. To imitate the bare answers, name their column in "
    "`columns: {solution: NAME}`"
)


class Sft(Method):
    """Supervised fine-tuning trains the model to write given solutions."""

    name: str = "sft"
    demonstrations: DemonstrationsName = None
    """What to imitate: an entry of `traces`, whose right attempts are used, or mined `skills`. By
    default, the problems' own solutions are used."""
    turns: Literal["all", "last"] = "all"
    """Which of a conversation's assistant turns to train on. With `demonstrations`, it is always
    the last."""
    train_empty_thinking: bool | None = None
    """Whether to train on the empty thinking block before a reply that has no reasoning, which
    teaches a thinking model not to think. By default, it is trained on in the problems' own
    solutions, and not in `demonstrations`, whose reasoning may have been hidden or left out."""

    @property
    def only_imitates(self) -> bool:
        return True

    @property
    def hooks(self) -> frozenset[Hook]:
        return self.offers - {Hook.PROMPTS} if self.demonstrations else self.offers

    def objective(self, setup: Setup) -> Objective:
        asked = self.train_empty_thinking
        is_masked = bool(self.demonstrations) if asked is None else not asked
        masks = (without_empty_thinking,) if is_masked and setup.policy.chat.empty_thinking else ()
        if self.demonstrations or self.turns == "last":
            solved = solved_problems(setup, self.demonstrations)
            return Objective(solved, (likelihood,), source=demonstrations, reviews=masks)
        ended = _shown_whole([*map(_up_to_last_reply, setup.problems)], setup.policy)
        solved = solved_problems(replace(setup, problems=ended), None)
        return Objective(
            solved, (likelihood,), source=demonstrations, reviews=(with_earlier_replies, *masks)
        )


def imitating(solved: Sequence[Problem], setup: Setup) -> Objective:
    """For a method whose first stage makes up its own problems and solutions."""
    if not solved:
        raise ReflectoryError(
            "The first stage has nothing to imitate. See its entry's counts.json."
        )
    return Sft(turns="last").objective(setup.on(evenly_if_mixed([*solved])))


def with_earlier_replies(step: Step, solutions: list[Trajectory]) -> list[Trajectory]:
    """Each reply is learnt after the very prompt that the model would be given for it.

    Replies share a trajectory as long as each prompt only adds to what came before. A template
    that drops the reasoning of earlier turns starts a new one.
    """
    trajectories = []
    for last in solutions:
        asked, group = _imitated_within(last.request.problem), last.request.group
        earlier = [demonstrated(step, Request(problem, group), problem) for problem in asked]
        step.log("length", *(len(reply.trained_positions) for reply in earlier))
        so_far, *rest = *earlier, last
        for reply in rest:
            read, turn = len(so_far.tokens), so_far.turns[-1]
            if read <= reply.prompt_length and reply.tokens[:read] == so_far.tokens:
                between = reply.tokens[read : reply.prompt_length]
                so_far = so_far.extended(between, Author.ENVIRONMENT, turn=turn)
                so_far = so_far.extended(reply.reply, Author.DEMONSTRATION, turn=turn + 1)
            else:
                trajectories.append(so_far)
                so_far = reply
        trajectories.append(so_far)
    return trajectories


def without_empty_thinking(step: Step, solutions: list[Trajectory]) -> list[Trajectory]:
    """The block stays before each answer, but is only read."""
    block, masked = step.policy.chat.empty_thinking, []
    for solution in solutions:
        authors, trained = [*solution.authors], {*solution.trained_positions}
        for start in (position for position in trained if position - 1 not in trained):
            if solution.tokens[start : start + len(block)] == block:
                authors[start : start + len(block)] = [Author.HISTORY] * len(block)
        masked.append(replace(solution, authors=tuple(authors)))
    return masked


def _imitated_within(problem: Problem) -> list[Problem]:
    parts = problem.earlier_replies() if problem.is_conversation else ()
    return [part for part in parts if part.solution]


def _up_to_last_reply(problem: Problem) -> Problem:
    """A conversation with no solution still has its earlier replies to learn from."""
    return problem if problem.solution else [problem, *_imitated_within(problem)][-1]


def _shown_whole(problems: Sequence[Problem], policy: LanguageModel) -> list[Problem]:
    """Without the conversations that would end the run at the step that drew them."""
    chat, kept, causes = policy.chat, [], []
    template = len(chat.prompt("?", UNLIMITED)) + SEAM_TOKENS
    for problem in problems:
        try:
            if problem.is_conversation and problem.solution:
                chat.rendered(problem.messages, problem.tools)
                if problem.tools:
                    chat.solution(problem)
                # An earlier turn with its reasoning may be longer than the whole without it.
                if most_tokens([problem.question], problem, template) > policy.max_length:
                    for part in _imitated_within(problem):
                        room = policy.max_length - len(chat.solution(part))
                        chat.encode_messages(part.messages, room, tools=part.tools)
            kept.append(problem)
        except ReflectoryError as error:
            causes.append(str(error))
    if causes and not any(problem.solution for problem in kept):
        raise ReflectoryError(f"No conversation can be trained on. {causes[0]}")
    if causes:
        note(f"{len(causes):,} conversations are left out. The first cause: {causes[0]}")
    return kept


def solved_problems(setup: Setup, entry: str | None) -> list[Problem]:
    """The problems with a solution to imitate, from a mined entry or else from the arm's own."""
    if entry is None:
        solved = [problem for problem in setup.problems if problem.solution]
        solved = solved or solved_by_labels(setup.problems)
    else:
        stored = read_table(setup.resources.folder(entry) / DEMONSTRATIONS, Problem)
        solved = evenly_if_mixed([p for p in stored if p.id not in setup.left_out])
    if not solved:
        kept_none = f"'{entry}' kept none{' on the problems of this arm' * bool(setup.left_out)}"
        cause = kept_none if entry else NO_SOLUTION
        raise ReflectoryError(f"There are no solutions to imitate: {cause}.")
    policy = setup.policy
    if not (fitting := demonstrations_that_fit(solved, policy.chat, policy.max_length)):
        raise ReflectoryError(
            f"No solution fits in the {policy.max_length:,} tokens of {policy.name}'s context."
        )
    return fitting
