"""Forecasting, before an arm is trained, whether it will beat its start."""
