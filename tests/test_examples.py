"""The examples check their own results, the code in the docs runs, and the generated pages are up to date."""

import ast
import contextlib
import importlib.util
import io
import os
import re
import runpy
import shlex
import struct
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.cli.main import main
from tests.support import mesh_of

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md"]
PYTHON_BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)

# Each script, with arguments that make it cheap, those of its full size, and a part of what it prints.
EXAMPLES = [
    ("heat", "32", "", "Shardwright"),
    ("unet", "16", "", "Shardwright"),
    ("experts", "8", "", "Shardwright"),
    ("embeddings", "256", "", "Shardwright"),
    ("flax_linen", "2 4", "", "The loss fell"),
    ("flax_nnx", "2 4", "", "The loss fell"),
    ("equinox_model", "2 4", "", "The loss fell"),
    ("mesh_and_kernel", "20", "", "The product is right"),
    ("llama3", "8B 1", "405B 2", "Costliest collectives"),
]


def pages_with(language):
    return [page for page in PAGES if f"```{language}\n" in page.read_text()]


def on_one_line(text):
    return " ".join(text.split())


def pattern_of(shown):
    """What a page shows, as a regular expression. "..." stands for any text, and a space for any white space."""
    return ".*".join(re.escape(part.strip()) for part in on_one_line(shown).split("..."))


def assert_shows(printed, shown):
    assert re.fullmatch(pattern_of(shown), on_one_line(printed)), f"It printed\n{printed}\nand not\n{shown}"


@cache
def api_script():
    return runpy.run_path(ROOT / "docs" / "api.py")


@pytest.mark.parametrize(
    ("command", "expected"),
    [(f"{name} {small}", expected) for name, small, _, expected in EXAMPLES]
    + [pytest.param(f"{name} {full}", expected, marks=pytest.mark.sweep) for name, _, full, expected in EXAMPLES],
)
def test_an_example_runs(command, expected, monkeypatch, capsys):
    if command.startswith("flax_nnx"):
        pytest.importorskip("flax.nnx", reason="this Flax's NNX does not support this JAX", exc_type=ImportError)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / f"{sys.argv[0]}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out


@pytest.mark.skipif(not importlib.util.find_spec("maxtext"), reason="needs MaxText, as docs/maxtext.md installs it")
@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("train", "The losses are those of jax.jit"),
        ("decode", "The tokens are those of jax.jit"),
        pytest.param("70B", "Costliest collectives", marks=pytest.mark.sweep),
        pytest.param("405B", "Costliest collectives", marks=pytest.mark.sweep),
    ],
)
def test_the_maxtext_example_runs(what, expected):
    """In a process of its own, since it chooses the number of devices."""
    assert expected in subprocess.check_output(
        [sys.executable, ROOT / "examples" / "maxtext_steps.py", what], text=True
    )


@pytest.mark.parametrize("page", pages_with("python"), ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(page, monkeypatch, tmp_path):
    text = page.read_text()
    if "import torch" in text:
        pytest.importorskip("torch", reason="needs the torch extra")
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in PYTHON_BLOCK.findall(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, "model.py", "exec"), names)
        if shown:
            assert_shows(printed.getvalue(), shown)


def run_in_shell(command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(command, shell=True, env=environment, check=True)


def run_in_process(command):
    """Shardwright's own commands, that is. Starting a process for one takes longer than running it."""
    if not command.startswith("shardwright "):
        run_in_shell(command)
        return
    with mock.patch.object(sys, "argv", shlex.split(command)), pytest.raises(SystemExit) as exit:
        main()
    assert not exit.value.code


@pytest.mark.parametrize("run", [run_in_process, pytest.param(run_in_shell, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("page", pages_with("console"), ids=lambda page: page.name)
def test_a_pages_commands_print_what_it_shows(page, run, monkeypatch, tmp_path, capfd):
    text = page.read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for content, name in re.findall(r"```mlir\n(// (\S+)\n.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(content)
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ |```).*\n)*)", text):
        run(command)
        assert capfd.readouterr().out.split() == shown.split()


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_glossary_names_files_that_exist():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "glossary.md").read_text())
    assert paths and not [path for path in paths if not (ROOT / "src" / "shardwright" / path).exists()]


def test_the_list_of_ops_is_up_to_date():
    assert runpy.run_path(ROOT / "docs" / "ops.py")["page"]() == (ROOT / "docs" / "ops.md").read_text()


def test_the_api_reference_is_up_to_date():
    assert api_script()["page"]() == (ROOT / "docs" / "api.md").read_text(), "Run python docs/api.py."


def test_every_public_name_has_a_docstring():
    assert api_script()["undocumented"]() == []


def internal_names(code):
    """What `code` imports or reads of Shardwright that is not public, and every private attribute that it reads."""
    modules = api_script()["MODULES"]
    public = {*modules, *(f"{module}.{name}" for module in modules for name in api_script()["public_names"](module))}
    nodes = list(ast.walk(ast.parse(code)))
    imports = []  # pairs of a local and a full name
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports += [(alias.asname or alias.name, prefix + alias.name) for alias in node.names]
    used = {full for _, full in imports}
    own_modules = {local: full for local, full in imports if full in modules}
    private = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            if re.match(r"_[^_]", node.attr):
                private.add(node.attr)
            if module := own_modules.get(ast.unparse(node.value)):
                used.add(f"{module}.{node.attr}")
    return private | {name for name in used - public if name.startswith("shardwright")}


def test_examples_and_the_manual_use_only_public_names():
    sources = {path.name: path.read_text() for path in (ROOT / "examples").glob("*.py")}
    sources |= {page.name: "".join(code for code, _ in PYTHON_BLOCK.findall(page.read_text())) for page in MANUAL}
    assert {name: found for name, code in sources.items() if (found := internal_names(code))} == {}


def test_internal_names_are_noticed():
    code = "import shardwright as sw; from shardwright.core import ir; sw.api; sw.jit(f).plan()._body"
    assert internal_names(code) == {"shardwright.core.ir", "shardwright.api", "_body"}


def listed_messages():
    return re.findall(r"(?m)^\| `([^`]+)` \|", (ROOT / "docs" / "errors.md").read_text())


def test_every_listed_message_is_in_the_source():
    """As the literal parts of one string, in order."""
    strings = []
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr | ast.Constant):
                parts = getattr(node, "values", [node])
                strings.append("".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in parts))
    source = "\n".join(map(on_one_line, strings))
    assert [text for text in listed_messages() if not re.search(pattern_of(text.strip(". ")), source)] == []


X = np.ones((8, 8), "f4")


def plan_of(function=jnp.negative, argument=X, **options):
    return sw.jit(function, **{"mesh": {"x": 2}} | options).plan(argument)


def load_changed(change=bytes, mesh=None):
    plan_of().save("saved.plan")
    Path("saved.plan").write_bytes(change(Path("saved.plan").read_bytes()))
    return sw.load("saved.plan", mesh=mesh)


def uneven(function):
    return sw.jit(function, mesh={"x": 3}, in_shardings=P("x"), out_shardings=P("x"))


def cache_in_a_file():
    Path("file").touch()
    plan_of(cache="file")


def module_text():
    return jax.jit(jnp.negative).lower(X).as_text()


MISTAKES = {
    "sw.jit has no mesh": lambda: plan_of(mesh=None),
    "The mesh ... needs ... devices, and JAX has": lambda: plan_of(mesh={"x": 16}).run(X),
    "The mesh has ... axes of size 2 or more": lambda: plan_of(mesh=dict.fromkeys("abcdefghi", 2)),
    "... the mesh has no axis": lambda: plan_of(in_shardings=P("y")),
    "... An axis can split only one dimension, once": lambda: plan_of(in_shardings="x, x"),
    "... it has entries for ... dimensions and the array has": lambda: plan_of(in_shardings="x, _, _"),
    "... Give the same structure, or one sharding for all of it": lambda: plan_of(in_shardings=(P(), P())),
    "... its mesh is (...) and the plan's is": lambda: plan_of(in_shardings=NamedSharding(mesh_of(x=4), P("x"))),
    'The rule "..." matches no leaf': lambda: sw.shardings_by_name({"up": X}, {"down": P()}),
    "No plan was found that fits in": lambda: plan_of(memory_limit=1, method="propagate"),
    "... is a ..., not an array": lambda: plan_of(argument="text"),
    "... declares no mesh": lambda: sw.partition(module_text()),
    "The plan was made for ..., and some ops are lowered differently for": lambda: plan_of(hardware="h100").run(X),
    "The plan takes ... arrays and got": lambda: plan_of().run(X, X),
    "Argument ... is ..., but the plan is for": lambda: plan_of().run(X[0]),
    "A plan that is run directly or exported, or whose boundary is uneven or partial": lambda: jax.jvp(
        uneven(jnp.negative), (X,), (X,)
    ),
    "XLA cannot take uneven or partial shardings on the boundary": lambda: sw.compare(uneven(jnp.negative), X),
    "... is not a plan file": lambda: load_changed(lambda content: b"module {}" * 10),
    "... is cut short": lambda: load_changed(lambda content: content[:-1]),
    "... has been altered": lambda: load_changed(lambda content: content[:-4] + b"oops"),
    "... is from a newer Shardwright": lambda: load_changed(lambda old: old[:8] + struct.pack("<I", 99) + old[12:]),
    "... is a plan for ... devices as": lambda: load_changed(mesh=mesh_of(x=4)),
    "A plan from a file cannot be planned again": lambda: load_changed().advice(),
    "The plan has a host callback": lambda: plan_of(lambda x: jax.debug.print("{}", x)).save("saved.plan"),
    "... has no sharding rule": lambda: plan_of(jax.ffi.ffi_call("unknown", jax.ShapeDtypeStruct(X.shape, X.dtype))),
    "The plan was not cached": cache_in_a_file,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_common_mistake_gives_the_listed_message(message, monkeypatch, tmp_path):
    assert message in listed_messages()
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(), pytest.raises((sw.ShardingError, UserWarning)) as raised:
        warnings.simplefilter("error", UserWarning)
        MISTAKES[message]()
    assert_shows(str(raised.value), f"{message} ...")
