"""Which methods suit what a user has, what each rests on, and what was measured of it."""

import json
from dataclasses import dataclass
from pathlib import Path

EVIDENCE = Path(__file__).with_name("evidence.json")  # written from the manual's tables of results


@dataclass(frozen=True)
class Group:
    has: str  # it ends "If you have ..."
    advice: str
    names: str  # the first is the one to try first

    @property
    def methods(self) -> list[str]:
        return self.names.split()


GROUPS = (
    Group(
        "right answers or a reward",
        "Try `grpo` first. Its variants seldom beat it in our tests.",
        "grpo dapo dr_grpo rloo gspo cispo maxrl pilot_commit tapo barl copd",
    ),
    Group(
        "right answers, and a model that should check or correct itself",
        "Try `grpo` first, since it often teaches that too.",
        "grpo srpo rapo webseer reflect_r1",
    ),
    Group(
        "worked solutions",
        "Try `sft` first, and `luffy` to use them during RL. `trimpi` also teaches a rule book.",
        "sft luffy sdft trimpi",
    ),
    Group(
        "a stronger teacher",
        "Try `opd` first. Most of the others change one part of it.",
        "opd mopd mad_opd tgpo distilled_rl entropy_opd regulated_opd reopold uni_opd relay_opd "
        "adwin loss_smoothing cold_start teacher_aligned re_opd future_bridge",
    ),
    Group(
        "a weaker teacher that RL has improved",
        "Try `w2s_opd` first, or `direct_opd` if the teacher has another tokenizer. If you also "
        "have right answers, GRPO did better in our test.",
        "w2s_opd direct_opd",
    ),
    Group(
        "only an API to a stronger model",
        "Try `sft` on its traces first.",
        "sft luffy ovd rpo rot prompt_bridge directional_stimulus",
    ),
    Group(
        "an expert's failures",
        "Try `reflect_rl` first, where the student seldom succeeds. Start from the recipe "
        "`failures`, whose host is `opd`.",
        "reflect_rl heal",
    ),
    Group(
        "episodes to learn from in hindsight",
        "Try `grpo` first, since no method here has beaten it at equal cost. Then try `seed`.",
        "grpo seed experiential_rl turnsight step_opsd pats",
    ),
    Group(
        "an environment that is slow or costly",
        "Try `dream_gym` first, and give `grpo` as many real steps.",
        "dream_gym ds_world imagine_then_plan grpo",
    ),
    Group(
        "images",
        "Every method takes them. Try `sft` or `grpo` first, and `drim` if the model has to zoom.",
        "grpo sft drim ode srpo reflect_r1 trimpi",
    ),
    Group(
        "pairs or thumbs",
        "Try `dpo` first on pairs, and `kto` on thumbs.",
        "dpo kto pre_dpo rpo self_refined_dpo realign",
    ),
    Group(
        "a judge",
        "Try `grpo` first, with the judge as its reward, and test with another judge.",
        "grpo dpo rlrf llm_tutor rubric_em realign",
    ),
    Group(
        "no budget to train",
        "Try `majority_vote` first. Any other strategy has to beat it.",
        "majority_vote self_refine pr_cot socratic constitution guarded_revision debate "
        "deliberation self_contrast re_trac mirror introspection agent_pro rot prompt_bridge "
        "arbitration hinting lookahead heuristic_retrieval cyclic_reflex seal mid_steer "
        "early_stop regime_pruning",
    ),
)

# The closest to the source that we had for each. Its entry in the manual says more.
_SOURCES = {
    "the authors' code": "direct_opd seed opd tgpo distilled_rl ovd mad_opd uni_opd relay_opd "
    "pilot_commit experiential_rl future_bridge maxrl luffy kto pre_dpo barl cyclic_reflex "
    "self_refine debate re_trac rot webseer srpo reflect_r1 arbitration llm_tutor "
    "directional_stimulus hinting mid_steer imagine_then_plan lookahead",
    "the authors' documentation": "w2s_opd re_opd agent_pro",
    "the paper": "tapo cispo cold_start teacher_aligned rapo trimpi",
    "the standard definition": "sft grpo dapo dr_grpo rloo gspo dpo majority_vote",
    "others' accounts": "reflect_rl turnsight step_opsd pats heuristic_retrieval entropy_opd "
    "regulated_opd reopold sdft seal early_stop copd mopd heal rpo mirror prompt_bridge rubric_em "
    "realign ode dream_gym ds_world",
    "the abstract": "adwin loss_smoothing pr_cot socratic constitution guarded_revision "
    "deliberation self_contrast introspection rlrf self_refined_dpo drim regime_pruning",
}
RESTS_ON = {name: source for source, names in _SOURCES.items() for name in names.split()}


def evidence() -> dict[str, str]:
    """By method. One that is missing has no published result."""
    found: dict[str, str] = json.loads(EVIDENCE.read_text(encoding="utf-8"))
    return found
