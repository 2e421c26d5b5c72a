"""Provide the baselines of the infer task, which predict a hidden neuron class."""
