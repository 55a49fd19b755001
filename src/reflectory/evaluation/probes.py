"""Before training: does a method's private context help the starting model at all?"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from reflectory.engine.model import LanguageModel
from reflectory.engine.sampler import Sampling, as_attempt, roll_out
from reflectory.engine.trajectory import POLICY, Request
from reflectory.evaluation.benchmarks import problem_scores
from reflectory.evaluation.statistics import paired_gain
from reflectory.tasks.problems import Problem, summarise
from reflectory.tasks.wording import ContextBank


class Probe(Sampling):
    temperature: NonNegativeFloat = 1.0
    problems: int = Field(default=64, ge=2)
    samples: PositiveInt = 1
    seed: int = 0

    def measure(
        self, model: LanguageModel, problems: Sequence[Problem], bank: ContextBank
    ) -> dict[str, Any]:
        """Accuracy with a problem's own text, against none and against another problem's."""
        chosen = [p for p in problems if p.id in bank.texts and p.answer is not None]
        chosen = chosen[: self.problems]
        if len(chosen) < 2:
            return {"name": bank.name, "problems": len(chosen)}

        def requests(offset: int | None) -> list[Request]:
            made = []
            for index, problem in enumerate(chosen):
                for sample in range(self.samples):
                    request = Request(problem)
                    if offset is not None:
                        texts = bank.texts[chosen[(index + offset) % len(chosen)].id]
                        context = bank.show(problem.question, texts[sample % len(texts)])
                        request = request.showing(POLICY, context)
                    made.append(request)
            return made

        conditions, scores = {}, {}
        for name, offset in {"direct": None, "own": 0, "control": 1}.items():
            label = f"Probing {bank.name} ({name})"
            rollouts = roll_out(model, requests(offset), self, self.seed, label)
            attempts = [as_attempt(rollout) for rollout in rollouts]
            conditions[name], scores[name] = summarise(attempts), problem_scores(attempts)
        return {
            "name": bank.name,
            "problems": len(chosen),
            "conditions": conditions,
            "gain": asdict(paired_gain(scores["own"], scores["direct"])),
            "control_gain": asdict(paired_gain(scores["control"], scores["direct"])),
            "gain_over_control": asdict(paired_gain(scores["own"], scores["control"])),
        }


def probe_metrics(found: Sequence[dict[str, Any]]) -> dict[str, float]:
    return {
        f"{probe['name']}/{comparison}/{part}": number
        for probe in found
        for comparison in ("gain", "control_gain", "gain_over_control")
        for part, number in probe.get(comparison, {}).items()
    }
