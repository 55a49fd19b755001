"""Learning from an expert's failures, from a weak teacher's change and from hindsight."""
