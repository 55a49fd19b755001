"""Functions as tools: describing them to a model, and carrying its calls out."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from reflectory.tasks.environments.calls import Arguments, literal, read_call
from reflectory.tasks.environments.interface import StepResult, Task


class Toolbox:
    """A reply that calls the tool gets its result. Any other reply is the final answer.

    A tool raises ValueError for arguments that it cannot use, and the model is told why.
    """

    def __init__(self, tool: Callable[..., Any]) -> None:
        self.tool, self.name = tool, tool.__name__
        self.signature = inspect.signature(tool)
        self.parameters = {
            name: _Parameter(parameter, getattr(inspect.unwrap(tool), "__globals__", {}))
            for name, parameter in self.signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    @property
    def tools(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        schema = {
            "type": "object",
            "properties": {name: p.schema for name, p in self.parameters.items()},
            "required": [name for name, p in self.parameters.items() if p.is_required],
        }
        described = {"name": self.name, "description": inspect.getdoc(self.tool) or ""}
        return [{"type": "function", "function": {**described, "parameters": schema}}]

    def reset(self, task: Task) -> None:
        pass

    def step(self, action: str) -> StepResult:
        try:
            if (given := read_call(action, self.tools[0]["function"])) is None:
                return StepResult(done=True)
            call = self._bound(given)
            return StepResult(str(self.tool(*call.args, **call.kwargs)))
        except ValueError as error:
            return StepResult(f"Error: {error}", invalid=True)

    def _bound(self, given: Arguments) -> inspect.BoundArguments:
        required = {name for name, p in self.parameters.items() if p.is_required}
        if not required <= given.keys() <= self.parameters.keys():
            takes = ", ".join(self.parameters) or "none"
            raise ValueError(f"{self.name} cannot take those arguments: it takes {takes}")
        call = self.signature.bind_partial()
        call.arguments.update({name: self.parameters[name].typed(given[name]) for name in given})
        call.apply_defaults()
        return call


class _Parameter:
    """One with no annotation that pydantic knows is described as text, and gets what is sent."""

    def __init__(self, parameter: inspect.Parameter, namespace: dict[str, Any]) -> None:
        self.name, self.is_required = parameter.name, parameter.default is parameter.empty
        self.schema: dict[str, Any] = {"type": "string"}
        self._type: TypeAdapter[Any] = TypeAdapter(Any)
        with suppress(PydanticUserError, NameError):
            # `from __future__ import annotations` leaves annotations as text.
            holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
            annotated = TypeAdapter(get_type_hints(holder, namespace, include_extras=True)["it"])
            schema = annotated.json_schema()
            self.schema, self._type = _inlined(schema, schema.pop("$defs", {})), annotated

    def typed(self, value: Any) -> Any:
        """Models put quotes around numbers and lists, and leave them off text."""
        try:
            return self._type.validate_python(value)
        except ValidationError as error:
            with suppress(ValidationError):
                other = literal(value) if isinstance(value, str) else value
                is_number = type(value) in (int, float)
                return self._type.validate_python(str(value) if is_number else other)
            raise ValueError(f"{self.name}: {error.errors()[0]['msg']}") from None


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    """Chat templates follow no references. A type that holds itself is spelt out once."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if name := schema.get("$ref", "").rpartition("/")[2]:
        others = {key: value for key, value in definitions.items() if key != name}
        return _inlined(definitions.get(name, {"type": "object"}), others)
    return {key: _inlined(value, definitions) for key, value in schema.items()}


def instructions(tools: str) -> str:
    """For a chat template that has no place for tools, or asks for calls that are not read."""
    lines = []
    for tool in (entry["function"] for entry in json.loads(tools)):
        parameters = tool["parameters"]["properties"]
        as_json = json.dumps({"name": tool["name"], "arguments": dict.fromkeys(parameters, "...")})
        call = f"{tool['name']}({', '.join(parameters)})" if len(parameters) < 2 else as_json
        lines.append(f"You may reply with {call} to use a tool. {tool['description']}")
        typed = {
            name: schema for name, schema in parameters.items() if schema != {"type": "string"}
        }
        lines += [f"{name} has this schema: {json.dumps(schema)}" for name, schema in typed.items()]
    return "\n".join([*lines, "Any other reply is your final answer."])
