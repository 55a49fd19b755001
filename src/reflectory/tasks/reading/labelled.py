"""Files for classification, in which each row is a text and its label."""

from collections.abc import Iterable, Sequence

from reflectory.tasks.reading.chats import as_chat
from reflectory.tasks.reading.fields import Columns, Finder, Row, plain_key

# In order of preference. In other files, these name passages and facts about the row.
_TEXTS = "text sentence utterance utt message review tweet comment content ticket email"
_LABELS = "labeltext labelname label intent class category sentiment emotion topic team queue"
_SURELY_LABELS = "intent class"  # even beside a question
_REFERENCES = "answer", "solution", "aliases"


def text_and_label(keys: Sequence[str]) -> list[str]:
    """The two columns, if there are both."""
    texts, labels = _named(keys, _TEXTS), _named(keys, _LABELS)
    return [texts[0], labels[0]] if texts and labels else []


def with_label_columns(columns: Columns, first_rows: Sequence[Row], needs_answer: bool) -> Columns:
    """Name the text and the label, in a file that lacks a question or an answer without them."""
    finder, keys = Finder(columns), [*dict.fromkeys(key for row in first_rows for key in row)]
    ignored = set(map(plain_key, columns.ignore))
    keys = [key for key in keys if plain_key(key) not in ignored]

    def has(*roles: str) -> bool:
        return any(finder.fields(row, role) for role in roles for row in first_rows)

    if has("reply"):  # a label then judges it
        return columns
    if columns.question or has("question"):
        sure = _named(keys, _SURELY_LABELS)
        if not (sure and needs_answer) or columns.answer or has(*_REFERENCES):
            return columns
        if any(as_chat(value) for _, value in finder.fields(first_rows[0], "question")):
            return columns  # its last turn may be the reply
        return columns.model_copy(update={"answer": (sure[0],)})
    texts, labels = _named(keys, _TEXTS), _named(keys, _LABELS)
    if not texts or not (labels or columns.answer):
        return columns
    if any(
        as_chat(value, is_whole=True) for _, value in finder.fields(first_rows[0], "transcript")
    ):
        return columns
    named: dict[str, tuple[str, ...]] = {"question": (texts[0],)}
    given = (finder.fields(row, role) for role in _REFERENCES for row in first_rows)
    has_reference = any(key not in labels for fields in given for key, _ in fields)
    if not (columns.answer or has_reference):  # beside a reference, a category is only a tag
        # A second label, such as the number of the class, would be taken for a verdict.
        spare = [key for key in labels[1:] if plain_key(key) == "label"]
        named |= {"answer": (labels[0],), "ignore": (*columns.ignore, *spare)}
    return columns.model_copy(update=named)


def _named(keys: Iterable[str], names: str) -> list[str]:
    plain = {plain_key(key): key for key in keys}
    return [plain[name] for name in names.split() if name in plain]
