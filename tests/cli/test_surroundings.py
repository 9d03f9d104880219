"""Commands under Ctrl-C, without a folder to write to, and on files of the wrong types or line ends."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.core.system import files

FIGURES = {"flops_per_s": 1e12, "bytes_per_s": 1e9, "latency_s": 0}
PROBLEM = {
    "name": "two nodes",
    "nodes": {"intervals": [[0, 2], [1, 3]], "costs": [[1, 5], [1, 7]], "usages": [[10, 1], [10, 1]]},
    "edges": {"nodes": [[0, 1]], "costs": [[0, 1, 1, 0]]},
    "usage_limit": 12,
}


def started(script, *args, **environment):
    """A shell that runs the tests in the background hands down an ignored Ctrl-C, so that is undone first."""
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{script}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script, *args], env=os.environ | environment, **pipes)


def test_ctrl_c_ends_a_first_run_quietly(tmp_path):
    (path := tmp_path / "problem.json").write_text(json.dumps({"problem": PROBLEM}))
    process = started(
        "from shardwright.cli.main import main; main()", "solve", path, NUMBA_CACHE_DIR=str(tmp_path / "empty")
    )
    assert "2 nodes" in process.stderr.readline()
    time.sleep(0.5)  # Numba is compiling.
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "") and process.returncode == -signal.SIGINT


def test_ctrl_c_leaves_no_file_half_written(tmp_path):
    script = f"""
import pathlib, signal
from shardwright.core.system import files, interrupts
write = pathlib.Path.write_bytes
pathlib.Path.write_bytes = lambda path, content: (signal.raise_signal(signal.SIGINT), write(path, content))
with interrupts.ending_the_process():
    files.write({str(tmp_path / "out")!r}, b"whole")
    print("went on")
"""
    assert started(script).communicate(timeout=60) == ("", "")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"whole"}


def test_the_solver_runs_where_nothing_can_be_cached(tmp_path):
    shutil.copytree(Path(sw.__file__).parent, tmp_path / "shardwright", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in (tmp_path / "home", tmp_path / "shardwright" / "core" / "solver" / "__pycache__"):
        blocked.touch()
    script = "import numpy as np; from shardwright.core.solver import kernels as k; a = np.zeros(1); "
    script += "k.add_min_plus(a, a + 2, a + 3, 0, 1, 1, a.copy()); print(k.__file__, a[0])"
    home = str(tmp_path / "home")
    process = started(script, PYTHONPATH=str(tmp_path), HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR="")
    assert process.communicate(timeout=120)[0].split() == [str(tmp_path / "shardwright/core/solver/kernels.py"), "5.0"]


@pytest.mark.parametrize(
    "field", [{"overlap": "false"}, {"latency_s": "0"}, {"flops_per_s": True}, {"devices_per_host": 2.5}], ids=str
)
def test_a_hardware_file_is_checked_by_type(field, tmp_path):
    (path := tmp_path / "machine.json").write_text(json.dumps({"version": 1, "hardware": FIGURES | field}))
    with pytest.raises(sw.ShardingError, match=rf"machine\.json: Hardware's {next(iter(field))} is"):
        sw.jit(abs, mesh={"x": 2}, hardware=str(path))


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_a_comment_ends_with_its_line(end, run, tmp_path):
    text = "// a comment\nfunc.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {\n  return %x : tensor<8xf32>\n}\n"
    for command in (["opt"], ["partition", "--mesh", "x=2", "-o", "-"]):
        outputs = []
        for content in (text, text.replace("\n", end)):
            files.write(tmp_path / "f.mlir", content.encode())
            outputs.append(run(command[0], "f.mlir", *command[1:])[:2])
        assert outputs[0] == outputs[1] and "@main" in outputs[0][1]
