"""Implement a forecaster that adapts online to each animal."""
