"""Train with `datasets` and `evaluate` in your own loop: python examples/torch_loop.py [DATASET]"""

import sys

import evaluate
import torch
from datasets import load_dataset
from torch.utils.data import DataLoader

import wormbench

CONTEXT_LENGTH = 8
EPOCH_COUNT = 4

dataset_path = sys.argv[1] if len(sys.argv) > 1 else "wormbench"
# Fold 0's training animals, divided into the splits train and validation.
development = load_dataset(dataset_path, "fold0_dev")
training, validation = (
    wormbench.windows(development[split], CONTEXT_LENGTH) for split in ("train", "validation")
)
metric = evaluate.load(wormbench.metric_path())

torch.manual_seed(0)
model = torch.nn.Linear(CONTEXT_LENGTH, 1)  # one causal filter, shared by all neurons
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)


def predict_batch(batch):
    return model(batch["inputs"].transpose(1, 2))[..., 0]


def compute_r2(examples):
    for batch in DataLoader(examples, batch_size=1024):
        metric.add_batch(
            predictions=predict_batch(batch),
            references=batch["target"],
            mask=batch["mask"],
            animal=batch["animal"],
        )
    return metric.compute()["r2"]


for epoch in range(EPOCH_COUNT):
    for batch in DataLoader(training, batch_size=256, shuffle=True):
        optimiser.zero_grad()
        (predict_batch(batch) - batch["target"])[batch["mask"]].square().mean().backward()
        optimiser.step()
    print(f"epoch {epoch + 1}: validation R² {compute_r2(validation):.4f}")

# Test animals are scored once, after every choice has been made.
test = wormbench.windows(load_dataset(dataset_path, "fold0")["test"], CONTEXT_LENGTH)
print(f"fold 0 test R²: {compute_r2(test):.4f}")
