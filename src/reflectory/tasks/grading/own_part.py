"""The part of a response that answers the question that was asked."""

import re
from collections.abc import Iterator
from itertools import islice

from reflectory.tasks.grading import languages
from reflectory.tasks.grading.statements import Form, statements_in

_QUESTION_HEADING = re.compile(
    r"(?:^|(?<=[.!] )|(?=<\|))[#*\[<| ]{0,6}(?:(?:next|new|another|follow-up) |im_start\|>)?"
    r"(?:q|question|problem|exercise|example|instruction|user|human|inst|frage|aufgabe|pregunta"
    r"|вопрос|задача|问题|题目|問題)(?: ?\d{1,3}\.| ?\d{0,3}[* ]{0,3}(?:[:：\]]|\|>|$))",
    re.IGNORECASE | re.MULTILINE,
)
_TASK = re.compile(
    r"[?？]|\b(?:(?-i:Compute|Calculate|Find|Solve|Evaluate)|now (?:solve|try))\b.*", re.I
)
_INTRODUCES = re.compile(r"\b(?:let|sure|okay|given|I|here)\b|:$", re.IGNORECASE)
_STRUCK_OUT = re.compile(r"~~[^~\n]{1,400}~~")
SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|actually|hmm+|however|let me|let's|check|verify|sure|again|re-?(?:ch|ca|co)\w+)\b"
    r"|(?-i:\bBut\b)|\b(?:is|was|does) (?:that|this|it)\b|\b(?:did|am|have) (?:I|we)\b|等等|不对"
    r"|</reflection>",
    re.IGNORECASE,
)
_RETRACTION = re.compile(
    r"(?:^|(?<=[.!?] )|(?<=\d, ))(?:(?:but|no|oh|hmm|sorry|wait|actually)\W{1,3}){0,3}"
    r"(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))\b(?! because)"
    r"|\b(?<!if )(?:I made (?:a mistake|an error)|I mis(?:calculated|counted|read))(?! earlier)"
    r"|\b(?:my mistake|oops|no, wait|correction(?=:)|scratch that|just kidding"
    r"|I take that back|I give up)"
    r"|\b(?:wait|actually),? no\b(?! \w)|(?<=\d\. )no,(?= \S+$)"
    r"|\b(?:wait|actually),?(?= it(?:'s| is| should be) \S{1,20}(?: \w+)?\.?$| [\dA-J]+\.?$)"
    r"|\bI (?:cannot|can't|don't|do not) (?:tell|know|say|decide)(?! if| whether)[^.,\n]*",
    re.IGNORECASE | re.MULTILINE,
)
_NUMBER = re.compile(r"(?<![Ss]tep )(?<!\d)\d+")
MOST_QUESTIONS = 50  # that are looked at in one reply


def part_that_counts(reply: str, question: str) -> str:
    """From the last retraction up to any further question that the model made up."""
    reply = _STRUCK_OUT.sub("", reply)
    if _QUESTION_HEADING.search(reply) or _TASK.search(reply):
        given = (one.end for one in statements_in(reply) if one.form > Form.PLAIN)
        answered = next(given, len(reply))
        starts = (
            *_headed_questions(reply, question, answered),
            *_new_tasks(reply, question, answered),
        )
        reply = reply[: min(starts, default=None)]
    return _RETRACTION.split(reply)[-1].strip()


def _headed_questions(reply: str, question: str, answered: int) -> Iterator[int]:
    """Headings such as "Question:", but for one under which the reply restates what was asked."""
    for heading in islice(_QUESTION_HEADING.finditer(reply), MOST_QUESTIONS):
        before, asked = reply[: heading.start()].strip(), reply[heading.end() :].strip("* \n")
        introduces = not re.search(r"\w", before) or (
            _INTRODUCES.search(before) and "=" not in before
        )
        restates = question and asked.startswith(question[:40])
        if not restates and (answered <= heading.start() or not introduces):
            yield heading.start()


def _new_tasks(reply: str, question: str, answered: int) -> Iterator[int]:
    """Lines that set a task with numbers of its own. A step of the real task brings none."""
    for task in islice(_TASK.finditer(reply), MOST_QUESTIONS):
        is_late = answered <= task.start()
        start = max(reply.rfind("\n", 0, task.start()) + 1, answered if is_late else 0)
        before, asked = reply[:start], reply[start : task.end()]
        new = set(_NUMBER.findall(asked)) - set(_NUMBER.findall(f"{question} {before}"))
        if SECOND_THOUGHTS.search(asked) or re.search(languages.DOUBT, asked):
            continue
        # With no answer stated yet, it takes more to tell a new task from a step.
        if (is_late and new) or (question and "=" in before and task[0] in "?？" and len(new) > 1):
            yield start
