"""The models and mined data that a piece of work may read, by name."""

from collections.abc import Mapping
from pathlib import Path

from reflectory.engine.chat import ChatSettings
from reflectory.engine.loading import load_model
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError, suggest


def before(pair: str) -> str:
    """The name of a pair's earlier model. The pair's own name means its later one."""
    return f"{pair}.before"


class Resources:
    def __init__(self, folders: Mapping[str, Path], chat: ChatSettings) -> None:
        self.folders, self.chat = folders, chat
        self._models: dict[Path, LanguageModel] = {}

    def folder(self, name: str) -> Path:
        if name not in self.folders:
            raise ReflectoryError(f"Nothing is named '{name}'. {suggest(name, self.folders)}")
        return self.folders[name]

    def model(self, name: str) -> LanguageModel:
        """A frozen model, loaded once however many roles it plays."""
        folder = self.folder(name)
        if folder not in self._models:
            self._models[folder] = self.trainable(name)
            self._models[folder].network.requires_grad_(False)
        return self._models[folder]

    def trainable(self, name: str) -> LanguageModel:
        return load_model(self.folder(name), self.chat, name)

    def release_models(self) -> None:
        self._models.clear()
