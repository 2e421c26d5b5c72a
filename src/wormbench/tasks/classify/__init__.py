"""The classify task: is a neuron sensory, inter or motor?"""
