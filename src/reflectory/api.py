"""What a method of your own may import. docs/own-method.md shows one."""

from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import POLICY, TEACHER
from reflectory.errors import ReflectoryError
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Method
from reflectory.methods.hooks import Hook
from reflectory.settings import ScorerName
from reflectory.tasks.wording import in_context
from reflectory.training.advantages import GroupRelative
from reflectory.training.batch import Batch, TokenRewards
from reflectory.training.objective import Objective, Setup
from reflectory.training.signals import Signal
from reflectory.training.terms import PolicyGradient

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
