"""Measuring models, before and after training, and reporting the verdict."""
