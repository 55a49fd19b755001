"""Finding, loading and saving models."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from reflectory.engine.chat import Chat, ChatSettings
from reflectory.engine.model import LanguageModel
from reflectory.errors import ReflectoryError


def pick_device() -> torch.device:
    """CUDA, else MPS, else the CPU, unless REFLECTORY_DEVICE names one."""
    if chosen := os.environ.get("REFLECTORY_DEVICE"):
        return torch.device(chosen)
    from accelerate import PartialState

    device: torch.device = PartialState().device
    return device


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel only to fault it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**30)


@contextmanager
def _loading(what: str, folder: Path) -> Iterator[Any]:
    # Importing a model class takes seconds, so only code that loads one pays for it.
    import transformers

    transformers.logging.disable_progress_bar()
    if not folder.is_dir():
        raise ReflectoryError(f"Cannot load {what} from {folder}: there is no such folder.")
    try:
        yield transformers
    except Exception as error:  # each file format's library raises errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise ReflectoryError(f"Cannot load {what} from {folder}: {reason}") from error


def load_tokenizer(folder: Path) -> Any:
    with _loading("a tokenizer", folder) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Given a config but no tokenizer files, transformers builds an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("it has no tokenizer files")
        return tokenizer


def load_network(folder: Path, dtype: torch.dtype | str) -> Any:
    with _loading("a causal language model", folder) as transformers:
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        return network


def wrap(network: Any, tokenizer: Any, chat: ChatSettings, name: str) -> LanguageModel:
    stop_ids: list[int] = []
    for config in (network.generation_config, network.config.get_text_config()):
        declared = getattr(config, "eos_token_id", None)
        stop_ids += [declared] if isinstance(declared, int) else declared or []
    return LanguageModel(network.to(pick_device()), Chat(tokenizer, chat, stop_ids), name)


def load_model(folder: Path, chat: ChatSettings, name: str | None = None) -> LanguageModel:
    # In bfloat16, a step at a usual learning rate would be rounded away.
    network = load_network(folder, torch.float32)
    return wrap(network, load_tokenizer(folder), chat, name or folder.name)


def save_model(model: LanguageModel, folder: Path) -> None:
    """Write a folder that plain transformers loads, and that stops where training did."""
    model.network.generation_config.eos_token_id = list(model.chat.stop_ids)
    save_folder(model.network, model.chat.tokenizer, folder)


def save_folder(network: Any, tokenizer: Any, folder: Path) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    except (OSError, SafetensorError) as error:
        raise ReflectoryError(
            f"Cannot write the model to {folder}: {error}. If the disk is full, free some space "
            "and run again."
        ) from error
