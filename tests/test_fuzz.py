"""Every reader either reads a corrupted file or raises `WormbenchError`, and nothing else."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.support import ROOT, make_recording, make_wide_table, write_flavell, write_randi

import wormbench
from wormbench import Result, WormbenchError, classify, merge, rollout
from wormbench.leaderboard.ranking import Ranking
from wormbench.leaderboard.store import Leaderboard
from wormbench.leaderboard.tables import build_leaderboard_tables
from wormbench.report import tables
from wormbench.tasks.classify.scoring import compare_f1
from wormbench.tasks.classify.submission import export_inputs
from wormbench.tasks.rollout.writer import build_release
from wormbench.worms.build import pipeline
from wormbench.worms.sources.recording import write_npz

ROUNDS = int(os.environ.get("WORMBENCH_TEST_FUZZ_ROUNDS", 30))
BYTE_FRAGMENTS = [
    b"",
    b"\0",
    b"\xff",
    b'"',
    b",",
    b"\n",
    b"-",
    b"1e999",
    b"nan",
    b"9" * 30,
    b" ",
    b"\r",
    b";",
]
JSON_VALUES = [None, True, -1, 0, 0.5, 10**30, "", "x", "../..", [], [1], {}, {"x": 1}]


def mutate_bytes(content, rng):
    offset = rng.randrange(len(content) if rng.random() < 0.5 else min(len(content), 200))
    fragment = rng.choice([*BYTE_FRAGMENTS, rng.randbytes(2)])
    deleted_count = rng.choice([0, 1, len(fragment), len(content)])
    return content[:offset] + fragment + content[offset + deleted_count :]


def mutate_json(content, rng):
    document = parent = json.loads(content)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key]) or rng.random() < 0.3:
            break
        parent = parent[key]
    parent[key] = rng.choice(JSON_VALUES)
    if rng.random() < 0.2:
        del parent[key]
    return json.dumps(document).encode()


def write_samples():
    shutil.copytree(ROOT / "tests/stored/format1", ".", dirs_exist_ok=True)
    neurons = ["AVAL", "RID", "x"]
    recordings = [make_recording(str(seed), neurons, seed, frames=20) for seed in range(9)]
    frames = [
        pd.DataFrame(recording.traces, pd.Index(recording.time, name="time"), neurons)
        for recording in recordings
    ]
    write_npz(recordings[0], Path("lab/0.npz"))
    frames[1].to_csv("lab/1.csv")
    frames[2].to_parquet("lab/2.parquet")
    write_randi(recordings[3], Path("lab"))
    labels = {"1": [{"label": "AVAL", "confidence": 3}], "2": {"label": "RID"}}
    write_flavell(recordings[4], Path("lab"), labels, "labels.json")
    frames[5].to_excel("lab/5.xlsx")
    frames[6].melt(ignore_index=False, var_name="neuron").to_csv("lab/6.csv")
    document = {
        "trace_array": recordings[7].traces.T.tolist(),
        "avg_timestep": 0.01,
        "labeled": {"1": {"label": "AVAL"}},
    }
    Path("lab/7.json").write_text(json.dumps(document))
    np.savez("lab/8.npz", time=recordings[0].time, traces=recordings[8].traces)
    Path("lab/8_labels.csv").write_text("column,neuron\n0,AVAL\n1,RID\n")
    Path("lab/animals.csv").write_text(
        "animal,group\n" + "".join(f"{index},a\n" for index in range(9))
    )
    Path("matrix.csv").write_text(",AVAL,RID\nAVAL,0,2\nRID,1,0\n")
    Path("edges.json").write_text(json.dumps([{"pre": "AVAL", "post": "RID", "typ": 0}]))
    Path("edges.csv").write_text("pre,post,type,weight\nAVAL,AVAR,gap,2\nRID,AVAL,chemical,1.5\n")
    make_wide_table((20,) * 5).to_pandas().to_csv("wide.csv", index=False)
    export_inputs(classify.Benchmark(), Path())


def render_result(path):
    result = Result.load(path)
    wormbench.compare(result, result)
    if result.task == "classify":
        compare_f1(result, result)
    else:
        tables.build_summary(merge([result], partial=True))


def render_leaderboard():
    """Build the leaderboard's tables, and raise if its only entry is skipped as corrupt."""
    if not (entries := Leaderboard("board").read_entries()):
        raise WormbenchError("The only entry was skipped.")
    build_leaderboard_tables(Ranking(entries).get_standings())


def score_persistence(benchmark):
    tables.build_summary(
        wormbench.score({animal.id: animal.x for animal in benchmark.animals}, benchmark)
    )
    benchmark.graph("nearest")


def build_wide_release():
    shutil.rmtree("built", ignore_errors=True)
    build_release("wide.csv", Path("built"), chunk=4)


def build_and_score_lab():
    score_persistence(pipeline.build_benchmark("lab"))


READERS = {
    **dict.fromkeys(
        [
            "lab/0.npz",
            "lab/1.csv",
            "lab/2.parquet",
            "lab/3_*.txt",
            "lab/4-data.h5",
            "lab/labels.json",
            "lab/5.xlsx",
            "lab/6.csv",
            "lab/7.json",
            "lab/8_labels.csv",
            "lab/animals.csv",
        ],
        build_and_score_lab,
    ),
    "edges.csv": lambda: classify.Benchmark().graph("edges.csv"),
    "matrix.csv": lambda: classify.Benchmark().graph("matrix.csv"),
    "edges.json": lambda: classify.Benchmark().graph("edges.json"),
    "wide.csv": build_wide_release,
    "example_types.csv": lambda: classify.score("example_types.csv"),
    "result.json": lambda: render_result("result.json"),
    "classify.json": lambda: render_result("classify.json"),
    "board/*.json": render_leaderboard,
    "dataset/wormbench.json": lambda: score_persistence(wormbench.load("dataset")),
    "export/benchmark_meta.json": lambda: score_persistence(pipeline.build_benchmark("export")),
    "classify/classify.json": lambda: classify.load("classify", neurons="correlation"),
    "release/rollout.json": lambda: rollout.load("release", short=True).identity,
    "release/manifests/sub*": lambda: rollout.load("release", short=True).identity,
}


@pytest.mark.parametrize("pattern", READERS)
def test_reader_rejects_corruption_with_a_wormbench_error(pattern):
    write_samples()
    READERS[pattern]()
    rng = random.Random(pattern)
    originals = {path: path.read_bytes() for path in sorted(Path().glob(pattern))}
    rejected_count = 0
    for _ in range(ROUNDS):
        path, content = rng.choice(list(originals.items()))
        mutate = mutate_json if path.suffix == ".json" else mutate_bytes
        path.write_bytes(mutate(content, rng))
        try:
            READERS[pattern]()
        except WormbenchError:
            rejected_count += 1
        path.write_bytes(content)
    assert rejected_count > 0
