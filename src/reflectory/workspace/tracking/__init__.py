"""The record of each stage, and MLflow."""
