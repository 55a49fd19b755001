"""Models behind an OpenAI-compatible API, for roles that only write text."""

from reflectory.endpoints.endpoint import Endpoint
from reflectory.endpoints.replies import PAID_FOR, REPLIES, Reply

__all__ = ["PAID_FOR", "REPLIES", "Endpoint", "Reply"]
