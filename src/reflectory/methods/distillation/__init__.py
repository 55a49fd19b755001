"""On-policy distillation and its variants."""
