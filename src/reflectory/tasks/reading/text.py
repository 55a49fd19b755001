"""A file's bytes as text, in the encodings that editors and spreadsheets save."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from reflectory.errors import ReflectoryError
from reflectory.progress import note

MAX_ROW_CHARACTERS = 4_000_000
SAMPLED_LINES = 100
SAMPLED_BYTES_PER_LINE = 10_000

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# chardetng uses the web's names. Python has narrower character sets under these three.
_PYTHON_NAMES = {"Shift_JIS": "cp932", "EUC-KR": "cp949", "Big5": "cp950"}
# chardetng takes £5 and m³ for Polish Ł5 and mł, so it is shown a no-break space for such signs.
_SIGN = re.compile(
    rb"(?<![A-Za-z\x80-\xff])(?:[\xa1-\xbf\xd7\xf7]|[cdkm]?m[\xb2\xb3]|\xb5[a-z])(?=[\0-\x3f])"
)
_UNDECODED = re.compile("[\udc80-\udcff]")


def too_long(place: str) -> ReflectoryError:
    return ReflectoryError(f"{place} is longer than {MAX_ROW_CHARACTERS:,} characters.")


def detect_encoding(file: io.BufferedReader, name: str) -> str:
    from chardetng_py import EncodingDetector  # here, so that only reading a file needs it

    start = file.peek(4)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    lines = iter(lambda: file.readline(SAMPLED_BYTES_PER_LINE), b"")
    sample = list(islice((line for line in lines if not line.isascii()), SAMPLED_LINES))
    detector = EncodingDetector()
    detector.feed(_SIGN.sub(b"\xa0", b"".join(sample)), last=len(sample) < SAMPLED_LINES)
    guess = detector.guess(tld=None, allow_utf8=True)
    if guess != "UTF-8":
        # One stray byte rules UTF-8 out, and a code page would garble all the other lines.
        if 2 * sum(line.decode("utf-8", "ignore").encode() == line for line in sample) >= len(
            sample
        ):
            return "utf-8"  # so that decoding names the line at fault
        note(f"{name} is not UTF-8, and is read as {guess}. If that is wrong, set `encoding`.")
    return _PYTHON_NAMES.get(guess, guess)


def text_blocks(file: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    """Each ends with a line, unless that is too long for a row. All line ends become \\n."""
    text, lines = io.TextIOWrapper(file, encoding, "surrogateescape"), 0
    advice = "Save it as UTF-8, or set `encoding`."
    try:
        while block := text.read(MAX_ROW_CHARACTERS) + text.readline(MAX_ROW_CHARACTERS):
            if not block.isascii() and (fault := _UNDECODED.search(block)):
                line = lines + block.count("\n", 0, fault.start()) + 1
                raise ReflectoryError(f"{name}, line {line} is not valid {encoding}. {advice}")
            if "\0" in block[:2]:
                raise ReflectoryError(f"{name} may be UTF-16 with no byte-order mark. {advice}")
            yield block if lines else block.removeprefix("\ufeff")
            lines += block.count("\n")
    except UnicodeError as error:
        raise ReflectoryError(f"{name} is not valid {encoding}: {error}. {advice}") from error
