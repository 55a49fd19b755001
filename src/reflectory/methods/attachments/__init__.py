"""Methods that change one part of another method."""
