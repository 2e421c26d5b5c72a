"""The forecast task: worm activity some frames ahead, in animals that the model never saw."""
