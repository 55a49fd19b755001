"""The models and mined data that a piece of work may read, by name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Generator
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.placement import Placement, home, place
from reflectory.engine.loading.precision import DTYPES, Precision, lower_weights
from reflectory.engine.loading.pretrained import load_network, load_tokenizer, usual_precision, wrap
from reflectory.engine.model import LanguageModel
from reflectory.engine.vllm.servers import Servers
from reflectory.engine.vllm.settings import Vllm
from reflectory.errors import ReflectoryError, suggest
from reflectory.tasks.problems import Problem


def before(pair: str) -> str:
    """The name of a pair's earlier model. The pair's own name means its later one."""
    return f"{pair}.before"


class Resources:
    def __init__(
        self,
        folders: Mapping[str, Path],
        chat: ChatSettings,
        precision: Precision | None = None,
        backend: Vllm | None = None,
    ) -> None:
        self.precision, self.backend = precision or usual_precision(), backend
        self.folders, self.chat, self.dtype = folders, chat, DTYPES[self.precision]
        self.servers = Servers(backend, chat, self.dtype) if backend else None
        self.placement: Placement = "with_policy"  # of frozen models
        self.reserved: Sequence[Problem] = ()  # no problem that a method makes up may copy these
        self._models: dict[Path, LanguageModel] = {}

    def folder(self, name: str) -> Path:
        if name not in self.folders:
            raise ReflectoryError(f"Nothing is named '{name}'. {suggest(name, self.folders)}")
        return self.folders[name]

    def model(self, name: str) -> LanguageModel:
        """A frozen model, loaded once however many roles it plays."""
        folder = self.folder(name)
        if self.servers and name in self.servers.settings.scorers:
            return self.servers.scorer(name, folder)
        if folder not in self._models:
            self._models[folder] = self.frozen(folder, name)
        return self._models[folder]

    def generator(self, name: str) -> Generator:
        """What writes a frozen model's replies in this process."""
        return LocalGenerator(self.model(name))

    @contextmanager
    def generating(self, name: str, folder: Path | None = None) -> Iterator[Generator]:
        """What writes a frozen model's replies on the back end, for work that runs no other."""
        if self.servers:
            with self.servers.generating(name, folder or self.folder(name)) as generator:
                yield generator
        else:
            yield LocalGenerator(self.frozen(folder, name)) if folder else self.generator(name)

    def serving(
        self, policy: LanguageModel, exchange: Path
    ) -> AbstractContextManager[Generator | None]:
        """Around training. It gives None if the policy is to write its own replies."""
        if not self.servers:
            return nullcontext()
        return self.servers.training(policy, self.folder(policy.name), exchange)

    def frozen(self, folder: Path, name: str) -> LanguageModel:
        network, tokenizer = load_network(folder, self.dtype), load_tokenizer(folder)
        network.requires_grad_(False)
        model = wrap(network, tokenizer, self.chat, name, self.dtype, home(self.placement))
        return place(model, self.placement)

    def trainable(self, name: str) -> LanguageModel:
        folder = self.folder(name)
        network, tokenizer = load_network(folder, torch.float32), load_tokenizer(folder)
        return wrap(network, tokenizer, self.chat, name, self.dtype)

    def snapshot(self, policy: LanguageModel) -> LanguageModel:
        """The policy as it is now. With an adapter it stays on the weights that it shares."""
        twin = policy.frozen_copy()
        lower_weights(twin.network, twin.dtype)
        return twin if policy.adapter else place(twin, self.placement)

    def provide(self, name: str, model: LanguageModel) -> None:
        """Use a model that is in memory already, rather than load it."""
        self._models[self.folder(name)] = model

    def release_models(self) -> None:
        self._models.clear()
