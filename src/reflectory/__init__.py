"""Post-train language models from failed attempts, policy shifts and hindsight."""

__version__ = "0.1.0"
