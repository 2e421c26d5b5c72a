"""Write a submission and score it: python examples/first_submission.py"""

import numpy as np

import wormbench

benchmark = wormbench.load()
horizon = benchmark.horizon
predictions = {}
for fold in benchmark.folds:
    train, test = benchmark.split(fold)
    # Fit one factor that shrinks the current value towards the mean, on the training animals.
    inputs = np.concatenate([animal.x[:-horizon][animal.scored(horizon)] for animal in train])
    targets = np.concatenate([animal.x[horizon:][animal.scored(horizon)] for animal in train])
    factor = (inputs * targets).sum() / (inputs * inputs).sum()
    for animal in test:
        predictions[animal.id] = factor * animal.x  # row t forecasts row t + horizon

np.savez("submission.npz", **predictions)
result = wormbench.score("submission.npz", benchmark)
print(f"R² on {benchmark.name}: {result.score.mean:.4f}")
