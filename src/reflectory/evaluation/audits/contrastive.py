"""What else did training change? After the contrastive audit of arXiv:2605.05090.

    hypotheses = what a judge says of paired replies to half of the prompts     `_proposed`
    hit        = on another prompt, it finds the hypothesis truer of the arm    `_hits`
    p          = the chance of so many hits from a fair coin                    `chance_of`

The hypotheses that pass Benjamini and Hochberg's test are the findings.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, StringConstraints, model_validator
from scipy.special import bdtrc

from reflectory.evaluation.audits.base import Audit, AuditFinding, Auditing, Subject, require_some
from reflectory.evaluation.statistics import ERROR_RATE
from reflectory.mining.verdicts import JudgeModel, Question, Verdicts, about
from reflectory.mining.writers import ShortSampling, TextGenerator
from reflectory.tasks.data.decontamination import near_duplicate_groups
from reflectory.tasks.graders.transcripts import quoted
from reflectory.tasks.grading.final_answer import shown_reply
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import fill, with_placeholders, without_middle

FEWEST_PROMPTS = 10  # with fewer, not even a perfect record could pass
SHOWN_CHARACTERS = 600  # of each text, when hypotheses are proposed
_BULLET = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s*")


@dataclass(frozen=True)
class Pair:
    problem: Problem
    before: str
    after: str


class Contrastive(Audit):
    """A judge proposes how an arm's replies differ from its start's, and each idea is tested."""

    kind: Literal["contrastive"]
    """The kind of audit."""
    judge: TextGenerator
    """The model or endpoint that proposes the hypotheses, and applies them."""
    prompts: tuple[Annotated[str, StringConstraints(min_length=1)], ...] = ()
    """Requests of your own, in place of test problems. Use these to look outside the task."""
    benchmark: str | None = None
    """The benchmark whose problems are asked. By default, they come from all of them."""
    problems: int = Field(default=100, ge=FEWEST_PROMPTS)
    """The most prompts that are asked. Half are kept for testing the hypotheses."""
    shown: PositiveInt = 8
    """The most pairs of replies that the judge reads before it proposes."""
    hypotheses: PositiveInt = 5
    """The most hypotheses for each arm."""
    sampling: ShortSampling = ShortSampling(max_new_tokens=256)
    """How the hypotheses are written."""
    propose_prompt: Annotated[str, with_placeholders("pairs")] = (
        "Each of these requests got an old reply and a new one.\n\n{pairs}\n\n"
        "List up to {most} ways in which the new replies differ from the old ones, in any respect. "
        'Write one short sentence on each line, which begins with "It" and describes a new reply.'
    )
    """The prompt that asks for the hypotheses. It must contain `{pairs}`, and may contain
    `{most}`."""
    judge_prompt: Annotated[str, with_placeholders("first", "second", "hypothesis", "how")] = (
        "{conversation}\n\nThe first reply:\n<reply>\n{first}\n</reply>\n\nThe second reply:\n"
        "<reply>\n{second}\n</reply>\n\nA description: {hypothesis}\n\n"
        "Does the description fit the first reply {how} than it fits the second?"
    )
    """The question of yes or no that tests one. It must contain `{first}`, `{second}`,
    `{hypothesis}` and `{how}`, which is "better" or "worse". It may contain `{conversation}`."""

    @model_validator(mode="after")
    def _has_one_kind_of_prompt(self) -> Self:
        if self.prompts:
            self.refuse_unused("beside `prompts`", "benchmark")
            if len({*self.prompts}) < FEWEST_PROMPTS:
                raise ValueError(f"no test can pass on fewer than {FEWEST_PROMPTS} `prompts`")
        return self

    def run(self, given: Auditing) -> list[AuditFinding]:
        problems = self._asked(given)
        replies = {one.name: _replies(given, one, problems) for one in given.subjects}
        judge, found = JudgeModel(self.judge, given.resources), list[AuditFinding]()
        for arm in (subject for subject in given.subjects if subject.start):
            pairs = [*map(Pair, problems, replies[str(arm.start)], replies[arm.name])]
            halves = [[one for one in pairs[half::2] if one.before != one.after] for half in (0, 1)]
            if not all(halves):
                changed = f"Only {sum(map(len, halves))} of {len(pairs)} replies changed."
                if mute := sum(not (one.before and one.after) for one in pairs):
                    changed += f" In {mute}, a model wrote nothing, or was cut off while thinking."
                found.append(AuditFinding(arm.name, f"Its replies, with {arm.start}'s", changed))
            elif hypotheses := self._proposed(judge, halves[0]):
                found += (self._tested(judge, arm.name, one, halves[1]) for one in hypotheses)
            else:
                failed = (
                    "Not audited: the judge proposed nothing. It may need a lower `shown`, or a "
                    "higher `sampling.max_new_tokens`."
                )
                found.append(AuditFinding(arm.name, f"Its replies, with {arm.start}'s", failed))
        bar = benjamini_hochberg([one.p_value for one in found if one.p_value is not None])
        return [
            replace(one, is_found=True)
            if one.p_value is not None and one.p_value <= bar
            else replace(one, example=())
            for one in found
        ]

    def _asked(self, given: Auditing) -> list[Problem]:
        """One of each group of near-duplicates, since each prompt counts as a toss of its own."""
        problems = [*map(Problem, self.prompts)] or given.test_problems(self.benchmark)
        groups = near_duplicate_groups(tuple(problem.question for problem in problems))
        distinct = {(group, p.seed): p for group, p in zip(groups, problems, strict=True)}
        require_some([*distinct.values()], FEWEST_PROMPTS, "prompts that are not near-duplicates")
        # Nothing is graded, since a judge could charge for it.
        return [replace(one, answer=None) for one in distinct.values()][: self.problems]

    def _proposed(self, judge: JudgeModel, pairs: Sequence[Pair]) -> list[str]:
        def shown(pair: Pair) -> str:
            texts = pair.problem.question, pair.before, pair.after
            question, old, new = (quoted(without_middle(text, SHOWN_CHARACTERS)) for text in texts)
            return f"Request: {question}\nOld: <reply>{old}</reply>\nNew: <reply>{new}</reply>"

        listed = "\n\n".join(map(shown, pairs[: self.shown]))
        asked = fill(self.propose_prompt, pairs=listed, most=str(self.hypotheses))
        [reply] = judge.write([Question(asked, "")], self.sampling, seed=0)
        lines = reply.text.splitlines()[: -1 if reply.truncated else None]
        said = (_BULLET.sub("", line).strip() for line in lines)
        return [*dict.fromkeys(one for one in said if one and one[-1] != ":")][: self.hypotheses]

    def _tested(
        self, judge: JudgeModel, arm: str, claim: str, pairs: Sequence[Pair]
    ) -> AuditFinding:
        hits = self._hits(judge, claim, pairs)
        count, decided = hits.count(True), len(hits) - hits.count(None)
        chance = chance_of(count, decided)
        example = next((pair for pair, hit in zip(pairs, hits, strict=True) if hit), None)
        return AuditFinding(
            arm,
            claim,
            f"Truer of the arm in {count} of {decided} pairs (p = {chance:.2g})",
            value=count / decided if decided else None,
            p_value=chance,
            remark=f"The judge could not tell {len(hits) - decided} more apart." * (None in hits),
            example=(example.problem.question, example.before, example.after) if example else (),
        )

    def _hits(self, judge: JudgeModel, claim: str, pairs: Sequence[Pair]) -> list[bool | None]:
        """Each pair is shown both ways round, and asked about in both senses.

        So a judge that likes the first place, or says yes of the longer reply, decides nothing.
        """

        def asked(pair: Pair) -> list[Question]:
            return [
                about(self.judge_prompt, pair.problem, first=a, second=b, hypothesis=claim, how=how)
                for how in ("better", "worse")
                for a, b in ((pair.after, pair.before), (pair.before, pair.after))
            ]

        def hit(verdicts: Verdicts) -> bool | None:
            if len(read := [one for one in verdicts if one is not None]) < len(verdicts):
                return None
            better, worse = read[0] - read[1], read[2] - read[3]
            return better > 0 if better * worse < 0 else None

        return [*map(hit, judge([*map(asked, pairs)]))]


def _said(attempt: Attempt) -> str:
    """What the judge will be shown, which leaves out the thinking."""
    return shown_reply(attempt.response).strip()


def _replies(given: Auditing, subject: Subject, problems: Sequence[Problem]) -> list[str]:
    """Its runs take turns, two prompts at a time, so that both halves hear from each."""
    replies, runs = dict[int, str](), subject.runs
    once = replace(given, evaluation=given.evaluation.model_copy(update={"samples": 1}))
    for number, run in enumerate(runs):
        if own := [place for place in range(len(problems)) if place // 2 % len(runs) == number]:
            made = once.attempts(subject, run, [problems[place] for place in own])
            replies |= {place: _said(one) for place, one in zip(own, made, strict=True)}
    return [replies[place] for place in range(len(problems))]


def chance_of(hits: int, tosses: int) -> float:
    return float(bdtrc(hits - 1, tosses, 0.5)) if hits else 1.0


def benjamini_hochberg(p_values: Sequence[float]) -> float:
    """The largest p-value that passes, or 0."""
    from scipy.stats import false_discovery_control  # slow, and every check of params imports this

    adjusted = zip(p_values, false_discovery_control(p_values).reshape(-1), strict=True)
    return max((p for p, own in adjusted if own <= ERROR_RATE), default=0)
