"""Supervised fine-tuning, and GRPO with its variants."""
