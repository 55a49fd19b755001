"""Generating replies and episodes."""
