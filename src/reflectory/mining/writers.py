"""Roles that only write text. A model of the recipe can play them, or an endpoint."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from reflectory.endpoints import Endpoint
from reflectory.engine.sampler import Sampling
from reflectory.settings import Names


def _of_its_kind(given: Any) -> Any:
    return Endpoint.model_validate(given) if isinstance(given, dict) else given


Writer = Annotated[str | Endpoint, BeforeValidator(_of_its_kind), Names("model")]


def as_request(sampling: Sampling) -> dict[str, Any]:
    """All are sent, so that a server's own defaults never apply."""
    fields = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    return {"max_tokens": sampling.max_new_tokens, **fields}
