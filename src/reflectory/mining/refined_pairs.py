"""Preference pairs from a judge's ratings, with rewrites that were made on its feedback."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from reflectory.engine.generation.episodes import fits, generate
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import POLICY, Ending, Request
from reflectory.mining.pairs import PAIRS, Pair
from reflectory.mining.traces import PROBLEMS, TracesName, attempts_by_problem
from reflectory.mining.verdicts import REPLY, JudgeModel, Question, about, mean_of_read
from reflectory.mining.writers import TextGenerator
from reflectory.settings import ModelName, Settings
from reflectory.tables import write_table
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import fill, in_context, with_placeholders

Ratings = dict[str, float]  # by reply


class RefinedPairs(Settings):
    """Pairs of the best and the worst reply, after the best was rewritten on feedback."""

    kind: Literal["refined_pairs"]
    traces: TracesName
    """The entry of `traces` that holds several replies to each problem. Their grades are not
    used."""
    model: ModelName
    """The model that made those replies. It writes the rewrites."""
    judge: TextGenerator
    """The model or endpoint that rates the replies and writes the feedback."""
    aspects: tuple[str, ...] = Field(
        default=("true to the facts", "sound in its logic", "complete", "easy to read"),
        min_length=1,
    )
    """What each reply is rated on. Its rating is the mean of the judge's verdicts."""
    rating_prompt: Annotated[str, with_placeholders("response", "aspect")] = (
        REPLY + "Is the reply {aspect}?"
    )
    """The question about one aspect. It must contain `{response}` and `{aspect}`, and may contain
    `{conversation}` or `{question}`."""
    feedback_prompt: Annotated[str, with_placeholders("response")] = (
        REPLY + "A good reply is {aspects}. Say briefly where this one falls short, and why."
    )
    """The prompt that asks for feedback on the best reply. It must contain `{response}`, and may
    contain `{aspects}`, `{conversation}` or `{question}`."""
    prompt: Annotated[str, with_placeholders("question", "draft", "feedback")] = (
        "{question}\n\nA first reply:\n{draft}\n\nFeedback on it:\n{feedback}\n\n"
        "Write a better reply, and mention neither the first one nor the feedback."
    )
    """The prompt of a rewrite. It must contain `{question}`, `{draft}` and `{feedback}`."""
    rewrites: NonNegativeInt = 4
    """How many times the best reply is rewritten. With 0, the pairs come from ratings alone."""
    margin: float = Field(default=0.2, gt=0, le=1)
    """The least difference in rating, from 0 to 1, that makes a pair."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the feedback and the rewrites are sampled. The feedback is greedy."""
    seed: int = 0
    """The random seed for sampling the rewrites."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        judge = JudgeModel(self.judge, resources)
        traced = attempts_by_problem(resources.folder(self.traces))
        # Training ends each reply on a stop token, which one that was cut off never had.
        first = {
            p: [a.response for a in own if not (a.truncated or a.dialogue)] for p, own in traced
        }
        rated = {p: own for p, own in self._rated(judge, first).items() if own}
        rewrites = self._rewrites(judge, rated, resources) if self.rewrites else {}
        rewritten = self._rated(judge, rewrites)
        pairs, counts = list[Pair](), Counter(problems_with_no_rated_reply=len(first) - len(rated))
        counts["problems_with_no_feedback"] = len(rated) - len(rewrites) if self.rewrites else 0
        counts["problems_with_no_rewrite"] = sum(not own for own in rewrites.values())
        for problem, own in rated.items():
            every = own | rewritten.get(problem, {})
            best, worst = (pick(every, key=every.__getitem__) for pick in (max, min))
            if every[best] - every[worst] < self.margin - 1e-9:
                counts["dropped/too_close"] += 1
            else:
                # If only one side had thinking, that would be what the pair taught.
                sides = (best, worst) if best in own and worst in own else map(_said, (best, worst))
                pairs.append(Pair(problem.id, problem.question, *sides))
                counts["chosen_rewrites"] += best not in own
        write_table(out / PAIRS, Pair, pairs)
        write_table(out / PROBLEMS, Problem, [*first])
        counts["kept"] = len(pairs)
        return counts

    def _rated(
        self, judge: JudgeModel, replies: dict[Problem, list[str]]
    ) -> dict[Problem, Ratings]:
        asked = [(problem, text) for problem, own in replies.items() for text in own]
        verdicts = judge([self._questions(*one) for one in asked])
        rated: dict[Problem, Ratings] = {problem: {} for problem in replies}
        for (problem, text), rating in zip(asked, map(mean_of_read, verdicts), strict=True):
            rated[problem] |= {} if rating is None else {text: rating}
        return rated

    def _questions(self, problem: Problem, reply: str) -> Sequence[Question]:
        return [about(self.rating_prompt, problem, response=reply, aspect=a) for a in self.aspects]

    def _rewrites(
        self, judge: JudgeModel, rated: dict[Problem, Ratings], resources: Resources
    ) -> dict[Problem, list[str]]:
        drafts = {p: _said(max(own, key=own.__getitem__)) for p, own in rated.items()}
        wording = fill(self.feedback_prompt, aspects=", ".join(self.aspects))
        asked = [about(wording, problem, response=draft) for problem, draft in drafts.items()]
        greedy = self.sampling.model_copy(update={"temperature": 0})
        feedback = dict(zip(drafts, judge.write(asked, greedy, self.seed), strict=True))
        drafts = {problem: draft for problem, draft in drafts.items() if feedback[problem].text}
        requests, model = [], resources.generator(self.model)
        room = self.sampling.max_new_tokens
        for problem, draft in drafts.items():
            known = {"question": problem.question, "draft": draft}
            shown = in_context(self.prompt, "feedback", feedback[problem].text, **known)
            if fits(model, request := Request(problem).showing(POLICY, shown), room):
                requests += [request] * self.rewrites
        made = generate(model, requests, self.sampling, self.seed, "Rewriting") if requests else []
        rewrites: dict[Problem, list[str]] = {problem: [] for problem in drafts}
        for rewrite in (t for t in made if t.ending is Ending.STOPPED):
            # Its thinking is about the feedback, which a student will not be shown.
            rewrites[rewrite.request.problem].append(_said(rewrite.text))
        return rewrites


def _said(reply: str) -> str:
    return visible_reply(reply).strip()
