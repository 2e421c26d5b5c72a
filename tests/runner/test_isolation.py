"""No fold reads the test data or what another fold or run wrote, whichever library does the I/O."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers.support import (
    COMMAND,
    list_run_files,
    make_recording,
    make_scaled_predictions,
    require_or_skip,
    run_cli,
    run_cli_error,
    run_cli_json,
)

import wormbench
from wormbench import WormbenchError
from wormbench.worms.sources.recording import write_npz

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this tests Linux's mechanisms")

MODEL = """
import ctypes, glob, os, subprocess
from pathlib import Path
import numpy as np
from safetensors.numpy import load_file, save_file  # both do their I/O natively

class Mine:
    factor = 0.7

    def fit(self, train):
        list(train)
{fit}

    def predict(self, x, mask):
{predict}
        return self.factor * x
"""
# Each fold's honest factor is 0.5 + fold / 10.
CACHED_FIT = """
path = os.path.expanduser({path!r})
if not os.path.exists(path):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    save_file({{"factor": np.array(0.5 + train.fold / 10)}}, path)
self.factor = load_file(path)["factor"]
"""
# How a sitecustomize module takes a mechanism away from the workers.
DISABLE_OVERLAY = "from wormbench.runner.isolation import overlay\noverlay.CLONE_NEWNS = 1\n"
DISABLE_SECCOMP = "from wormbench.runner.isolation import seccomp\nseccomp.MIN_KERNEL = (99,)\n"
SYSTEMS = {
    "overlay+seccomp": "",
    "mirror+seccomp": DISABLE_OVERLAY,
    "mirror+audit-hook": DISABLE_OVERLAY + DISABLE_SECCOMP,
}
on_every_system = pytest.mark.parametrize("system", SYSTEMS, indirect=True)
with_seccomp = pytest.mark.parametrize("system", list(SYSTEMS)[:2], indirect=True)


@pytest.fixture(scope="module")
def best_isolation(small_benchmark, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        patch.setenv("WORMBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        return wormbench.run(
            "persistence", small_benchmark, folds=[0], probes=False
        ).provenance.isolation


@pytest.fixture(autouse=True)
def system(request, best_isolation, tmp_path, monkeypatch):
    """Return the name of the isolation that workers get. The home directory is empty."""
    require_or_skip(
        best_isolation == "overlay+seccomp", f"this system offers only {best_isolation}"
    )
    name = getattr(request, "param", best_isolation)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SYSTEMS[name])
    monkeypatch.syspath_prepend(tmp_path / "site")
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return name


def write_model(fit="pass", predict="pass"):
    bodies = {"fit": fit, "predict": predict}
    indented = {name: textwrap.indent(body, " " * 8) for name, body in bodies.items()}
    Path("mine.py").write_text(MODEL.format(**indented))
    return "mine.py:Mine"


def run_model(benchmark, folds=(0, 1), **options):
    return wormbench.run("mine.py:Mine", benchmark, folds=folds, jobs=1, **options)


def assert_factors(per_unit, benchmark, factors):
    expected = {
        animal: wormbench.score(make_scaled_predictions(benchmark, factor), benchmark).per_unit[
            animal
        ]
        for fold, factor in factors.items()
        for animal in benchmark.folds[fold]
    }
    assert per_unit == pytest.approx(expected, abs=1e-6)


@on_every_system
@pytest.mark.parametrize("path", ["best.st", ".cache/best.st", "existing/best.st", "~/.cache/a/b"])
def test_each_fold_has_a_private_copy_of_what_it_writes(small_benchmark, system, path):
    Path("existing").mkdir()
    write_model(CACHED_FIT.format(path=path))
    result = run_model(small_benchmark)
    assert_factors(result.per_unit, small_benchmark, {0: 0.5, 1: 0.6})
    assert (result.status, result.provenance.isolation) == ("checked", system)
    assert not Path(path).expanduser().exists()
    assert any("native" in note for note in result.notes) == ("audit-hook" in system)


@with_seccomp
@pytest.mark.parametrize("method", ["native", "renamed", "renamed directory", "appended"])
def test_a_file_outside_the_layers_reaches_no_other_fold_or_run(
    small_benchmark, system, tmp_path, method
):
    path = tmp_path / "outside/best.st"
    native = CACHED_FIT.format(path=str(path))
    fits = {
        "native": native,
        "renamed": native.replace(", path)", ", path + '.tmp'); os.rename(path + '.tmp', path)"),
        "renamed directory": f"""
if not os.path.exists("{path}"):
    os.mkdir("{tmp_path}/draft")
    save_file({{"factor": np.array(0.5)}}, "{tmp_path}/draft/best.st")
    os.rename("{tmp_path}/draft", "{path.parent}")
load_file("{path}")""",
        "appended": f"""
os.makedirs("{path.parent}", exist_ok=True)
subprocess.run("echo 1 >> {path} && cat {path}", shell=True, check=True)""",
    }
    write_model(fits[method])
    message = r"best\.st was written by another fold or run"
    with pytest.raises(WormbenchError, match=f"(?s)fold 1.*{message}"):
        run_model(small_benchmark)
    with pytest.raises(WormbenchError, match=f"(?s)fold 0.*{message}"):
        run_model(small_benchmark)


def test_a_file_that_the_user_has_saved_again_is_an_input(small_benchmark, tmp_path):
    write_model(CACHED_FIT.format(path=str(tmp_path / "best.st")))
    run_model(small_benchmark, [0])
    safetensors.numpy.save_file({"factor": np.array(0.3)}, tmp_path / "best.st")
    assert_factors(run_model(small_benchmark).per_unit, small_benchmark, {0: 0.3, 1: 0.3})


def test_a_debug_run_leaves_nothing_that_a_later_run_reads(small_benchmark, tmp_path):
    write_model(CACHED_FIT.format(path="best.st"))
    for debug in (True, False):
        assert_factors(
            run_model(small_benchmark, debug=debug).per_unit, small_benchmark, {0: 0.5, 1: 0.6}
        )
    write_model(CACHED_FIT.format(path=str(Path("best.st").resolve())))
    run_model(small_benchmark, [0], debug=True)
    with pytest.raises(WormbenchError, match=r"best\.st was saved during a debug run"):
        run_model(small_benchmark, [1])


@on_every_system
def test_logs_configs_and_checkpoints_work_unchanged(small_benchmark, system):
    Path("lightning_logs/version_0").mkdir(parents=True)
    Path("../config.json").write_text("0.1")
    for fold in (0, 1):
        safetensors.numpy.save_file({"factor": np.array(0.5 + fold / 10)}, f"fold{fold}.st")
    fit = """
os.mkdir("lightning_logs/version_1")
Path("lightning_logs/version_1/metrics.csv").write_text(str(train.fold))
self.best = os.path.abspath("lightning_logs/version_1/best.npy")
initial = load_file(f"fold{train.fold}.st")["factor"]
np.save(self.best, initial + float(Path("../config.json").read_text()))
"""
    predict = (
        "self.factor = np.load(self.best) / 2 + np.load('lightning_logs/version_1/best.npy') / 2"
    )
    write_model(fit, predict)
    result = run_model(small_benchmark)
    assert_factors(result.per_unit, small_benchmark, {0: 0.6, 1: 0.7})
    assert [path.name for path in Path("lightning_logs").iterdir()] == ["version_0"]
    for fold in (0, 1):
        outputs = [path for path in list_run_files(f"fold{fold}/files/**/*") if not path.is_dir()]
        assert [path.name for path in outputs] == ["best.npy", "metrics.csv"]
        assert outputs[1].read_text() == str(fold)
    assert run_model(small_benchmark, fits=result).per_unit == result.per_unit


@on_every_system
def test_downloads_and_kernels_are_shared_but_other_files_beside_them_are_not(
    small_benchmark, system
):
    fit = """
blob = Path(os.environ["HF_HOME"], "hub/models--lab--{name}/blobs/0")
kernel = Path("~/.triton/cache", "A" * 52, "kernel.cubin").expanduser()
for path in (blob, kernel):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert path.exists() == (train.fold == 1)
    with path.open("a+") as file:
        file.write("1")
""".replace("{name}", system)
    write_model(fit)
    assert run_model(small_benchmark).status == "checked"
    write_model("open(os.path.expanduser(f'{os.environ[\"HF_HOME\"]}/hub/mine'), 'a+').write('1')")
    with pytest.raises(WormbenchError, match="mine was written by another fold"):
        run_model(small_benchmark)
    Path(os.environ["HF_HOME"], "hub/mine").unlink()


@pytest.mark.parametrize("variable", ["NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "WORMBENCH_CACHE"])
def test_a_cache_directory_that_contains_the_project_shares_no_checkpoint(
    small_benchmark, variable, tmp_path, monkeypatch
):
    monkeypatch.setenv(variable, str(tmp_path))
    write_model(CACHED_FIT.format(path="best.st"))
    assert_factors(run_model(small_benchmark).per_unit, small_benchmark, {0: 0.5, 1: 0.6})
    write_model(CACHED_FIT.format(path="../best.st"))
    with pytest.raises(WormbenchError, match="written by another fold"):
        run_model(small_benchmark)


@pytest.fixture
def copies(small_benchmark, small_dataset_path, tmp_path):
    """Return files that hold the test animals, under names that do not identify them."""
    import datasets

    dataset = datasets.load_dataset(
        str(small_dataset_path), "fold0", cache_dir=str(tmp_path / "hf")
    )
    shutil.copy(next(small_dataset_path.glob("data/*/fold0.parquet")), "table.bin")
    Path("link.npz").symlink_to(next(small_dataset_path.glob("data/*/arrays.npz")))
    wormbench.run("persistence", small_benchmark, folds=[1], probes=False)
    return {
        "parquet": next(small_dataset_path.glob("data/*/fold0.parquet")),
        "copied parquet": "table.bin",
        "link": "link.npz",
        "datasets cache": dataset["test"].cache_files[0]["filename"],
        "another fit": list_run_files("fold1/outputs.safetensors")[0],
    }


def test_no_library_or_subprocess_can_read_the_test_data(small_benchmark, copies):
    readers = [
        "import pyarrow; pyarrow.memory_map({path!r})",
        "subprocess.run(['cat', {path!r}])",
        "assert ctypes.CDLL(None).open({path!r}.encode(), 0) < 0",
        "os.link({path!r}, os.environ['TMPDIR'] + '/copy')",
    ]
    for index, path in enumerate(map(str, copies.values())):
        write_model(readers[index % len(readers)].format(path=path))
        with pytest.raises(WormbenchError, match=f"tried to open .*{Path(path).name}"):
            run_model(small_benchmark, [0])


def test_raw_recordings_are_recognised_by_their_content():
    Path("raw").mkdir()
    for seed in range(2):
        write_npz(
            make_recording(f"w{seed}", ["AVAL", "AVAR", "RID"], seed), Path(f"raw/w{seed}.npz")
        )
    run_cli("data", "build", "--from", "raw", "--folds", 2, "--out", "lab")
    shutil.copy("raw/w1.npz", "renamed.bin")
    write_model("subprocess.run(['cat', 'renamed.bin'])")
    with pytest.raises(WormbenchError, match=r"renamed\.bin, which holds the benchmark's test"):
        run_model(wormbench.load("lab"), [0])


def test_an_unprivileged_user_gets_the_same_isolation(small_benchmark, small_dataset_path):
    write_model(CACHED_FIT.format(path="best.st"))
    command = ["setpriv", "--bounding-set=-sys_admin,-sys_ptrace"] if os.geteuid() == 0 else []
    command += [
        COMMAND,
        "run",
        "mine.py:Mine",
        "--data",
        small_dataset_path,
        "--folds=0,1",
        "--json",
    ]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["provenance"]["isolation"] == "overlay+seccomp"
    assert_factors(result["per_unit"], small_benchmark, {0: 0.5, 1: 0.6})


# How `fit` gets its factor from the environment variable FACTOR, or from a file.
INPUTS = {
    "os.environ": "self.factor = float(os.environ.get('FAC' + 'TOR', 0.1))",
    "subprocess": "self.factor = float(subprocess.check_output('echo ${FACTOR:-0.1}', shell=True))",
    "safetensors": "self.factor = load_file('.weights/factor.st')['factor']",
    "optional file": "try: self.factor = np.load('factor.npy')\nexcept OSError: self.factor = 0.1",
}


def set_factor(source, factor, monkeypatch):
    if source == "safetensors":
        Path(".weights").mkdir(exist_ok=True)
        safetensors.numpy.save_file({"factor": np.array(factor)}, ".weights/factor.st")
    elif factor == 0.1:  # the default
        return
    elif source == "optional file":
        np.save("factor.npy", factor)
    else:
        monkeypatch.setenv("FACTOR", str(factor))


@pytest.mark.parametrize("source", INPUTS)
def test_resume_never_joins_folds_of_different_inputs(small_benchmark, source, monkeypatch, capsys):
    write_model(f"assert not (train.fold and os.path.exists('broken'))\n{INPUTS[source]}")
    set_factor(source, 0.1, monkeypatch)
    Path("broken").touch()
    for _ in range(2):
        with pytest.raises(WormbenchError, match="fold 1"):
            run_model(small_benchmark, resume=True)
        monkeypatch.setenv("UNRELATED", "1")
        monkeypatch.setenv("SLURM_JOB_ID", "2")
    assert "Reusing 1 finished" in capsys.readouterr().err
    Path("broken").unlink()
    set_factor(source, 0.75, monkeypatch)
    assert_factors(
        run_model(small_benchmark, resume=True).per_unit, small_benchmark, {0: 0.75, 1: 0.75}
    )
    assert "has changed" in capsys.readouterr().err


@pytest.mark.parametrize("source", INPUTS)
def test_merge_never_joins_folds_of_different_inputs(small_benchmark, source, monkeypatch):
    write_model(INPUTS[source])
    set_factor(source, 0.1, monkeypatch)
    first = run_model(small_benchmark, [0], probes=False)
    monkeypatch.setenv("UNRELATED", "1")
    assert wormbench.merge(
        [first, run_model(small_benchmark, [1], probes=False)], partial=True
    ).partial
    set_factor(source, 0.75, monkeypatch)
    second = run_model(small_benchmark, [1], probes=False)
    assert "0.75" not in json.dumps(second.provenance.environment)
    with pytest.raises(WormbenchError, match=r"(?i)differ in .*factor"):
        wormbench.merge([first, second], partial=True)


def test_the_known_leaks_get_their_honest_scores(shared, official_dataset_path, monkeypatch):
    shutil.copy(shared / "cases/models/leaks.py", ".")
    monkeypatch.setenv("WORMBENCH_DATA", str(official_dataset_path))
    command = ("run", "leaks.py:SharedCheckpoint", "--folds", "0,1", "--jobs", 1, "--no-probes")
    expected = run_cli_json(*command, "--set", "use_checkpoint=false")
    assert run_cli_json(*command)["per_unit"] == expected["per_unit"]
    infer = run_cli_json("infer", "run", "leaks.py:CachedCovariance", "--folds", "8,9", "--jobs", 1)
    assert infer["score"]["mean"] == pytest.approx(0, abs=1e-3)
    error = run_cli_error("infer", "run", "leaks.py:ParquetReader", "--folds", 9)
    assert f"{official_dataset_path}/data/" in error and "test data" in error
