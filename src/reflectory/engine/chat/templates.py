"""A model's chat template, with a recipe's chat settings written into it.

Prompts are rendered with the very text that is saved beside a trained model, so that whoever loads
the model gets the same prompts.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from jinja2 import Environment, TemplateError, meta
from pydantic import Field, JsonValue, field_validator

from reflectory.errors import ReflectoryError
from reflectory.images.references import images_in, in_parts
from reflectory.settings import Settings
from reflectory.tasks.messages import Message

TODAY = datetime(2026, 1, 15)  # for templates that show the date
# How a template says that it cannot render some messages.
CANNOT_RENDER = (TemplateError, TypeError, ValueError)

_RESERVED_OPTIONS = {"add_generation_prompt", "conversation", "messages", "tokenize", "tools"}
_LOOKS_BOOLEAN = {"true", "false", "yes", "no", "on", "off"}
_WITHOUT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{{ '\\n\\n' if message.role == 'system' else '\\n' }}{% endfor %}"
)
_SYSTEM_INTO_USER_TURN = (
    "{%- set messages = [dict(messages[1], content=messages[0].content ~ '\\n\\n' ~ "
    "messages[1].content if messages[1].content is string else [{'type': 'text', 'text': "
    "messages[0].content ~ '\\n\\n'}] + messages[1].content)] + messages[2:] | list "
    "if messages[0].role == 'system' else messages -%}"
)
# For a template that takes only lists of images and texts.
_TEXTS_AS_PARTS = (
    "{%- set listed = namespace(messages=[]) -%}{%- for one in messages -%}"
    "{%- set listed.messages = listed.messages + [dict(one, content=[{'type': 'text', 'text': "
    "one.content}]) if one.content is string else one] -%}{%- endfor -%}"
    "{%- set messages = listed.messages -%}"
)
# Each setting is one named line before the model's own template.
_SETTING = re.compile(r"\{#- reflectory: (.+?) -#\}(.*)\n")
_TAG = re.compile(r"""<[^\s<>'"]+>|\[/?[A-Z_]{3,}]""")


class ChatSettings(Settings):
    """How every model is prompted."""

    system: str | None = None
    """The system prompt, for problems that have none of their own. If a model's chat template has
    no system role, the text is put at the start of the first user message."""
    template_options: dict[str, bool | int | str] = Field(default_factory=dict)
    """Variables that are passed to the model's chat template, as in `{enable_thinking: false}`."""

    image_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings of the processor of a model that reads images, as in `{do_image_splitting: false}`.
    They are saved with the model."""

    @field_validator("template_options")
    @classmethod
    def _reach_the_template(cls, options: dict[str, Any]) -> dict[str, Any]:
        for key, value in options.items():
            if key in _RESERVED_OPTIONS or not key.isidentifier():
                raise ValueError(f"'{key}' is not a template variable, and cannot be set")
            if isinstance(value, str) and value.lower() in _LOOKS_BOOLEAN:
                raise ValueError(f"'{key}' is the text '{value}'. Write true or false, unquoted")
        return options


class Template:
    """The settings are defaults: a caller's own system message or options take their place."""

    def __init__(self, tokenizer: Any, settings: ChatSettings) -> None:
        self.tokenizer = tokenizer
        own = tokenizer.chat_template or _WITHOUT_TEMPLATE
        self._own: dict[str, str] = own if isinstance(own, dict) else {"default": own}
        self._refuse_misspelt(settings.template_options)
        self.texts = {name: self._with(settings, text) for name, text in self._own.items()}

    def render(self, messages: Sequence[Message], wants_reply: bool, tools: str = "") -> str:
        """`tools` are the JSON schemas of those that the model may call."""
        text = self.texts.get("tool_use" if tools else "default") or self.texts["default"]
        if messages[0]["role"] == "system" and not self._has_system_role:
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        messages = [{**message, "content": _in_parts(message["content"])} for message in messages]
        return self._rendered(text, messages, wants_reply, tools)

    @cached_property
    def _has_system_role(self) -> bool:
        return self._shows(self.texts["default"], "system")

    @cached_property
    def shows_later_system(self) -> bool:
        """Whether a system message is shown if it comes after a reply."""
        turns = [{"role": role, "content": "?"} for role in ("user", "assistant")]
        with suppress(*CANNOT_RENDER):
            later = {"role": "system", "content": "\ue000"}
            return "\ue000" in self.render([*turns, later, turns[0]], True)
        return False

    def tags(self) -> set[str]:
        """The markup that the model's own template writes, such as `</tool_response>`."""
        return {tag for text in self._own.values() for tag in _TAG.findall(_SETTING.sub("", text))}

    def variables(self) -> set[str]:
        """The names that the model's own template reads from outside."""
        parser, names = Environment(extensions=["jinja2.ext.loopcontrols"]), set[str]()
        for text in self._own.values():
            # Only transformers knows the tag `generation`.
            plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", _SETTING.sub("", text))
            names |= meta.find_undeclared_variables(parser.parse(plain))
        return names

    def _refuse_misspelt(self, options: Mapping[str, object]) -> None:
        """An option that resembles none of this template's may be meant for another model."""
        known = self.variables() if options else set()
        for key in options.keys() - known:
            if close := get_close_matches(key, known, n=1, cutoff=0.8):
                raise ReflectoryError(
                    f"chat.template_options: the chat template has no variable '{key}'. "
                    f"Did you mean '{close[0]}'?"
                )

    def _with(self, settings: ChatSettings, template: str) -> str:
        """A template that was saved here keeps the settings that these do not replace."""
        lines, body = dict(_SETTING.findall(template)), _SETTING.sub("", template)
        for key, value in settings.template_options.items():
            lines[f"option {key}"] = f"{{%- set {key} = {key} | default({_literal(value)}) -%}}"
        if "strftime_now" in body:
            lines["date"] = _fixed_date(body)
        as_parts = ""
        if not self._shows(body, "user"):
            as_parts = lines["texts as parts"] = _TEXTS_AS_PARTS
        if settings.system:
            system = _literal([{"role": "system", "content": settings.system}])
            lines["system"] = (
                f"{{%- set messages = ([] if messages[0].role == 'system' else {system})"
                " + messages | list -%}"
            )
            if not self._shows(as_parts + body, "system"):
                lines["system"] += _SYSTEM_INTO_USER_TURN
        if self._lacks_start_token(as_parts + body):
            lines["start token"] = "{{- bos_token -}}"
        named = (f"{{#- reflectory: {name} -#}}{line}\n" for name, line in sorted(lines.items()))
        return "".join(named) + body

    def _shows(self, template: str, role: str) -> bool:
        """Whether it shows a first message of this role that is plain text."""
        messages = [{"role": role, "content": "\ue000"}, {"role": "user", "content": "?"}]
        messages = messages[:1] if role == "user" else messages
        with suppress(*CANNOT_RENDER):
            return "\ue000" in self._rendered(template, messages)
        return False

    def _lacks_start_token(self, template: str) -> bool:
        if self.tokenizer.encode("a")[:1] != [self.tokenizer.bos_token_id]:
            return False
        prompt = self._rendered(template, [{"role": "user", "content": "?"}])
        return not prompt.startswith(self.tokenizer.bos_token)

    def _rendered(
        self, template: str, messages: Sequence[Message], wants_reply: bool = True, tools: str = ""
    ) -> str:
        text = self.tokenizer.apply_chat_template(
            list(messages),
            json.loads(tools) if tools else None,
            chat_template=template,
            add_generation_prompt=wants_reply,
            tokenize=False,
        )
        return str(text)


def _in_parts(content: Any) -> Any:
    """A text with images becomes the list that templates take."""
    if not (isinstance(content, str) and images_in(content)):
        return content
    parts = enumerate(in_parts(content))
    return [{"type": "image"} if n % 2 else {"type": "text", "text": p} for n, p in parts if p]


def without_system_prompt(template: str) -> str:
    """A template with all of its settings but `system`."""
    return _SETTING.sub(lambda line: "" if line[1] == "system" else line[0], template)


def _literal(value: object) -> str:
    """Jinja reads JSON. An escaped `#` keeps a text from looking like a named line."""
    return json.dumps(value, ensure_ascii=False).replace("#", "\\u0023")


def _fixed_date(template: str) -> str:
    """A macro in place of the function that gives templates the present time."""
    codes = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filled = "".join(f" | replace('{code}', {_literal(TODAY.strftime(code))})" for code in codes)
    return f"{{%- macro strftime_now(format) -%}}{{{{ format{filled} }}}}{{%- endmacro -%}}"
