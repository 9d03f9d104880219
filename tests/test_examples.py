"""The examples check their own results, and the code in the docs runs."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    **dict.fromkeys(["heat", "unet", "experts", "embeddings"], "Shardwright"),
    **dict.fromkeys(["flax_linen", "flax_nnx", "equinox_model"], "The loss fell"),
    "mesh_and_kernel": "The product is right",
    "llama3 405B 2": "Costliest collectives",
}


@pytest.mark.parametrize("command", EXAMPLES)
def test_an_example_runs(command, monkeypatch, capsys):
    if command == "flax_nnx":
        pytest.importorskip("flax.nnx", reason="this Flax's NNX does not support this JAX", exc_type=ImportError)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / f"{sys.argv[0]}.py"), run_name="__main__")
    assert EXAMPLES[command] in capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_page_runs_and_prints_what_it_shows(page, monkeypatch, tmp_path):
    text, names = page.read_text(), {}
    if "import torch" in text:
        pytest.importorskip("torch", reason="needs the torch extra")
    monkeypatch.chdir(tmp_path)
    for code, shown in re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, "model.py", "exec"), names)
        assert not shown or printed.getvalue().split() == shown.split()


@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda p: p.name)
def test_a_pages_commands_print_what_it_shows(page, tmp_path):
    text, path = page.read_text(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for content, name in re.findall(r"```mlir\n(// (\S+)\n.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(content)
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ |```).*\n)*)", text):
        printed = subprocess.check_output(command, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path}, text=True)
        assert printed.split() == shown.split()


def test_the_list_of_ops_is_up_to_date():
    assert runpy.run_path(ROOT / "docs" / "ops.py")["page"]() == (ROOT / "docs" / "ops.md").read_text()
