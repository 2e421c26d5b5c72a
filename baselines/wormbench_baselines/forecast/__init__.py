"""Provide the baselines of the forecast task."""
