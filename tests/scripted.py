"""Scripted models and judges, for the control flow of strategies and of methods."""

from math import nan

from reflectory.engine.generation.generator import Completion, Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model_input import tokenizers_ids
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.methods.base import find_method
from reflectory.mining.verdicts import JudgeModel
from reflectory.tasks.graders.local_models import Unread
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
                dialogue=ask.dialogue or (),  # which a local model's next turn keeps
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


def script_models(monkeypatch, reply_to):
    """Every local model replies with `reply_to(all that it has read)`. Returns the prompts."""

    def spelt(chat, ids):
        return chat.tokenizer.decode(
            tokenizers_ids(ids, chat.images and chat.images.placeholder_id)
        )

    def completion(chat, row, ids, handler):
        tokens, logprobs = [], []
        while True:
            text = reply_to(spelt(chat, [*ids, *tokens]))
            turn = chat.encode(text.removesuffix(CUT)) + [chat.stop_ids[0]] * (CUT not in text)
            tokens, logprobs = tokens + turn, logprobs + [-1.0] * len(turn)
            if CUT in text or not (told := handler and handler.observe(row, turn)):
                return Completion(
                    tokens, logprobs, Ending.TRUNCATED if CUT in text else Ending.STOPPED
                )
            tokens, logprobs = [*tokens, *told], logprobs + [nan] * len(told)

    def generate(generator, prompts, sampling, seed, turn_handler=None, **options):
        seen.extend(spelt(generator.chat, prompt.ids) for prompt in prompts)
        return [completion(generator.chat, n, p.ids, turn_handler) for n, p in enumerate(prompts)]

    seen = []
    monkeypatch.setattr(LocalGenerator, "generate", generate)
    return seen


def script_judge(monkeypatch, verdict_on):
    """A method's judge gives `verdict_on(question)`, where None is unreadable."""

    def verdicts(judge, questions):
        found = map(verdict_on, questions)
        return [Unread("it mumbled") if one is None else float(one) for one in found]

    monkeypatch.setattr(JudgeModel, "_verdicts", verdicts)


def in_turn(*replies):
    """For `script_models`: these replies in order, whatever is asked."""
    left = iter(replies)
    return lambda prompt: next(left)
