import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support import numbers
from tests.support.mlir import collectives, expanded, function

BODY = "%r0 = linalg.matmul ins(%a, %b : <5x6>, <6x3>) outs(%c : <5x3>) -> <5x3>"
MODULE = expanded(function("2x2", ["<5x6>", "<6x3>", "<5x3>"], BODY, ["<5x3>"], ["[[0], [1]]"]))
A, B, C = numbers(5, 6), numbers(6, 3), numbers(5, 3)
RUN = ["--inputs", "in.npz", "--output", "out.npz"]


def written():
    return list(np.load("out.npz").values())


@pytest.mark.parametrize(
    "passes",
    [
        ["--sharding-propagation", "--shard-partition"],
        ["-sharding-propagation=traversal=forward", "-shard-partition", "-mlir-print-op-generic"],
        ["--pass-pipeline=builtin.module(func.func(sharding-propagation{traversal=backward}, shard-partition))"],
        ["--shard-plan", "--pass-pipeline", "builtin.module(shard-partition,shard-simplify)", "--spelling", "mesh"],
    ],
)
def test_opt_then_run(run, passes):
    Path("in.mlir").write_bytes(b"\xef\xbb\xbf" + MODULE.replace("\n", "\r\n").encode())
    assert run("opt", "in.mlir", *passes, "-o", "out.mlir") == (0, "", "")
    assert run("opt", "-", *passes, stdin=MODULE)[1] == Path("out.mlir").read_text()
    assert collectives(Path("out.mlir").read_text())
    np.savez("in.npz", z=A, y=B.astype(float), x=C)
    for name in ("in.mlir", "out.mlir"):
        assert run("run", name, *RUN) == (0, "", "")
        np.testing.assert_array_equal(written(), [A @ B + C])


def test_opt_layout_and_solve_do_not_import_jax():
    script = """import sys
from shardwright.cli import app, layout, opt, tools
assert not {"jax", "ml_dtypes"} & sys.modules.keys()
from shardwright.cli import solve
assert "jax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_opt_dumps_the_module_after_each_pass_and_the_steps_for_each_function(run):
    code, out, _ = run("opt", "--shard-partition", "--shard-simplify", "--dump-to", "dumps", stdin=MODULE)
    modules = sorted(Path("dumps/module.0").iterdir())
    assert code == 0
    assert [path.name for path in modules] == ["00-shard-partition.mlir", "01-shard-simplify.mlir"]
    assert modules[-1].read_text() == out
    assert "linalg.matmul" in Path("dumps/f.0/00-input.txt").read_text()


def test_split_input_and_expected_diagnostics(run):
    bad = MODULE.replace("[[0], [1]]", "[[0], [7]]")
    code, out, err = run("opt", "--split-input-file", stdin=f"{MODULE}\n// -----\n{bad}")
    assert (
        code == 1 and out.count("func.func") == 1 and err.startswith("error: <stdin>:12:8: shard.sharding: @g has no")
    )
    assert run("opt", "--split-input-file", "-o", "out.mlir", stdin=f"{MODULE}\n// -----\n{bad}")[0] == 1
    assert not Path("out.mlir").exists()
    for comment in ("expected-error@+1 {{has no axis 7}}", "expected-error-re @below {{no axis {{[0-9]}}.}}"):
        expecting = bad.replace("%a_s =", f"// {comment}\n%a_s =")
        assert run("opt", "-split-input-file", "-verify-diagnostics", stdin=f"{MODULE}\n// -----\n{expecting}")[0] == 0
    code, _, err = run("opt", "--verify-diagnostics", stdin=f"// expected-error {{{{nothing}}}}\n{bad}")
    assert code == 1 and '"nothing" was not produced' in err and "unexpected error" in err


@pytest.mark.parametrize("name", ["model.mlir", "device.mlir", "device.mlirbc", "model.plan"])
def test_running_stablehlo_and_plans(run, name):
    Path("model.mlir").write_text(jax.jit(lambda a, b: a @ b).lower(A, B).as_text())
    if name != "model.mlir":
        flags = ["--mesh", "x=2,y=2", "--in", "x,y", "--out", "x,y", "--hardware", "cpu"]
        assert run("partition", "model.mlir", *flags, "-o", name)[0] == 0
    np.savez("in.npz", A, B)
    assert run("run", name, *RUN) == (0, "", "")
    np.testing.assert_array_equal(written(), [A @ B])


@pytest.mark.parametrize(
    "args, cause",
    [
        (["opt", "in.mlir", "--shard-partitoin"], 'Did you mean "shard-partition"'),
        (["opt", "in.mlir", "--sharding-propagation=traversal=up"], "Use one of forward"),
        (["opt", "in.mlir", "--pass-pipeline=func.func(shard-partition"], "Cannot read the pipeline"),
        (["opt", "in.npz"], "not UTF-8 text"),
        (["run", "in.mlir"], "takes 3 arguments, and there are no --inputs"),
        (["run", "in.mlir", "--inputs", "in.mlir"], "not a file of arrays"),
        (["run", "in.mlir", *RUN], "Array 1 of in.npz is float32[5, 6], but the program takes f32[6,3]"),
        (["run", "in.mlir", "--function", "ff"], "has no function @ff"),
    ],
)
def test_a_refusal(run, args, cause):
    Path("in.mlir").write_text(MODULE)
    np.savez("in.npz", A, A, C)
    code, out, err = run(*args)
    assert (code, out) == (1, "") and cause in err and not Path("out.npz").exists()


def test_a_kernel_for_a_chip_and_its_picture(run):
    text = (Path(__file__).parents[2] / "examples" / "xegpu" / "transpose.mlir").read_text()
    code, _, err = run("opt", "--chip", "arc", stdin=text)
    assert code == 1 and "the layout has 16 lanes, and a subgroup of arc has 8" in err
    np.savez("in.npz", numbers(64, 16), numbers(16, 64))
    assert run("run", "-", *RUN, stdin=run("opt", "--xegpu-subgroup-distribute", stdin=text)[1])[0] == 0
    np.testing.assert_array_equal(written()[1], numbers(64, 16).T)
    assert run("layout", "sg_layout = [2, 2]", "--shape", "4x4", "--svg", "a.svg") == (0, "", "")
    assert Path("a.svg").read_text().count("<rect") == 16
    code, _, err = run("layout", "sg_layout = [3, 2]", "--shape", "4x4")
    assert code == 1 and "must divide the tile, [4, 4]" in err
