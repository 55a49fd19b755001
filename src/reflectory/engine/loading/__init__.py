"""Finding, loading, placing and saving models."""
