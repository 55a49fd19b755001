"""One vLLM server, and the weights that it should hold.

Each set of weights gets a label, and vLLM says of every reply which labels wrote it. So a reply
from any other weights is noticed, however little they differ.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from reflectory.engine import distributed
from reflectory.engine.chat.image_processing import ImageProcessing
from reflectory.engine.loading.pretrained import architecture_of
from reflectory.engine.model_input import has_images
from reflectory.engine.vllm.client import Client, Refused
from reflectory.engine.vllm.images import prompt_fields, require_read_alike
from reflectory.engine.vllm.process import Launch, ManagedClient, Watcher
from reflectory.errors import ReflectoryError
from reflectory.storage import read_json

UNCHANGED = "default"  # vLLM's label for the weights that it started with


class StaleWeights(ReflectoryError):
    pass


@dataclass(frozen=True)
class Weights:
    folder: Path | None = None  # a whole model, unless they are those that the server started with
    adapter: Path | None = None
    sender: Callable[[Client], None] | None = None  # of a whole model that is in no folder
    label: str = field(default_factory=lambda: uuid.uuid4().hex)

    def send(self, client: Client, earlier: "Weights | None" = None) -> None:
        # Until the new weights are whole, no reply may pass for anybody's.
        client.post("/update_weight_version", {"new_version": "loading"})
        if self.folder and not (earlier and earlier.folder == self.folder):
            path = {"weights_path": str(self.folder.absolute())}
            client.post("/collective_rpc", {"method": "reload_weights", "kwargs": path})
        if self.sender:
            self.sender(client)
        if self.adapter:
            named = {"lora_name": self.label, "lora_path": str(self.adapter.absolute())}
            client.post("/v1/load_lora_adapter", {**named, "load_inplace": True})
        if earlier:
            earlier.unload_adapter(client)
        if not client.post("/reset_prefix_cache").json()["success"]:
            raise StaleWeights(f"{client.title} cannot take new weights while others are using it.")
        client.post("/update_weight_version", {"new_version": self.label})

    def unload_adapter(self, client: Client) -> None:
        if self.adapter:
            with suppress(Refused):  # a server that was restarted does not have it
                client.post("/v1/unload_lora_adapter", {"lora_name": self.label})


class Server:
    """It is reached, or started, at first use. All of a run's processes must call `hold` alike."""

    def __init__(self, name: str, folder: Path, where: str | Launch, stack: ExitStack) -> None:
        self.name, self.folder, self.where, self._stack = name, folder, where, stack
        self.weights: Weights | None = None
        self._client: Client | None = None

    @property
    def is_given(self) -> bool:
        """Whether the user runs it, in which case it may hold anything."""
        return isinstance(self.where, str)

    @property
    def sleeps(self) -> bool:
        return isinstance(self.where, Launch) and self.where.sleeps

    @property
    def client(self) -> Client:
        assert self._client, "use it within `awake`"
        return self._client

    @contextmanager
    def awake(self) -> Iterator[None]:
        if self.sleeps:
            torch.cuda.empty_cache()
        if not self._client:
            self._client = self._connect()
            distributed.run_on_every_rank(self._client.wait_until_healthy)
        elif self.sleeps:
            self.client.post("/wake_up")
        yield
        if self.sleeps:
            self.client.post("/sleep?level=1")  # its weights wait in host memory

    def hold(self, weights: Weights) -> None:
        """Make the server answer with these weights from now on."""
        weights = replace(weights, label=distributed.all_gather_object(weights.label)[self._owner])
        # Noted first, so that a server which is restarted midway is given the new ones.
        earlier, self.weights = self.weights, weights
        self._by_its_owner(lambda: weights.send(self.client, earlier))

    def hold_own_model(self) -> None:
        """The one in `folder`. A server that takes no weights must have been started with it."""
        if self.weights:
            return
        if self.is_given and self.takes_weights():
            self.hold(Weights(self.folder))
            return
        if self.is_given:
            distributed.run_on_every_rank(self._require_started_with_own_model)
        self.weights = Weights(label=UNCHANGED)

    def release(self) -> None:
        """A server that goes on running must not be left with an adapter whose files are gone."""
        if self.is_given and (weights := self.weights):
            self._by_its_owner(lambda: weights.unload_adapter(self.client))

    def takes_weights(self) -> bool:
        return not self.is_given or all(distributed.run_on_every_rank(self._given_takes_weights))

    def generate(
        self, ids: Sequence[int], images: ImageProcessing | None = None, **sampling: Any
    ) -> dict[str, Any]:
        """vLLM's answer to one request, which is sure to come from the right weights."""
        weights = self.weights
        assert weights, "call `hold` or `hold_own_model` first"
        model = {"model": weights.label} if weights.adapter else {}
        sampling = {"detokenize": False, "ignore_eos": True, **sampling}
        images = images if has_images(ids) else None
        prompt = prompt_fields(ids, images) if images else {"token_ids": [*ids]}
        answer = self.client.generate({**prompt, "sampling_params": sampling, **model})
        if images:
            require_read_alike(ids, images, answer)
        labels = {span["version"] for span in answer["choices"][0]["weight_versions"] or ()}
        if labels != {weights.label}:
            raise StaleWeights(
                f"{self.client.title} answered with other weights than those of {self.name} that "
                "it was sent. It has been restarted, or another stage or run is using it. Run "
                "again when it is free: training resumes from its last checkpoint."
            )
        return answer

    def _connect(self) -> Client:
        if isinstance(self.where, str):
            return Client(self.where)
        watcher = Watcher(self.name, self.where, self._restore)
        folder = self._by_its_owner(lambda: self._stack.enter_context(watcher.running()))
        return ManagedClient(folder)

    def _restore(self, client: Client) -> None:
        if self.weights and self.weights.label != UNCHANGED:
            self.weights.send(client)

    @property
    def _owner(self) -> int:
        """The rank that starts this process's server, and sends it weights."""
        if isinstance(self.where, str):
            return 0
        return distributed.rank() - (0 if self.where.is_private else distributed.local_rank())

    def _by_its_owner(self, work: Callable[[], Any]) -> Any:
        """The other processes wait for its result."""
        is_owner = distributed.rank() == self._owner
        return distributed.run_on_every_rank(lambda: work() if is_owner else None)[self._owner]

    def _given_takes_weights(self) -> bool:
        try:
            self.client.get("/weight_info")
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return False
        # vLLM keeps its first config, and would load the weights of a shallower model in silence.
        ours, theirs = architecture_of(self.folder), architecture_of(root := self._started_with())
        for key in (key for key in ours if ours[key] != theirs.get(key)):
            raise ReflectoryError(
                f"{self.client.title} was started with {root}, whose {key} is not that of "
                f"{self.name}. Start it with {self.folder.absolute()}."
            )
        return True

    def _started_with(self) -> str:
        return str(self.client.get("/v1/models")["data"][0]["root"])

    def _require_started_with_own_model(self) -> None:
        origin = self.folder / "origin.json"
        hub = read_json(origin).get("hub") if origin.exists() else None
        root = self._started_with()
        if root not in (hub, self.name) and Path(root).resolve() != self.folder.resolve():
            raise ReflectoryError(
                f"{self.client.title} holds {root}, and not {hub or self.folder.absolute()}. Start "
                "it with that model, or with VLLM_SERVER_DEV_MODE=1 so that it can load it."
            )
