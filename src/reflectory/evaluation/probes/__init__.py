"""Checking an arm's signal before training on it."""
