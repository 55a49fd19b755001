"""Turning stored attempts into golden negatives and hindsight skills."""
