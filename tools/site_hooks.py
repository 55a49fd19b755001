"""Hooks for mkdocs, so that a link which works on a git host works on the site too.

A page may link to any file of the repository. The site gets a page for each such file.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

CHECKOUT = Path(__file__).resolve().parents[1]
DOCS = CHECKOUT / "docs"
LINKED_FILE = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=(?:#[^)\s]*)?\))")


def anchor_of(title: str, separator: str = "-") -> str:
    """The anchor that a git host gives to a heading."""
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", separator)


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs["toc"]["slugify"] = anchor_of


def on_files(files: Files, config: MkDocsConfig) -> None:
    unread = list(DOCS.rglob("*.md"))
    while unread:
        page = unread.pop()
        for link in LINKED_FILE.findall(page.read_text(encoding="utf-8")):
            target = (page.parent / link).resolve()
            if not _is_outside_docs(target) or files.get_file_from_path(_place_on_site(target)):
                continue
            files.append(
                File.generated(
                    config,
                    _place_on_site(target),
                    content=_as_markdown(target),
                    inclusion=InclusionLevel.NOT_IN_NAV,
                )
            )
            if target.suffix == ".md":
                unread.append(target)


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Point each link at its target's place on the site."""
    place = Path(page.file.src_uri)
    source = CHECKOUT.joinpath(*place.parts[1:]) if page.file.generated_by else DOCS / place
    if not source.is_file():  # a page that shows code has no links
        return markdown

    def moved(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        if not target.exists():
            return link[0]  # mkdocs reports it
        return os.path.relpath(_place_on_site(target), place.parent)

    return LINKED_FILE.sub(moved, markdown)


def _is_outside_docs(path: Path) -> bool:
    return path.exists() and not path.is_relative_to(DOCS)


def _place_on_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"repository/{path.relative_to(CHECKOUT)}".removesuffix(".md") + ".md"


def _as_markdown(path: Path) -> str:
    if path.is_dir():
        text = "\n".join(sorted(file.name for file in path.glob("[!_.]*")))
    else:
        text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"# `{path.relative_to(CHECKOUT)}`\n\n`````{path.suffix[1:]}\n{text}\n`````\n"
