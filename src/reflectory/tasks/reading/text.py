"""A file's bytes as text, in the encodings that editors and spreadsheets save."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from reflectory.errors import ReflectoryError
from reflectory.progress import note

MAX_ROW_CHARACTERS = 4_000_000

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has lone accents. Other scripts read as Windows-1252 give runs of them, and a Mac's
# accents turn into signs that never stand inside a word.
_NOT_WESTERN = re.compile("[\xa1-\xff]{4}|[a-z][ƒ„†‡ˆ‰Š‹ŒŽ˜œ¤¥][a-z](?<!œ[ui])|\ufffd")


def too_long(place: str) -> ReflectoryError:
    return ReflectoryError(f"{place} is longer than {MAX_ROW_CHARACTERS:,} characters.")


def text_blocks(file: BinaryIO, start: bytes, name: str, encoding: str | None) -> Iterator[str]:
    """Each ends with a line, unless that is too long for a row. All line ends become \\n."""
    encoding = encoding or _announced(start)
    text = io.TextIOWrapper(file, encoding or "utf-8", "strict" if encoding else "surrogateescape")
    lines, has_utf8, has_other = 0, False, False
    try:
        while block := text.read(MAX_ROW_CHARACTERS) + text.readline(MAX_ROW_CHARACTERS):
            if not encoding and not block.isascii():
                has_utf8 = has_utf8 or bool(_DECODED.search(block))
                has_other |= bool(fault := _UNDECODED.search(block))
                if fault and not has_utf8:
                    block = block.encode(errors="surrogateescape").decode("cp1252", "replace")
                    fault = _NOT_WESTERN.search(block)
                if fault or (has_utf8 and has_other):
                    line = lines + block.count("\n", 0, fault.start() if fault else 0) + 1
                    raise ReflectoryError(
                        f"{name}, line {line}: the file is neither all UTF-8 nor all Windows-1252. "
                        "Save it as UTF-8, or set `encoding`."
                    )
            yield block if lines else block.removeprefix("\ufeff")
            lines += block.count("\n")
    except UnicodeError as error:
        raise ReflectoryError(f"{name} is not valid {encoding}: {error}.") from error
    if has_other:
        note(f"{name} is not UTF-8, and was read as Windows-1252.")


def _announced(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero beside an ASCII character.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start.find(0))
