"""Methods that learn a model of their environment."""
