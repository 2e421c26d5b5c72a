"""Permutation tests of a graph against null models, and the findings page."""
