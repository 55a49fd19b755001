"""Generated problems, from settings that a model has edited in view of a policy's attempts."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from reflectory.engine.attempts import attempt_problems
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.errors import ReflectoryError
from reflectory.mining.new_problems import reserved_in
from reflectory.mining.traces import PROBLEMS, TracesName
from reflectory.mining.verdicts import JudgeModel, Question, about, mean_of_read
from reflectory.mining.writers import ShortSampling, TextGenerator
from reflectory.seeding import derive_seed
from reflectory.settings import ModelName, Settings, require_one_of
from reflectory.storage import write_json
from reflectory.tables import read_table, write_table
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.problems import Attempt, Problem, summarise
from reflectory.tasks.prompts import fill, with_placeholders
from reflectory.tasks.synthetic.chains import Chains
from reflectory.tasks.synthetic.scenes import Scenes

ROUNDS = "rounds.json"
Recipe = Scenes | Chains
# An editor could cheat by these, or make the pictures too large to read.
_FIXED = {"answers", "seed", "pixels"}


class Evolved(Settings):
    """Problems for `ode`, from a generator whose settings are edited over several rounds."""

    makes_problems: ClassVar[bool] = True

    kind: Literal["evolved"]
    traces: TracesName
    """An entry of `traces`. The new problems get the grader and environment of its first one."""
    model: ModelName
    """The policy, which attempts each round's problems."""
    editor: TextGenerator
    """The model or endpoint that judges those attempts, and edits the settings."""
    scenes: Scenes | None = None
    """The settings to begin with, if the problems are scenes."""
    chains: Chains | None = None
    """The settings to begin with, if the problems are the lab's chains."""
    rounds: PositiveInt = 5
    """The most edits. An edit that changes nothing ends the search."""
    tried: PositiveInt = 32
    """The number of problems in a round."""
    problems: PositiveInt = 500
    """The number of problems that the last settings make."""
    criteria: tuple[str, ...] = (
        "Can the answer be checked without doubt?",
        "Does the task leave no shortcut, so that it takes all that it shows?",
        "Is the task neither trivial nor hopeless for this solver?",
    )
    """Questions that the editor answers for each attempt, to which yes is the good answer."""
    judge_prompt: Annotated[str, with_placeholders("response", "criterion")] = (
        "{conversation}\n\nThe right answer: {answer}\n\nAn attempt:\n{response}\n\n{criterion}"
    )
    """The prompt for one of those questions, with `{response}` and `{criterion}`."""
    edit_prompt: Annotated[str, with_placeholders("settings")] = (
        "A generator makes training tasks for a solver. Its settings mean this:\n{meanings}\n\n"
        "They are now: {settings}\n\nThe solver passed {pass_rate} of the tasks, and learns most "
        "when it passes about half. A judge scored the tasks from -5 to 5:\n{scores}\n\n"
        "Reply with a JSON object of the settings to change, or with {} to keep them all."
    )
    """The prompt that asks for an edit. It must contain `{settings}`, and may contain `{meanings}`,
    `{pass_rate}` and `{scores}`."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How the policy's attempts are sampled."""
    writing: ShortSampling = ShortSampling(max_new_tokens=256)
    """How an edit is sampled."""
    seed: int = 0
    """The random seed for the problems and the attempts."""

    @model_validator(mode="after")
    def _has_a_generator(self) -> Self:
        require_one_of(self, "scenes", "chains")
        return self

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        like = read_table(resources.folder(self.traces) / PROBLEMS, Problem)[0]
        editor, tested = JudgeModel(self.editor, resources), reserved_in(resources)
        recipe, rounds, counts = self.scenes or self.chains, [], Counter[str]()
        assert recipe

        def made(recipe: Recipe, count: int, *purpose: int | str) -> list[Problem]:
            every = generated(recipe, like, count, derive_seed(self.seed, "evolved", *purpose))
            tested.expect_problems(every)
            return [problem for problem in every if not tested.objection_to(problem)]

        for number in range(self.rounds):
            asked, seed = made(recipe, self.tried, number), derive_seed(self.seed, number)
            attempts = attempt_problems(resources.generator(self.model), asked, self.sampling, seed)
            found = self.findings(editor, asked, attempts)
            [edit] = editor.write([self.request(recipe, **found)], self.writing, seed)
            rounds.append({"settings": recipe.model_dump(mode="json"), **found, "edit": edit.text})
            try:
                changed = edited(recipe, edit.text)
                made(changed, self.problems if self.chains else 1, "last")  # it may have too few
            except (ValueError, ReflectoryError):
                counts["invalid_edits"] += 1
                continue
            if changed == recipe:
                break
            recipe, counts["edits"] = changed, counts["edits"] + 1
        write_table(out / PROBLEMS, Problem, kept := made(recipe, self.problems, "last"))
        write_json(out / ROUNDS, {"rounds": rounds, "settings": recipe.model_dump(mode="json")})
        return counts + Counter(
            {"kept": len(kept), "dropped/in_test_set": self.problems - len(kept)}
        )

    def findings(
        self, judge: JudgeModel, asked: Sequence[Problem], attempts: Sequence[Attempt]
    ) -> dict[str, Any]:
        def question(criterion: str, problem: Problem, attempt: Attempt) -> Question:
            texts = {"response": attempt.response, "answer": problem.answer or ""}
            return about(self.judge_prompt, problem, criterion=criterion, **texts)

        pairs = [*zip(asked, attempts, strict=True)]
        verdicts = judge([[question(one, *pair) for pair in pairs] for one in self.criteria])
        means = zip(self.criteria, map(mean_of_read, verdicts), strict=True)
        scores = {criterion: 10 * mean - 5 for criterion, mean in means if mean is not None}
        return {"pass_rate": summarise(attempts).get("accuracy", 0), "scores": scores}

    def request(self, recipe: Recipe, pass_rate: float, scores: dict[str, float]) -> Question:
        fields = {k: v for k, v in type(recipe).model_fields.items() if k not in _FIXED}
        text = fill(
            self.edit_prompt,
            meanings="\n".join(f"{key}: {field.description}" for key, field in fields.items()),
            settings=recipe.model_dump_json(exclude=_FIXED),
            pass_rate=f"{pass_rate:.0%}",
            scores="\n".join(f"{criterion} {score:+.1f}" for criterion, score in scores.items()),
        )
        return Question(text, "")


def edited(recipe: Recipe, reply: str) -> Recipe:
    """It raises ValueError unless the reply holds valid changes."""
    changes = json.loads(found[0]) if (found := re.search(r"\{.*\}", reply, re.S)) else None
    if changes is None or changes.keys() & _FIXED:
        raise ValueError("no edit")
    return recipe.model_validate(recipe.model_dump() | changes)


def generated(recipe: Recipe, like: Problem, count: int, seed: int) -> list[Problem]:
    """With the grader, the environment and the domain of `like`."""
    name = like.environment and environment_of(like.environment).name
    if isinstance(recipe, Scenes):
        made = recipe.generate(count, seed, False, zooms=name == "image_bank")
    else:
        made = recipe.generate(count, seed, False)
    shared = {key: getattr(like, key) for key in ("grader", "environment", "domain")}
    return [replace(one, **shared, tools=like.tools if name else "") for one in made]
