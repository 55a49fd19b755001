"""Running DVC's graph as Prefect tasks, for one recipe or for each point of a sweep."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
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
from reflectory.workspace.scheduling.devices import (
    POLL_SECONDS,
    Locks,
    gpus_wanted,
    reserved_if_free,
    visible_gpus,
)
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
        own_gpus = visible_gpus() if reproduce == runner.reproduce else []  # a pool has its own
        for name in ("prefect.task_runs", "prefect.flow_runs"):
            logging.getLogger(name).addFilter(_without_our_tracebacks)

        # DVC decides what is current, so Prefect must not cache.
        @task(
            cache_policy=NO_CACHE,
            retry_delay_seconds=RETRY_DELAY_SECONDS,
            retry_condition_fn=lambda *_: not runner.stopping.is_set(),
        )
        def stage(name: str, gpus: int, held: Locks) -> State[Any]:
            try:
                if held:
                    return Completed(name=replace(runner, held=held).reproduce(name, 0))
                return Completed(name=reproduce(name, gpus))
            except ReflectoryError:
                # Prefect signals DVC too, which may end just before the flow hears of it.
                if runner.stopping.wait(1):
                    return Cancelled(message="The run was stopped.")
                raise

        def submit(name: str, upstream: list[Future], held: Locks) -> Future:
            again = 0 if name == "inputs" else retries  # a mistake in params does not go away
            named: Any = stage.with_options(name=name, task_run_name=name, retries=again)
            future: Future = named.submit(name, graph[name][1], held, wait_for=upstream)
            return future

        at_once = parallel or max(len(own_gpus), 2)
        states = _run_in_turn(graph, submit, at_once, own_gpus, runner.stopping)
    if failed := {name: state for name, state in states.items() if not state.is_completed()}:
        cause = next(iter(failed.values())).result(raise_on_failure=False)
        raise ReflectoryError(f"Failed: {', '.join(failed)}.\n{cause}")
    if "report" in graph:
        rows, verdicts = read_results(runner.root), read_verdicts(runner.root)
        create_table_artifact(table(rows), key="results", description="\n\n".join(verdicts))


def _run_in_turn(
    graph: Graph,
    submit: Callable[[str, list[Future], Locks], Future],
    parallel: int,
    gpus: Sequence[str],
    stopping: threading.Event,
) -> dict[str, State[Any]]:
    """A stage becomes a task only when it can start, since Prefect would time its wait as work.

    So its GPUs are reserved here, among `gpus`. Another flow may hold them for a while.
    """
    futures, states, ended = dict[str, Future](), dict[str, State[Any]](), SimpleQueue[str]()
    reservations = {name: ExitStack() for name in graph}
    # A GPU is left alone for a moment after each stage, so that a flow which waits gets its turn.
    taken, left_until = dict[str, Locks](), dict.fromkeys(gpus, 0.0)
    say_once = cache(lambda text: get_run_logger().info(text))
    try:
        while True:
            done = {name for name, state in states.items() if state.is_completed()}
            ready = [n for n, (after, _) in graph.items() if n not in futures and done >= {*after}]
            if not ready and len(states) == len(futures):
                return states
            usable = [gpu for gpu in gpus if left_until[gpu] <= time.monotonic()]
            for name in ready:
                upstream, wanted = graph[name]
                # A stage that wants more GPUs than there are starts without, so that it can say so.
                wanted = wanted if wanted <= len(gpus) else 0
                if len(futures) - len(states) >= parallel or wanted > len(usable):
                    continue
                attempt = reserved_if_free(wanted, usable)
                if (held := reservations[name].enter_context(attempt)) is None:
                    reservations[name].close()
                    say_once(f"{name} waits for a free GPU.")
                    continue
                taken[name] = held
                futures[name] = submit(name, [futures[earlier] for earlier in upstream], held)
                futures[name].add_done_callback(partial(lambda own, _: ended.put(own), name))
            with suppress(Empty):
                futures[name := ended.get(timeout=POLL_SECONDS)].wait()
                states[name] = futures[name].state
                reservations[name].close()
                left_until |= dict.fromkeys(taken[name], time.monotonic() + 2 * POLL_SECONDS)
    finally:
        stopping.set()
        for name, reservation in reservations.items():
            if name in futures and name not in states:  # its task may be about to use the locks
                futures[name].add_done_callback(partial(lambda own, _: own.close(), reservation))
            else:
                reservation.close()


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
