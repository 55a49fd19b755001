"""Methods that find what to tell a frozen model."""
