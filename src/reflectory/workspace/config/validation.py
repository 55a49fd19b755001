"""Reading a recipe, and refusing one whose entries do not fit together."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reflectory.errors import suggest
from reflectory.methods.arms import Arm
from reflectory.methods.repair.dpo import Dpo
from reflectory.methods.serving import objections_to_serving
from reflectory.methods.strategy import Strategy
from reflectory.mining.traces import Trace
from reflectory.settings import EntryKind, NamesDomains, Reference, Settings
from reflectory.tasks.data.sources import Source
from reflectory.tasks.data.splits import HELD_OUT
from reflectory.tasks.environments.quiz import OPEN_BOOK, Quiz
from reflectory.workspace import layout
from reflectory.workspace.config.audits import audit_mistakes
from reflectory.workspace.config.params import mistakes, parse, read_params
from reflectory.workspace.config.recipe import ORDER, Recipe

_WANTED: dict[EntryKind, str] = {
    "start": "entry of `models`",
    "model": "model or teacher",
    "pair": "teacher",
    "traces": "entry of `traces`",
    "pairs": "`mined` entry of kind pairs, hinted_pairs or refined_pairs",
    "demonstrations": "entry of `traces` or mined skills",
}


def load_recipe(path: Path = layout.PARAMS) -> Recipe:
    return validated_recipe(read_params(path))


def validated_recipe(params: dict[str, Any]) -> Recipe:
    recipe: Recipe = parse(Recipe, params)
    if found := list(_find_mistakes(recipe)):
        raise mistakes(found)
    return recipe


def _find_mistakes(recipe: Recipe) -> Iterator[str]:
    seen: dict[str, str] = {}
    for layer in ORDER:
        for name, entry in recipe.layer(layer).items():
            if seen.setdefault(name, layer) != layer:
                yield f"{layer}.{name}: the name is also used in `{seen[name]}`. Rename one."
            for reference in entry.references(f"{layer}.{name}."):
                yield from _reference_mistakes(recipe, reference, layer)
            yield from _domain_mistakes(recipe, f"{layer}.{name}", entry)
    # Pairs and thumbs bring their own prompts.
    poses = any(not isinstance(m, Dpo) for arm in recipe.arms().values() for m in arm.methods)
    poses |= any(isinstance(entry, Trace) for entry in recipe.traces.values())
    if not recipe.data.train and poses:
        yield "data.train: it is empty, but the recipe trains or traces a model."
    for key, arm in recipe.arms().items():
        if arm.validation and not recipe.data.validation_problems:
            yield f"{key}.validation: there are no problems; set data.validation_problems."
        if recipe.data.train and all(source.environment for source in recipe.data.train.values()):
            for name in arm.single_turn_methods:
                yield f"{key}: {name} is for single answers, and cannot play episodes."
        if isinstance(strategy := arm.methods[-1].answers_by or arm.method, Strategy):
            yield from _strategy_mistakes(recipe, key, strategy)
        if not isinstance(arm.answerer, str):
            yield (
                f"{key}: the report compares it with its `reader` alone, and tests no "
                "endpoint. Name a model of the recipe, or use `reflectory.train`."
            )
        yield from _feedback_mistakes(recipe, key, arm)
    yield from _backend_mistakes(recipe)
    yield from _claim_mistakes(recipe)
    for name, audit in recipe.audits.items():
        key = f"audits.{name}"
        for reference in audit.references(f"{key}."):
            yield from _reference_mistakes(recipe, reference, "students")
        yield from audit_mistakes(key, audit, recipe.students, _sources_by_benchmark(recipe))


def _strategy_mistakes(recipe: Recipe, key: str, strategy: Strategy) -> Iterator[str]:
    held_out = recipe.data.train if recipe.data.held_out_problems else {}
    for name, source in (*recipe.data.test.items(), *held_out.items()):
        if refusal := strategy.refusal(is_an_episode=bool(source.environment)):
            yield f"{key}, tested on {name}: {refusal}"


def _feedback_mistakes(recipe: Recipe, key: str, arm: Arm) -> Iterator[str]:
    if any(s.file or s.hub or s.generator == "pairs" for s in recipe.data.train.values()):
        return
    for start, block in arm.blocks(f"{key}."):
        if isinstance(block, Dpo) and block.reads_own_rows:
            advice = suggest("", recipe.traces) if recipe.traces else ""
            yield (
                f"{start}traces: data.train has no file of pairs or thumbs. Add one, or name "
                f"the entry to learn from here or in `pairs`. {advice}"
            )


def _backend_mistakes(recipe: Recipe) -> Iterator[str]:
    known = _names_of(recipe, "model")
    for key in ("scorers", "urls") if recipe.backend else ():
        for name in (name for name in getattr(recipe.backend, key) if name not in known):
            advice = suggest(name, known)
            yield f"backend.{key}: there is no model or teacher named '{name}'. {advice}"
    for key, arm in recipe.arms().items():
        for objection in objections_to_serving(arm, recipe.resolved_backend()):
            yield f"{key}: {objection}"


def _sources_by_benchmark(recipe: Recipe) -> dict[str, list[Source]]:
    held_out = {HELD_OUT: [*recipe.data.train.values()]} if recipe.data.held_out_problems else {}
    return {name: [source] for name, source in recipe.data.test.items()} | held_out


def _claim_mistakes(recipe: Recipe) -> Iterator[str]:
    tested = [*recipe.models, *recipe.teachers, *recipe.students]
    benchmarks = [*_sources_by_benchmark(recipe)]
    for arm, claim in recipe.claims.items():
        wanted = [("arm", arm, [*recipe.students]), ("benchmark", claim.benchmark, benchmarks)]
        wanted += [("model or arm", name, tested) for name in (*claim.beats, claim.control)]
        for kind, name, known in wanted:
            if name not in known:
                yield f"claims.{arm}: there is no {kind} '{name}'. {suggest(name, known)}"


def _domain_mistakes(recipe: Recipe, key: str, entry: Settings) -> Iterator[str]:
    if any(source.columns.domain for source in recipe.data.train.values()):
        return  # the rows name their domains, and the stage checks those
    known = {source.domain or name for name, source in recipe.data.train.items()}
    worlds = (s.environment.own_settings for s in recipe.data.train.values() if s.environment)
    known |= {OPEN_BOOK for world in worlds if isinstance(world, Quiz) and world.open_book}
    for place, domains, _ in entry.marked(NamesDomains, f"{key}."):
        for domain in sorted(set(domains) - known):
            advice = suggest(domain, known)
            yield f"{place}: no training source has the domain '{domain}'. {advice}"


def _reference_mistakes(recipe: Recipe, reference: Reference, layer: str) -> Iterator[str]:
    key, name, kind = reference.key, reference.name, reference.target.kind
    available = _names_of(recipe, kind)
    if name not in available:
        wanted = _WANTED.get(kind, f"`mined` entry of kind {kind}")
        advice = suggest(name, available)
        if kind == "pair" and name in recipe.models:
            advice = "It takes an entry of `teachers`: a pair from before and after RL."
        elif kind == "model" and name in recipe.students:
            advice = "That is a student. To train it further, give it more `phases`."
        yield f"{key}: there is no {wanted} named '{name}'. {advice}"
    elif not any(name in recipe.layer(above) for above in ORDER[: ORDER.index(layer)]):
        yield (
            f"{key}: `{layer}` can read only the layers above it, and '{name}' is not in one. "
            "To chain training, use `phases` in a student."
        )


def _names_of(recipe: Recipe, kind: EntryKind) -> list[str]:
    def mined(*kinds: str) -> list[str]:
        return [name for name, miner in recipe.mined.items() if miner.kind in kinds]

    return {
        "start": [*recipe.models],
        "model": [*recipe.models, *recipe.teachers],
        "pair": [*recipe.teachers],
        "traces": [*recipe.traces],
        "demonstrations": [*recipe.traces, *mined("skills")],
        "pairs": mined("pairs", "hinted_pairs", "refined_pairs"),
    }.get(kind, mined(kind))
