"""Reading and checking params.yaml."""
