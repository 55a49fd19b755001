"""How a chat template writes a call to a tool, and the result."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reflectory.engine.chat.reply_format import ANSWER, ASKED, END_THINK, QUESTION, ReplyFormat
from reflectory.engine.chat.templates import Message, Template
from reflectory.tasks.environments.calls import Arguments, Schema

_CALL_ID = "call00000"  # some templates insist on nine letters and digits
_TRIAL_VALUES = {"integer": 7, "number": 0.5, "boolean": True, "array": [1, 2], "object": {"a": 1}}
_TRIAL_TEXT = 'a "b" (c), d'


@dataclass(frozen=True)
class ToolFormat:
    """Raises one of CANNOT_RENDER where the template does not write what it is given."""

    template: Template
    reply: ReplyFormat
    tools: str  # their JSON schemas

    @property
    def tool(self) -> Schema:
        tool: Schema = json.loads(self.tools)[0]["function"]
        return tool

    def trial_arguments(self) -> Arguments:
        def value(schema: Schema) -> Any:
            return _TRIAL_VALUES.get(schema.get("anyOf", [schema])[0].get("type"), _TRIAL_TEXT)

        return {name: value(of) for name, of in self.tool["parameters"]["properties"].items()}

    def exchange(self, arguments: Arguments, result: str = ANSWER) -> str:
        """The text from the start of a call, through its result, to the start of the next reply."""
        name = self.tool["name"]
        function = {"name": name, "arguments": arguments}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        told = {"role": "tool", "name": name, "tool_call_id": _CALL_ID, "content": result}
        role = self._after_question([ASKED]).removesuffix(self.reply.prefilled)
        text = self._after_question([ASKED, calling, told])
        if not text.startswith(role):
            raise ValueError("a call does not follow the prompt")
        thought, closed, rest = text.removeprefix(role).partition(END_THINK)
        return rest.lstrip() if closed and name not in thought else text.removeprefix(role)

    def escapes_results(self) -> bool:
        """Whether a result is written as a JSON string."""
        return f'{ANSWER}\\"' in self.exchange(self.trial_arguments(), f'{ANSWER}"')

    def _after_question(self, messages: Sequence[Message]) -> str:
        return self.template.render(messages, True, self.tools).partition(QUESTION)[2]
