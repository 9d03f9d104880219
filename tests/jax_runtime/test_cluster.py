"""Clusters on 127.0.0.1. The tests are in one file, so that only one cluster runs at a time."""

import contextlib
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


def losses(*flags):
    with cluster(*flags) as workers:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
        assert [worker.returncode for worker in workers] == [0] * len(flags), outputs[0]
    return [[float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in outputs]


def test_training_matches_one_process_and_resumes_on_another_mesh(tmp_path):
    example = runpy.run_path(str(SCRIPT))
    model, want = example["MODEL"], []
    state, step = (model.init(0), jax.tree.map(np.zeros_like, model.init(0))), jax.jit(model.step)
    for i in range(6):
        *state, loss = step(*state, example["rows"](i, range(example["BATCH"])))
        want.append(float(loss))
    common = ["--steps", "3", "--checkpoint", str(tmp_path), "--mesh"]
    np.testing.assert_allclose(losses(*[[*common, "data=2,model=2"]] * 2), [want[:3]] * 2, rtol=1e-4)
    np.testing.assert_allclose(losses(*[[*common, "data=4"]] * 4), [want[3:]] * 4, rtol=1e-4)


def test_processes_with_different_plans_stop_before_any_collective():
    with cluster(["--mesh", "data=2,model=2"], ["--mesh", "data=4"]) as workers:
        for worker in workers:
            output = worker.communicate(timeout=300)[0]
            assert (
                worker.returncode
                and "reached different plans for jit_step" in output
                and "loss" not in output.split("Traceback")[0]
            )


def test_when_a_worker_is_killed_the_other_ends_with_an_error():
    with cluster(*[["--steps", "1000000"]] * 2) as (survivor, victim):
        assert any(line.startswith("step 2") for line in victim.stdout)
        victim.kill()
        start = time.monotonic()
        survivor.communicate(timeout=120)
        assert survivor.returncode and time.monotonic() - start < 15
