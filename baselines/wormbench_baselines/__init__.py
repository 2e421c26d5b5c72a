"""Provide the baseline models, which plug in through the public entry points."""
