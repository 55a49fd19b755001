"""Functions as tools: describing them to a model, and finding its calls."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from reflectory.tasks.environments.interface import Outcome, Task

_JSON_TYPES = {"int": "integer", "float": "number", "bool": "boolean"}
_MOST_BRACES = 200  # that are tried as the start of a call


class Toolbox:
    """A reply that calls the tool gets its result. Any other reply is the final answer.

    A tool raises ValueError for arguments that it cannot use, and the model is told why.
    """

    def __init__(self, tool: Callable[..., Any]) -> None:
        self.tool, self.name = tool, tool.__name__
        self.signature = inspect.signature(tool)

    @property
    def tools(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        parameters = self.signature.parameters
        kinds = {n: getattr(p.annotation, "__name__", p.annotation) for n, p in parameters.items()}
        schema = {
            "type": "object",
            "properties": {n: {"type": _JSON_TYPES.get(k, "string")} for n, k in kinds.items()},
            "required": [name for name, p in parameters.items() if p.default is p.empty],
        }
        described = {"name": self.name, "description": inspect.getdoc(self.tool) or ""}
        return [{"type": "function", "function": {**described, "parameters": schema}}]

    def reset(self, task: Task) -> None:
        pass

    def step(self, action: str) -> Outcome:
        try:
            if (call := self._call_in(action)) is None:
                return Outcome(done=True)
            return Outcome(str(self.tool(*call.args, **call.kwargs)))
        except ValueError as error:
            return Outcome(f"Error: {error}", invalid=True)

    def _call_in(self, reply: str) -> inspect.BoundArguments | None:
        """The first call: JSON, as chat templates ask for, or a line such as `name(text)`."""
        try:
            for found in _json_objects(reply):
                arguments = found.get("arguments", found.get("parameters"))
                if "name" in found and arguments is not None:
                    if found["name"] != self.name:
                        raise ValueError(f"the only tool is {self.name}")
                    given = json.loads(arguments) if isinstance(arguments, str) else arguments
                    return self.signature.bind(**given)
            if plain := re.search(rf"(?<!\w){self.name}\((.*)\)", reply):
                return self.signature.bind(plain[1].strip().strip("\"'"))
        except TypeError as error:
            raise ValueError(f"{self.name} cannot take those arguments: {error}") from None
        if re.search(rf'<tool_call>|(?<!\w){self.name}\(|"name":\s*"{self.name}"', reply):
            raise ValueError("that call could not be read")
        return None


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    for brace in islice(re.finditer(r'\{\s*"', text), _MOST_BRACES):
        with suppress(ValueError, RecursionError):
            yield json.JSONDecoder().raw_decode(text, brace.start())[0]


def instructions(tools: str) -> str:
    """For a model whose chat template has no place for tools."""
    lines = []
    for tool in (entry["function"] for entry in json.loads(tools)):
        names = [*tool["parameters"]["properties"]]
        as_json = json.dumps({"name": tool["name"], "arguments": dict.fromkeys(names, "...")})
        call = f"{tool['name']}({names[0]})" if len(names) == 1 else as_json
        lines.append(f"You may reply with {call} to use a tool. {tool['description']}")
    return "\n".join([*lines, "Any other reply is your final answer."])
