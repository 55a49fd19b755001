"""The `backend` key: whether replies are written in this process or by vLLM."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from reflectory.settings import Settings

# The server's control endpoints take no password, so it must stay where Reflectory puts it.
_ADDRESS_OPTIONS = ("--host", "--port", "--uds", "--grpc", "--grpc-port")


class Vllm(Settings):
    """Generates with vLLM servers in training, traces and evaluation."""

    name: Literal["vllm"] = "vllm"
    """The back end. The other one is `local`, which takes no further keys."""
    gpus: NonNegativeInt = 0
    """How many GPUs on each machine only generate. With 0, each training process has a server on
    its own GPU, which sleeps while the process trains."""
    evaluation_gpus: PositiveInt | None = None
    """How many GPUs an evaluation or a trace generates on. By default, it is `gpus`, or else 1."""
    tensor_parallel: PositiveInt = 1
    """How many of a server's GPUs hold one copy of the model together. For a mixture of experts,
    the default is all of them."""
    shared_memory_share: float = Field(default=0.4, gt=0, lt=1)
    """The share of a GPU's memory that a server takes while it is awake, if `gpus` is 0."""
    transfer: Literal["disk", "direct"] = "disk"
    """How each step's weights reach the server: through the `disk`, or `direct` from GPU to GPU,
    by CUDA IPC or NCCL. Adapters, and weights for one of the `urls`, always go through the disk."""
    scorers: tuple[str, ...] = ()
    """The entries of `models` or `teachers` that score the student's tokens on a server of their
    own, so that the trainer never loads them."""
    scorer_gpus: PositiveInt = 1
    """How many GPUs on each machine hold each of the `scorers`."""
    urls: dict[str, str] = Field(default_factory=dict)
    """The addresses of servers that you run yourself, by the name of the model that each was
    started with. Models that are trained from that one use the same server."""
    arguments: tuple[str, ...] = ()
    """Further arguments for `vllm serve`, as in `["--kv-cache-dtype", "fp8"]`."""

    @field_validator("urls")
    @classmethod
    def _are_addresses(cls, urls: dict[str, str]) -> dict[str, str]:
        for name, parts in zip(urls, map(urlsplit, urls.values()), strict=True):
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError(f"{name} needs an address such as http://127.0.0.1:8000")
            if parts.username or parts.password or parts.query:
                raise ValueError(f"{name} must not hold a key or a password. Set VLLM_API_KEY")
        return {name: url.rstrip("/").removesuffix("/v1") for name, url in urls.items()}

    @field_validator("arguments")
    @classmethod
    def _leave_the_address_alone(cls, arguments: tuple[str, ...]) -> tuple[str, ...]:
        for option in (argument.partition("=")[0].replace("_", "-") for argument in arguments):
            if option in _ADDRESS_OPTIONS:
                raise ValueError(
                    f"{option} cannot be set, because only this stage may reach the server. To "
                    "choose an address, start the server yourself and name it in `urls`"
                )
        return arguments

    @model_validator(mode="after")
    def _divides_its_gpus(self) -> Self:
        if max(self.gpus, 1) % self.tensor_parallel or self.frozen_gpus % self.tensor_parallel:
            raise ValueError(
                "`gpus` and `evaluation_gpus` must be multiples of `tensor_parallel`, and not 0"
            )
        return self

    @property
    def frozen_gpus(self) -> int:
        return self.evaluation_gpus or self.gpus or 1

    def with_descendants(self, parents: Mapping[str, str]) -> Self:
        """`parents` has the start of each trained model, with the earliest models first."""
        urls = dict(self.urls)
        for name, parent in parents.items():
            if parent in urls:
                urls.setdefault(name, urls[parent])
        return self.model_copy(update={"urls": urls})

    def has_own_gpus(self, model: str) -> bool:
        """Whether this model's server can generate while the trainer updates."""
        return self.gpus > 0 or model in self.urls


def _by_name(given: Any) -> Any:
    settings = {"name": given} if isinstance(given, str) else given
    if settings is None or settings == {"name": "local"}:
        return None
    if isinstance(settings, Mapping) and settings.get("name") != "vllm":
        raise ValueError("it must be `local`, `vllm`, or a map with `name: vllm` and further keys")
    return settings


Backend = Annotated[Vllm | None, BeforeValidator(_by_name)]  # None is the local one
