"""Running a causal language model: loading, prompts, sampling and scoring."""
