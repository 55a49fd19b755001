"""The `probe` stage."""

from typing import Any

from reflectory.evaluation.probes.settings import Probe, not_probed
from reflectory.progress import note
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.config.params import parse
from reflectory.workspace.dependencies.stage_inputs import DECODING
from reflectory.workspace.stages.stage import Stage

__all__ = ["probe_arm"]


def probe_arm(stage: Stage) -> None:
    """Forecast whether one arm will beat its start, unless `probe` is false."""
    # DVC makes this stage for every arm whatever `probe` says, so it has to write its file.
    is_off = stage.inputs.params["probe"] is False
    probed = not_probed("Probes are switched off.") if is_off else _measure(stage)
    write_json(layout.PROBES / f"{stage.key}.json", probed)
    stage.record.tags |= {key: str(probed[key]) for key in ("verdict", "advice")}
    note(f"{stage.key}: {probed['advice']}")


def _measure(stage: Stage) -> dict[str, Any]:
    # These import torch, which takes seconds.
    from reflectory.evaluation.benchmarks import Evaluation
    from reflectory.evaluation.probes.probe import Probing, probe_metrics
    from reflectory.methods.arms import Student
    from reflectory.tasks.data.splits import read_split
    from reflectory.workspace.stages.model_stage import model_resources

    given = {key: stage.inputs.params.get(f"evaluation.{key}") for key in DECODING}
    test = parse(Evaluation, {k: v for k, v in given.items() if v is not None}, "evaluation")
    with model_resources(stage) as resources:
        probed = Probing(
            stage.settings(Probe, "probe"),
            stage.settings(Student, f"students.{stage.key}"),
            read_split(layout.CURATED, "train"),
            resources,
            read_split(layout.CURATED, "validation"),
            test,
        ).run()
    stage.record.metrics |= probe_metrics(probed)
    return probed
