"""Telling DVC exactly what each stage depends on."""
