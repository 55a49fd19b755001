"""Running DVC's graph as Prefect tasks, for one recipe or for each point of a sweep."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.report.cautions import ONE_SEED, has_one_seed
from reflectory.evaluation.report.verdict import table
from reflectory.storage import write_json
from reflectory.workspace import layout
from reflectory.workspace.config.params import read_params
from reflectory.workspace.dvc_repo import clear_stale_path_locks, stage_graph
from reflectory.workspace.results import print_table, read_results, read_verdicts
from reflectory.workspace.scheduling.devices import gpus_wanted, visible_gpus
from reflectory.workspace.scheduling.pools import Pool
from reflectory.workspace.scheduling.runner import Runner
from reflectory.workspace.template import require_current_pipeline

Graph = dict[str, tuple[list[str], int]]
Reproduce = Callable[[str, int], str]

RETRY_DELAY_SECONDS = 5
# A task holds a thread while it waits for its upstream stages, so each needs one.
MAX_STAGES = 1024


def run_stages(
    stages: Sequence[str] = (), parallel: int = 0, retries: int = 1, pool: str = ""
) -> None:
    """Within a flow, bring these stages of the current workspace up to date. By default, all."""
    runner = Runner(Path.cwd())
    if pool:
        workers = Pool(runner, pool)
        workers.register()
        run_graph(runner, workers.reproduce, stages, parallel or MAX_STAGES, retries)
    else:
        run_graph(runner, runner.reproduce, stages, parallel, retries)


def run_grid(grid: Mapping[str, Sequence[Any]], name: str) -> None:
    """Within a flow, run the recipe for each combination of the grid, under sweeps/NAME/."""
    from reflectory.workspace.scheduling.sweeps import lay_out_sweep  # imports torch

    require_current_pipeline()
    results, shown, failed = [], [], []
    # One after another, so that the stages which points share come from the cache.
    for folder, overrides in lay_out_sweep(name, grid).items():
        get_run_logger().info("%s: %s", folder.name, overrides)
        if not _run_point(folder, overrides, return_state=True).is_completed():
            failed.append(overrides)
            continue
        rows = read_results(folder)
        results += [{"point": folder.name, "overrides": overrides, **row} for row in rows]
        shown += [{"Point": folder.name, **overrides, **cells} for cells in table(rows)]
    write_json(layout.SWEEPS / name / "summary.json", {"results": results})
    caution = ONE_SEED if has_one_seed(results) else None
    create_table_artifact(shown, key="sweep-results", description=caution)
    if shown:
        print_table(shown)
        if caution:
            print(caution)
        print(f"Each point is a workspace under {layout.SWEEPS / name}, beside summary.json.")
    if failed:
        raise ReflectoryError(f"These points failed: {failed}")


@flow(name="sweep-point", task_runner=ThreadPoolTaskRunner(max_workers=MAX_STAGES))
def _run_point(folder: Path, overrides: dict[str, Any]) -> None:
    point = f"{folder.parent.name}/{folder.name}"
    runner = Runner(
        folder, {"REFLECTORY_STATE": str(layout.local_state()), layout.SWEEP_POINT: point}
    )
    run_graph(runner, runner.reproduce)


def run_graph(
    runner: Runner,
    reproduce: Reproduce,
    targets: Sequence[str] = (),
    parallel: int = 0,
    retries: int = 1,
) -> None:
    """One task per stage, each after those that it depends on. Raises if any failed."""
    require_current_pipeline()
    # Two runs in one workspace would delete each other's inputs, so the second waits.
    with FileLock(runner.root / ".reflectory" / "locks" / "flow"):
        clear_stale_path_locks(runner.root)
        graph = _needed_for(targets, stage_graph(runner.root))
        params = read_params(runner.root / layout.PARAMS)
        slots = threading.Semaphore(parallel or max(len(visible_gpus()), 2))

        # DVC decides what is current, so Prefect must not cache.
        @task(
            cache_policy=NO_CACHE,
            retries=retries,
            retry_delay_seconds=RETRY_DELAY_SECONDS,
            retry_condition_fn=lambda *_: not runner.stopping.is_set(),
        )
        def stage(name: str, gpus: int) -> State[Any]:
            with slots:
                return Completed(name=reproduce(name, gpus))

        futures: dict[str, PrefectFuture[Any]] = {}
        try:
            for name, (upstream, gpus) in graph.items():
                named: Any = stage.with_options(name=name, task_run_name=name)
                waits = [futures[earlier] for earlier in upstream]
                futures[name] = named.submit(name, gpus_wanted(name, gpus, params), wait_for=waits)
            for future in futures.values():
                future.wait()
        finally:
            runner.stopping.set()
    # A stage that never ran because another failed would otherwise let the flow end Completed.
    if unfinished := [name for name, future in futures.items() if not future.state.is_completed()]:
        failed = [name for name in unfinished if futures[name].state.is_failed()]
        raise ReflectoryError(f"Failed: {', '.join(failed or unfinished)}. See the stage's log.")
    if "report" in graph:
        rows, verdicts = read_results(runner.root), read_verdicts(runner.root)
        create_table_artifact(table(rows), key="results", description="\n\n".join(verdicts))


def _needed_for(targets: Sequence[str], graph: Graph) -> Graph:
    for target in set(targets) - graph.keys():
        raise ReflectoryError(f"There is no stage '{target}'. {suggest(target, graph)}")
    needed = set(targets or graph)
    for name in reversed(graph):
        if name in needed:
            needed.update(graph[name][0])
    return {name: stage for name, stage in graph.items() if name in needed}
