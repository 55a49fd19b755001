"""A rival's replies and its prompts, in a folder beside those of the plain prompt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reflectory.engine.generation.generator import Generator
from reflectory.evaluation.benchmarks import Evaluation, figures
from reflectory.evaluation.rivals.choice import Choice
from reflectory.storage import read_json, write_json
from reflectory.tables import write_table
from reflectory.tasks.problems import Attempt, Problem

RIVAL = "rival"
_PROMPTS = "prompts.json"


def store_rival(
    choices: Mapping[str, Choice],
    generator: Generator,
    evaluation: Evaluation,
    benchmarks: Mapping[str, Sequence[Problem]],
    responses: Path,
) -> dict[str, float]:
    """Test the model with each benchmark's chosen prompt. Returns the metrics."""
    metrics: dict[str, float] = {}
    for name, choice in choices.items():
        label = f"Evaluating {responses.name} on {name} with the prompt `{choice.prompt.name}`"
        attempts = choice.prompt.attempts(generator, benchmarks[name], evaluation, label)
        write_table(responses / RIVAL / f"{name}.parquet", Attempt, attempts)
        metrics |= {f"test/{name}/rival/{key}": value for key, value in figures(attempts).items()}
    if choices:
        described = {name: choice.described() for name, choice in choices.items()}
        write_json(responses / RIVAL / _PROMPTS, {"benchmarks": described})
    return metrics


def read_prompts(responses: Path) -> dict[str, dict[str, Any]]:
    """By benchmark. It is empty for a model that was tested with no rival."""
    path = responses / RIVAL / _PROMPTS
    return dict(read_json(path)["benchmarks"]) if path.exists() else {}
