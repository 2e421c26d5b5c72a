"""The data that templates render, computed from results and boards."""
