"""Loss terms that several methods share, and the advantages and targets that they use."""
