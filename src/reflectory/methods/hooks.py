"""The places where one method can attach to another."""

from enum import Enum


class Hook(Enum):
    """Each value ends the sentence "It needs a host that ..."."""

    OBJECTIVE = "trains one model with one objective"
    PROMPTS = "draws its prompts from the arm's problems"
    SNAPSHOT = "keeps no snapshot of its own"
    GROUPS = "samples each prompt's group in the plain way"
    GRADES = "finishes its replies and has them graded"
    UNFINISHED = "can learn from a reply that is not finished"
    TOKEN_REWARDS = "turns a teacher into token rewards, as `opd` with `tokens: sampled` does"
    WRITTEN_REWARDS = (
        "has one teacher's reward for each written token, as `opd` with `tokens: sampled`"
    )
    TEACHER = "distils one teacher on each problem"
    POLICY_GUIDANCE = "lets the policy be shown more than the question"
    TEACHER_GUIDANCE = "lets its teacher be shown more than the question"


BASIC = frozenset({Hook.OBJECTIVE, Hook.PROMPTS, Hook.SNAPSHOT})
REINFORCING = BASIC | {Hook.GROUPS, Hook.GRADES}
DISTILLING = REINFORCING | {Hook.UNFINISHED}
FROM_A_TEACHER = frozenset({Hook.TEACHER, Hook.TEACHER_GUIDANCE})
ON_WRITTEN_TOKENS = frozenset({Hook.TOKEN_REWARDS, Hook.WRITTEN_REWARDS})
