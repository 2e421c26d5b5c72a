"""Score the infer baselines on the classes that are too rarely recorded to be in the benchmark.

wormbench data build --coverage 0 --out every-neuron
python benchmarks/infer_rare.py every-neuron

Each model is fitted once on the official neurons, and infers all other cells, as in `infer fill`.
"""

import sys

import numpy as np
import torch

import wormbench
from wormbench import infer
from wormbench.tasks.infer.plan import NeuronMasker
from wormbench.tasks.infer.training_set import unpack_training_set
from wormbench_baselines.infer.gnn import GNN
from wormbench_baselines.infer.gp import GP
from wormbench_baselines.infer.linear import Linear, Mean

official_benchmark = infer.load()
full_benchmark = wormbench.load(sys.argv[1])
neuron_count = len(official_benchmark.neurons)


def score_rare_classes(model_class, graph_name):
    masker = NeuronMasker(official_benchmark, infer.graph(official_benchmark, graph_name))
    train = unpack_training_set(*masker.mask_columns(range(neuron_count, len(masker.cells)), 0))
    # Maps each rare neuron's column in `full_benchmark` to its index in `train.cells`.
    cell_indices = {
        column: cell_index
        for column, cell_index in enumerate(map(train.cells.index, full_benchmark.neurons))
        if train.classes[cell_index] not in train.classes[:neuron_count]
    }
    torch.manual_seed(0)
    model = model_class()
    model.fit(train)
    scores = []
    for masked_animal, animal in zip(train, full_benchmark.animals, strict=True):
        inferred = model.predict(masked_animal.x, masked_animal.mask)
        for column, cell_index in cell_indices.items():
            if animal.mask[:, column].all():
                scores.append(1 - np.mean((inferred[:, cell_index] - animal.x[:, column]) ** 2))
    class_count = len({train.classes[cell_index] for cell_index in cell_indices.values()})
    label = f"{model_class.__name__} ({graph_name})"
    print(f"{label}: R² {np.mean(scores):.4f} on {len(scores)} traces of {class_count} classes")


score_rare_classes(Mean, "none")
for model_class in (Linear, GNN, GP):
    for graph_name in ("none", "connectome"):
        score_rare_classes(model_class, graph_name)
