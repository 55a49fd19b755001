"""Learning from repaired traces, preferences and patterns of thought."""
