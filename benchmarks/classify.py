"""Time the classify task's scoring and graph models against reference code, on one thread."""

from functools import partial

import numpy as np
import torch
from measurement import time_call
from sklearn.metrics import accuracy_score, f1_score
from torch_geometric.nn import GAT, GCN, GraphSAGE, TransformerConv

from wormbench import classify
from wormbench_baselines.classify import graph_networks

EPOCHS = 100
RESAMPLE_COUNT = 2000


class ReferenceTransformer(torch.nn.Module):
    def __init__(self, input_size):
        super().__init__()
        self.hidden_layer = TransformerConv(input_size, 8, 4)
        self.output_layer = TransformerConv(32, 3)

    def forward(self, x, edges):
        hidden = torch.dropout(self.hidden_layer(x, edges).relu(), 0.3, self.training)
        return self.output_layer(hidden, edges)


# Maps each baseline to a function that builds its torch-geometric equivalent.
REFERENCE_NETWORKS = {
    graph_networks.GCN: lambda input_size: GCN(input_size, 32, 2, 3, dropout=0.3),
    graph_networks.GraphSAGE: lambda input_size: GraphSAGE(input_size, 32, 2, 3, dropout=0.3),
    graph_networks.GAT: lambda input_size: GAT(input_size, 32, 2, 3, dropout=0.3, heads=4),
    graph_networks.GraphTransformer: ReferenceTransformer,
}


def print_timing(label, seconds, reference_seconds):
    speedup = reference_seconds / seconds
    print(f"{label}: {seconds:.4f} s against {reference_seconds:.3f} s, {speedup:.1f}x")


def bootstrap_with_sklearn(predictions, benchmark):
    """Resample whole classes, and call scikit-learn's metrics on each resample."""
    true_types = np.array(list(benchmark.types.values()))
    predicted_types = np.array(list(predictions.values()))
    classes = np.array(list(benchmark.classes.values()))
    class_rows = [np.flatnonzero(classes == name) for name in np.unique(classes)]
    rng = np.random.default_rng(0)
    for resample in rng.integers(0, len(class_rows), (RESAMPLE_COUNT, len(class_rows))):
        rows = np.concatenate([class_rows[index] for index in resample])
        accuracy_score(true_types[rows], predicted_types[rows])
        f1_score(true_types[rows], predicted_types[rows], average="macro")


def fit_reference(model_class, train):
    """Train as torch-geometric's examples do, with an edge list and validation at each epoch."""
    x = torch.as_tensor(train.x)
    y = torch.as_tensor(train.y)
    edges = torch.as_tensor(train.graph.neighbours).nonzero().T
    training_rows, validation_rows = train.splits[0]
    network = REFERENCE_NETWORKS[model_class](x.shape[1])
    optimiser = torch.optim.Adam(network.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(EPOCHS):
        optimiser.zero_grad()
        logits = network.train()(x, edges)
        torch.nn.functional.cross_entropy(logits[training_rows], y[training_rows]).backward()
        optimiser.step()
        with torch.no_grad():
            network.eval()(x, edges)[validation_rows].argmax(dim=1)


def fit_baseline(model_class, train):
    settings = {**model_class.defaults, "epochs": EPOCHS, "patience": EPOCHS}
    model = model_class()
    model.fit_split(model.prepare_inputs(train), train, settings, train.splits[0])


def main():
    torch.set_num_threads(1)
    benchmark = classify.load()
    random_types = np.random.default_rng(0).choice(classify.TYPES, len(benchmark.neurons))
    predictions = dict(zip(benchmark.neurons, random_types, strict=True))
    print_timing(
        "score with intervals",
        time_call(partial(classify.score, predictions, benchmark), 3),
        time_call(partial(bootstrap_with_sklearn, predictions, benchmark)),
    )

    fold = benchmark.folds[0]
    labels = {neuron: label for neuron, label in benchmark.types.items() if neuron not in fold.test}
    graph = benchmark.graph("connectome")
    for feature_name in ("spatial", "anatomy"):
        features = {feature_name: benchmark.get_feature(feature_name)}
        train = classify.TrainingSet(benchmark.neurons, labels, features, graph, fold.validation)
        for model_class in REFERENCE_NETWORKS:
            print_timing(
                f"{model_class.__name__} on {feature_name}, {EPOCHS} epochs",
                time_call(partial(fit_baseline, model_class, train), 3),
                time_call(partial(fit_reference, model_class, train), 3),
            )


if __name__ == "__main__":
    main()
