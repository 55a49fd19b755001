"""A row's images, wherever it holds them, and their places in its messages."""

import base64
import binascii
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from reflectory.images import store
from reflectory.images.references import REFERENCE, START
from reflectory.images.store import BadImage
from reflectory.progress import note
from reflectory.tasks.reading.fields import USUAL, Field, Finder, Row, inside, words_of
from reflectory.tasks.reading.values import is_blank, unpacked

PLACE = "<image>"
LONGEST_PATH = 1000
_PLACES = re.compile(r"<image(?:[ _]?(\d{1,2}))?>")
_IMAGE_WORD = re.compile(r"(?:image|img|picture|pic|photo|screenshot|figure|frame)s?")
_FILE_NAME = re.compile(r".+\.(?:png|jpe?g|gif|webp|bmp|svg|tiff?|avif|heic)", re.IGNORECASE)
_BASE64 = re.compile(r"(?:data:image/[\w.+-]+;base64,|(?=iVBORw0K|/9j/|R0lGOD|UklGR))([\w+/=\s]+)")
_ADDRESS = re.compile(r"(?!file:)[a-z][a-z0-9]+://", re.IGNORECASE)
# Such an image may give the answer away.
_OF_THE_ANSWER = {
    *("answer", "solution", "explanation", "rationale", "reasoning", "output", "target", "mask"),
    *("gt", "truth", "label", "chosen", "rejected"),
}
_UNUSABLE = "<image:unusable "
_IN_A_PART = ("bytes", "data", "image", "image_url", "url", "path", "source", "value")


@dataclass(frozen=True)
class RowImages:
    finder: Finder
    folders: Sequence[Path] = ()  # that paths start from. A data set from the Hub may name none.
    _withheld: set[str] = field(default_factory=set)  # the columns that a note has named

    def taken_from(self, row: Row) -> tuple[Row, list[str]]:
        """The row with references in place of its images, and those that are beside its messages.

        It raises `BadImage`.
        """
        (chosen, others), ignored = self._fields(row), self._ignored(row)
        stored = {key: [*map(self._stored, _each(value))] for key, value in chosen}
        images = [image for own in stored.values() for image in own]
        for key, value in others:
            with suppress(BadImage):  # such as the name of the file that an image came from
                if {*map(self._stored, _each(value))} <= {*images}:
                    continue
                cause = f"'{key}' holds another. List those to show in `columns.images`"
                break
        else:
            spent = {key: None for key in row if key in ignored or _holds_bytes(row[key])}
            rest = {k: self._in_words(v) for k, v in row.items() if k not in stored | spent}
            return row | spent | rest | stored, images
        raise BadImage("several_image_columns", cause)

    def without_images(self, row: Row) -> Row:
        """Beside an image, an `image_id` is no sign that one is missing."""
        named = {key for key, _ in self.finder.fields(row, "images")}
        spent = (k for k, v in row.items() if _is_named_for_images(k) or holds_images(k, v))
        return row | {key: None for key in (*named, *spent) if not self._role(key)}

    def names_an_image(self, text: str) -> bool:
        is_name = len(text) < LONGEST_PATH and _FILE_NAME.fullmatch(text)
        return bool(is_name and self.folders and os.path.isfile(located(text, self.folders)))  # noqa: PTH113

    def _fields(self, row: Row) -> tuple[list[Field], list[Field]]:
        """Those that hold its images, and any others that look as if they did."""
        if self.finder.columns.images:
            return self.finder.fields(row, "images"), []
        ignored = self._ignored(row)
        unclaimed = ((k, v) for k, v in row.items() if not (k in ignored or self._role(k)))
        free = []
        for key, value in (one for one in unclaimed if holds_images(*one)):
            if _OF_THE_ANSWER.isdisjoint(words_of(key)):
                free.append((key, value))
            elif key not in self._withheld:
                self._withheld.add(key)
                note(
                    f"The images in '{key}' are not shown, since they may give the answer away. "
                    "If they are part of the question, list them all in `columns.images`."
                )

        def preference(one: Field) -> tuple[bool, bool, int]:
            """A row often has both an image and the name of the file that it came from."""
            key, value = one
            is_path = all(map(_path_in, _each(value)))
            return is_path, not _is_named_for_images(key), len(_kind(key))

        best = _kind(min(free, key=preference, default=("", None))[0])
        free.sort(key=lambda one: [*map(int, re.findall(r"\d+", one[0]))])
        return [f for f in free if _kind(f[0]) == best], [f for f in free if _kind(f[0]) != best]

    def _ignored(self, row: Row) -> set[str]:
        return {key for key, inner in self.finder.plan(tuple(row))["ignore"] if not inner}

    def _role(self, key: str) -> bool:
        plan = self.finder.plan((key,))
        return any(
            not inner for role in USUAL.keys() - {"images", "ignore"} for _, inner in plan[role]
        )

    def _in_words(self, value: Any) -> Any:
        """Each part of a message that is an image becomes one that is its reference, as text."""
        if isinstance(value, str) and "image" in value and (held := unpacked(value)) is not value:
            return value if (worded := self._in_words(held)) == held else worded
        if isinstance(value, list):
            return [*map(self._in_words, value)]
        if not isinstance(value, dict):
            return value
        if value.get("type") in ("image", "image_url", "input_image"):
            given = _content(value)
            return {"type": "text", "text": PLACE if is_blank(given) else self._stored(given)}
        if value.get("images") and isinstance(said := value.get("content"), str):  # as in Ollama
            shown = [*map(self._stored, _each(value["images"])), said]
            return value | {"images": None, "content": "\n".join(shown)}
        return {key: self._in_words(held) for key, held in value.items()}

    def _stored(self, value: Any) -> str:
        value = _content(value)
        if isinstance(value, bytes):
            return store.add(value)
        if not isinstance(value, str):
            raise BadImage("broken_image", f"{value!r:.60} is neither a path nor an image's bytes")
        if REFERENCE.fullmatch(value):
            return value
        if value.startswith(_UNUSABLE):
            raise BadImage(*value.removeprefix(_UNUSABLE).split(" ", 1))
        if encoded := _BASE64.fullmatch(value := value.strip()):
            try:
                return store.add(base64.b64decode(encoded[1] + "==", altchars=b"-_"))
            except (binascii.Error, ValueError):
                raise BadImage("broken_image", "its base64 is cut off") from None
        if _ADDRESS.match(value):
            raise BadImage("missing_image", "it is an address, and none is fetched. Download it")
        if not self.folders:
            raise BadImage("missing_image", "a data set on the Hub must hold its images' bytes")
        return store.add(located(value, self.folders))


def folders_for(file: Path, image_folder: str | None) -> list[Path]:
    return [Path(image_folder).expanduser()] if image_folder else [file.parent, Path()]


def located(name: str, folders: Sequence[Path]) -> Path:
    """In the first of these folders that has it."""
    name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    name = name.replace("\\", "/")
    paths = [folder / (Path(name).expanduser() if name[:2] == "~/" else name) for folder in folders]
    return next(filter(os.path.exists, paths), paths[0])


def paths_in(key: str, value: Any) -> Iterator[str]:
    """Every text within a field that may be read as the path of an image."""
    if isinstance(value, str) and value[:1] in "[{":
        value = unpacked(value)
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else ((key, item) for item in value)
        yield from (path for name, item in items for path in paths_in(str(name), item))
    elif (path := _path_in(value)) and (_is_named_for_images(key) or _FILE_NAME.fullmatch(path)):
        yield path


def placed(texts: Sequence[str], images: Sequence[str], row: Row) -> tuple[list[str], str]:
    """The texts with each image at its mark, and the images that have no mark.

    One that only another field marks, such as an explanation, is left out.
    """
    numbers = [found[1] for text in texts for found in _PLACES.finditer(text)]
    plain, shown = numbers.count(None), [int(number) - 1 for number in numbers if number]
    if plain not in (0, 1, len(images)) or not all(0 <= n < len(images) for n in shown):
        cause = f"its text marks other images than the {len(images)} that it has"
        raise BadImage("missing_image", cause)
    waiting = iter(["\n".join(images)] if plain == 1 else images)
    filled = [
        _PLACES.sub(lambda at: images[int(at[1]) - 1] if at[1] else next(waiting), text)
        for text in texts
    ]
    marked = {int(number) - 1 for number in _PLACES.findall(str(row)) if number}
    return filled, "\n".join(one for n, one in enumerate(images) if not plain and n not in marked)


def files_named_in(rows: Iterable[tuple[str, Row]], finder: Finder) -> list[str]:
    """Every text that may be read as the path of an image."""
    names = set[str]()
    for _, row in rows:
        named = [("image", value) for _, value in finder.fields(row, "images")]
        names.update(name for field in (*row.items(), *named) for name in paths_in(*field))
    return sorted(names)


def holds_images(key: str, value: Any) -> bool:
    return any(_looks_like_image(key, one) for one in _each(value))


def as_unusable(error: BadImage) -> str:
    """What stands for a bad image in a row that is still to be read."""
    return f"{_UNUSABLE}{error.reason} {error}"


def _holds_bytes(value: Any) -> bool:
    return any(isinstance(_content(one), bytes) for one in _each(value))


def _each(value: Any) -> list[Any]:
    value = unpacked(value) if isinstance(value, str) else value
    every = value if isinstance(value, list) else [value]
    return [one for one in every if not is_blank(_content(one))]


def _content(value: Any) -> Any:
    """What the Hub's image column, or a part of a message, holds within it."""
    while isinstance(value, dict):
        value = inside(value, *_IN_A_PART)
    return value


def _path_in(value: Any) -> str | None:
    value = _content(value)
    is_short = isinstance(value, str) and len(value) < LONGEST_PATH
    is_path = is_short and not (value.startswith(START) or _BASE64.fullmatch(value))
    return value.strip() if is_path else None


def _looks_like_image(key: str, value: Any) -> bool:
    if path := _path_in(value):
        is_bare = len(_kind(key)) == 1 and _is_named_for_images(key) and "/" in path
        return is_bare or bool(_FILE_NAME.fullmatch(path))
    value = _content(value)
    if isinstance(value, bytes):
        return not {"audio", "video"}.intersection(words_of(key))
    return isinstance(value, str) and bool(value.startswith(START) or _BASE64.fullmatch(value))


def _is_named_for_images(key: str) -> bool:
    return any(map(_IMAGE_WORD.fullmatch, words_of(key)))


def _kind(key: str) -> list[str]:
    """What `image_1` and `image_2` have in common."""
    return [word for word in words_of(key) if not word.isdecimal()]
