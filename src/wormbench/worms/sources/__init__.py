"""Readers that convert each supported format to `Recording`s."""

# Marks simulated animals in their ids, which every export and import preserves.
SIMULATED_PREFIX = "simulated-"
