"""Hindsight skills: a procedure drawn from a success, or a warning from a failure."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from reflectory.endpoints import Endpoint
from reflectory.engine.generation.generator import Generator
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import Ending
from reflectory.mining.text import MIN_WORDS, content_words, is_degenerate
from reflectory.mining.traces import DEMONSTRATIONS, TracesName, read_attempts
from reflectory.mining.writers import (
    ShortSampling,
    TextGenerator,
    find_text_generator,
    write_briefly,
)
from reflectory.settings import Settings
from reflectory.storage import read_json, write_json
from reflectory.tables import read_table, write_table
from reflectory.tasks.grading.choice_reader import letters_of, options_in, truth_values_like
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.grading.words import normalised
from reflectory.tasks.numbers import NUMBER, parse_number
from reflectory.tasks.problems import Attempt, Problem, user_message
from reflectory.tasks.prompts import Context, in_context, with_placeholders

SKILLS = "skills.parquet"
ANALYSIS = "analysis.json"

EpisodeWording = Annotated[str, with_placeholders("question", "attempt")]
_LIST_MARKER = re.compile(r"^\s*(?:\d+[.)]|[-*])\s+", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=\n)|(?<=[.!?] )")  # each keeps the space or line end after it


@dataclass(frozen=True)
class Skill:
    problem_id: str
    from_success: bool
    text: str


@dataclass(frozen=True)
class Rejected:
    reason: Literal["malformed", "leaks_answer"]


class Analysis(Settings):
    """How a model is asked for a skill or a hint."""

    success: EpisodeWording = (
        "Problem: {question}\nAttempt: {attempt}\n\n"
        "The attempt is right. In one sentence with no numbers, give its method."
    )
    """The prompt that asks about a correct attempt, with `{question}` and `{attempt}`."""
    failure: EpisodeWording = (
        "Problem: {question}\nAttempt: {attempt}\n\n"
        "The attempt is wrong. In one sentence with no numbers, say what to do differently."
    )
    """The prompt that asks about a wrong attempt, with `{question}` and `{attempt}`."""
    opening: str = "In problems like this,"
    """The first words of every skill. The model continues from them, which keeps a small model on
    the task."""
    sampling: ShortSampling = ShortSampling()
    """How each skill or hint is sampled."""

    def message(self, episode: Attempt) -> Context:
        wording = self.success if episode.correct else self.failure
        return in_context(wording, "attempt", episode.response, question=episode.question)

    def write_skills(
        self,
        model: Generator | Endpoint,
        episodes: Sequence[Attempt],
        seed: int,
        label: str | None = None,
    ) -> list[Skill | Rejected]:
        """One result per episode. Identical episodes are analysed once."""
        distinct = list(dict.fromkeys(episodes))
        replies = self._replies(model, [self.message(e) for e in distinct], seed, label)
        written = {e: self.parse(*reply, e) for e, reply in zip(distinct, replies, strict=True)}
        return [written[episode] for episode in episodes]

    def _replies(
        self, model: Generator | Endpoint, messages: list[Context], seed: int, label: str | None
    ) -> list[tuple[str, Ending]]:
        """What follows the opening."""
        if isinstance(model, Endpoint):
            # Few servers let a reply be begun for them, so the opening is asked for.
            request = f"\n\nBegin with these words: {self.opening}" if self.opening else ""
            asked = [f"{message}{request}" for message in messages]
            replies = write_briefly(model, asked, None, self.sampling, seed, label, self.opening)
            rests = (visible_reply(r.text).strip().removeprefix(self.opening) for r in replies)
            return [
                (f" {rest.strip()}", Ending.TRUNCATED if reply.truncated else Ending.STOPPED)
                for rest, reply in zip(rests, replies, strict=True)
            ]
        chat, limit = model.chat, model.max_length - self.sampling.max_new_tokens
        prompts = [chat.encode_messages([user_message(m)], limit, self.opening) for m in messages]
        completions = model.generate(prompts, self.sampling, seed, label=label)
        # An opening is written after any thinking block. Without one, the model may think first.
        text_of = chat.decode if self.opening else chat.text_of_reply
        return [(text_of(made.tokens), made.ending) for made in completions]

    def parse(self, reply: str, ending: Ending, episode: Attempt) -> Skill | Rejected:
        """Keep the reply's whole sentences that do not give the answer away."""
        text = _LIST_MARKER.sub("", self.opening + visible_reply(reply))
        lines = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
        sentences = _SENTENCE_END.split(lines)
        if ending is Ending.TRUNCATED and not re.search(r"\D[.!?]$", sentences[-1]):
            sentences.pop()
        if is_degenerate("".join(sentences)):
            return Rejected("malformed")
        safe = [sentence for sentence in sentences if not _states(episode.answer, sentence)]
        skill = "".join(safe).strip()
        if content_words(skill.removeprefix(self.opening)) < MIN_WORDS:
            return Rejected("malformed" if safe == sentences else "leaks_answer")
        return Skill(episode.problem_id, bool(episode.correct), skill)


def gives_away(problem: Problem, text: str) -> bool:
    options = options_in(problem.question)
    chosen = (options.get(letter) for letter in letters_of(problem.answer or ""))
    return any(_states(answer, text) for answer in (problem.answer, *problem.aliases, *chosen))


def _states(answer: str | None, sentence: str) -> bool:
    if not answer:
        return False
    if (value := parse_number(answer)) is not None:
        return any(parse_number(number) == value for number in NUMBER.findall(sentence))
    if re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", sentence):
        return True
    # A grader accepts other spellings too. But "a" and "no" are also ordinary words.
    spelt, said = (" ".join(["", *normalised(text), ""]) for text in (answer, sentence))
    return len(answer) > 1 and not truth_values_like(answer) and spelt in said


class Skills(Settings):
    """Short pieces of advice that a model writes about stored attempts, both right and wrong."""

    kind: Literal["skills"]
    traces: TracesName
    """The entry of `traces` that holds attempts by the student's starting model."""
    annotator: TextGenerator
    """The model or endpoint that writes the skills."""
    analysis: Analysis = Field(default_factory=Analysis)
    """How the annotator is asked. The method `seed` asks its own policy in the same way."""
    seed: int = 0
    """The random seed for sampling the skills."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        attempts = read_attempts(resources.folder(self.traces))
        episodes = [attempt for attempt in attempts if attempt.has_verdict]
        annotator = find_text_generator(self.annotator, resources)
        results = self.analysis.write_skills(annotator, episodes, self.seed, "Writing skills")
        kept = [(e, s) for e, s in zip(episodes, results, strict=True) if isinstance(s, Skill)]
        write_table(out / SKILLS, Skill, [skill for _, skill in kept])
        examples = [Problem(str(self.analysis.message(e)), solution=s.text) for e, s in kept]
        write_table(out / DEMONSTRATIONS, Problem, examples)
        write_json(out / ANALYSIS, self.analysis.model_dump())

        counts = Counter(kept=len(kept), from_success=sum(skill.from_success for _, skill in kept))
        counts.update(f"dropped/{r.reason}" for r in results if isinstance(r, Rejected))
        counts.update("dropped/ungraded" for attempt in attempts if not attempt.has_verdict)
        return counts


def read_analysis(folder: Path) -> Analysis:
    return Analysis.model_validate(read_json(folder / ANALYSIS))


def read_skills(folder: Path) -> dict[str, list[str]]:
    """The text of each skill, by problem id."""
    texts = defaultdict(list)
    for skill in read_table(folder / SKILLS, Skill):
        texts[skill.problem_id].append(skill.text)
    return dict(texts)
