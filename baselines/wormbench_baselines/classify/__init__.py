"""Provide the baselines of the classify task."""
