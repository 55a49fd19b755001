"""Attention that computes a shared prefix once."""
