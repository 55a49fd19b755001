"""What stages that run a model add to the common frame."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from reflectory.endpoints import PAID_FOR, REPLIES
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.cpu.allocation import keep_freed_memory
from reflectory.engine.judges.running import JUDGES_SPENT, running_judges
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import COSTS, SPENT
from reflectory.engine.vllm.settings import Backend, Vllm
from reflectory.tasks.graders.dispatch import IN_USE, AnyGrader
from reflectory.tasks.grading.faults import GRADING_FAULTS, watching_faults
from reflectory.workspace import layout
from reflectory.workspace.config.params import parse
from reflectory.workspace.stages.stage import Stage
from reflectory.workspace.tracking.costs import LOADING


class _TimedResources(Resources):
    loading_seconds = 0.0

    def frozen(self, folder: Path, name: str) -> LanguageModel:
        with self._loading():
            return super().frozen(folder, name)

    def trainable(self, name: str) -> LanguageModel:
        with self._loading():
            return super().trainable(name)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.loading_seconds += time.monotonic() - started


@contextmanager
def model_resources(stage: Stage) -> Iterator[Resources]:
    """The models and mined data that the stage may read. What it spends goes into its record."""
    keep_freed_memory()
    os.environ.setdefault(REPLIES, str(layout.local_state() / "replies"))
    use_recipes_judges(stage.inputs.recipe)
    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        stage.record.tags["gpus"] = gpus
    folders = {name: Path(folder) for name, folder in stage.inputs.folders.items()}
    chat, precision = stage.settings(ChatSettings, "chat"), stage.inputs.params["precision"]
    resources = _TimedResources(folders, chat, precision, _backend(stage))
    stage.record.params["precision"] = resources.precision
    if commits := stage.inputs.commits:
        stage.record.tags["judges"] = ", ".join(f"{name}: {at}" for name, at in commits.items())
    with (
        watching_faults(),
        running_judges(resources, stage.inputs.commits),
        closing(resources.servers) if resources.servers else nullcontext(),
    ):
        yield resources
    metrics = stage.record.metrics
    metrics[LOADING] = resources.loading_seconds
    for name in COSTS:
        metrics[f"cost/{name}"] = metrics.get(f"cost/{name}", 0) + SPENT[name]
    metrics |= {f"cost/endpoint/{name}": count for name, count in PAID_FOR.items()}
    metrics |= {f"cost/judges/{name}": count for name, count in JUDGES_SPENT.items()}
    metrics |= {f"grading_faults/{name}": count for name, count in GRADING_FAULTS.items()}
    if torch.cuda.is_initialized():
        metrics["cost/peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9


def _backend(stage: Stage) -> Vllm | None:
    """Mining and warm starts do not depend on it, and always run here."""
    if "backend" not in stage.inputs.params:
        return None
    backend: Vllm | None = parse(Backend, stage.inputs.live("backend"), "backend")
    entries = stage.inputs.recipe["teachers"] | stage.inputs.recipe["students"]
    parents = {name: entry.get("start") or entry["after"] for name, entry in entries.items()}
    return backend and backend.with_descendants(parents)


def use_recipes_judges(params: dict[str, Any]) -> None:
    """Curated problems leave out a judge's concurrency, so that changing it reruns nothing."""
    blocks = {f"data.{split}": params["data"].get(split) for split in ("train", "test")}
    blocks |= {key: params.get(key) for key in ("traces", "audits")}
    for key, sources in blocks.items():
        for name, source in (sources or {}).items():
            if isinstance(given := source.get("grader"), dict):
                judge = parse(AnyGrader, given, f"{key}.{name}.grader")
                IN_USE[judge.stored] = judge
