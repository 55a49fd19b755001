"""Functions as tools: describing them to a model, and carrying its calls out."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from reflectory.images import store
from reflectory.tasks.awaiting import awaited
from reflectory.tasks.environments.arguments import Arguments, literal
from reflectory.tasks.environments.calls import ToolCall, complete_schema, read_calls
from reflectory.tasks.environments.interface import StepResult, Task
from reflectory.tasks.environments.turns import as_observation, before_calls
from reflectory.tasks.messages import split_calls

MAX_CALLS = 8


class Toolbox:
    """A reply that calls tools gets their results. Any other reply is the final answer.

    A tool raises ValueError for arguments that it cannot use, and the model is told why.
    """

    def __init__(self, *functions: Callable[..., Any], max_calls: int = MAX_CALLS) -> None:
        self.max_calls, self._by_name = max_calls, dict[str, _Tool]()
        for function in functions:
            if function.__name__ in self._by_name:
                raise ValueError(f"two tools are named {function.__name__}")
            self._by_name[function.__name__] = _Tool(function)
        self.tools = [tool.schema for tool in self._by_name.values()]  # as chat templates take them
        self.before_call: Callable[[str], None] = lambda name: None

    def reset(self, task: Task) -> str | None:
        return None

    def step(self, action: str) -> StepResult:
        if not (calls := read_calls(action, json.dumps(self.tools))):
            return StepResult(done=True)
        results, invalid = [], False
        for number, call in enumerate(calls):
            try:
                results.append(self._run(call, number))
            except ValueError as error:
                results.append(f"Error: {error}")
                invalid = True
        # JSON can spell half of a character, which no tokenizer takes.
        return StepResult(
            as_observation(results).encode(errors="replace").decode(), invalid=invalid
        )

    def _run(self, call: ToolCall, earlier_calls: int) -> str:
        if earlier_calls >= self.max_calls:
            raise ValueError(f"this call was not run: a turn may make at most {self.max_calls}")
        if call.error:
            raise ValueError(call.error)
        if call.name not in self._by_name:
            offered = "the only tools are" if self.tools[1:] else "the only tool is"
            raise ValueError(f"{offered} {', '.join(self._by_name)}")
        self.before_call(call.name)
        return self._by_name[call.name].run(call.arguments)


class _Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        self.signature = inspect.signature(function)
        self.parameters = {
            name: _Parameter(parameter, getattr(inspect.unwrap(function), "__globals__", {}))
            for name, parameter in self.signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        self.required = [name for name, p in self.parameters.items() if p.is_required]

    @property
    def schema(self) -> dict[str, Any]:
        properties = {name: p.schema for name, p in self.parameters.items()}
        parameters = {"type": "object", "properties": properties, "required": self.required}
        described = {"name": self.name, "description": inspect.getdoc(self.function) or ""}
        return {"type": "function", "function": {**described, "parameters": parameters}}

    def run(self, given: Arguments) -> str:
        if not set(self.required) <= given.keys() <= self.parameters.keys():
            takes = ", ".join(self.parameters) or "none"
            raise ValueError(f"{self.name} cannot take those arguments: it takes {takes}")
        call = self.signature.bind_partial()
        call.arguments.update({name: self.parameters[name].typed(given[name]) for name in given})
        call.apply_defaults()
        result = self.function(*call.args, **call.kwargs)
        result = awaited(result) if inspect.isawaitable(result) else result
        return _as_text(result)


def _as_text(result: Any) -> str:
    """A result may be an image, or a list of texts and images, also as the parts of a message."""
    given = result if isinstance(result, list | tuple) else [result]
    parts = [p.get(str(p["type"]), p) if isinstance(p, dict) and "type" in p else p for p in given]
    if not any(map(store.is_pillows, parts)):
        return str(result)
    return "\n".join(store.add(part) if store.is_pillows(part) else str(part) for part in parts)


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
    for tool in map(complete_schema, json.loads(tools)):
        parameters = tool["parameters"]["properties"]
        as_json = json.dumps({"name": tool["name"], "arguments": dict.fromkeys(parameters, "...")})
        call = f"{tool['name']}({', '.join(parameters)})" if len(parameters) < 2 else as_json
        lines.append(f"You may reply with {call} to use a tool. {tool['description']}")
        typed = {
            name: schema for name, schema in parameters.items() if schema != {"type": "string"}
        }
        lines += [f"{name} has this schema: {json.dumps(schema)}" for name, schema in typed.items()]
    return "\n".join([*lines, "Any other reply is your final answer."])


def in_plain_words(reply: str, tools: str) -> str:
    """A reply with its calls in the form that `instructions` asks for, if they are in markup."""
    calls = read_calls(reply, tools)
    if not split_calls(reply)[1] and all(f"{call.name}(" in reply for call in calls):
        return reply
    lines = [before_calls(reply, tools), *(_plain_call(call, tools) for call in calls)]
    return "\n".join(filter(None, lines))


def _plain_call(call: ToolCall, tools: str) -> str:
    """The simplest form that leaves its arguments as they are."""
    schemas = {tool["name"]: tool for tool in map(complete_schema, json.loads(tools))}
    forms = []
    if call.name in schemas and len(schemas[call.name]["parameters"]["properties"]) < 2:
        value = next(iter(call.arguments.values()), "")
        forms = [f"{call.name}({text})" for text in (value, repr(value))]
    as_json = json.dumps(call.in_message["function"], ensure_ascii=False)
    return next((form for form in forms if read_calls(form, tools) == [call]), as_json)
