"""Finding what a reply gives as its final answer.

These patterns run with no time limit, so none may look ahead without a bound.
"""

import re
from collections.abc import Iterator

from reflectory.tasks.numbers import MAX_ANSWER_CHARACTERS

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: ?\{| ([^\s${}]{1,99}))")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ]|\\q?quad|\\text\{|\}|and|or|\w(?:_\w)? ?=)*+")
_IN_JSON = re.compile(r'"(?:final_)?answer": ?(?:"([^"\n]{1,400})"|(-?[\d.]{1,99}))', re.I)
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|final)\b", re.I)
_RETRACTION = re.compile(
    r"\b(?:that(?:'s| is| was) (?:wrong|incorrect|not right)|I made (?:a mistake|an error)|oops"
    r"|I mis(?:calculated|counted|read)|my mistake|(?:wait|actually),? no|no, wait|correction)\b",
    re.IGNORECASE,
)
_LIST_ITEM = r"\d{1,3}[.)] [A-Za-z*]"
_MARKER = re.compile(
    rf"####(?!#)(?! ?{_LIST_ITEM})(?! ?(?:step|part)\b)(?= ?(?:[-$\\\d(]|[^\n]{{0,400}}+\n*\Z))"
    r"|^A:|(?<!to )\banswer\*{0,2}:"
    r"|(?<!\bthis )(?<!\bsay the )\b(?:answer|option|choice) (?:is|(?:should|must|would|will) be)\b"
    r"(?! (?:indeed |also )?(?:(?:in)?correct|right|wrong|valid|consistent|reasonable)\b):?",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(
    r"\n|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][rst]\.)(?<!\b[ap]\.)\s(?![a-z=])"
)
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$(?!\d)|\\[(\[](.+?)\\[)\]]", re.DOTALL)
REASON = re.compile(r",? (?:because|since|which|as)\b|(?<=^yes)[,.!]|(?<=^no)[,.!]", re.I)
# The answer first, and then its explanation.
_OPENING = re.compile(r"\**((?i:yes|no)(?=\**[,.!])|\(?[A-J](?=[).*]*\n))")
_OPTION_LINE = re.compile(r"^[-*( ]{0,4}[A-J][).]", re.MULTILINE)
_CALLED_RIGHT = re.compile(
    r"(?:(?:so|thus|therefore),? )?(.+) is (?:the )?(?:correct|right|best)\b", re.I
)
_LINK = re.compile(r"(?:\b(?:is|are|was|were|equals|be|get|choose|pick|select)|\b[Ii]t's)\b:? ")


def visible_reply(response: str) -> str:
    """What follows the thinking block. A block that never closes leaves no reply."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def boxed_answer(text: str) -> str | None:
    """The last box. Boxes that stand side by side, as in "[1] and [2]", are one list."""
    return _last_boxes(text)[0]


def marked_answer(reply: str) -> tuple[str | None, str]:
    """The answer if a box, <answer> tags or JSON mark it, and the part of the reply that counts."""
    reply = re.sub(r"\s{2,}|\t", lambda gap: "\n" if "\n" in gap[0] else " ", reply)
    before, closed, _ = reply.rpartition("</answer>")
    if closed and "<answer>" in before:
        reply = before.rpartition("<answer>")[2].strip()
        return boxed_answer(reply) or (reply if len(reply.split()) == 1 else None), reply
    boxed, end = _last_boxes(reply)
    if boxed is None and (fields := _IN_JSON.findall(reply)):
        return "".join(fields[-1]).replace("\\\\", "\\"), reply
    if boxed and _SECOND_THOUGHTS.search(reply, end) and stated_answer(reply[end:]):
        boxed, reply = None, reply[end:]
    if boxed is None:
        end = max((marker.end() for marker in _MARKER.finditer(reply)), default=len(reply))
    if retractions := list(_RETRACTION.finditer(reply, end)):
        return None, reply[retractions[-1].end() :]
    return boxed, reply


def stated_answer(reply: str) -> str:
    """The sentence after the last "####", "A:" or "the answer is"."""
    markers = list(_MARKER.finditer(reply))
    rest = reply[markers[-1].end() :].lstrip("*")[: 4 * MAX_ANSWER_CHARACTERS] if markers else ""
    if re.match(rf" ?\n{_LIST_ITEM}", rest):
        return ""
    return _SENTENCE_END.split(_with_formulas_inline(rest.strip()))[0].strip()


def sentences(text: str) -> Iterator[tuple[str, int]]:
    """Each with the place where it ends."""
    start = 0
    for end in (*(gap.start() for gap in _SENTENCE_END.finditer(text)), len(text)):
        if sentence := text[start:end].strip():
            yield sentence, end
        start = end


def last_sentence(reply: str) -> str:
    return _SENTENCE_END.split(_with_formulas_inline(reply.strip()[-MAX_ANSWER_CHARACTERS:]))[-1]


def final_phrases(reply: str) -> Iterator[str]:
    """Ways to read the one statement that gives the answer, from all of it to its last words."""
    marked, reply = marked_answer(reply)
    if marked is not None:
        yield marked
        return
    reply = reply.strip()
    if not (sentence := stated_answer(reply)):
        if opening := _OPENING.match(reply):
            yield opening[1]
        sentence = last_sentence(reply)
        if _OPTION_LINE.match(sentence) and len(_OPTION_LINE.findall(reply)) > 1:
            return  # it goes through the options, and the last is only the last
        if len(reply) <= MAX_ANSWER_CHARACTERS:
            yield reply
    sentence = sentence[:MAX_ANSWER_CHARACTERS]
    yield sentence
    yield (claim := REASON.split(sentence)[0])
    if re.search(r"\b(?:not|never|or|maybe)\b|n't", claim):
        return
    if subject := _CALLED_RIGHT.match(claim):
        yield subject[1]
    yield _LINK.split(claim)[-1]
    if len(formulas := list(_FORMULA.finditer(claim))) == 1:
        yield formulas[0][formulas[0].lastindex or 0]


def _with_formulas_inline(text: str) -> str:
    displayed = r"\$\$.{1,400}?\$\$|\\\[.{1,400}?\\\]"
    return re.sub(displayed, lambda formula: " ".join(formula[0].split()), text, flags=re.DOTALL)


def _last_boxes(text: str) -> tuple[str | None, int]:
    found: list[str] = []
    limit = end = len(text)
    for box in reversed(list(_BOX.finditer(text))[-20:]):
        if not (closing := box.end() if box[1] else _past_closing_brace(text, box.end())):
            return ", ".join(found), end  # a box that is left open holds no answer
        if found and not _BETWEEN_BOXES.fullmatch(text[closing:limit] if closing <= limit else "?"):
            break
        if content := box[1] or text[box.end() : closing - 1].strip():
            end, limit = end if found else closing, box.start()
            found[:0] = [] if content in found else [content]
    return (", ".join(found), end) if found else (None, 0)


def _past_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return None
