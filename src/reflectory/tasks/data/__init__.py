"""From sources of problems to clean train, validation and test sets."""
