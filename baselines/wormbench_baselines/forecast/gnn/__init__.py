"""Implement the GNN of Ravi (2026). network.py defines it; cpu.py and gpu.py accelerate it."""
