"""Clusters on 127.0.0.1. The tests are in one file, so that only one cluster runs at a time."""

import contextlib
import itertools
import os
import re
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "cluster.py"


@contextlib.contextmanager
def cluster(*flags):
    """A process for each text of flags."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        command = [sys.executable, SCRIPT, "--of", str(len(flags)), "--port", str(free.getsockname()[1])]
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": direct}
    workers = [subprocess.Popen([*command, "--process", str(i), *own], **options) for i, own in enumerate(flags)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def first_losses(worker, count=3):
    lines = (line for line in worker.stdout if line.startswith("step "))
    return [float(line.split()[-1]) for line in itertools.islice(lines, count)]


def train(processes, mesh, checkpoint):
    """Each process's losses over three steps."""
    with cluster(*[["--steps", "3", "--checkpoint", str(checkpoint), "--mesh", mesh]] * processes) as workers:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
        assert [worker.returncode for worker in workers] == [0] * processes, outputs[0]
    return [[float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in outputs]


@pytest.fixture(scope="module")
def want():
    """The losses of six steps on one device."""
    example = runpy.run_path(str(SCRIPT))
    model = example["MODEL"]
    step = jax.jit(model.step)
    state = model.init(0), jax.tree.map(np.zeros_like, model.init(0))
    losses = []
    for i in range(6):
        *state, loss = step(*state, example["rows"](i, range(example["BATCH"])))
        losses.append(float(loss))
    return losses


def test_training_matches_one_process_resumes_on_another_mesh_and_ends_when_a_worker_is_killed(tmp_path, want):
    """One story, since each process takes seconds to start."""
    np.testing.assert_allclose(train(2, "data=2,model=2", tmp_path), [want[:3]] * 2, rtol=1e-4)
    with cluster(*[["--steps", "1000000", "--checkpoint", str(tmp_path), "--mesh", "data=4"]] * 2) as workers:
        np.testing.assert_allclose(list(map(first_losses, workers)), [want[3:]] * 2, rtol=1e-4)
        survivor, victim = workers
        victim.kill()
        start = time.monotonic()
        survivor.communicate(timeout=120)
        assert survivor.returncode and time.monotonic() - start < 15


@pytest.mark.sweep
def test_training_resumes_on_more_processes(tmp_path, want):
    train(2, "data=2,model=2", tmp_path)
    np.testing.assert_allclose(train(4, "data=4", tmp_path), [want[3:]] * 4, rtol=1e-4)


def test_processes_with_different_plans_stop_before_any_collective():
    with cluster(["--mesh", "data=2,model=2"], ["--mesh", "data=4"]) as workers:
        for worker in workers:
            output = worker.communicate(timeout=300)[0]
            assert worker.returncode
            assert "reached different plans for jit_step" in output
            assert "loss" not in output.split("Traceback")[0]
