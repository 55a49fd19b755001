"""Putting questions to a method's judge: a model of the recipe, or an endpoint."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from reflectory.endpoints import Endpoint, Reply
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.judges.running import MICRO_BATCH_TOKENS
from reflectory.engine.judges.yes_or_no import YesOrNo, up_to_the_answer, without_thinking
from reflectory.engine.loading.pretrained import chat_of
from reflectory.engine.loading.resources import Resources
from reflectory.engine.spending import Size, spend
from reflectory.engine.trajectory import Ending
from reflectory.mining.writers import in_one_process, write_briefly
from reflectory.progress import note
from reflectory.tasks.graders.judging import AT_ONCE, VERDICT_TOKENS, hosted_verdicts
from reflectory.tasks.graders.local_models import Unread
from reflectory.tasks.graders.transcripts import conversation_of, quoted
from reflectory.tasks.grading.faults import FaultWatch
from reflectory.tasks.grading.final_answer import shown_reply, visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import fill

Verdicts = list[float | None]  # how sure the judge is of yes. None if its answer was unreadable.
REPLY = "{conversation}\n\nThe assistant replied:\n<reply>\n{response}\n</reply>\n\n"


@dataclass(frozen=True)
class Question:
    text: str
    problem_id: str  # a few odd problems must not pass for a judge that is broken


def about(wording: str, problem: Problem, **texts: str) -> Question:
    """A message for a judge, in which no text can pass for the wording around it."""
    shown = {name: quoted(shown_reply(text)) for name, text in texts.items()}
    shown |= {"conversation": conversation_of(problem), "question": quoted(problem.question)}
    return Question(fill(wording, **shown), problem.id)


def mean_of_read(verdicts: Verdicts) -> float | None:
    read = [verdict for verdict in verdicts if verdict is not None]
    return fmean(read) if read else None


class JudgeModel:
    """It gets none of the recipe's chat settings, which are meant for the policy."""

    def __init__(self, judge: str | Endpoint, resources: Resources) -> None:
        self._judge: Endpoint | YesOrNo
        self._watch = FaultWatch()
        if isinstance(judge, Endpoint):
            self._judge = judge
        else:
            twin = copy.copy(resources.model(judge))
            tokenizer = twin.chat.tokenizer
            twin.chat = chat_of(twin.network, tokenizer, without_thinking(tokenizer))
            twin.chat.images = resources.model(judge).chat.images  # which its encoder shares
            self._judge = YesOrNo(twin)

    def __call__(self, questions: Sequence[Sequence[Question]]) -> list[Verdicts]:
        """For each list of questions. Every process must make the same call."""
        distinct = [*dict.fromkeys(question for own in questions for question in own)]
        found = self._verdicts([one.text for one in distinct]) if distinct else []
        if causes := [one.cause if isinstance(one, Unread) else None for one in found]:
            if any(causes) and not any(self._watch.totals):
                note(f"A verdict could not be read: {next(filter(None, causes))}.")
            self._watch.record(causes, "The judge", [one.problem_id for one in distinct])
        pairs = zip(distinct, found, strict=True)
        read = {asked: one for asked, one in pairs if not isinstance(one, Unread)}
        return [[*map(read.get, own)] for own in questions]

    def write(self, questions: Sequence[Question], sampling: Sampling, seed: int) -> list[Reply]:
        """Without thinking. One that does not fit a local judge's context gets no text."""
        texts = [question.text for question in questions]
        if isinstance(judge := self._judge, Endpoint):
            made = (
                in_one_process(lambda: write_briefly(judge, texts, None, sampling, seed))
                if texts
                else []
            )
            return [replace(reply, text=visible_reply(reply.text).strip()) for reply in made]
        chat, room = judge.model.chat, judge.model.max_length - sampling.max_new_tokens
        prompts = [up_to_the_answer(chat, text) for text in texts]
        fitting = [prompt for prompt in prompts if len(prompt) <= room]
        written = LocalGenerator(judge.model).generate(fitting, sampling, seed) if fitting else []
        replies = {
            prompt: Reply(
                chat.decode(one.tokens).strip(), one.ending is Ending.TRUNCATED, len(one.tokens)
            )
            for prompt, one in zip(fitting, written, strict=True)
        }
        return [replies.get(prompt, Reply("", True, 0)) for prompt in prompts]

    def _verdicts(self, questions: Sequence[str]) -> list[float | Unread]:
        if isinstance(judge := self._judge, Endpoint):
            return in_one_process(lambda: hosted_verdicts(judge, questions, VERDICT_TOKENS))
        asked = [question + AT_ONCE for question in questions]
        # Two processes could round differently, and then disagree.
        [(chances, tokens)] = in_one_process(lambda: [judge.chances(asked, MICRO_BATCH_TOKENS)])
        size = Size.of(judge.model)
        spend("scored", len(asked), tokens * size.trunk + len(asked) * size.head)
        return chances
