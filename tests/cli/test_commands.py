import json
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardwright as sw
from shardwright.api.planned import Planned
from shardwright.cli import demo
from shardwright.core.rules.registry import REGISTRY
from shardwright.jax_runtime import calibrate
from shardwright.stablehlo.reader.parse import parse
from tests.support import tight

SHAPE = jax.ShapeDtypeStruct((4096, 4096), "float32")
MODEL = jax.jit(jnp.matmul).lower(SHAPE, SHAPE).as_text()
SPLIT = ["--mesh", "data=2,model=4", "--in", "data,model", "--in", "model,_", "--out", "data,model"]


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "model.mlir").write_text(MODEL)


def check_demo(printed):
    report = json.loads(printed)
    losses = [step["shardwright"] for step in report["losses"]]
    assert losses == sorted(losses, reverse=True)
    assert losses == pytest.approx([step["one_device"] for step in report["losses"]], rel=1e-4)
    assert 0 < report["shardwright"]["bytes"] < report["xla"]["bytes"]
    assert report["fitting"]["shardwright"]["memory"] < demo.MEMORY_LIMIT < report["fitting"]["xla"]["memory"]


def test_a_smaller_demo_learns_agrees_and_moves_less_than_xla(run, monkeypatch):
    monkeypatch.setattr(demo, "MODEL", replace(demo.MODEL, layers=1))
    status, out, _ = run("demo", "--json", "--steps", "2")
    assert status == 0
    check_demo(out)


@pytest.mark.sweep
def test_the_whole_demo_in_a_fresh_process(tmp_path):
    command = [sys.executable, "-m", "shardwright", "demo", "--json", "--steps", "3"]
    check_demo(subprocess.check_output(command, cwd=tmp_path))


@pytest.mark.parametrize("name", ["out.mlir", "out.mlirbc"])
def test_partition_writes_the_per_device_module(run, tmp_path, name):
    status, out, _ = run("partition", "model.mlir", *SPLIT, "-o", name)
    assert status == 0
    assert "Each of 8 devices receives" in out
    written = parse((tmp_path / name).read_bytes(), name)
    assert str(written.body.operations[0].type.inputs[0]) == "tensor<2048x1024xf32>"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.mlir", name]


def test_the_commands_say_what_is_rewritten_and_turn_it_off(run, tmp_path):
    (tmp_path / "step.mlir").write_text(jax.jit(tight.gradient).lower(tight.WEIGHTS[:1], tight.X).as_text())
    flags = ["step.mlir", "--hardware", "cpu", "--memory-limit", "1MB"]
    status, out, _ = run("partition", *flags, "--mesh", "x=1", "--no-recompute", "--json", "-o", "step.plan")
    first = json.loads(out)["rewrites"][0]
    assert status == 0 and first["blocks"] > 1 and first["bytes"] > 0 and not first["recomputed"]
    assert "Rewritten to fit" in run("explain", "step.plan")[1]
    assert "is a saved plan" in run("explain", "step.plan", "--no-blocks")[2]
    for command in (["explain", "--mesh", "x=1"], ["search", "--devices", "1", "--devices", "2"]):
        status, _, err = run(*command, *flags, "--no-recompute", "--no-blocks")
        assert status == 1 and "blocks are turned off" in err


def test_explain_lists_step_time_against_memory(run):
    flags = ["model.mlir", "--mesh", "x=1", "--tradeoff", "--no-advice"]
    assert "as written" in run("explain", *flags)[1]
    summary = json.loads(run("explain", *flags, "--json")[1])
    assert summary["tradeoff"][0] == summary["cost"]


def test_partition_reads_and_writes_the_standard_streams(run):
    status, out, err = run("partition", "-", *SPLIT, stdin=MODEL)
    assert (status, out[:6]) == (0, "module")
    assert "Each of 8 devices" in err
    report = json.loads(
        run("partition", "-", "--mesh", "x=4", "--in", "1=_,x", "--out", "_,x", "--json", stdin=MODEL)[1]
    )
    assert (report["in_shardings"], report["collectives"]) == (["_, _", "_, x"], [])


@pytest.mark.parametrize("command", [["partition"], ["explain", "--no-advice"]], ids=lambda command: command[0])
def test_dump_to_gets_the_program_after_each_pass(run, tmp_path, command):
    assert run(*command, "model.mlir", *SPLIT, "--dump-to", "dumps")[0] == 0
    (folder,) = (tmp_path / "dumps").iterdir()
    assert "f32[4096,4096]" in (folder / "00-input.txt").read_text()
    partitioned = min(folder.glob("*-partition.txt"))  # There is one for each search.
    assert "f32[2048,1024]" in partitioned.read_text()


def test_search_reads_standard_input_once_for_all_meshes(run):
    status, out, _ = run("search", "-", "--devices", "4", "--json", stdin=MODEL)
    assert status == 0
    assert out == run("search", "model.mlir", "--devices", "4", "--json")[1].replace("model.mlir", "<stdin>")


def test_commands_set_constraints_aside_and_say_what_they_cost(run, tmp_path):
    columns = jax.NamedSharding(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,)), jax.P(None, "model"))
    lowered = jax.jit(lambda x: -jax.lax.with_sharding_constraint(-x, columns)).lower(np.ones((64, 64), "f4"))
    (tmp_path / "own.mlir").write_text(lowered.as_text())
    flags = ["own.mlir", "--mesh", "model=4", "--in", "model", "--out", "model", "--no-keep-constraints"]
    summary = json.loads(run("partition", *flags, "--json")[1])
    assert summary["cost"]["bytes"] == 0 < summary["set_aside"]["cost"]["bytes"]
    assert "With them" in run("explain", *flags)[1] and "With them" in run("partition", *flags)[2]
    assert "set aside" in run("search", "own.mlir", "--devices", "4")[1]
    kept = json.loads(run("search", "own.mlir", "--devices", "4", "--keep-constraints", "--json")[1])
    assert [plan["mesh"] for plan in kept] == ["model=4"] and "set_aside" not in kept[0]


def test_reshard_shows_steps_and_bytes(run):
    args = ["reshard", "f32[8,8]", "--mesh", "x=4", "--from", "x,_", "--to", "_,x"]
    assert json.loads(run(*args, "--json")[1])["steps"] == [
        {"kind": "all_to_all", "axes": ["x"], "operand": "f32[2,8]", "bytes": 48}
    ]
    assert "Each device receives 48 B" in run(*args)[1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["partition", "missing.mlir"], "Cannot read missing.mlir"),
        (["partition", "model.mlir"], "declares no mesh"),
        (["partition", "model.mlir", "--mesh", "x:2"], "Cannot read the mesh"),
        (["partition", "model.mlir", "--mesh", "x=2", "--in", "[red]y"], '"[red]y" is not a sharding'),
        (["partition", "model.mlir", "--mesh", "x=2", "--in", "2=x"], "the program has 2 arguments"),
        (["partition", "model.mlir", "--mesh", "x=2", "--donate", "5"], "Argument 5 is donated"),
        (["partition", "model.mlir", "--mesh", "x=2", "-o", "no/folder.mlir"], "Cannot write no/folder.mlir"),
        (
            ["reshard", "f32[8]", "--mesh", "x=2", "--from", "x,_", "--to", "_"],
            '--from is "x,_", but it has entries for 2',
        ),
        (["partition", "model.mlir", "--mesh", "x=2", "--dump-to", "model.mlir"], "Cannot dump to model.mlir"),
        (["reshard", "8x8", "--mesh", "x=2", "--from", "x", "--to", "_"], "is not a tensor type"),
    ],
)
def test_bad_input_is_one_message(run, args, message):
    status, out, err = run(*args)
    assert (status, out) == (1, "")
    assert err.startswith("error: ")
    assert message in err


def test_a_refusal_leaves_the_output_file_as_it_was(run, tmp_path):
    (tmp_path / "out.mlir").write_text("old")
    status, _, err = run("partition", "-", "--mesh", "x=2", "-o", "out.mlir", stdin="module {\n  oops\n}")
    assert (status, (tmp_path / "out.mlir").read_text()) == (1, "old")
    assert "<stdin>:2:3" in err


def test_version_and_help(run):
    assert run("--version")[1].startswith("shardwright 0.")
    for command in ("demo", "partition", "reshard", "explain", "search", "solve", "calibrate"):
        assert f"Example: shardwright {command}" in run(command, "--help")[1]


def test_a_command_makes_the_cpu_devices_that_its_mesh_needs(tmp_path):
    (tmp_path / "small.mlir").write_text(jax.jit(jnp.negative).lower(np.ones(2, np.float32)).as_text())
    np.savez(tmp_path / "in.npz", np.ones(2, np.float32))
    command = [sys.executable, "-m", "shardwright", "run", "small.mlir", "--inputs", "in.npz", "--mesh", "x=2"]
    assert "[-1. -1.]" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize("is_short", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_calibrate_writes_a_file_that_plans_take(run, monkeypatch, tmp_path, is_short):
    path = tmp_path / "machine.json"
    args = ["calibrate", "--mesh", "x=2", "-o", str(path)]
    if is_short:
        monkeypatch.setattr(calibrate, "_CPU_WORKLOAD", calibrate._Workload(32, "float32", 1 << 10))
        assert run(*args)[0] == 0
    else:
        subprocess.run([sys.executable, "-m", "shardwright", *args], check=True)
    hardware = sw.Hardware(**json.loads(path.read_text())["hardware"])
    text = jax.jit(lambda x: x).lower(np.ones(64, np.float32)).as_text()
    plan = sw.partition(text, mesh={"x": 2}, in_shardings="x", out_shardings="_", hardware=path)
    assert plan.collectives[0].seconds == pytest.approx(hardware.latency_s + 128 / hardware.bytes_per_s["x"])
    path.write_text('{"version": 1}')
    with pytest.raises(sw.ShardingError, match="no hardware file"):
        sw.partition(text, mesh={"x": 2}, hardware=str(path))


def test_explain_search_and_saved_plans_read_files_as_users_save_them(run, tmp_path):
    text = "// größe\n\n" + jax.jit(lambda x: x @ x).lower(np.ones((4096, 4096), np.float32)).as_text()
    flags, outputs = ["--mesh", "x=4", "--in", "x,_", "--out", "_,x"], []
    for content in (text.encode(), b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()):
        (path := tmp_path / "größe.mlir").write_bytes(content)
        outputs.append([run("explain", str(path), *flags)[:2], run("search", str(path), "--devices", "4")[:2]])
    assert outputs[0] == outputs[1]
    (code, explained), (_, ranking) = outputs[0]
    assert code == 0 and "größe.mlir:5" in explained and "x=2, y=2" in ranking
    run("partition", str(path), *flags, "-o", str(tmp_path / "step.plan"))
    assert explained.startswith(run("explain", str(tmp_path / "step.plan"), "--html", str(tmp_path / "p.html"))[1])
    assert (tmp_path / "p.html").read_text().startswith("<!doctype html>")
    run("partition", str(path), *flags, "--trace", str(tmp_path / "trace.json"))
    code, trace = run("explain", str(tmp_path / "step.plan"), "--trace", "-")[:2]
    assert code == 0 and json.loads(trace) == json.loads((tmp_path / "trace.json").read_text())
    assert run("explain", str(tmp_path / "step.plan"), "--trace", "-", "--json")[0] == 1


def test_partition_prints_our_bytes_beside_xlas(run):
    status, out, _ = run("partition", "model.mlir", *SPLIT, "--beside-xla", "--json", "-o", "out.mlir")
    report = json.loads(out)
    ours, theirs = (report["beside_xla"][who]["bytes"] for who in ("shardwright", "xla"))
    assert status == 0 and 0 < ours == report["cost"]["bytes"] and theirs > 0


def test_an_internal_error_is_one_line_that_names_the_op(run, monkeypatch):
    def broken(op):
        raise KeyError("lost")

    monkeypatch.setitem(REGISTRY, "stablehlo.dot_general", broken)
    status, _, err = run("partition", "model.mlir", *SPLIT)
    assert status == 1 and "Traceback" not in err
    assert "Internal error at the op stablehlo.dot_general from model.mlir:3: KeyError: 'lost'" in " ".join(err.split())


def test_output_that_does_not_verify_is_not_written(run, monkeypatch, tmp_path):
    monkeypatch.setattr(Planned, "text", lambda self, alone: MODEL.replace("[1] x [0]", "[1] x [5]"))
    status, _, err = run("partition", "model.mlir", *SPLIT, "-o", "out.mlir")
    assert status == 1 and not (tmp_path / "out.mlir").exists()
    assert "does not verify" in " ".join(err.split()) and "dot_general" in err
