"""Worlds that a model acts in over several turns."""
