"""Fill in the docs' tables of keys and of methods, from the code.

A line `<!-- keys: CLASS -->` or `<!-- methods -->` marks a table's place, up to `<!-- end -->`.
"""

import inspect
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from blocks import CHECKOUT, all_blocks, meaning
from evidence import measured
from pydantic_core import PydanticUndefined

from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Method, Untrained, all_methods
from reflectory.methods.guide import EVIDENCE, GROUPS, RESTS_ON
from reflectory.settings import Settings
from reflectory.workspace.cli.listing import NOT_MEASURED
from reflectory.workspace.cli.publishing import filled

LONGEST_DEFAULT = 50  # longer wordings are in the code and in the schema
UNLIMITED = 1e9


def within(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in () if get_origin(annotation) is Literal else get_args(annotation):
        yield from within(inner)


def as_yaml(value: Any) -> str:
    match value:
        case Settings():
            return as_yaml(value.model_dump(exclude_unset=True))
        case dict():
            return "{" + ", ".join(f"{key}: {as_yaml(item)}" for key, item in value.items()) + "}"
        case tuple():
            return "[" + ", ".join(map(as_yaml, value)) + "]"
        case float():
            return f"{value:.3g}" if value < 1000 or value >= UNLIMITED else f"{value:.0f}"
        case str() if re.fullmatch(r"\w+", value):
            return value
    return json.dumps(value)


class Reference:
    def __init__(self) -> None:
        docs = sorted((CHECKOUT / "docs").rglob("*.md"))
        self.pages = {page: page.read_text(encoding="utf-8") for page in docs}
        self.places: dict[type[Settings], tuple[Path, str]] = {}  # the page, and the heading
        blocks, heading = all_blocks(), ""
        for page, text in self.pages.items():
            for title, name in re.findall(r"^#{2,} (.+)$|^<!-- keys: (\w+) -->$", text, re.M):
                heading = title or heading
                if name:
                    self.places[blocks[name]] = page, heading

    def renewed(self) -> dict[Path, str]:
        sections: dict[Path, dict[str, str]] = {}
        for block, (page, _) in self.places.items():
            sections.setdefault(page, {})[f"<!-- keys: {block.__name__} -->"] = self.keys(block)
        index = CHECKOUT / "docs/reference/methods.md"
        sections.setdefault(index, {})["<!-- methods -->"] = self.methods(index)
        pages = {page: filled(self.pages[page], own) for page, own in sections.items()}
        return pages | {EVIDENCE: json.dumps(measured(), indent=2) + "\n"}

    def link(self, block: type[Settings], origin: Path) -> str:
        page, heading = self.places[block]
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        return f"[{heading}]({os.path.relpath(page, origin.parent) * (page != origin)}#{anchor})"

    def keys(self, block: type[Settings]) -> str:
        page, is_method = self.places[block][0], issubclass(block, Method)
        parent = next((base for base in block.__mro__[1:] if base in self.places), None)
        lineage = block.__mro__[: block.__mro__.index(parent or Settings)]
        own = {key for base in lineage for key in vars(base).get("__annotations__", {})}
        shown = [k for k in block.model_fields if k in own and not (is_method and k == "name")]
        rows = [
            f"| `{key}` | {self.default(block, key)} | {self.describe(block, key, page)} |"
            for key in shown
            if key not in ("kind", "task")
        ]
        intro = [] if is_method else [inspect.cleandoc(block.__doc__ or "")]
        intro += (
            [f"It takes the keys of {self.link(parent, page)}{', and these:' if rows else '.'}"]
            if parent
            else []
        )
        table = ["| Key | Default | Meaning |", "|---|---|---|", *rows] if rows else []
        return "\n\n".join(filter(None, [" ".join(intro).strip(), "\n".join(table)]))

    @staticmethod
    def default(block: type[Settings], key: str) -> str:
        if issubclass(block, Attachment) and key == "host":
            usual = block.usual_host
            return f"`{as_yaml(usual if len(usual) > 1 else usual['name'])}`"
        value = block.model_fields[key].get_default(call_default_factory=True)
        if value is PydanticUndefined:
            return "required"
        if value is None or value == ():
            return "none"
        is_long = len(text := as_yaml(value)) > LONGEST_DEFAULT
        return "built in" if is_long and not isinstance(value, Settings) else f"`{text}`"

    def describe(self, block: type[Settings], key: str, page: Path) -> str:
        kinds = [*within(block.model_fields[key].annotation)]
        literals = (kind for kind in kinds if get_origin(kind) is Literal)
        choices = [f"`{as_yaml(choice)}`" for kind in literals for choice in get_args(kind)]
        links = [self.link(k, page) for k in kinds if isinstance(k, type) and k in self.places]
        listed = " and ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]]))
        text = meaning(block, key)
        names_them_all = all(choice in text for choice in choices)
        offer = f"The choices are {listed}." if choices[1:] else f"The only choice is {listed}."
        parts = [text, "" if names_them_all else offer]
        parts.append(f"See {', '.join(links)}." if links else "")
        return " ".join(" ".join(parts).split())  # a line break would end the table's row

    def methods(self, origin: Path) -> str:
        lines, methods, found = [], all_methods(), measured()
        for group in GROUPS:
            lines += ["", f"### If you have {group.has}", "", group.advice, ""]
            lines += [
                "| Method | What it does | Kind | Paper | Rests on | Evidence |",
                "|---" * 6 + "|",
            ]
            for name in group.methods:
                method = methods[name]
                kinds = {
                    "attachment": issubclass(method, Attachment),
                    "no training": issubclass(method, Untrained),
                    "no episodes": not method.plays_episodes,
                }
                kind = ", ".join(word for word, applies in kinds.items() if applies)
                cells = [self.link(method, origin), str(method.__doc__), kind, method.paper]
                cells += [RESTS_ON[name], found.get(name, NOT_MEASURED)]
                lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines).lstrip()


if __name__ == "__main__":
    for path, content in Reference().renewed().items():
        path.write_text(content, encoding="utf-8")
