"""Everything about a recipe that can be refused before any weights are loaded."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from reflectory.endpoints import Endpoint
from reflectory.engine.chat.context_length import context_length
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.judges.checking import unusable_models
from reflectory.engine.loading.new_tokenizers import learn_tokenizer
from reflectory.engine.loading.pretrained import declared_stops, load_tokenizer
from reflectory.engine.vllm.installation import executable
from reflectory.errors import ReflectoryError
from reflectory.evaluation.audits.matched_pairs import MatchedPairs
from reflectory.mining.importing import CONTAMINATED, ImportedTraces
from reflectory.progress import note
from reflectory.settings import Settings
from reflectory.tasks.data import banking77
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.data.sources import Source
from reflectory.tasks.environments.sessions import describe
from reflectory.tasks.reading.paths import matching_files
from reflectory.workspace import layout
from reflectory.workspace.config.labels import check_labels
from reflectory.workspace.config.params import mistakes
from reflectory.workspace.config.recipe import Recipe
from reflectory.workspace.config.tokenizers import unusable_tokenizers
from reflectory.workspace.config.validation import load_recipe

SMALL_BYTES = 20_000_000


def check_recipe() -> Recipe:
    recipe = load_recipe()
    of_data = _missing_files, _unusable_graders, _unusable_environments, _contaminated_traces
    of_models = _unusable_models, _overlong_replies, _unusable_templates, unusable_tokenizers
    for find in (*of_data, _unusable_cases, *of_models):
        if found := list(find(recipe)):
            raise mistakes(found)
    for reminder in dict.fromkeys(_missing_keys(recipe)):
        note(reminder)
    if (backend := recipe.backend) and recipe.models.keys() - backend.urls.keys():
        try:
            executable()
        except ReflectoryError as error:  # no mistake yet, since the stages may run elsewhere
            note(str(error))
    return recipe


def require_readable_data(recipe: Recipe) -> None:
    """Small files on this machine. `dvc repro` leaves this to curation, which reads them all."""
    for key, data in recipe.data_files().items():
        paths = [Path(path).expanduser() for path in matching_files(data.file)] if data.file else []
        if isinstance(data, Source) and 0 < sum(p.stat().st_size for p in paths) <= SMALL_BYTES:
            try:
                _check_source(recipe, key, data)
            except ReflectoryError as error:
                raise mistakes([f"{key}: {error}"]) from None


def _unusable_cases(recipe: Recipe) -> Iterator[str]:
    """An audit's file is not curated, and its stage would find a fault only after all training."""
    for name, audit in recipe.audits.items():
        try:
            if isinstance(audit, MatchedPairs) and audit.file:
                audit.grader.check([case for pair in audit.cases()[1].values() for case in pair])
        except ReflectoryError as error:
            yield f"audits.{name}: {error}"


def _check_source(recipe: Recipe, key: str, source: Source) -> None:
    entries = source.load(recipe.data.seed, for_test=key.startswith("data.test."))
    domain = source.domain or key.rpartition(".")[2]
    problems = [
        e.as_problem(answer=e.answer, solution=e.solution, row=e.row, domain=e.domain or domain)
        for e in entries
        if not e.fault
    ]
    source.grader.check(problems)
    if not source.environment:
        check_labels(recipe, key, problems)


def _missing_files(recipe: Recipe) -> Iterator[str]:
    for key, data in recipe.data_files().items():
        if data.file is not None and not matching_files(data.file):
            missing = f"{key}.file: there is no file '{data.file}' (looking from {Path.cwd()})."
            yield missing + _how_to_get(Path(data.file))
    for name, model in recipe.models.items():
        if model.folder is not None and not (model.files(weights=False) / "config.json").is_file():
            yield f"models.{name}.folder: '{model.folder}' is not a folder with a config.json."


def _how_to_get(file: Path) -> str:
    """The workspace is named in full, because `make run` starts in another folder."""
    if file.parent != banking77.FOLDER or file.name not in banking77.HASHES:
        return ""
    command = shlex.join(["reflectory", "download", banking77.NAME, str(layout.lasting_root())])
    return f" Get it with `{command}`."


def _unusable_graders(recipe: Recipe) -> Iterator[str]:
    for key, data in recipe.data_files().items():
        try:
            (data.chosen_grader if isinstance(data, Source) else data.grader).require_usable()
        except ReflectoryError as error:
            yield f"{key}.grader: {error}"
        yield from (f"{key}.grader.{fault}" for fault in unusable_models(data.grader))


def _unusable_environments(recipe: Recipe) -> Iterator[str]:
    for key, data in recipe.data_files().items():
        try:
            # A corpus on the hub is left to curation, which downloads it.
            if isinstance(data, Source) and data.environment and not data.environment.needs_hub:
                describe(data.environment)
        except ReflectoryError as error:
            yield f"{key}.environment: {error}"


def _contaminated_traces(recipe: Recipe) -> Iterator[str]:
    """Only files on this machine are read. The stage itself checks against every test problem."""
    imported = {n: t for n, t in recipe.traces.items() if isinstance(t, ImportedTraces) and t.file}
    for benchmark, source in recipe.data.test.items():
        if imported and source.file:
            tested = TestProblems(e.as_problem() for e in source.entries() if e.question)
            for name in (
                name for name, traces in imported.items() if traces.are_all_tested(tested)
            ):
                yield f"traces.{name}, against data.test.{benchmark}: {CONTAMINATED}"


def _missing_keys(recipe: Recipe) -> Iterator[str]:
    """No mistake yet: the stage may be cached, or run on another machine."""
    layers = recipe.data_files(), recipe.traces, recipe.mined, recipe.arms(), recipe.audits
    entries: list[Settings] = [entry for layer in layers for entry in layer.values()]
    for _, block in (found for entry in entries for found in entry.blocks()):
        try:
            if isinstance(block, Endpoint):
                block.key()
        except ReflectoryError as error:
            yield str(error)


def _unusable_models(recipe: Recipe) -> Iterator[str]:
    for name, model in recipe.models.items():
        try:
            model.parameter_count()
        except ReflectoryError as error:
            yield f"models.{name}: {error}"


def _overlong_replies(recipe: Recipe) -> Iterator[str]:
    wanted = [("evaluation", name, recipe.evaluation.max_new_tokens) for name in recipe.models]
    for key, arm in recipe.arms().items():
        longest = max((phase.training.max_new_tokens for phase in arm.schedule), default=1)
        wanted.append((key, recipe.origin(arm.start), longest))
    for key, name, tokens in wanted:
        if tokens >= (context := context_length(recipe.models[name].architecture())):
            yield f"{key}: max_new_tokens leaves no room for a prompt in {name}'s {context} tokens."


def _unusable_templates(recipe: Recipe) -> Iterator[str]:
    """A model with a `shape` is left to its first stage, which downloads its template."""
    sources = [data for data in recipe.data_files().values() if isinstance(data, Source)]
    chats = []
    for name, model in recipe.models.items():
        if model.shape:
            continue
        try:
            if model.config is None:
                stops = declared_stops(model.architecture().get_text_config())
                chat = Chat(load_tokenizer(model.files(weights=False)), recipe.chat, stops)
            else:
                chat = Chat(learn_tokenizer([], model.vocabulary), recipe.chat)
            chats.append(chat)
            if any(source.environment for source in sources):
                chat.observation("")
        except ReflectoryError as error:
            yield f"models.{name}: {error}"
    if len(chats) == len(recipe.models):
        yield from _unread_options(recipe.chat.template_options, chats)


def _unread_options(options: Mapping[str, object], chats: Sequence[Chat]) -> Iterator[str]:
    known = {name for chat in chats for name in chat.template.variables()} if options else set()
    for key in sorted(options.keys() - known):
        is_met = key == "enable_thinking" and not options[key]
        if not is_met or any(chat.format.starts_open for chat in chats):
            yield (
                f"chat.template_options.{key}: no model's chat template reads it, so it would "
                "change nothing. Correct it or remove it."
            )
