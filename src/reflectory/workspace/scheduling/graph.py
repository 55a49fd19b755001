"""Running DVC's graph as Prefect tasks, for one recipe or for each point of a sweep."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from filelock import FileLock
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture
from prefect.states import Cancelled, Completed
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
Future = PrefectFuture[Any]

RETRY_DELAY_SECONDS = 5
MAX_STAGES = 1024  # that run at once, each in a thread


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
        graph = {n: (after, gpus_wanted(n, gpus, params)) for n, (after, gpus) in graph.items()}
        gpus = len(visible_gpus())
        room = _Room(parallel or max(gpus, 2), gpus if reproduce == runner.reproduce else 0)
        for name in ("prefect.task_runs", "prefect.flow_runs"):
            logging.getLogger(name).addFilter(_without_our_tracebacks)

        # DVC decides what is current, so Prefect must not cache.
        @task(
            cache_policy=NO_CACHE,
            retry_delay_seconds=RETRY_DELAY_SECONDS,
            retry_condition_fn=lambda *_: not runner.stopping.is_set(),
        )
        def stage(name: str, gpus: int) -> State[Any]:
            try:
                return Completed(name=reproduce(name, gpus))
            except ReflectoryError:
                # Prefect signals DVC too, which may end just before the flow hears of it.
                if runner.stopping.wait(1):
                    return Cancelled(message="The run was stopped.")
                raise

        def submit(name: str, upstream: list[Future]) -> Future:
            again = 0 if name == "inputs" else retries  # a mistake in params does not go away
            named: Any = stage.with_options(name=name, task_run_name=name, retries=again)
            future: Future = named.submit(name, graph[name][1], wait_for=upstream)
            return future

        try:
            states = _run_in_turn(graph, submit, room)
        finally:
            runner.stopping.set()
    if failed := {name: state for name, state in states.items() if not state.is_completed()}:
        cause = next(iter(failed.values())).result(raise_on_failure=False)
        raise ReflectoryError(f"Failed: {', '.join(failed)}.\n{cause}")
    if "report" in graph:
        rows, verdicts = read_results(runner.root), read_verdicts(runner.root)
        create_table_artifact(table(rows), key="results", description="\n\n".join(verdicts))


@dataclass(frozen=True)
class _Room:
    stages: int
    gpus: int  # 0 if there are none, or if the stages run on other machines

    def holds(self, wanted: Sequence[int]) -> bool:
        """A stage that wants too many GPUs starts alone, so that it can say so."""
        has_gpus = not self.gpus or sum(wanted) <= self.gpus or len(wanted) == 1
        return len(wanted) <= self.stages and has_gpus


def _run_in_turn(
    graph: Graph, submit: Callable[[str, list[Future]], Future], room: _Room
) -> dict[str, State[Any]]:
    """A stage becomes a task only when it can start, since Prefect would time its wait as work."""
    futures, states, ended = dict[str, Future](), dict[str, State[Any]](), SimpleQueue[str]()
    while True:
        done = {name for name, state in states.items() if state.is_completed()}
        for name, (upstream, gpus) in graph.items():
            if name in futures or not done.issuperset(upstream):
                continue
            if room.holds([gpus, *(graph[other][1] for other in futures.keys() - states.keys())]):
                futures[name] = submit(name, [futures[earlier] for earlier in upstream])
                futures[name].add_done_callback(partial(lambda own, _: ended.put(own), name))
        if len(states) == len(futures):
            return states
        futures[name := ended.get()].wait()
        states[name] = futures[name].state


def _without_our_tracebacks(record: logging.LogRecord) -> bool:
    """Our errors explain themselves, and a traceback would bury them."""
    if record.exc_info and isinstance(record.exc_info[1], ReflectoryError):
        record.exc_info = None
    return True


def _needed_for(targets: Sequence[str], graph: Graph) -> Graph:
    for target in set(targets) - graph.keys():
        raise ReflectoryError(f"There is no stage '{target}'. {suggest(target, graph)}")
    needed = set(targets or graph)
    for name in reversed(graph):
        if name in needed:
            needed.update(graph[name][0])
    return {name: stage for name, stage in graph.items() if name in needed}
