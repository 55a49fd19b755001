"""Audits, which run the same problems under two conditions and report the difference."""
