"""Taking a question apart into sentences and options, in any language."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import chain

from reflectory.images.references import images_in, without_images

Tokens = tuple[str, ...]  # words, numbers and operators
OPERATORS = frozenset("-+*/^=<>×÷")

# In scripts that put no spaces between words, each character is a token.
_THAI_LIKE = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # their spaces part sentences
_UNSPACED = f"{_THAI_LIKE}\u3040-\u30ff\u3400-\u9fff"
_MARKS = "".join(c for c in map(chr, range(0x300, 0x1E00)) if unicodedata.category(c)[0] == "M")
_LETTER = rf"(?:[^\W\d_{_UNSPACED}][{_MARKS}]*)"
_TOKEN = re.compile(rf"\d+(?:\.\d+)?|[-+*/^=<>×÷]|[{_UNSPACED}][{_MARKS}]*|{_LETTER}+")
_ASCII_TOKEN = re.compile(r"[a-z]+|\d+(?:\.\d+)?|[-+*/^=<>]")  # the same tokens, sooner
_UNSPACED_TOKEN = re.compile(f" [{_UNSPACED}]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")
_CIRCLED = re.compile("[①-⑳]")
_NUMBER_FORMAT = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))|\.(?<=\d\.)0+(?!\d)")
_STOP = r"[?؟。।።۔\n]|[.:](?=[*\"”')$]*\s)|\. ?\\[])]|!(?<!\d!)|\((?<= \()(?=[^\W\d]{3})"
_SENTENCE_END = re.compile(rf"({_STOP}|:(?=[{_UNSPACED}])| (?<=[{_THAI_LIKE}] )(?=[{_THAI_LIKE}]))")
_ASCII_SENTENCE_END = re.compile(  # the same, sooner
    r"([?\n.:!(](?:(?<=[?\n])|(?<=[.:])(?=[*\"')$]*\s)|(?<=\.) ?\\[])]"
    r"|(?<=\D!)|(?<= \()(?=[^\W\d]{3})))"
)
_QUESTION_MARKS = ("?", "؟")
# These part sentences without a full stop: markup, a remark in square brackets at either end, as
# in "[2 marks]", and a capitalised word after a formula, as in "Solve 2x = 8 Show your work".
_TAG = re.compile(r'</?([A-Za-z][\w-]{2,30})(?: [\w-]+="[^"<>]*")*>')
_REMARK = r"\[(?=[^\]\n]{0,80}[^\W\d]{3})[^\[\]\\\n]{1,80}\]"
_BEFORE_BREAK = re.compile(
    rf"\A{_REMARK}| (?={_REMARK}$)|[-+*/^=×÷](?: ?[\d.$)]{{1,20}})? (?=[A-Z][a-z]+ [a-z\d])",
    re.MULTILINE,
)

_NUMBERING = r"\d+(?:[.-]\d+)*[a-z]?"
_DASH_OR_CAPITAL = r" ?[-–—] (?=[^\W\da-z])|(?=\s+[A-Z][a-z ])"
_THEN_TEXT = r"[.:* ]*(?=\s*[^-+*/^=<>×÷\s])"
# As in "17.", "(3)", "#4" and "12 Sam has". A number that starts a sentence is none.
_BARE_LABEL = re.compile(
    rf"^[ *#]*(?:[(\[【]{_NUMBERING}[)\]】]|(?<=#){_NUMBERING}"
    rf"|{_NUMBERING}(?:[.:)、](?!\d)|{_DASH_OR_CAPITAL})){_THEN_TEXT}",
    re.MULTILINE,
)
# As in "Problem 17:", "Q3." and "第5题:".
_NAMED_LABEL = re.compile(
    rf"^[ *#(\[【]*(?:{_LETTER}+\.?|[{_UNSPACED}]{{1,3}}|[{_THAI_LIKE}]{{4,6}})[ #_-]*{_NUMBERING}"
    rf"(?: ?[{_UNSPACED}])?(?:(?P<stop>[.\n])(?!\d)|[:)\]】、](?!\d)| \|(?= )|{_DASH_OR_CAPITAL}"
    rf"|(?<! \d)(?<! \d\d) (?=[{_UNSPACED}])){_THEN_TEXT}",
    re.MULTILINE,
)
_ASKS_OR_COUNTS = re.compile(r"[?؟\d]")
_OPTION_MARK = re.compile(r"(?<![^\s?؟。:;,])[(\[]?([^\W_])(?:[)\]、]|[.:](?!\d)|(?<=[A-Z])[.:])")

# As in "Options: red, green, blue", after the question.
_OPTION_LINE = re.compile(r"(?<=[?؟。.\n]) ?[^\W\d]{1,30}: ?([^\n.:?؟。]+)\.?$", re.MULTILINE)
_COMMA = re.compile("[,;|、]| / ")


@dataclass(frozen=True, slots=True)
class Question:
    """What is left of a text without its label, case, spacing and punctuation."""

    sentences: tuple[Tokens, ...]
    asking: frozenset[Tokens]  # those of them that end in a question mark
    options: frozenset[Tokens]
    images: frozenset[str] = frozenset()

    @classmethod
    def of(cls, text: str) -> "Question":
        text, images = without_images(text), frozenset(images_in(text))
        if not text.isascii():
            text = _CIRCLED.sub(r" (\g<0>) ", _INVISIBLE.sub("", text))
            text = unicodedata.normalize("NFKC", text)
        text, options = _without_options(_NUMBER_FORMAT.sub("", _without_tags(text).strip()))
        text = _BEFORE_BREAK.sub("\\g<0>\n", _without_label(text).lstrip()).casefold()
        parts = (_ASCII_SENTENCE_END if text.isascii() else _SENTENCE_END).split(text)
        sentences = [*map(_tokens, parts[::2])]
        ends = zip(sentences, parts[1::2], strict=False)
        return cls(
            tuple(filter(None, sentences)),
            frozenset(sentence for sentence, end in ends if sentence and end in _QUESTION_MARKS),
            frozenset(_tokens(option.casefold()) for option in options),
            images,
        )

    @property
    def tokens(self) -> Tokens:
        return tuple(chain.from_iterable(self.sentences))


def numbers_in(tokens: Tokens) -> Tokens:
    return tuple([token for token in tokens if token[0].isnumeric()])


def length_in_words(tokens: Tokens) -> float:
    """Two characters of a script without spaces say about as much as a word."""
    text = " ".join(["", *tokens])
    return len(tokens) - (0 if text.isascii() else len(_UNSPACED_TOKEN.findall(text)) / 2)


def is_slight(tokens: Tokens) -> bool:
    """Too little to be a problem on its own, like "12 and 18"."""
    length = length_in_words(tokens)
    return length < 3 or length - len(numbers_in(tokens)) < 2


def _tokens(text: str) -> Tokens:
    return tuple((_ASCII_TOKEN if text.isascii() else _TOKEN).findall(text))


def _without_tags(text: str) -> str:
    """Only those that are closed, since a question may also ask about a tag."""
    closed = {tag[1] for tag in _TAG.finditer(text) if tag[0].startswith("</")}
    return _TAG.sub(lambda tag: "\n" if tag[1] in closed else tag[0], text) if closed else text


def _without_label(text: str) -> str:
    text = _BARE_LABEL.sub("", text, count=1)
    label = _NAMED_LABEL.search(text)
    # "Factorise 84. Show your work." starts like "Problem 84.", but the rest is no problem.
    if label and (not label["stop"] or _ASKS_OR_COUNTS.search(text, label.end())):
        return text[: label.start()] + text[label.end() :]
    return text


def _without_options(text: str) -> tuple[str, list[str]]:
    """Options follow the question, and are marked by consecutive letters or digits."""
    marks = [*_OPTION_MARK.finditer(text, 1)]
    for first in range(max(len(marks) - 26, 0), len(marks) - 1):
        listed = _consecutive(marks[first:])
        stem, rest = text[: listed[0].start()], text[listed[-1].end() :].lstrip()
        if not _are_set_off(listed, text) or ("?" in rest and "?" not in stem):
            continue
        ends = [mark.start() for mark in listed[1:]] + [len(text)]
        options = [text[mark.end() : end].strip() for mark, end in zip(listed, ends, strict=True)]
        # An instruction may follow the last one, so each is known by its first sentence.
        split = [_SENTENCE_END.split(option, maxsplit=1) for option in options]
        return f"{stem}\n{''.join(split[-1][2:])}", [parts[0] for parts in split]
    if (line := _OPTION_LINE.search(text)) and len(items := _COMMA.split(line[1])) > 2:
        return text[: line.start()] + text[line.end() :], items
    return text, []


def _consecutive(marks: list[re.Match[str]]) -> list[re.Match[str]]:
    """The first mark and those that carry on from it. Shuffled options may keep their letters."""
    codes = sorted(ord(mark[1]) for mark in marks)
    if codes == [*range(codes[0], codes[0] + len(codes))]:
        return marks
    listed = marks[:1]
    for mark in marks[1:]:
        if ord(mark[1]) == ord(listed[-1][1]) + 1:
            listed.append(mark)
    return listed


def _are_set_off(marks: list[re.Match[str]], text: str) -> bool:
    """Unlike "from A. It goes to B.", in which the letters end sentences."""
    if len(marks) < 2:
        return False
    if all(text[: mark.start()].rstrip(" \t-*").endswith("\n") for mark in marks):
        return True
    stem = text[: marks[0].start()].rstrip(" ")
    if stem.count("(") > stem.count(")"):  # as in "(x + a)(x + b)"
        return False
    follows_a_sentence = stem.endswith(("?", "؟", ".", "。", ":", ")", "\n"))
    is_marked = marks[0][1].isalpha() or marks[0][0].startswith("(")
    return follows_a_sentence + (len(marks) > 2) + is_marked >= 2
