"""Every public name: the entry points, the built-in methods, and the parts to build one from.

docs/reference/api.md describes them. Each is imported by a plain `from` statement, which is how a
workspace finds the code that a user's method depends on.
"""

from reflectory.engine.loading.lora import Adapter
from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import POLICY, TEACHER, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.methods.agents.experiential_rl import ExperientialRl
from reflectory.methods.agents.future_bridge import FutureBridge
from reflectory.methods.agents.heuristic_retrieval import HeuristicRetrieval
from reflectory.methods.agents.pats import Pats
from reflectory.methods.agents.re_opd import ReOpd
from reflectory.methods.agents.step_opsd import StepOpsd
from reflectory.methods.agents.turnsight import Turnsight
from reflectory.methods.attachment import Attachment
from reflectory.methods.attachments.adwin import Adwin
from reflectory.methods.attachments.cold_start import ColdStart
from reflectory.methods.attachments.entropy_opd import EntropyOpd
from reflectory.methods.attachments.loss_smoothing import LossSmoothing
from reflectory.methods.attachments.pilot_commit import PilotCommit
from reflectory.methods.attachments.regulated_opd import RegulatedOpd
from reflectory.methods.attachments.relay_opd import RelayOpd
from reflectory.methods.attachments.reopold import Reopold
from reflectory.methods.attachments.teacher_aligned import TeacherAligned
from reflectory.methods.attachments.uni_opd import UniOpd
from reflectory.methods.base import Hook, Method
from reflectory.methods.baselines.cispo import Cispo
from reflectory.methods.baselines.dapo import Dapo
from reflectory.methods.baselines.dr_grpo import DrGrpo
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.gspo import Gspo
from reflectory.methods.baselines.luffy import Luffy
from reflectory.methods.baselines.maxrl import MaxRl
from reflectory.methods.baselines.rloo import Rloo
from reflectory.methods.baselines.sdft import Sdft
from reflectory.methods.baselines.sft import Sft
from reflectory.methods.correction.rapo import Rapo
from reflectory.methods.correction.reflect_r1 import ReflectR1
from reflectory.methods.correction.srpo import Srpo
from reflectory.methods.correction.trimpi import Trimpi
from reflectory.methods.correction.webseer import Webseer
from reflectory.methods.decoding.cyclic_reflex import CyclicReflex
from reflectory.methods.decoding.early_stop import EarlyStop
from reflectory.methods.decoding.mid_steer import MidSteer
from reflectory.methods.decoding.seal import Seal
from reflectory.methods.distillation.copd import Copd
from reflectory.methods.distillation.distilled_rl import DistilledRl
from reflectory.methods.distillation.mad_opd import MadOpd
from reflectory.methods.distillation.mopd import Mopd
from reflectory.methods.distillation.opd import Opd
from reflectory.methods.distillation.ovd import Ovd
from reflectory.methods.distillation.tgpo import Tgpo
from reflectory.methods.headline.direct_opd import DirectOpd
from reflectory.methods.headline.reflect_rl import ReflectRl
from reflectory.methods.headline.seed import Seed
from reflectory.methods.headline.w2s_opd import Contrast, W2sOpd
from reflectory.methods.instructions.agent_pro import AgentPro
from reflectory.methods.instructions.directional_stimulus import DirectionalStimulus
from reflectory.methods.instructions.prompt_bridge import PromptBridge
from reflectory.methods.instructions.rot import Rot
from reflectory.methods.judged.llm_tutor import LlmTutor
from reflectory.methods.judged.realign import Realign
from reflectory.methods.judged.rlrf import Rlrf
from reflectory.methods.judged.rubric_em import RubricEm
from reflectory.methods.judged.self_refined_dpo import SelfRefinedDpo
from reflectory.methods.repair.barl import Barl
from reflectory.methods.repair.dpo import Dpo
from reflectory.methods.repair.heal import Heal
from reflectory.methods.repair.kto import Kto
from reflectory.methods.repair.pre_dpo import PreDpo
from reflectory.methods.repair.rpo import Rpo
from reflectory.methods.repair.tapo import Tapo
from reflectory.methods.solver import Episode, Solver, Written
from reflectory.methods.strategies.arbitration import Arbitration
from reflectory.methods.strategies.constitution import Constitution
from reflectory.methods.strategies.debate import Debate
from reflectory.methods.strategies.deliberation import Deliberation
from reflectory.methods.strategies.guarded_revision import GuardedRevision
from reflectory.methods.strategies.hinting import Hinting
from reflectory.methods.strategies.introspection import Introspection
from reflectory.methods.strategies.lookahead import Lookahead
from reflectory.methods.strategies.majority_vote import MajorityVote
from reflectory.methods.strategies.mirror import Mirror
from reflectory.methods.strategies.pr_cot import PrCot
from reflectory.methods.strategies.re_trac import ReTrac
from reflectory.methods.strategies.regime_pruning import RegimePruning
from reflectory.methods.strategies.self_contrast import SelfContrast
from reflectory.methods.strategies.self_refine import SelfRefine
from reflectory.methods.strategies.socratic import Socratic
from reflectory.methods.strategy import Strategy
from reflectory.methods.vision.drim import Drim
from reflectory.methods.vision.ode import Ode
from reflectory.methods.worlds.dream_gym import DreamGym
from reflectory.methods.worlds.ds_world import DsWorld
from reflectory.methods.worlds.imagine_then_plan import ImagineThenPlan
from reflectory.runs.comparing import Comparison, compare
from reflectory.runs.drifting import DriftResult, measure_drift
from reflectory.runs.evaluating import EvaluationResult, evaluate
from reflectory.runs.mining import mine, trace
from reflectory.runs.problems import image, load_problems
from reflectory.runs.training import TrainedModel, train
from reflectory.settings import PairName, ScorerName
from reflectory.tasks.graders.base import Grade
from reflectory.tasks.model_calls import ModelCall
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import in_context
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.losses.advantages import GroupRelative, group_advantages
from reflectory.training.losses.policy_gradient import PolicyGradient
from reflectory.training.losses.signals import ClippedLoss, Signal
from reflectory.training.objective import Objective, Setup
from reflectory.training.settings import Checkpointing, Compute, Logging, Training, Validation

__all__ = [
    "POLICY",
    "TEACHER",
    "Adapter",
    "Adwin",
    "AgentPro",
    "Arbitration",
    "Attachment",
    "Attempt",
    "Barl",
    "Batch",
    "Checkpointing",
    "Cispo",
    "ClippedLoss",
    "ColdStart",
    "Comparison",
    "Compute",
    "Constitution",
    "Contrast",
    "Copd",
    "CyclicReflex",
    "Dapo",
    "Debate",
    "Deliberation",
    "DirectOpd",
    "DirectionalStimulus",
    "DistilledRl",
    "Distribution",
    "Dpo",
    "DrGrpo",
    "DreamGym",
    "DriftResult",
    "Drim",
    "DsWorld",
    "EarlyStop",
    "EntropyOpd",
    "Episode",
    "Evaluation",
    "EvaluationResult",
    "ExperientialRl",
    "FutureBridge",
    "Grade",
    "GroupRelative",
    "Grpo",
    "Gspo",
    "GuardedRevision",
    "Heal",
    "HeuristicRetrieval",
    "Hinting",
    "Hook",
    "ImagineThenPlan",
    "Introspection",
    "Kto",
    "LlmTutor",
    "Logging",
    "Lookahead",
    "LossSmoothing",
    "Luffy",
    "MadOpd",
    "MajorityVote",
    "MaxRl",
    "Method",
    "MidSteer",
    "Mirror",
    "ModelCall",
    "Mopd",
    "Objective",
    "Ode",
    "Opd",
    "Ovd",
    "PairName",
    "Pats",
    "PilotCommit",
    "PolicyGradient",
    "PrCot",
    "PreDpo",
    "Problem",
    "PromptBridge",
    "Rapo",
    "ReOpd",
    "ReTrac",
    "Realign",
    "ReflectR1",
    "ReflectRl",
    "ReflectoryError",
    "RegimePruning",
    "RegulatedOpd",
    "RelayOpd",
    "Reopold",
    "Rloo",
    "Rlrf",
    "Rot",
    "Rpo",
    "RubricEm",
    "ScorerName",
    "Sdft",
    "Seal",
    "Seed",
    "SelfContrast",
    "SelfRefine",
    "SelfRefinedDpo",
    "Setup",
    "Sft",
    "Signal",
    "Socratic",
    "Solver",
    "Srpo",
    "StepOpsd",
    "Strategy",
    "Tapo",
    "TeacherAligned",
    "Tgpo",
    "TokenRewards",
    "TrainedModel",
    "Training",
    "Trajectory",
    "Trimpi",
    "Turnsight",
    "UniOpd",
    "Validation",
    "View",
    "W2sOpd",
    "Webseer",
    "Written",
    "compare",
    "evaluate",
    "group_advantages",
    "image",
    "in_context",
    "load_problems",
    "measure_drift",
    "mine",
    "trace",
    "train",
]
