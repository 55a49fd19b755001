"""Devil's Advocate: preparing a remedy before each action (arXiv:2405.16334).

    r = another action, drafted as if a had failed               `Introspection.follow`
    if a's result does not serve the plan, go back and take r    `Introspection.follow`
    after a visible failure, review it and write a new plan      `Introspection.solve`

a is the next action. Unused remedies wait on a stack, each with the turn that it belongs to.
"""

from typing import Annotated, ClassVar

from pydantic import PositiveInt

from reflectory.methods.solver import Episode, Solver, Written
from reflectory.methods.strategy import Strategy
from reflectory.tasks.prompts import with_placeholders

OnTheSteps = Annotated[str, with_placeholders("question", "plan", "steps")]


class Introspection(Strategy):
    """The agent prepares a remedy for each action, and goes back to it if the action fails."""

    paper: ClassVar[str] = "arXiv:2405.16334"
    plays_episodes: ClassVar[bool] = True
    needs_episodes: ClassVar[bool] = True

    name: str = "introspection"
    plans: PositiveInt = 3
    """The most plans that are tried. Each gets an episode of its own."""
    plan_prompt: Annotated[str, with_placeholders("question")] = (
        "{question}\n\nDo not begin yet. Split this task into a short list of subtasks."
    )
    """The prompt that asks for the first plan, with `{question}`."""
    prompt: Annotated[str, with_placeholders("question", "plan")] = (
        "{question}\n\nYour plan:\n{plan}"
    )
    """The episode's first message, with `{question}` and `{plan}`."""
    remedy_prompt: Annotated[str, with_placeholders("question", "plan", "action")] = (
        "{question}\n\nYour plan:\n{plan}\n\n"
        "Suppose that this next step would fail, and take another in its place: {action}"
    )
    """The first message when a remedy is drafted, which also has `{action}`."""
    check_prompt: OnTheSteps = (
        "{question}\n\nThe plan:\n{plan}\n\nThe steps so far:\n{steps}\n\n"
        "Does the result of the last step serve the plan? End on one word: yes or no."
    )
    """The prompt that asks about an action's result, with `{question}`, `{plan}` and `{steps}`."""
    review_prompt: OnTheSteps = (
        "{question}\n\nA plan:\n{plan}\n\nThe attempt to follow it, which failed:\n{steps}\n\n"
        "Write a better plan, as a short list of subtasks."
    )
    """The prompt that asks for a new plan, with the same placeholders."""

    @property
    def most_calls(self) -> int:
        return 4 * self.plans

    async def solve(self, solver: Solver) -> None:
        wording, texts = self.plan_prompt, dict[str, str]()
        for _ in range(self.plans):
            episode = solver.begin()
            plan = (await solver.ask("plan", wording, **texts)).text
            await self.follow(solver, episode, plan)
            solver.keep(episode.end())
            if not episode.has_failed:
                return
            wording, texts = self.review_prompt, {"plan": plan, "steps": episode.transcript}

    async def follow(self, solver: Solver, episode: Episode, plan: str) -> None:
        remedies: list[tuple[int, Written]] = []
        while not episode.is_over:
            action = await episode.propose("action", self.prompt, plan=plan)
            if action.is_whole:
                texts = {"plan": plan, "action": action.text}
                remedy = await episode.propose("remedy", self.remedy_prompt, **texts)
                if remedy.is_whole and remedy.text != action.text:
                    remedies.append((episode.turns, remedy))
            episode.act(action)
            while remedies and not episode.is_over and await self.is_astray(solver, episode, plan):
                turns, remedy = remedies.pop()
                episode.go_back(turns)
                episode.act(remedy)

    async def is_astray(self, solver: Solver, episode: Episode, plan: str) -> bool:
        check = await solver.ask("check", self.check_prompt, plan=plan, steps=episode.transcript)
        if check.verdict is None:
            solver.discard(check)
        return check.verdict is False
