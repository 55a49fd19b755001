"""Methods whose rewards teach a model to check and correct itself, or to do without a prompt."""
