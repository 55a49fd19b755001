"""What a method of your own may import. docs/how-to/own-method.md shows one."""

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import POLICY, TEACHER
from reflectory.errors import ReflectoryError
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Hook, Method
from reflectory.settings import ScorerName
from reflectory.tasks.prompts import in_context
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.losses.advantages import GroupRelative
from reflectory.training.losses.policy_gradient import PolicyGradient
from reflectory.training.losses.signals import Signal
from reflectory.training.objective import Objective, Setup

__all__ = [
    "POLICY",
    "TEACHER",
    "Attachment",
    "Batch",
    "Distribution",
    "GroupRelative",
    "Hook",
    "Method",
    "Objective",
    "PolicyGradient",
    "ReflectoryError",
    "ScorerName",
    "Setup",
    "Signal",
    "TokenRewards",
    "View",
    "in_context",
]
