"""Time the curation of a million word problems of GSM8K's length, with worked solutions."""

import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.workspace.commands import collect_garbage_rarely

TEST_PROBLEMS = 2000


def write_problems(path: Path, count: int, seed: int) -> None:
    draw, letters = random.Random(seed), "etaoinshrdlu"
    words = ["".join(random.Random(n).choices(letters, k=2 + n % 5)) for n in range(5000)]
    # As in English, a few words make up most of the text.
    text = draw.choices(words, [1 / rank for rank in range(1, 5001)], k=1_000_000)

    def sentence() -> str:
        start = draw.randrange(len(text) - 15)
        return f"{' '.join(text[start : start + 15])} {draw.randrange(500)}."

    with path.open("w") as file:
        for _ in range(count):
            question, solution = (" ".join(sentence() for _ in range(n)) for n in (3, 4))
            row = {"question": question, "answer": f"{solution}\n#### {draw.randrange(999)}"}
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train, test = Path(scratch, "train.jsonl"), Path(scratch, "test.jsonl")
        write_problems(train, int(sys.argv[1]) if sys.argv[1:] else 1_000_000, seed=0)
        write_problems(test, TEST_PROBLEMS, seed=1)
        sources = {"train": {"a": {"file": str(train)}}, "test": {"b": {"file": str(test)}}}
        collect_garbage_rarely()  # as every stage does
        started = time.perf_counter()
        counts = curate(DataSettings(**sources, held_out_problems=500), Path(scratch))
        seconds = time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{train.stat().st_size / 1e6:.0f} MB in {seconds:.0f} s and {peak:.1f} GB: {counts}")
