"""Reading which options a statement chooses: lettered ones, or yes and no."""

import re
from dataclasses import dataclass
from functools import cached_property

from reflectory.tasks.grading import languages
from reflectory.tasks.grading.notation import tidied
from reflectory.tasks.grading.statements import Form, Statement
from reflectory.tasks.grading.text_reader import readings
from reflectory.tasks.grading.words import normalised

UNKNOWN = "?"  # an alternative that is none of the options
MOST_LETTERS = 20  # in one statement

_OPTION = re.compile(r"(?:^|(?<=\s))\(?([A-J])[).:] *(.+?)(?=\s+\(?[A-J][).:]|\s*$)", re.MULTILINE)
_OPTION_LINE = re.compile(r"^[-*( ]{0,4}([A-J])\**[).:]", re.MULTILINE)
_CONNECTIVE = rf"{languages.OR}|{languages.AND}|{languages.BECAUSE}|{languages.IS}"
# "A" and "I" are also words, and small letters count only in brackets or alone.
_LETTER = re.compile(
    rf"(?<![\w'’°])(?:[B-HJ]|A(?! (?!{_CONNECTIVE}|but|as|seems|would)[a-z]{{2}})|I(?! [a-z]|['’])"
    r"|(?<=\()[a-j](?=\))|^[a-j](?=[.)]|$|, [a-j]\b| (?:or|and) )|(?<=[a-j], )[a-j]$)(?![\w'’])"
    r"(?![+#]+(?!\w)|-\.?$)"  # C++ and the grade A- are no options
)
_FILLERS = "(?i:options?|choices?|both|either|la|opción)|选项"
_LISTED = rf"(?:\W|{languages.OR}|{languages.AND}|{_FILLERS})*+"
_OPENS = re.compile(
    rf"{_LISTED}(?:(?:probably|clearly|therefore|so|thus|letter)\W+{_LISTED})?", re.I
)
_LEADS_TO_CHOICE = re.compile(
    rf"(?:{languages.IS}|\b(?:choose|pick|select|go with|option|choice|so|thus|therefore)"
    rf"|选择?|[:(]){_LISTED}$",
    re.I,
)
_DESCRIBED = re.compile(rf"\)? (?!{languages.BECAUSE}|but\b|as\b|{languages.OR})[a-z]")
_CALLED_RIGHT = re.compile(rf"\)? ?(?:\w+ ){{0,4}}?{languages.RIGHT}|\)? {languages.ALSO_RIGHT}")
_DISMISSES = re.compile(rf"{languages.NOT}|{languages.WRONG}|\btoo\b")
_STARTS_REMARK = re.compile(
    rf"{languages.IS}|{languages.BECAUSE}"
    r"|\b(?:than|unlike|while|whereas|both|all|as(?! well)(?<!well as))\b",
    re.IGNORECASE,
)
_OFFERS = re.compile(
    rf"(?:{languages.DOUBT}|{languages.OR}|\b(?i:also|so is|as is)\b)(?:\W|\b(?:be|is|it's|it)\b)*$"
)
_ALTERNATIVE = re.compile(f"{languages.OR}|{languages.DOUBT}|^-$")
TRUTH_VALUES = [("yes", "no"), ("true", "false")]


def options_in(question: str) -> dict[str, str]:
    return dict(_OPTION.findall(question[-4000:]))


def letters_of(answer: str) -> set[str]:
    """The options that a reference names, as "B", "(b) 12", "AC" and "A, C" do. Often none."""
    text = re.sub(r"\\text|[{}*\"'\[\]]", "", tidied(answer)).strip()
    if re.fullmatch(rf"[A-J]+|\(?[A-Ja-j]\)?(?:(?:[,;&| ]|{languages.AND})+\(?[A-Ja-j]\)?)*", text):
        return set(re.findall("[A-J]", re.sub(languages.AND + r"(?<!\b[eE])", "", text).upper()))
    labelled = re.fullmatch(r"(?i:option |choice )?\(?([A-Ja-j])(?:[).:].*)?", text)
    return {labelled[1].upper()} if labelled else set()


def names_options(answer: str, question: str) -> bool:
    """A capital letter always does. "c", "AB" or "(A, B)" may be a formula, if no option is so."""
    letters, options = letters_of(answer), options_in(question)
    if re.fullmatch(r"\(?[A-J]\)?|[A-J](?:(?:, ?|,? and )[A-J])+", tidied(answer)):
        return True
    return bool(letters) and len(options) > 1 and letters <= options.keys()


@dataclass(frozen=True)
class ChoiceReader:
    """Its values are letters in a row, such as "AC"."""

    options: dict[str, str]
    reply: str

    def read(self, statement: Statement) -> str:
        text = self._without_option_texts(statement.text)
        if statement.form is Form.PLAIN and len(self._listed) > 1 and _OPTION_LINE.match(text):
            if _CALLED_RIGHT.search(text) and not _DISMISSES.search(text):
                return text.lstrip("-*( ")[0]
            # It goes through the options, and the last is only the last.
            return "".join(sorted(self._listed)) if self.is_bare(statement.text) else ""
        if re.fullmatch(r"[A-J]{2,}", run := text.strip(". ")) and sorted(set(run)) == list(run):
            return run
        if len(letters := list(_LETTER.finditer(text))) > MOST_LETTERS:
            return UNKNOWN
        for place, letter in enumerate(letters):
            if _is_chosen(letter, statement.form):
                # In "A. Paris", the text may be that of another option.
                label = re.match(r"[).:]+ (\S+(?: \S+)?)$", text[letter.end() :])
                described = self._by_text(label[1]) if label else ""
                return "".join(sorted({*_with_companions(letters[place:]), *described}))
        return self._by_text(statement.text) or (UNKNOWN if statement.form is Form.MARKED else "")

    def is_bare(self, text: str) -> bool:
        rest = _LETTER.sub("", text := self._without_option_texts(text))
        most_words = 0 if self.options else 1  # of an option's text that is not known here
        is_brief = len(re.findall(r"\w+", rest)) <= most_words
        return rest != text and is_brief and not _DISMISSES.search(text)

    def _without_option_texts(self, text: str) -> str:
        """An option's own text may hold letters, as "Both A and B" does."""
        text = re.sub(r"\\text\w*|[{}*\"“”]", "", tidied(languages.with_spaces(text))).strip()
        for letter, own in self._texts.items():
            label = rf"(\b{letter}\b[).:]?)[-—,:( ]+(?:or )?"
            text = re.sub(rf"{label}(?i:{re.escape(own)})(?!\w)\)?", r"\1", text)
        return text

    def _by_text(self, text: str) -> str:
        for reading in dict.fromkeys(readings(text) if self.options else ()):
            words = normalised(tidied(reading))
            if len(named := [letter for letter, own in self._words.items() if own == words]) == 1:
                return named[0]
        return ""

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {letter: tidied(text) for letter, text in self.options.items()}

    @cached_property
    def _words(self) -> dict[str, list[str]]:
        return {letter: normalised(text) for letter, text in self._texts.items()}

    @cached_property
    def _listed(self) -> set[str]:
        return set(_OPTION_LINE.findall(self.reply))


def _rest_after(letter: re.Match[str]) -> str:
    """What follows a letter, and any others that are listed with it."""
    return re.sub(rf"^(?:(?!\)?\.){_LISTED}[A-J]\b)*+", "", letter.string[letter.end() :])


def _is_chosen(letter: re.Match[str], form: Form) -> bool:
    before, rest = letter.string[: letter.start()], _rest_after(letter)
    clause = re.split(rf"[,.;]|{languages.BECAUSE}", rest)[0]
    if _DISMISSES.search(re.split("[,.;]", before)[-1]) or _DISMISSES.search(clause):
        return False
    if _OPENS.fullmatch(before) and form > Form.PLAIN:
        return True
    if _CALLED_RIGHT.match(rest):
        return True
    is_led_to = _OPENS.fullmatch(before) or _LEADS_TO_CHOICE.search(before)
    is_dismissed = _OPENS.fullmatch(before) and _DISMISSES.search(rest)
    return bool(is_led_to and not is_dismissed and not _DESCRIBED.match(rest))


def _with_companions(letters: list[re.Match[str]]) -> set[str]:
    """The first letter, and those that are listed or offered with it rather than remarked on."""
    last, *others = letters
    chosen, text = {last[0].upper()}, last.string
    for letter in others:
        gap, rest = text[last.end() : letter.start()], _rest_after(letter)
        is_label = re.match(r"[).:] \w", text[letter.end() :])
        opens_sentence = (
            "." in gap and not is_label and (_DESCRIBED.match(rest) or not _OPENS.fullmatch(gap))
        )
        is_remark = opens_sentence or _STARTS_REMARK.search(gap)
        is_offered = _OFFERS.search(gap) or _CALLED_RIGHT.match(rest)
        clause = re.split("[,.;]", gap)[-1] + re.split("[,.;]", rest)[0]
        if (is_offered or not is_remark) and not _DISMISSES.search(clause):
            chosen.add(letter[0].upper())
            if letter[0] != last[0] and _ALTERNATIVE.search(gap):
                chosen.add(UNKNOWN)  # "A or C" does not select both
            last = letter
    is_open_ended = re.match(rf"\W*{languages.OR}", text[last.end() :])
    return chosen | {UNKNOWN} if is_open_ended else chosen


def truth_values_like(answer: str) -> tuple[str, str] | None:
    return next((pair for pair in TRUTH_VALUES if " ".join(normalised(answer)) in pair), None)


@dataclass(frozen=True)
class TruthReader:
    """For yes and no, or true and false, which are also ordinary words."""

    words: tuple[str, str]
    reply: str

    def read(self, statement: Statement) -> str:
        text = re.sub(r"\\text\w*|[{}*\"'“”$]", "", statement.text).strip().casefold()
        found = list(self._word.finditer(text))
        if not found:
            return text if statement.form is Form.MARKED else ""
        before = text[: found[0].start()]
        # After "False.", "the converse is true" is a remark.
        may_conclude = statement.form > Form.PLAIN or not self._word.match(self._opening)
        is_led_to = may_conclude and re.search(rf"(?:{languages.IS}|\bso|\bsay|[:,]) ?$", before)
        if may_conclude and re.search(languages.NOT, re.split("[,;]", before)[-1]):
            return f"not {found[0][0]}"
        if re.search(r"\w", before) and not is_led_to:
            return ""
        if re.match(r"\W*(?:or|and)\b.*\bnot\W*$", text[found[0].end() :]):
            return UNKNOWN
        rivals = [
            word[0]
            for word in found
            if re.fullmatch(_LISTED, gap := text[found[0].end() : word.start()])
            or _OFFERS.search(gap)
        ]
        return " or ".join(dict.fromkeys(rivals))

    def is_bare(self, text: str) -> bool:
        return " ".join(normalised(text)) in self.words

    @property
    def _opening(self) -> str:
        return self.reply.lstrip("* \n")[:40].casefold()

    @cached_property
    def _word(self) -> re.Pattern[str]:
        goes_on = r"(?! (?!(?:or|and|but|because|since|as|it|they|he|she|there|maybe)\b)\w)"
        return re.compile(rf"\b(?:{'|'.join(self.words)})\b(?!-\w){goes_on}")
