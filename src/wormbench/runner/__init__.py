"""Fit and evaluate models in separate processes: locally, in containers, or on a cluster."""
