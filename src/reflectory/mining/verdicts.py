"""Putting yes-or-no questions to a method's judge: a model of the recipe, or an endpoint."""

import copy
from collections.abc import Sequence
from statistics import fmean

from reflectory.endpoints import Endpoint
from reflectory.engine.judges.running import MICRO_BATCH_TOKENS
from reflectory.engine.judges.yes_or_no import YesOrNo, without_thinking
from reflectory.engine.loading.pretrained import chat_of
from reflectory.engine.loading.resources import Resources
from reflectory.engine.spending import Size, spend
from reflectory.errors import ReflectoryError
from reflectory.mining.writers import in_one_process
from reflectory.tasks.graders.judging import AT_ONCE, VERDICT_TOKENS, hosted_verdicts
from reflectory.tasks.graders.local_models import Unread
from reflectory.tasks.graders.transcripts import conversation_of, quoted
from reflectory.tasks.grading.final_answer import shown_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import fill

Verdicts = list[float | None]  # how sure the judge is of yes. None if its answer was unreadable.
REPLY = "{conversation}\n\nThe assistant replied:\n<reply>\n{response}\n</reply>\n\n"
FEWEST_TO_TELL = 8  # questions, of which none could be read


def about(wording: str, problem: Problem, **texts: str) -> str:
    """A message for a judge, in which no text can pass for the wording around it."""
    shown = {name: quoted(shown_reply(text)) for name, text in texts.items()}
    return fill(
        wording, conversation=conversation_of(problem), question=quoted(problem.question), **shown
    )


def mean_of_read(verdicts: Verdicts) -> float | None:
    read = [verdict for verdict in verdicts if verdict is not None]
    return fmean(read) if read else None


class YesOrNoJudge:
    def __init__(self, judge: str | Endpoint, resources: Resources) -> None:
        self._judge: Endpoint | YesOrNo
        if isinstance(judge, Endpoint):
            self._judge = judge
        else:  # without the recipe's system prompt, which is meant for the policy
            twin = copy.copy(resources.model(judge))
            tokenizer = twin.chat.tokenizer
            twin.chat = chat_of(twin.network, tokenizer, without_thinking(tokenizer))
            self._judge = YesOrNo(twin)

    def __call__(self, questions: Sequence[Sequence[str]]) -> list[Verdicts]:
        """For each list of questions. Every process must make the same call."""
        distinct = [*dict.fromkeys(question for own in questions for question in own)]
        found = dict(zip(distinct, self._verdicts(distinct) if distinct else (), strict=True))
        causes = [verdict.cause for verdict in found.values() if isinstance(verdict, Unread)]
        if len(causes) == len(found) >= FEWEST_TO_TELL:
            raise ReflectoryError(f"None of the judge's {len(found)} verdicts came: {causes[0]}.")
        read = {asked: one for asked, one in found.items() if not isinstance(one, Unread)}
        return [[*map(read.get, own)] for own in questions]

    def _verdicts(self, questions: Sequence[str]) -> list[float | Unread]:
        if isinstance(judge := self._judge, Endpoint):
            return in_one_process(lambda: hosted_verdicts(judge, questions, VERDICT_TOKENS))
        asked = [question + AT_ONCE for question in questions]
        # Two processes could round differently, and then disagree.
        [(chances, tokens)] = in_one_process(lambda: [judge.chances(asked, MICRO_BATCH_TOKENS)])
        size = Size.of(judge.model)
        spend("scored", len(asked), tokens * size.trunk + len(asked) * size.head)
        return chances
