"""From sources of problems to clean train, validation and test sets."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, compress
from pathlib import Path
from typing import Literal

from reflectory.errors import ReflectoryError
from reflectory.images import store
from reflectory.images.references import Reference, images_in
from reflectory.progress import note
from reflectory.seeding import derive_seed
from reflectory.storage import write_json
from reflectory.tables import read_table, write_table
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.data.quizzes import in_quizzes
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.sources import Source
from reflectory.tasks.data.splits import DROPPED, HELD_OUT, RESERVED
from reflectory.tasks.grading.equality import Equality
from reflectory.tasks.labels import turns_by_answer
from reflectory.tasks.problems import Problem
from reflectory.tasks.reading.entries import Entry

EXAMPLES_PER_REASON = 20
TOO_LONG = "too_long"

# The splits, by name -> the split and index of each problem that a model cannot take, and why
FindTooLong = Callable[[Mapping[str, Sequence[Problem]]], Iterable[tuple[str, int, str]]]


@dataclass(frozen=True, slots=True)
class Dropped:
    source: str
    reason: str
    place: str
    question: str
    answer: str | None = None
    other: str | None = None  # the kept copy's place, the test question, or the lengths


@dataclass(slots=True)
class _Candidate:
    source: str
    entry: Entry
    asked: Problem  # only the conversation, and its source

    @property
    def id(self) -> str:
        return self.asked.id

    @property
    def can_be_tested(self) -> bool:
        return self.entry.answer is not None or self.entry.is_ranked


def read_reserved(folder: Path) -> TestProblems:
    return TestProblems(read_table(folder / RESERVED, Problem))


def curate(
    settings: DataSettings, folder: Path, too_long: FindTooLong = lambda _: ()
) -> dict[str, int]:
    """Write the splits and a list of every dropped row; return the counts."""
    curation = _Curation(settings)
    with store.collecting_in(folder / store.FOLDER):
        tests = {f"test/{name}": curation.benchmark(name) for name in settings.test}
        splits = curation.that_fit(curation.training_splits() | tests, too_long)
    _keep_only_images_of(chain(*splits.values(), curation.reserved), folder / store.FOLDER)
    for name, problems in splits.items():
        write_table(folder / f"{name}.parquet", Problem, problems)
    write_table(folder / RESERVED, Problem, curation.reserved)
    write_table(folder / DROPPED, Dropped, curation.dropped)

    counts, examples = Counter({name: len(problems) for name, problems in splits.items()}), []
    for row in curation.dropped:
        counts[reason := f"dropped/{row.reason}"] += 1
        examples += [asdict(row)] if counts[reason] <= EXAMPLES_PER_REASON else []
        if counts[reason] == 1:
            first = f"{row.place} ({row.other})" if row.reason == TOO_LONG else row.place
            note(f"Dropped as {row.reason}, first: {first}. All are in {folder / DROPPED}.")
    counts.update(+Counter(not_chosen=curation.not_chosen))
    write_json(folder / "curation.json", {"counts": counts, "dropped": examples})
    return dict(counts)


def _keep_only_images_of(problems: Iterable[Problem], folder: Path) -> None:
    shown = (one for p in problems for one in (*p.images, *images_in("".join(p.dialogue))))
    needed = {Reference.of(image).sha256 for image in shown}
    folder.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        if file.name not in needed:
            file.unlink()
    (folder / ".keep").touch()  # DVC warns of an empty folder


def _require_controls_apart(loaded: Sequence[_Candidate], sources: dict[str, Source]) -> None:
    """Under one question, a shuffled row would contradict the real row whose image it took."""
    real = {c.id: c.source for c in loaded if not sources[c.source].shuffle_images}
    for clash in (c for c in loaded if sources[c.source].shuffle_images and c.id in real):
        if clash.asked.images:
            raise ReflectoryError(
                f"data.train.{clash.source} shuffles images that data.train.{real[clash.id]} shows "
                "with the same question, so their answers would conflict. Give it other rows, or "
                "train the control in a workspace of its own."
            )


@dataclass
class _Curation:
    settings: DataSettings
    dropped: list[Dropped] = field(default_factory=list)
    reserved: list[Problem] = field(default_factory=list)
    not_chosen: int = 0  # usable, but beyond a source's `problems` or `per_answer`

    def benchmark(self, name: str) -> list[_Candidate]:
        source = self.settings.test[name]
        loaded = self._load(name, source, for_test=True)
        # The whole benchmark stays out of training, also the part that is not evaluated.
        self.reserved += [c.asked for c in loaded if c.entry.question]
        usable = self._distinct(loaded if source.generator else self._shuffled(loaded))
        usable = [c for c in usable if c.can_be_tested or self._drop(c, "no_answer")]
        if not usable:
            raise ReflectoryError(f"data.test.{name} has no usable problem: {self._why(name)}.")
        return [*self._chosen(_stratified(usable, {name: source}), {name: source})]

    def training_splits(self) -> dict[str, list[_Candidate]]:
        settings, sources = self.settings, self.settings.train
        loaded = [c for name, s in sources.items() for c in self._load(name, s, for_test=False)]
        _require_controls_apart(loaded, sources)
        tested, wanted = settings.held_out_problems, settings.validation_problems
        guard = TestProblems(self.reserved)
        distinct = self._distinct(self._shuffled(loaded))
        if any(c.can_be_tested and not c.entry.is_ranked for c in distinct):
            for candidate in distinct:  # what is set aside must all be tested in one way
                candidate.entry.is_ranked = False
        for name in sources:
            guard.expect_problems([c.asked for c in distinct if c.source == name], name)
        clean = self._apart_from(guard, _stratified(distinct, sources))
        pool, unanswered = self._chosen(clean, sources), list[_Candidate]()

        def set_aside(count: int) -> list[_Candidate]:
            taken: list[_Candidate] = []
            while len(taken) < count and (candidate := next(pool, None)):
                (taken if candidate.can_be_tested else unanswered).append(candidate)
            return taken

        # The pool is lazy, so the rest of it is also checked against what is held out here.
        held_out = set_aside(tested)
        guard.add(c.asked for c in held_out)
        validation = set_aside(wanted)
        if validation and any(c.asked.is_conversation for c in distinct):
            guard.add(c.asked for c in validation)  # a chat that goes on from one holds its reply
        train = [*self._apart_from(guard, unanswered), *pool]
        self.reserved += [c.asked for c in held_out + validation]

        left = Counter(c.source for split in (held_out, validation, train) for c in split)
        for name in sources.keys() - left.keys():
            if not left or sources[name].weight:
                raise ReflectoryError(f"data.train.{name} has no problem left: {self._why(name)}.")
        if len(held_out + validation) < tested + wanted or (sources and not train):
            raise ReflectoryError(
                f"data: {left.total()} training problems are left after removing duplicates and "
                f"test problems. Those with answers are too few to set aside {tested + wanted} "
                "(validation_problems + held_out_problems) and still train."
            )
        for key, taken in {
            "held_out_problems": held_out,
            "validation_problems": validation,
        }.items():
            rated = [replies for c in taken if c.entry.is_ranked for replies in c.entry.feedback]
            if rated and not all(any(side) for side in zip(*rated, strict=True)):
                raise ReflectoryError(
                    f"data.{key}: the thumbs that were set aside are all up or all down, so no "
                    "two can be ranked. Set more of them aside."
                )
        splits = {"train": train, "validation": validation}
        return splits | ({f"test/{HELD_OUT}": held_out} if tested else {})

    def that_fit(
        self, splits: dict[str, list[_Candidate]], too_long: FindTooLong
    ) -> dict[str, list[Problem]]:
        """This comes last, so that a problem which is too long moves no other between splits."""
        settings = self.settings
        benchmarks = {f"test/{name}": {name: source} for name, source in settings.test.items()}
        problems, splits = {}, dict(splits)
        for name, split in splits.items():
            singly = self._problems(split, benchmarks.get(name, settings.train))
            made = in_quizzes(singly, settings.seed, f"the {name} split", name == "train")
            problems[name], splits[name] = [*made.values()], [split[place] for place in made]
        reasons: dict[str, dict[int, str]] = defaultdict(dict)
        for name, index, why in too_long(problems):
            reasons[name][index] = why
            self._drop(splits[name][index], TOO_LONG, why)
        for name, dropped in reasons.items():
            problems[name] = [p for index, p in enumerate(problems[name]) if index not in dropped]
            left = {problem.source for problem in problems[name]}
            for index, why in dropped.items():
                lost = splits[name][index]
                is_needed = name == "train" and settings.train[lost.source].weight
                if not left or (is_needed and lost.source not in left):
                    raise ReflectoryError(
                        f"data: every problem of '{lost.source}' in the {name} split is too long, "
                        f"such as {lost.entry.place}: {why}. Lower max_new_tokens, shorten the "
                        "problems, or use a model with a longer context."
                    )
        return problems

    def _load(self, name: str, source: Source, for_test: bool) -> list[_Candidate]:
        entries, grader = source.load(self.settings.seed, for_test), source.chosen_grader
        for entry in entries:
            if entry.answer and not entry.fault and not grader.can_use(entry.answer):
                entry.fault = "unreadable_answer"
        sound = [entry for entry in entries if not entry.fault]
        graded = [e.as_problem(answer=e.answer, solution=e.solution, row=e.row) for e in sound]
        for entry in compress(sound, grader.unusable(graded)):
            entry.fault = "cannot_be_graded"
        return [_Candidate(name, e, e.as_problem(source=name, feedback="")) for e in entries]

    def _shuffled(self, candidates: list[_Candidate]) -> list[_Candidate]:
        # Ordering by a hash keeps most problems in their split when rows are added or reordered.
        seed = self.settings.seed
        return sorted(candidates, key=lambda c: 2 * derive_seed(seed, c.id) + (not c.entry.answer))

    def _distinct(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """The first sound copy of each question, unless the copies disagree on its answer.

        It gets the pairs and thumbs of all the copies, so that no split has only some of them.
        """
        first: dict[str, _Candidate] = {}
        copies = []
        for candidate in candidates:
            if candidate.entry.fault:
                self._drop(candidate, candidate.entry.fault)
            elif first.setdefault(candidate.id, candidate) is not candidate:
                entry, kept = candidate.entry, first[candidate.id].entry
                new = tuple(replies for replies in entry.feedback if replies not in kept.feedback)
                kept.feedback += new
                if new and entry.is_ranked and (kept.is_ranked or kept.answer is None):
                    # Here an answer was only inferred from a good reply.
                    kept.is_ranked, kept.answer = (
                        True,
                        None if _disagree(entry, kept) else kept.answer,
                    )
                else:
                    copies.append((candidate, kept))
        disputed = {copy.id: copy for copy, kept in copies if _disagree(copy.entry, kept)}
        for copy, kept in copies:
            self._drop(
                copy, "conflicting_answers" if copy.id in disputed else "duplicate", kept.place
            )
        for key, copy in disputed.items():
            self._drop(first.pop(key), "conflicting_answers", copy.entry.place)
        return list(first.values())

    def _apart_from(
        self, guard: TestProblems, candidates: list[_Candidate]
    ) -> Iterator[_Candidate]:
        for candidate in candidates:
            if objection := guard.objection_to(candidate.asked, candidate.source):
                self._drop(candidate, objection[0], objection[1].question)
            else:
                yield candidate

    def _chosen(
        self, candidates: Iterable[_Candidate], sources: dict[str, Source]
    ) -> Iterator[_Candidate]:
        room = {name: source.problems or math.inf for name, source in sources.items()}
        taken = Counter[tuple[str, str | None]]()
        for candidate in candidates:
            name, kind = candidate.source, (candidate.source, candidate.entry.answer)
            if room[name] > 0 and taken[kind] < (sources[name].per_answer or math.inf):
                room[name] -= 1
                taken[kind] += 1
                yield candidate
            else:
                self.not_chosen += 1

    def _problems(
        self, candidates: Iterable[_Candidate], sources: dict[str, Source]
    ) -> list[Problem]:
        graders = {name: source.chosen_grader.stored for name, source in sources.items()}
        worlds = {n: s.environment.stored if s.environment else "" for n, s in sources.items()}

        def problem(name: str, entry: Entry) -> Problem:
            source = sources[name]
            return entry.as_problem(
                answer=entry.answer,
                solution=entry.solution,
                domain=entry.domain or source.domain or name,
                aliases=entry.aliases,
                grader=graders[name],
                row=entry.row,
                source=name,
                weight=source.weight,
                environment=worlds[name],
                tools=source.tools or entry.tools,
                dialogue=entry.dialogue,
            )

        return [problem(candidate.source, candidate.entry) for candidate in candidates]

    def _drop(self, candidate: _Candidate, reason: str, other: str | None = None) -> Literal[False]:
        entry = candidate.entry
        row = Dropped(candidate.source, reason, entry.place, entry.question, entry.answer, other)
        self.dropped.append(row)
        return False

    def _why(self, source: str) -> str:
        reasons = Counter(row.reason for row in self.dropped if row.source == source)
        return ", ".join(f"{count:,} dropped as {reason}" for reason, count in reasons.items())


def _stratified(candidates: list[_Candidate], sources: dict[str, Source]) -> list[_Candidate]:
    """If only shuffled, those that are set aside would use up a common answer's `per_answer`."""
    ordered = list(candidates)
    for name, most in ((n, s.per_answer) for n, s in sources.items() if s.per_answer):
        places = [place for place, candidate in enumerate(candidates) if candidate.source == name]
        turns = turns_by_answer([candidates[place].entry.answer for place in places], most)
        for place, (_, chosen) in zip(places, sorted(zip(turns, places, strict=True)), strict=True):
            ordered[place] = candidates[chosen]
    return ordered


def _disagree(one: Entry, other: Entry) -> bool:
    if not one.answer or not other.answer or one.answer == other.answer:
        return False
    same = Equality(algebra=lambda *_: False)
    pairs = ((a, b) for a in (one.answer, *one.aliases) for b in (other.answer, *other.aliases))
    return not any(same(a, b) or same(b, a) for a, b in pairs)
