"""DVC's graph as Prefect tasks."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from filelock import FileLock
from prefect import task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture
from prefect.states import Completed

from reflectory.errors import ReflectoryError, suggest
from reflectory.evaluation.report.verdict import table
from reflectory.workspace import layout
from reflectory.workspace.config.params import read_params
from reflectory.workspace.dvc_repo import clear_stale_path_locks, stage_graph
from reflectory.workspace.results import read_results, read_verdicts
from reflectory.workspace.scheduling.devices import gpus_to_train, visible_gpus
from reflectory.workspace.scheduling.runner import Runner

Graph = dict[str, tuple[list[str], int]]
Reproduce = Callable[[str, int], str]

RETRY_DELAY_SECONDS = 5
# A task holds a thread while it waits for its upstream stages, so each needs one.
MAX_STAGES = 1024


def run_graph(
    runner: Runner,
    reproduce: Reproduce,
    targets: Sequence[str] = (),
    parallel: int = 0,
    retries: int = 1,
) -> None:
    """One task per stage, each after those that it depends on. Raises if any failed."""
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
                futures[name] = named.submit(
                    name, max(gpus, gpus_to_train(name, params)), wait_for=waits
                )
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
