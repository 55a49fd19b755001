"""What the report says of drift. docs/explanation/rivals.md has the measurements behind it."""

from collections.abc import Iterator, Sequence

from reflectory.evaluation.report.rows import Row

# In benchmarks/drift_yardstick.py, replies were whole at the first and had begun to break at 0.17.
SLIGHT, LARGE = 0.05, 0.15
YARDSTICK = (
    "For scale, SmolLM2-135M at a drift of 0.17 had cut one in six of its ordinary replies to a "
    "few tokens, and 0.6 separates it from SmolLM2-360M, another model altogether."
)


def by_name(rows: Sequence[Row]) -> dict[str, Row]:
    """It is the same in all of a model's rows."""
    return {row["name"]: row["drift"] for row in rows if "drift" in row}


def interval(drift: Row) -> str:
    return "{value:.3f} [{low:.3f}, {high:.3f}]".format(**drift)


def size(drift: Row) -> str:
    if not drift["is_readable"]:
        return "unknown: its tokenizer cannot spell the prompts"
    return (
        "large" if drift["value"] >= LARGE else "moderate" if drift["value"] >= SLIGHT else "slight"
    )


def large_drifts(rows: Sequence[Row]) -> Iterator[str]:
    students = by_name([row for row in rows if row["role"] == "student"])
    if listed := ", ".join(
        f"{name} {interval(drift)}" for name, drift in students.items() if size(drift) == "large"
    ):
        yield (
            f"Drift on ordinary prompts is large, in nats a token: {listed}. {YARDSTICK} Try such "
            "a model outside its task before you use it there."
        )
