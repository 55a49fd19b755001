"""A scripted model, for the control flow of strategies."""

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.methods.base import find_method
from reflectory.tasks.problems import Problem

PROBLEM = Problem("How many pens?", "9173", "Count them: 9173.")
CUT = "…"  # ends a scripted reply that is cut off


class Script:
    """Gives its replies in order, and then repeats the last. A word counts as a token."""

    def __init__(self, *replies):
        self.replies, self.prompts, self.batches = [*replies], [], []

    def __call__(self, asks, sampling, seed, label):
        self.batches.append((len(asks), sampling.temperature, seed))
        self.prompts += [ask.shown().question for ask in asks]
        texts = [self.replies.pop(0) if self.replies[1:] else self.replies[0] for _ in asks]
        return [
            Trajectory(
                Request(ask.problem),
                text=text.removesuffix(CUT),
                ending=Ending.TRUNCATED if text.endswith(CUT) else Ending.STOPPED,
                hosted_tokens=len(text.split()),
            )
            for ask, text in zip(asks, texts, strict=True)
        ]


def solved(strategy, *replies, problem=PROBLEM, **keys):
    if isinstance(strategy, str):
        strategy = find_method(strategy)(**keys)
    script = Script(*replies)
    [attempt] = strategy.attempts(script, [problem], Sampling(temperature=0), seed=5)
    return attempt, script.prompts


def roles(attempt):
    return [call.role for call in attempt.calls]
