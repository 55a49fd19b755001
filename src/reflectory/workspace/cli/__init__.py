"""The `reflectory` command."""
