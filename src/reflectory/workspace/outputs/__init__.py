"""Protecting the stages' outputs, and reading them back from DVC's cache."""
