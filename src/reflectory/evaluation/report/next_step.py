"""The one thing that would most improve a report's answer."""

from collections.abc import Iterator

from reflectory.engine.spending import FLOPS
from reflectory.evaluation.report import cautions
from reflectory.evaluation.report.costs import UNEQUAL, amount, is_baseline
from reflectory.evaluation.report.rivals import missing_rivals
from reflectory.evaluation.report.rows import headline, rival_of
from reflectory.evaluation.report.standing import Standing
from reflectory.tasks.measures import PREFERENCE

ENOUGH_SEEDS, NEAR_CEILING = 3, 0.9


def next_step(standing: Standing) -> str:
    """A faulty measurement comes before a missing gain, and that before a missing comparison."""
    for steps in (_mend_the_test, _find_a_gain, _rule_out_cheaper_ways, _choose):
        for step in steps(standing):
            return step
    return f"Try {standing.best['name']} on problems of your own that no benchmark has."


def _mend_the_test(standing: Standing) -> Iterator[str]:
    if standing.has_ungraded_replies:
        yield "Mend the grader. The log of the stage that used it says why replies were not graded."
    if standing.has_cut_off_replies:
        yield "Raise evaluation.max_new_tokens, so that few replies are cut off."


def _find_a_gain(standing: Standing) -> Iterator[str]:
    best, start, result = standing.best, standing.start, headline(standing.best)
    rival, lead = rival_of(start), result.over_best_prompt
    if rival and lead and lead.direction <= 0 and rival.low > headline(start).value:
        yield f"Try {start['name']} with its rival prompt. It gets {rival.level} with no training."
    if result.direction > 0:
        return
    if result.measure.is_share and headline(start).value >= NEAR_CEILING:
        yield f"Test on harder problems: {start['name']} already gets {headline(start).level}."
    if not best["cost"]["seconds"]:
        yield f"Read the replies of {best['name']}, to see whether its model follows its prompts."
    if result.direction < 0 or cautions.ran_on(best, start, best["truncated"], start["truncated"]):
        yield f"Read the replies of {best['name']}, and lower its learning rate."
    if result.gain > 0:
        yield f"Train {best['name']} for longer, or test on more problems: its gain may be real."
    yield (
        f"See whether the training curves of {best['name']} moved. If they did not, try more "
        "steps or a higher learning rate."
    )


def _rule_out_cheaper_ways(standing: Standing) -> Iterator[str]:
    best, own = standing.best, standing.best["cost"].get(FLOPS)
    if [*missing_rivals([best])]:
        yield "Test rival prompts, which `rivals` sets, to learn whether a prompt does as well."
    if own and not is_baseline(best) and headline(best).measure is not PREFERENCE:
        peers = (row for row, _ in standing.others if row["start"] == best["start"])
        baselines = [row for row in peers if is_baseline(row)]
        budget = f"a flop_budget of {amount(own)}"
        if not baselines:
            yield f"Add a baseline from {best['start']}, such as grpo or sft, with {budget}."
        elif all(UNEQUAL * row["cost"].get(FLOPS, own) <= own for row in baselines):
            yield f"Give the baseline {baselines[0]['name']} {budget}, as {best['name']} had."
    if best["seeds"] < ENOUGH_SEEDS and best["cost"]["seconds"]:
        yield f"Run {ENOUGH_SEEDS} `seeds`, to learn whether the result holds."


def _choose(standing: Standing) -> Iterator[str]:
    if bargain := standing.bargain:
        yield f"Prefer {bargain['name']}, unless a small difference is worth the cost."
    for row, pair in standing.close[:1]:
        aim = f"To tell {standing.best['name']} from {row['name']},"
        if needed := pair["sought"] and pair["problems_needed"]:
            yield f"{aim} test on about {needed:,} problems."
        if pair["sought"]:
            yield f"{aim} add seeds."
        yield f"{aim} test on problems where their scores can differ."
