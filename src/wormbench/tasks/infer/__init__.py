"""The infer task: the activity of a neuron class that was never recorded."""
