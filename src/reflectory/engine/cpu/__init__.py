"""Shortcuts that only a CPU takes. They change results only by rounding, and can be skipped."""
