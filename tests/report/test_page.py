import html
import json
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SLOW_LINKS

NAME = "</script><img src=x onerror=document.title='broken'><!--"

CLICKS = """<script>
const text = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
const seen = {title: document.title, images: document.images.length, before: text("#collectives tbody .prose")};
document.querySelector("#collectives th").click();
seen.after = text("#collectives tbody .prose");
document.querySelector("#collectives tbody").click();
Object.assign(seen, {line: text("#source .chosen .code"), tiles: text("#tiles figcaption")});
seen.marks = document.querySelectorAll("svg line").length;
seen.colour = document.querySelector("#tiles canvas").getContext("2d").getImageData(4, 4, 1, 1).data[3];
document.body.textContent = "SEEN" + JSON.stringify(seen);
</script>"""


def model(weights, x):
    hidden = jnp.tanh(x @ weights[NAME])  # <b>not bold</b>
    return hidden @ weights["large"]


@pytest.fixture(scope="module")
def plan():
    shapes = {NAME: (512, 512), "large": (512, 2048)}
    weights = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    step = sw.jit(model, mesh={"x": 512}, in_shardings=P("x"), out_shardings=P("x"), hardware=SLOW_LINKS)
    return step.plan(weights, jax.ShapeDtypeStruct((1 << 22, 512), "float32"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_sorts_links_and_keeps_text_as_text(plan, tmp_path):
    plan.report(path := tmp_path / "plan.html")
    path.write_text(path.read_text().replace("</body>", f"{CLICKS}</body>"))
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run --dump-dom"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"SEEN(\{.*\})", dom)[1]))
    assert (seen["title"], seen["images"]) == ("model on x=512, for cpu", 0)
    assert seen["after"] == seen["before"][::-1] and NAME in seen["after"][0]
    assert "<b>not bold</b>" in seen["line"][0]
    assert seen["tiles"][:2] == ["before: x, _", "after: _, _"]
    assert seen["marks"] == 1 and seen["colour"] > 0


def test_plans_and_shardings_show_in_notebooks(plan):
    assert plan._repr_html_().startswith("<iframe") and "<script" not in plan._repr_html_()
    table = sw.Sharding.parse('"<x>", _', {"<x>": 2, "y": 2})._repr_html_()
    assert ">0 1<" in table and ">2 3<" in table and "<x>" not in table
