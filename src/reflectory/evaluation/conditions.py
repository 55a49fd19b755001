"""How a model was tested. Two results can be compared only if that was the same for both."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from reflectory.engine.chat.templates import ChatSettings
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.storage import read_json, write_json
from reflectory.tasks.graders.dispatch import as_graded, grade_replies
from reflectory.tasks.problems import Attempt, Problem

CONDITIONS = "conditions.json"  # beside a model's responses

# They change how long a test takes, or which random draws it gets, but not what it measures.
_OF_REFERENCES = ("auto", "numeric", "math", "choice", "exact", "f1")
_HARMLESS = ("batch_rows", "seed")
_HARMLESS_IN_GRADING = ("concurrency", "retries", "timeout_seconds", "key_variable")
_LONGEST_SHOWN = 60  # characters of a value
_PIECES = ("grader", "environment", "tools")  # of a problem, which it holds as JSON


@dataclass(frozen=True)
class Conditions:
    params: dict[str, Any]  # `evaluation`, `chat` and `precision`
    code: str  # a hash of Reflectory's own
    # The user's graders and environments, by path. Two files that share a hash work alike.
    files: dict[str, list[str]]
    # By benchmark and problem id: what decides a grade, besides the question and its answer.
    problems: dict[str, dict[str, dict[str, Any]]]

    @classmethod
    def of(
        cls,
        params: Mapping[str, Any],
        code: str,
        files: Mapping[str, list[str]],
        benchmarks: Mapping[str, Sequence[Problem]],
    ) -> Self:
        problems = {
            name: {problem.id: _grading_of(problem) for problem in problems}
            for name, problems in benchmarks.items()
        }
        kept = {key: params[key] for key in ("evaluation", "chat", "precision")}
        return cls(kept, code, dict(files), problems)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**read_json(path))

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    def differences(self, other: "Conditions", shared: Mapping[str, Sequence[str]]) -> list[str]:
        """In words. `shared` has the ids of the problems that both answered, by benchmark."""
        found = [*_differing(self._settings(), other._settings())]
        for benchmark, ids in shared.items():
            by_key: dict[str, str] = {}
            for problem_id in ids:
                ours, theirs = (c.problems[benchmark][problem_id] for c in (self, other))
                if ours != theirs:
                    for key, words in _differing(self._grading(ours), other._grading(theirs)):
                        by_key.setdefault(key, words)
            found += [(f"{benchmark}'s {key}", words) for key, words in by_key.items()]
            if not all(_is_built_in(self.problems[benchmark][key]) for key in ids):
                found += [*self._unmatched(other, "first"), *other._unmatched(self, "second")]
        return list(dict.fromkeys(f"{what} {words}" for what, words in found))

    def regraded(self, benchmark: str, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Those that a built-in grader marked, as this version of it marks them."""
        known = self.problems[benchmark]
        problems = {
            row: Problem(
                attempt.question,
                attempt.answer,
                aliases=tuple(grading.get("aliases", ())),
                grader=grading.get("grader", ""),
            )
            for row, attempt in enumerate(attempts)
            if _is_built_in(grading := known[attempt.problem_id]) and not attempt.truncated
        }
        grades = grade_replies([*problems.values()], [attempts[row].response for row in problems])
        found = list(attempts)
        for (row, problem), grade in zip(problems.items(), grades, strict=True):
            marked = as_graded(problem, found[row].response, False, found[row].tokens, grade)
            found[row] = replace(
                marked, problem_id=found[row].problem_id, measure=found[row].measure
            )
        return found

    def _settings(self) -> dict[str, Any]:
        """With today's defaults for the keys that an earlier version did not have."""
        evaluation = Evaluation().model_dump(mode="json") | self.params["evaluation"]
        unused = (*_HARMLESS, *(() if evaluation["temperature"] else ("top_p",)))
        return {
            "evaluation": {key: value for key, value in evaluation.items() if key not in unused},
            "chat": ChatSettings().model_dump(mode="json") | self.params["chat"],
            "precision": self.params["precision"],
        }

    def _grading(self, grading: Mapping[str, Any]) -> dict[str, Any]:
        """A file goes by its name alone, since two workspaces keep it in different places."""

        def tidied(value: Any) -> Any:
            if isinstance(value, dict):
                return {k: tidied(v) for k, v in value.items() if k not in _HARMLESS_IN_GRADING}
            is_path = isinstance(value, str) and (value in self.files or ".py:" in value)
            return PurePosixPath(value).name if is_path else value

        pieces = {key: tidied(json.loads(grading.get(key, "{}"))) for key in _PIECES}
        return {**grading, **pieces, "tools": pieces["tools"] or None}

    def _unmatched(self, other: "Conditions", side: str) -> Iterator[tuple[str, str]]:
        """Its files that the other lacks or has with other contents, and that in words."""
        # Otherwise a file may be a further benchmark's, or one that only a later version finds.
        lists_match = self.code == other.code and self.problems.keys() == other.problems.keys()
        for path, hashes in self.files.items():
            name = PurePosixPath(path).name
            namesakes = [own for p, own in other.files.items() if PurePosixPath(p).name == name]
            if namesakes and all(set(hashes).isdisjoint(own) for own in namesakes):
                yield f"the file {path}", "has other contents"
            elif not namesakes and lists_match:
                yield f"the file {path}", f"is used only by the {side}"


def _grading_of(problem: Problem) -> dict[str, Any]:
    def hashed(text: str | None) -> str | None:
        return text and hashlib.sha256(text.encode()).hexdigest()[:16]

    found = {key: getattr(problem, key) for key in _PIECES}
    found |= {"aliases": sorted(problem.aliases), "row_hash": hashed(problem.row)}
    found |= {"feedback_hash": problem.is_ranked and hashed(problem.feedback)}
    return {key: value for key, value in found.items() if value}


def _is_built_in(grading: Mapping[str, Any]) -> bool:
    """Whether it is graded by Reflectory's code alone, from the reply and the references."""
    name = json.loads(grading.get("grader", "{}")).get("name", "auto")
    return name in _OF_REFERENCES and not grading.keys() & {"environment", "feedback_hash"}


def _differing(ours: Any, theirs: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted key that has two values, and those in words."""
    if ours == theirs:
        return
    if all(side is None or isinstance(side, dict) for side in (ours, theirs)):
        ours, theirs = ours or {}, theirs or {}
        for name in ours | theirs:
            yield from _differing(ours.get(name), theirs.get(name), f"{key}.{name}".lstrip("."))
    else:
        yield key, f"is {_shown(ours)} in the first and {_shown(theirs)} in the second"


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"
