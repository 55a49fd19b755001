"""For each turn of an expert's episode, the depth of lookahead that best explains its action."""

from collections.abc import Sequence
from dataclasses import replace

from reflectory.engine.chat.context_length import SEAM_TOKENS
from reflectory.engine.generation.episodes import fits, with_prompt
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import POLICY, Request, Trajectory
from reflectory.methods.asking import Ask, LocalWriter
from reflectory.methods.solver import Solver
from reflectory.methods.solving import trajectories_of
from reflectory.methods.strategies.lookahead import Lookahead
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.environments.turns import as_seen
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import in_context
from reflectory.training.batch import Step, logprobs_under
from reflectory.training.rollouts import demonstrated


def best_depth(logprobs: Sequence[float], price: float) -> int:
    return max(range(len(logprobs)), key=lambda depth: logprobs[depth] - price * depth)


def with_best_depths(
    strategy: Lookahead,
    model: LanguageModel,
    price: float,
    rehearsed: Sequence[Problem],
    step: Step,
    episodes: list[Trajectory],
) -> list[Trajectory]:
    """For each turn: its depth, its action after that lookahead, and one of `rehearsed`."""
    turns = [episode.only_turn(turn) for episode in episodes for turn in episode.trained_turns]
    futures = _futures(strategy, model, step, turns)
    options = [
        [_in_view_of(strategy, model, turn, future[:end]) for end in range(0, len(future) + 1, 2)]
        for turn, future in zip(turns, futures, strict=True)
    ]
    every = [one for own in options for one in own]
    scored = logprobs_under(View(model, POLICY), step, every)
    sums = (float(one.sum()) for one in scored.split([len(t.trained_positions) for t in every]))
    drawn, lessons = step.random("rehearsed").integers(len(rehearsed), size=len(turns)), []
    for turn, own, place in zip(turns, options, drawn, strict=True):
        step.log("depth", depth := best_depth([next(sums) for _ in own], price))
        alone = replace(turn.request.problem, environment="", tools="", dialogue=())
        texts = {"history": transcript(as_seen(turn.dialogue))}
        asked = replace(Ask(alone, strategy.depth_prompt, texts).shown(), solution=str(depth))
        shown = [asked] * fits(model, Request(asked), SEAM_TOKENS) + [rehearsed[place]]
        others = (demonstrated(step, Request(p, turn.request.group), p) for p in shown)
        lessons += [own[depth], *others]
    return lessons


def _futures(
    strategy: Lookahead, model: LanguageModel, step: Step, turns: Sequence[Trajectory]
) -> list[list[str]]:
    futures: list[list[str]] = []

    async def imagine(solver: Solver) -> None:
        past = turns[len(futures)].dialogue
        futures.append(own := [])
        own += await strategy.imagined(solver, past, strategy.most_depth)

    problems, write = [turn.request.problem for turn in turns], LocalWriter(LocalGenerator(model))
    trajectories_of(imagine, write, problems, step.training.sampling, step.seed("futures"))
    return futures


def _in_view_of(
    strategy: Lookahead, model: LanguageModel, turn: Trajectory, future: Sequence[str]
) -> Trajectory:
    if not future:
        return turn
    question = turn.request.problem.question
    context = in_context(strategy.future_prompt, "future", transcript(future), question=question)
    return with_prompt(model, turn, {POLICY: context})
