"""What a recipe will ask of its models, which decides how long a problem may be."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from reflectory.engine.chat.context_length import context_length
from reflectory.engine.generation.generator import Sampling
from reflectory.evaluation.audits.base import Audit
from reflectory.methods.arms import Arm, Student
from reflectory.methods.base import Method, Untrained
from reflectory.methods.baselines.sft import Sft
from reflectory.mining.traces import Trace
from reflectory.settings import Settings
from reflectory.workspace.config.lengths import BARE, Limit
from reflectory.workspace.config.recipe import Recipe

ROOM_FOR_ANY_LABEL = 32  # tokens


def length_limits(recipe: Recipe) -> dict[str, Any]:
    """As `Lengths` takes them. It names no arm, so that few edits make curation stale."""
    longest: dict[Limit, int] = {}
    for limit in _limits(recipe):
        kind = replace(limit, reply=0)
        longest[kind] = max(longest.get(kind, 0), limit.reply)
    limits = sorted(replace(kind, reply=reply) for kind, reply in longest.items())
    models = {
        name: {
            "settings": model.model_dump(
                mode="json",
                exclude_unset=True,
                exclude=set() if model.corpus else {"warm_start", "seed"},
            ),
            # A `shape` may leave the context out, so curation reads a hub model's own config.
            "context": context_length(model.architecture()) if model.config else None,
        }
        for name, model in recipe.models.items()
    }
    chat = recipe.chat.model_dump(mode="json", exclude_unset=True)
    replies = sorted({limit for limit in _replies(recipe) if limit.reply < ROOM_FOR_ANY_LABEL})
    is_read = any(
        data.file or data.hub
        for data in recipe.data_files().values()
        if not isinstance(data, Audit)
    )
    return {
        "chat": chat,
        "models": models,
        "limits": [*map(asdict, limits)],
        "short_replies": [*map(asdict, replies)] if is_read else [],
    }


def _replies(recipe: Recipe) -> Iterator[Limit]:
    """The room that each model has for answering a problem."""
    for name in recipe.models:
        yield Limit("test", name, recipe.evaluation.max_new_tokens)
    for arm in recipe.arms().values():
        start = recipe.origin(arm.start)
        for part in (part for part in arm.schedule if not isinstance(part.method, Sft)):
            yield Limit("train", start, part.training.max_new_tokens, domains=arm.domains)
        if arm.validation:
            reply = arm.validation.max_new_tokens or arm.schedule[-1].training.max_new_tokens
            yield Limit("validation", start, reply, domains=arm.domains)
    for trace in recipe.traces.values():
        if isinstance(trace, Trace) and isinstance(trace.model, str):
            reply = trace.sampling.max_new_tokens
            yield Limit("train", recipe.origin(trace.model), reply, domains=trace.domains)


def _limits(recipe: Recipe) -> Iterator[Limit]:
    for name, model in recipe.models.items():
        yield Limit("test", name, recipe.evaluation.max_new_tokens)
        if model.warm_start and not model.corpus:
            yield Limit("train", name, imitates=True)
    for arm in recipe.arms().values():
        yield from (replace(limit, domains=arm.domains) for limit in _of_training(recipe, arm))
        if isinstance(arm.method, Untrained):
            for wording in _wordings(arm.method):
                reply = recipe.evaluation.max_new_tokens
                yield Limit("test", recipe.origin(arm.start), reply, wording)
    for trace in recipe.traces.values():
        if isinstance(trace, Trace):
            yield from (replace(limit, domains=trace.domains) for limit in _of(recipe, trace))
    for miner in recipe.mined.values():
        yield from _of(recipe, miner)


def _of_training(recipe: Recipe, arm: Arm) -> Iterator[Limit]:
    start = recipe.origin(arm.start)
    for part in arm.schedule:
        method, reply = part.method, part.training.max_new_tokens
        has_contexts = type(method).context_banks is not Method.context_banks
        if recipe.probe and isinstance(arm, Student) and has_contexts:
            yield from _of(recipe, method, [start], recipe.probe.max_new_tokens or reply)
        if not isinstance(method, Sft):
            yield from _of(recipe, method, [start], reply)
        elif not method.demonstrations:
            yield Limit("train", start, imitates=True)
    if arm.validation:
        reply = arm.validation.max_new_tokens or arm.schedule[-1].training.max_new_tokens
        yield Limit("validation", start, reply)


def _of(
    recipe: Recipe, entry: Settings, models: Iterable[str] = (), reply: int = 0
) -> Iterator[Limit]:
    """Any model that it names may read a training problem in any of its wordings."""
    names = {*models}
    for reference in entry.references():
        if reference.target.kind == "pair":
            names |= {*recipe.pair(reference.name)}
        elif reference.target.kind in ("model", "start"):
            names.add(reference.name)
    replies = [block.max_new_tokens for _, block in entry.blocks() if isinstance(block, Sampling)]
    for name in names:
        for wording in {BARE, *_wordings(entry)}:
            yield Limit("train", recipe.origin(name), max([reply, *replies]), wording)


def _wordings(entry: Settings) -> set[str]:
    values = (value for _, block in entry.blocks() for _, value in block)
    return {value for value in values if isinstance(value, str) and BARE in value}
