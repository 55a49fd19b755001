"""Signs that a row needs an image, a sound or a video."""

import re
from functools import lru_cache
from typing import Any

from reflectory.tasks.reading.fields import words_of

_MEDIA_WORD = re.compile(r"(?:image|img|picture|pic|photo|screenshot|audio|video)s?")
_DESCRIBES_IT = {"caption", "description", "alt", "text", "transcript", "prompt", "type", "source"}
_NOTHING = {"", "0", "false", "no", "none", "null", "nan", "n/a", "-", "[]", "{}"}
_FILE = re.compile(
    r"data:(?:image|audio|video)/|<image:|\S{1,500}\.(?:png|jpe?g|gif|webp|bmp|svg|tiff?|avif|heic)\Z"
    r"|\S{1,500}\.(?:wav|mp[34]|flac)\Z",
    re.IGNORECASE,
)
_MARKER = re.compile(
    r"<image[ _]?\d{1,2}>|^<(?:image|audio|video)>(?! (?:tag|element))|<(?:image|audio|video)>$"
    r"|<\|(?:image|vision|audio|video)\w{0,9}\|>|<start_of_image>|\[IMG\]",
    re.MULTILINE,
)
_LINK = re.compile(r"!\[[^\]\n]{0,200}\]\([^)\s]|<img [^>]{0,200}src=|\\includegraphics")


def links_to_image(text: str) -> bool:
    """Such a picture often only illustrates what the text says in full."""
    return bool(_LINK.search(text))


def marks_media(text: str) -> bool:
    """Whether the text has a place for one, such as `<image>`."""
    return ("<" in text or "[" in text) and bool(_MARKER.search(text))


def holds_media(key: str, value: Any) -> bool:
    """By the field's name or by its value."""
    if isinstance(value, list):
        return any(holds_media(key, item) for item in value[:20])
    if isinstance(value, dict):
        names = {inner: key if _is_named_for_media(key) else str(inner) for inner in value}
        return any(holds_media(names[inner], item) for inner, item in value.items())
    if isinstance(value, bytes):
        return bool(value)
    if _is_named_for_media(key):
        return str(value).strip().casefold() not in _NOTHING
    return isinstance(value, str) and bool(_FILE.match(value))


@lru_cache(maxsize=4096)
def _is_named_for_media(key: str) -> bool:
    words = words_of(key)
    return any(map(_MEDIA_WORD.fullmatch, words)) and not _DESCRIBES_IT.intersection(words)
