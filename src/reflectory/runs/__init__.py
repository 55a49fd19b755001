"""Training, evaluating and mining as calls from Python. The stages run the same code."""
