"""Data parallelism, under a real MPI on this machine."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from backends import assert_close, backend
from mamba_rt import MambaError, backends
from mamba_rt.backends.cuda import collectives
from mamba_rt.cli import commands
from mamba_rt.distributed import mpi
from mamba_rt.distributed.group import ProcessGroup
from mamba_rt.training.config import RunConfig
from mamba_rt.training.config_file import read_settings
from mamba_rt.training.step import TrainStep
from mamba_rt.utils import schema
from mamba_rt.utils.resources import cache_folder
from runs import SCRIPT, assert_same_run, metrics, move_in, refusal, train
from specimens import tokens

# train.py, with a line that runs before each rank's third step.
MISHAP = """
import signal
from mamba_rt.distributed import mpi
from mamba_rt.cli.train import main
from mamba_rt.training.step import TrainStep
mpi.PULSE_SECONDS, mpi.MAX_MISSED = 0.02, 10_000
def step(learner, number, *rest, step=TrainStep.step):
    rank = learner.group.rank
    if number == 3:
        {}
    return step(learner, number, *rest)
TrainStep.step = step
main()
"""
# For more ranks than free cores, a user who may be root, and no process left behind.
SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",
    "MPIEXEC_TIMEOUT": "180",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)


def mpirun(arguments, ranks=2, program=(SCRIPT,), **variables):
    found = shutil.which("mpirun", path=sysconfig.get_path("scripts")) or shutil.which("mpirun")
    if not found or not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs an MPI: pip install mpi4py mpich")
    environment = os.environ | SETTINGS | {"PYTHONPATH": str(SCRIPT.parent), "MAMBA_RT_CACHE": "cache"} | variables
    command = [found, "-n", str(ranks), sys.executable, *program, "tiny.yaml", *arguments.split()]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def with_mishap(action, arguments):
    return mpirun(arguments, program=("-c", MISHAP.format(action)))


def outcome(out):
    records = metrics(out)
    logged = {key: [each[key] for each in records if key in each] for key in ("loss", "val_loss", "grad_norm")}
    with np.load(max(Path(out).glob("checkpoints/*/training.npz"))) as stored:
        return logged | dict(stored) | load_file(f"{out}/model.safetensors")


def assert_alike(first, second, name):
    first, second = outcome(first), outcome(second)
    assert first.keys() == second.keys()
    for key, values in second.items():
        assert_close(first[key], values, name, key)


def test_two_ranks_match_one_with_twice_the_batch():
    Path("chat.jsonl").write_text(
        "".join(f'{{"prompt": "{"?" * (n % 9)}!", "completion": "{n}"}}\n' for n in range(300))
    )
    options = "dtype=f64 data.path=chat.jsonl train.accumulate=2 train.segment_len=8 optim.clip=0.5"
    done = mpirun(f"out=two {options}")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("saved the model") == done.stdout.count("ranks: 2") == 1
    train(f"out=one train.batch_size=4 {options}")
    assert_alike("two", "one", "cpu-f64")


def test_two_ranks_share_the_pairs_of_dpo():
    pairs = ({"prompt": "?" * (n % 9 + 1), "chosen": str(n), "rejected": "no"} for n in range(40))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    train("out=base train.steps=1")
    options = "init=base dpo.beta=0.5 dtype=f64 data.path=pairs.jsonl train.seq_len=80 train.steps=3 optim.eps=1e-3"
    done = mpirun(f"out=two {options}")
    assert done.returncode == 0, done.stderr
    train(f"out=one train.batch_size=4 {options}")
    assert_alike("two", "one", "cpu-f64")


@pytest.mark.parametrize("method", ["adamw", "muon"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(method):
    options = f"dtype=f64 train.carry_state=true optim.final_lr_fraction=1 data.val_fraction=0 optim.method={method}"
    train(f"out=whole train.batch_size=6 {options}")
    train(f"out=run train.batch_size=6 train.steps=2 {options}")
    done = mpirun(f"out=run --resume train.batch_size=2 train.steps=4 {options}", ranks=3)
    assert done.returncode == 0, done.stderr
    assert "was 6 and is now 2, for all ranks together" in refusal(f"out=run --resume {options}")
    train(f"out=run --resume train.batch_size=6 {options}")
    assert_alike("run", "whole", "cpu-f64")


def test_a_signal_to_one_rank_stops_all_and_they_resume_to_the_same_bytes():
    options = "model.dropout=0.1 train.carry_state=true --resume"
    stopped = with_mishap("if rank: signal.raise_signal(signal.SIGTERM)", f"out=run {options}")
    assert stopped.returncode == 128 + signal.SIGTERM and "stopped and saved at step 3" in stopped.stdout
    assert "resuming from step 3" in mpirun(f"out=run {options}").stdout
    assert mpirun(f"out=whole {options}").returncode == 0
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("if rank: signal.raise_signal(signal.SIGKILL)", ""),
        ("mpi.MAX_MISSED = 10; rank and signal.raise_signal(signal.SIGSTOP)", "rank 1 has been silent"),
        ("if rank: mpi.GRACE_SECONDS = 0; raise OSError('the disk is gone')", "error on rank 1: the disk is gone"),
    ],
    ids=["killed", "frozen", "failed"],
)
def test_a_dead_rank_ends_the_job(action, message):
    done = with_mishap(action, "out=run")
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
    assert metrics("run")[0]["step"] == 1 and not Path("run/checkpoints").exists()


def test_a_fault_on_one_rank_is_named_once():
    done = with_mishap("if rank: learner.network.embedding.value[:] = float('nan')", "out=run")
    assert done.returncode == 1 and done.stderr.count("error") == 1
    assert "error: step 3: backbone.embedding.weight is not finite" in done.stderr


def test_a_launcher_without_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"})
    train("out=alone")
    os.environ["SLURM_STEP_NUM_TASKS"] = "2"
    assert "pip install 'mamba-rt[mpi]'" in refusal("out=run") and not Path("run").exists()


def test_each_rank_puts_its_own_gpu_first(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert mpi.gpu_order(2).startswith("2,0,1,3,")
    for visible, expected in [("4,6,7", "6,4,7"), ("5", "5"), ("", "")]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert mpi.gpu_order(1) == expected


def test_buckets_leave_during_the_last_backward_pass_and_moments_are_sharded():
    class Eight(ProcessGroup):
        rank, size = 3, 8

        def connect(self, ops):
            return collectives.CudaCollectives(ops, collectives.Transport)

    config = schema.build(RunConfig, {"model": {"d_model": 768, "n_layer": 24}, "train": {"accumulate": 2}})
    learner = TrainStep(backends.planning_backend(), config, Eight())
    size = learner.network.parameters.size
    assert learner.optimizer.moments.shape[1] == pytest.approx(size / 8, rel=1e-4)
    assert "start_sum" not in [launch.name for launch in learner._backward.program.launches]
    launches = learner._last_backward.program.launches
    sums = [index for index, launch in enumerate(launches) if launch.name == "start_sum"]
    assert sum(launches[index].tensors()[0].size for index in sums) == size
    assert len(sums) > 10 and min(np.diff(sums)) > 10 and launches[-1].name == "finish_sums"


def test_two_emulated_gpus_match_one(monkeypatch):
    ops, options = backend("emulator-bf16"), "dtype=bf16 train.steps=2 train.eval_tokens=16 sample.max_tokens=0"
    options += " data.path=ids.bin model.vocab_size=61 model.d_model=32 model.n_layer=2"
    options += " model.mamba2.d_state=16 model.mamba2.headdim=16"  # a specimen, whose kernels other tests compile too
    tokens(400).astype(np.uint16).tofile("ids.bin")
    program = [Path(__file__).parents[1] / "support" / "emulated_rank.py"]
    monkeypatch.setattr(backends, "open_backend", lambda *_: ops)
    train(f"out=one train.batch_size=1 train.accumulate=2 {options}")
    done = mpirun(f"out=two train.batch_size=1 {options}", program=program, MAMBA_RT_CACHE=str(cache_folder()))
    assert done.returncode == 0, done.stderr
    assert_alike("two", "one", "emulator-f32")


@pytest.mark.parametrize("options", ["dtype=bf16", "dtype=f32 graphs=false", "dtype=f16 train.accumulate=2"])
def test_nccl_with_one_rank_gives_the_bits_of_a_plain_run(options, monkeypatch):
    class OverNccl(ProcessGroup):
        def connect(self, ops):
            return backends.open_collectives(ops, self, None)

    backend("cuda-f32")
    try:
        importlib.import_module("mamba_rt.backends.cuda.nccl").library()
    except MambaError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(collectives, "BUCKET", 1024)
    options += " device=cuda model.n_layer=3"
    train(f"out=plain {options}")
    commands.train(read_settings("tiny.yaml", ["out=nccl", *options.split()]), "tiny.yaml", False, OverNccl())
    assert_same_run("nccl", "plain")
