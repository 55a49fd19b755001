"""Strategies: several calls to a model that end in one reply."""
