"""Neuron names, positions and wiring, and graphs made from them."""
