"""The report: its tables, charts and verdict."""
