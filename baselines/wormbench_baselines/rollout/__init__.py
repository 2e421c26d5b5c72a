"""Provide the baselines of the rollout task."""
