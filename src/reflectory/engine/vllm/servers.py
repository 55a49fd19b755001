"""Which servers a piece of work has, and on which GPUs."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from reflectory.engine import distributed
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.loading.lora import adapter_base
from reflectory.engine.loading.pretrained import (
    load_network,
    load_tokenizer,
    pick_device,
    save_folder,
    without_weights,
)
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import Size, experts_visited
from reflectory.engine.vllm.generation import ServedGenerator
from reflectory.engine.vllm.process import Launch
from reflectory.engine.vllm.scoring import ServedScorer
from reflectory.engine.vllm.server import Server
from reflectory.engine.vllm.settings import Vllm
from reflectory.engine.vllm.transfer import Direct, Ipc, Nccl
from reflectory.errors import ReflectoryError

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM makes room for
OWN_MEMORY_SHARE = 0.9  # of a policy's server. The rest is room for loading new weights.
MOST_ROWS_SHARING = 256  # a hybrid model keeps a state for each row, which must fit its share


class Servers:
    """Training processes have the first GPUs, and servers with GPUs of their own the next.

    With `frozen_views: own_gpu`, frozen models have the last.
    """

    def __init__(self, settings: Vllm, chat: ChatSettings, dtype: torch.dtype) -> None:
        self.settings, self.chat, self.dtype = settings, chat, dtype
        self.spares_last_gpus = False  # one for each process's frozen models
        self._stack = ExitStack()
        self._scorers: dict[str, LanguageModel] = {}
        self._taken = 0  # GPUs that servers have for themselves

    def close(self) -> None:
        self._stack.close()
        self._scorers, self._taken = {}, 0

    @contextmanager
    def generating(self, name: str, folder: Path) -> Iterator[ServedGenerator]:
        """For a frozen model, while nothing else needs the GPUs."""
        with ExitStack() as stack:
            if adapter_base(folder):  # merged here, as it would be without a server
                whole = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                save_folder(load_network(folder, torch.float32), load_tokenizer(folder), whole)
                folder = whole
            model = without_weights(folder, self.chat, name, self.dtype)
            # With nothing set, each of several processes has a server on its own GPU.
            own = self.settings.evaluation_gpus or self.settings.gpus
            where = self.settings.urls.get(name) or Launch(
                self._arguments(model, folder, own, self.settings.tensor_parallel),
                _gpus(range(own) if own else [distributed.local_rank()]),
                is_private=not own,
            )
            server = Server(name, folder, where, stack)
            yield ServedGenerator(server, model.chat, model.max_length, Size.of(model))

    @contextmanager
    def training(
        self, policy: LanguageModel, folder: Path, exchange: Path
    ) -> Iterator[ServedGenerator]:
        """For a policy that began as the model in `folder`. Its weights pass through `exchange`."""
        if policy.adapter and policy.adapter.active_peft_config.target_parameters:
            raise ReflectoryError(
                f"vLLM cannot load an adapter on the stacked experts of {policy.name}. Adapt only "
                "its attention, as in `modules: [q_proj, k_proj, v_proj, o_proj]`."
            )
        where = self.settings.urls.get(policy.name) or self._beside_training(policy, folder)
        direct = None
        if self.settings.transfer == "direct" and isinstance(where, Launch) and not policy.adapter:
            direct = Direct(Ipc() if where.is_private else Nccl())
            option = f'--weight-transfer-config={{"backend": "{direct.channel.name}"}}'
            # The weights that a new server would need are nowhere to be had.
            changes: dict[str, Any] = {"variables": direct.channel.variables(), "restarts": False}
            where = replace(where, arguments=[*where.arguments, option], **changes)
        server = Server(policy.name, folder, where, self._stack)
        try:
            yield ServedGenerator(
                server, policy.chat, policy.max_length, Size.of(policy), exchange, direct
            )
            server.release()
        finally:
            self.close()
            shutil.rmtree(exchange, ignore_errors=True)

    def scorer(self, name: str, folder: Path) -> LanguageModel:
        """A model that has no weights here, and whose views a server scores."""
        if name not in self._scorers:
            model = self._scorers[name] = without_weights(folder, self.chat, name, self.dtype)
            count = self.settings.scorer_gpus
            where = self.settings.urls.get(name) or Launch(
                self._arguments(model, folder, count, count), self._take(count), is_private=False
            )
            model.max_length -= 2  # a request adds a token to what is scored, and generates one
            model.scorer = ServedScorer(Server(name, folder, where, self._stack))
        return self._scorers[name]

    def _beside_training(self, policy: LanguageModel, folder: Path) -> Launch:
        own, options = self.settings.gpus, []
        if policy.adapter:
            rank = policy.adapter.active_peft_config.r
            room = min((size for size in LORA_RANKS if size >= rank), default=rank)
            options += ["--enable-lora", f"--max-lora-rank={room}"]
            # vLLM's kernels for adapters take no float32. The importance weight covers the gap.
            options += ["--dtype=bfloat16"] if pick_device().type == "cuda" else []
        if sleeps := not own and pick_device().type == "cuda":
            share = self.settings.shared_memory_share
            options += ["--enable-sleep-mode", f"--gpu-memory-utilization={share}"]
            options += [f"--max-num-seqs={MOST_ROWS_SHARING}"]
        else:
            options += [f"--gpu-memory-utilization={OWN_MEMORY_SHARE}"]
        arguments = self._arguments(policy, folder, own, self.settings.tensor_parallel, *options)
        gpus = self._take(own) if own else _gpus([distributed.local_rank()])
        return Launch(arguments, gpus, is_private=not own, sleeps=sleeps)

    def _take(self, count: int) -> list[str]:
        processes = 1 + max(distributed.all_gather_object(distributed.local_rank()))
        first, self._taken = processes + self._taken, self._taken + count
        spared = processes if self.spares_last_gpus else 0
        return _gpus(range(first, first + count + spared))[:count]

    def _arguments(
        self, model: LanguageModel, folder: Path, gpus: int, tensor_parallel: int, *more: str
    ) -> list[str]:
        if (
            experts_visited(model.config)
            and "tensor_parallel" not in self.settings.model_fields_set
        ):
            tensor_parallel = max(gpus, 1)  # copies would meet on a port that is open to all
        # Many heads are padded to a round size, with entries that are no token.
        padding = [*map(str, range(model.chat.vocabulary_size, model.config.vocab_size))]
        if images := model.chat.images:
            padding.append(str(images.placeholder_id))
            more += (f"--mm-processor-kwargs={json.dumps(images.options)}",) * bool(images.options)
        # Given more, a LongRoPE model would encode positions differently. `auto` takes what fits.
        is_shortened = model.max_length < getattr(model.config, "max_position_embeddings", 0)
        return [
            str(folder.absolute()),
            f"--dtype={str(self.dtype).removeprefix('torch.')}",
            f"--tensor-parallel-size={tensor_parallel}",
            f"--data-parallel-size={max(gpus // tensor_parallel, 1)}",
            f"--max-model-len={model.max_length if is_shortened else 'auto'}",
            "--api-server-count=1",  # each of several would know only the adapters that it was sent
            "--generation-config=vllm",  # so that nothing is inherited from the model's
            "--logprobs-mode=processed_logprobs",  # which are those at the sampling temperature
            "--max-logprobs=-1",
            "--enable-scale-out",  # the endpoint that takes token ids
            "--disable-uvicorn-access-log",
            *(["--masked-token-ids", *padding] if padding else []),
            *more,
            *self.settings.arguments,
        ]


def _gpus(numbers: Sequence[int]) -> list[str]:
    """These of the visible GPUs, as CUDA_VISIBLE_DEVICES names them. None on a machine without."""
    if pick_device().type != "cuda":
        return []
    if max(numbers) >= (count := torch.cuda.device_count()):
        raise ReflectoryError(
            f"The trainer and the vLLM servers need at least {max(numbers) + 1} GPUs, and {count} "
            "are visible. Lower `backend.gpus`, `backend.scorer_gpus` or `compute.processes`."
        )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [listed.split(",")[number].strip() if listed else str(number) for number in numbers]
