"""The report, as a user meets it: in Chromium, by mouse and by keyboard."""

import json
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.sharding.html import draw
from shardwright.models import Llama
from shardwright.report.units import format_bytes
from tests.support import SLOW_LINKS, tight
from tests.support.browser import Browser, needs_chromium
from tests.support.layers import plan_a_pipeline
from tests.support.overlapping import f32, plan_layers

ROOT = Path(__file__).parents[2]
NAME = "</script><img src=x onerror=document.title='broken'><!--"
ROWS = "#collectives tbody tr"
CHOSEN = "[aria-selected=true]"
CURVE = "#memory .curve"


def model(weights, x):
    hidden = jnp.tanh(x @ weights[NAME]) @ weights["large"]  # <b>not bold</b>
    pinned = lax.with_sharding_constraint(hidden, P())
    return jnp.sin(pinned) * 2


def plan_model():
    weights = {NAME: f32(64, 64), "large": f32(64, 256)}
    step = sw.jit(model, mesh={"x": 8}, in_shardings=P("x"), out_shardings=P("x"), hardware=SLOW_LINKS)
    return step.plan(weights, f32(1 << 16, 64))


def plan_llama(llama, mesh, batch, method="search"):
    state = llama.specs("data", "model")
    step = sw.jit(
        llama.step,
        mesh=mesh,
        in_shardings=(state, state, P("data")),
        out_shardings=(state, state, P()),
        hardware="h100",
        memory_limit="inf",
        method=method,
    )
    return step.plan(llama.shapes(), llama.shapes(), jax.ShapeDtypeStruct((batch, 513), "int32"))


@pytest.fixture(scope="module")
def plan():
    return plan_model()


@pytest.fixture(scope="module")
def llama():
    return plan_llama(Llama(layers=2), {"data": 2, "model": 4}, 16)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(plan, in_notebook=False, advice=False, **window):
        path = tmp_path / "plan.html"
        if in_notebook:
            path.write_text(f"<button>before</button>{plan._repr_html_()}<button>after</button>")
        else:
            plan.report(path, advice=advice)
        browser.open(path, **window)
        return browser

    return show


def total(page, selector):
    return sum(page.each(selector, "Number(node.dataset.value ?? 0)"))


def focused_part(page):
    return page.evaluate("document.hasFocus() ? document.activeElement.closest('section')?.id : null")


def assert_adds_up(page, plan):
    cost = plan.cost
    moving = cost.exposed_seconds
    expected = {
        ("#collectives", ".bytes"): cost.bytes,
        ("#collectives", ".time"): cost.transfer_seconds,
        ("#collectives", ".exposed"): moving,
        ("#collectives", ".count"): sum(collective.trips for collective in plan.collectives),
        ("#source", ".moving"): moving,
        ("#source", ".compute"): cost.seconds - moving,
        ("#memory", ".bytes"): cost.peak_memory,
    }
    for (part, column), value in expected.items():
        assert total(page, f"{part} tbody {column}") == pytest.approx(value), (part, column)
        assert total(page, f"{part} tfoot {column}") == pytest.approx(value), (part, column)
    shares = page.each("#timeline [data-value]", "Number(node.dataset.value)")
    assert shares == pytest.approx([cost.seconds - moving, moving, cost.seconds, cost.transfer_seconds - moving])
    # What can be read is rounded to three digits.
    units = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "": 1}
    for text, value in page.each("[data-value]", "[node.textContent, Number(node.dataset.value)]"):
        number, _, unit = text.replace(",", "").partition(" ")
        assert float(number) * units[unit] == pytest.approx(value, rel=0.006)


def plan_heat(*shape):
    heat = runpy.run_path(str(ROOT / "examples" / "heat.py"))
    return sw.jit(heat["step"], **heat["LAYOUT"]).plan(f32(*shape))


def plan_reshard(shape, mesh, before, after):
    return sw.jit(lambda x: x, mesh=mesh, in_shardings=before, out_shardings=after).plan(f32(*shape))


@needs_chromium
class TestFigures:
    def test_they_add_up_to_the_plans(self, show, llama):
        page = show(llama)
        assert_adds_up(page, llama)
        assert len(page.texts("#memory tbody tr")) > 40
        names = page.texts("#tiles option")
        assert len(names) == len(set(names))
        assert "\u00b5s" not in page.evaluate("document.body.innerText")

    def test_they_do_in_a_loop_and_from_an_old_file(self, show):
        for plan in (plan_heat(1024, 1024), sw.load(ROOT / "tests" / "api" / "version-1.plan")):
            page = show(plan)
            assert_adds_up(page, plan)
            page.click("#source .choice")
            assert page.texts(f"#source {CHOSEN}")

    def test_a_collective_is_marked_at_its_own_moment_of_a_long_program(self, show):
        def chain(x):
            for _ in range(500):
                x = jnp.sin(x)
            whole = lax.with_sharding_constraint(x, P())
            x = lax.with_sharding_constraint(whole * 2, P("x"))
            for _ in range(400):
                x = jnp.cos(x)
            return x

        page = show(sw.jit(chain, mesh="x=8", in_shardings=P("x"), hardware=SLOW_LINKS).plan(f32(64, 64)))
        (mark,) = page.each("#memory .marks", "parseFloat(node.getAttribute('d').slice(1))")
        (peak,) = page.each(CURVE, "Number(node.ariaValueNow)")
        assert abs(mark - peak) <= 3

    def test_one_collective_and_none(self, show):
        one = plan_reshard((8, 8), "x=2", P("x"), P())
        assert " in 1 collective." in show(one).texts("#heading")[0] and "1 collective," in repr(one)
        page = show(plan_reshard((), "x=1", P(), P()))
        assert page.texts("#collectives p") == ["Nothing moves."] and page.texts(".tile") == ["0"]

    def test_the_curve_has_a_scale_and_a_peak_and_the_list_names_its_moment(self, show, llama):
        page = show(llama)
        peak = format_bytes(llama.cost.peak_memory)
        scale = page.texts("#memory .scale span")
        assert scale[0] == "0 B" and page.texts("#memory .peak") == [f"peak {peak}"]
        (height,) = page.each("#memory .peak", "1 - parseFloat(node.style.top) / 100")
        assert height * float(scale[-1].removesuffix(" GB")) * 1e9 == pytest.approx(llama.cost.peak_memory)
        page.click(CURVE, across=0.02)
        assert peak not in page.texts("#memory .moment")[0] and f"peak of {peak}" in page.texts("#memory h3")[0]
        page.click("#memory .peak")
        assert peak in page.texts("#memory .moment")[0]


@needs_chromium
@pytest.mark.parametrize("in_notebook", [False, True], ids=["page", "notebook"])
class TestInput:
    def test_the_mouse(self, show, plan, in_notebook):
        page = show(plan, in_notebook)
        reasons = page.texts(f"{ROWS} .reason")
        page.click("#collectives th button", "exposed")
        assert page.texts(f"{ROWS} .reason") == reasons[::-1]

        page.click(ROWS, NAME)
        assert "<b>not bold</b>" in page.texts(f"#source {CHOSEN} .code")[0]
        assert page.texts("#tiles figcaption") == ["before: x, _", "after: _, _"]
        assert page.each("#memory .marks", "node.getAttribute('d').split('M').length - 1") == [1]
        assert page.evaluate("[document.title, document.images.length]") == ["model on x=8, for cpu", 0]

        # A line has all of its own tensors, and none of the line before.
        listed = "\n".join(page.texts("#tiles li"))
        assert all(name in listed for name in (NAME, 'weights["large"] (', "x (", "the tanh", "the matmul"))
        page.click("#source .choice", "jnp.sin")
        assert all("weights" not in name for name in page.texts("#tiles li")) and not page.texts(f"{ROWS}{CHOSEN}")
        page.click("#tiles li", "the multiply")
        assert "the multiply" in page.texts("#tiles option:checked")[0]
        assert page.texts("#tiles .dimension")[-1] == "dim 1: 256, whole"

    def test_the_keyboard(self, show, llama, in_notebook):
        page = show(llama, in_notebook)
        visited = []
        for _ in range(22):
            page.press("Tab")
            visited.append(focused_part(page))
        assert list(dict.fromkeys(filter(None, visited))) == ["timeline", "collectives", "tiles", "source", "memory"]

        page = show(llama, in_notebook)
        page.press(*["Tab"] * (11 + in_notebook), "ArrowDown", "ArrowDown")
        assert page.texts(f"{ROWS}{CHOSEN}") == [page.texts(ROWS)[2]] == page.texts(":focus")
        page.press("End")
        assert page.texts(f"{ROWS}{CHOSEN}") == page.texts(ROWS)[-1:]
        on_top = "node.contains(document.elementFromPoint(node.getBoundingClientRect().x + 9, node.getBoundingClientRect().y + 9))"  # noqa: E501
        assert page.each(":focus", on_top) == [True]
        page.press("Tab", shift=True)
        page.press("Enter")
        assert page.texts("[aria-sort=ascending]") == ["at"]

        page.press("Tab", "Tab", "Home")
        assert page.texts("#tiles option:checked")[0].startswith('weights["embedding"]') and page.texts(".tile")
        for _ in range(3):
            if focused_part(page) != "source":
                page.press("Tab")
        line = page.texts(f"#source {CHOSEN}")
        page.press("ArrowDown")
        assert line != page.texts(f"#source {CHOSEN}") == page.texts(":focus")

        page.press("Tab", "Home", "ArrowRight", "ArrowRight")
        (value, moment), *_ = page.each(f"{CURVE}:focus", "[node.ariaValueNow, node.ariaValueText]")
        assert value == "2" and moment in page.texts("#memory .moment")[0]
        assert moment.endswith(f":{page.texts(f'#source {CHOSEN} .line')[0]}")
        if in_notebook:
            page.press("Tab", "Tab")
            assert page.evaluate("document.activeElement.textContent", outside=True) == "after"


@needs_chromium
def test_advice_leads_to_its_line_and_a_notebook_does_not_plan_for_it(show):
    plan = plan_model()
    assert "Not looked for" in show(plan, in_notebook=True).texts("#advice li")[0]
    for options in ({"advice": None}, {"in_notebook": True}):
        page = show(plan, **options)
        assert len(page.texts("#advice li")) == len(plan.advice())
        assert plan.advice()[0].text in page.texts("#advice li")[0]
        page.click("#source .choice", "jnp.sin")
        page.click("#advice button")
        assert "with_sharding_constraint" in page.texts(f"#source {CHOSEN}:focus")[0]


def drawn_seconds(page, selector, plan):
    """The length of the bars in some paths of the timeline."""
    outlines = "".join(page.each(f"#timeline {selector}", "node.getAttribute('d')"))
    return sum(map(int, re.findall(r"0h(\d+)v", outlines))) / 1e6 * plan.cost.seconds


@needs_chromium
class TestTimeline:
    def test_its_bars_add_up_to_the_plans_figures(self, show, llama):
        for plan in (llama, plan_layers()):
            page = show(plan)
            assert_adds_up(page, plan)
            cost = plan.cost
            kernels = drawn_seconds(page, ".kernels :is(.even, .odd)", plan)
            copies = kernels - (cost.seconds - cost.exposed_seconds)
            assert 0 <= copies + 1e-4 * cost.seconds < 0.5 * cost.exposed_seconds
            assert drawn_seconds(page, ".waits", plan) + copies == pytest.approx(cost.exposed_seconds, rel=1e-3)
            link = drawn_seconds(page, ".link-stream :is(.even, .odd)", plan)
            assert link + copies == pytest.approx(cost.transfer_seconds, rel=1e-3)
        assert page.texts("#timeline .loops span") == ["6 trips"]

    def test_bars_are_chosen_by_mouse_and_keys_and_the_zoom_keeps_them_in_view(self, show):
        page = show(plan_layers())
        page.click("#timeline .kernels", across=0.6)
        assert "rows @ own" in page.texts(f"#source {CHOSEN} .code")[0]
        page.click("#timeline .waits", across=0.25)
        assert page.texts(f"{ROWS}{CHOSEN} .count") == ["6"]
        assert "of all_to_all over x at overlapping.py" in page.texts("#timeline .moment")[0]
        page.press("ArrowRight", "ArrowRight")
        assert page.texts(f"{ROWS}{CHOSEN} :is(.exposed, .kind)") == ["0 s", "all_gather"]

        whole = page.texts("#timeline .scale span")
        page.click("#timeline .zoom-in")
        in_view = "node.getBoundingClientRect().left > 0 && node.getBoundingClientRect().left < innerWidth"
        assert page.texts("#timeline .scale span")[0] != whole[0] == "0 s"
        assert page.each("#timeline .cursor", in_view) == [True]
        page.press("Tab", "Tab", "Home")
        assert page.each("#timeline .cursor", in_view) == [True]
        page.click("#timeline .zoom-out")
        assert page.texts("#timeline .scale span") == whole

    def test_an_old_file_has_none(self, show):
        page = show(sw.load(ROOT / "tests" / "api" / "version-1.plan"))
        assert "kept no timeline" in page.texts("#timeline .caption")[0]


@needs_chromium
class TestTiles:
    def test_a_halo_exchange_shows_its_tensor_and_its_axis(self, show):
        page = show(plan_heat(1024, 1024))
        for axis, devices in [("east", ["0", "1"]), ("north", ["0", "2", "4", "6"])]:
            page.click(ROWS, f"split over {axis}")
            assert page.texts(f"{ROWS}{CHOSEN} .over") == [axis] and page.texts(".devices .lit") == devices
            assert page.texts(".tile") == list("01234567")

    def test_a_replicated_tensor_is_one_tile_and_uneven_ones_show_their_padding(self, show):
        page = show(plan_reshard((9, 4), "x=8", P("x"), P()))
        assert page.texts("figure:last-child .tile") == ["all 8 devices"]
        filled = page.each("figure:first-child .elements", "node.offsetHeight / node.parentNode.offsetHeight")
        assert filled == pytest.approx([1, 1, 1, 1, 0.5, 0, 0, 0], abs=0.05)
        assert page.texts(".dimension")[0] == "dim 0: 9 over x, as 4 tiles of 2, 1 of 1 and 3 empty"

    def test_before_and_after_are_drawn_along_the_same_dimensions(self, show):
        page = show(plan_reshard((8, 8, 8), "x=2, y=2", P("x", None, "y"), P("x")))
        assert page.texts(".across") == ["dim 2 \u2192"] * 2

    @pytest.mark.parametrize("width", [375, 1280])
    def test_rank_3_on_a_large_mesh_can_be_read(self, show, width):
        page = show(plan_reshard((64, 64, 64), "a=8, b=16, c=8", P("a", "b", "c"), P("a", "b")), width=width)
        splits = ["64 over a, as 8 tiles of 8", "64 over b, as 16 tiles of 4", "64 over c, as 8 tiles of 8"]
        assert page.texts("figure:first-child .dimension") == [f"dim {d}: {text}" for d, text in enumerate(splits)]
        assert page.texts("figure:first-child .tile")[-1] == "1023"
        assert all(page.each(".tile", "node.scrollWidth <= node.clientWidth && node.clientHeight >= 12"))
        assert all(page.each("#tiles .scroll", "node.scrollWidth <= node.clientWidth"))


@needs_chromium
@pytest.mark.parametrize(("width", "theme"), [(375, "light"), (375, "dark"), (640, "light"), (920, "dark")])
def test_nothing_is_cut_off_and_no_choice_moves_the_page(show, llama, width, theme):
    page = show(llama, width=width, theme=theme)
    assert page.each("html, section, .scroll, th, td", "node.scrollWidth - node.clientWidth > 1").count(True) == 0
    (background,) = page.each("body", "getComputedStyle(node).backgroundColor")
    assert (int(re.search(r"\d+", background)[0]) < 128) == (theme == "dark")
    places = page.each("section", "node.offsetTop")
    page.click("#source .choice", "weights")
    assert page.each("section", "node.offsetTop") == places


@needs_chromium
@pytest.mark.parametrize(("layers", "method"), [(6, "propagate"), pytest.param(126, "search", marks=pytest.mark.sweep)])
def test_the_page_of_405b_on_1024_devices_is_small(show, layers, method):
    llama = Llama(layers=layers, width=16384, hidden=53248, heads=128, checkpoint=True, dtype="bfloat16")
    plan = plan_llama(llama, {"data": 128, "model": 8}, 1024, method)
    page = show(plan)
    assert_adds_up(page, plan)
    assert page.evaluate("document.querySelectorAll('*').length") < 4000
    # Only the timeline grows with the layers. It has each collective and each wait, in its data and in its drawing.
    assert page.evaluate("document.documentElement.outerHTML.length") < 400_000 + 70 * len(plan.collectives)


def test_the_report_of_a_large_plan_does_not_plan_again_unasked(tmp_path):
    step = sw.jit(lambda arrays: arrays[0], mesh="x=2", in_shardings=P("x"), out_shardings=P(), hardware=SLOW_LINKS)
    plan = step.plan([f32(64, 64), *[f32(2)] * 500])
    path = tmp_path / "plan.html"
    for options, has_advice in [({}, False), ({"advice": True}, True), ({}, True), ({"advice": False}, False)]:
        plan.report(path, **options)
        assert ("To save" in path.read_text()) == has_advice


def test_nothing_that_is_shown_walks_over_devices(monkeypatch):
    plan = plan_reshard((1 << 16, 64), "x=512, y=8", P(("x", "y")), P("x"))
    for name in ("tile_numbers", "groups"):
        monkeypatch.setattr(sw.Mesh, name, None)
    sharding = sw.Sharding.parse("x, _, y", "x=1024, y=512, z=2")
    assert len(repr(plan)) < 100 and len(plan.explain(advice=False)) < 1000 and len(sharding._repr_html_()) < 5000
    (data,) = re.findall(r'id="data">(.*?)</script>', plan._page(None))
    assert len(data) < 5000 and json.loads(data)["mesh"]["text"] == "4,096 devices"


@pytest.mark.parametrize("text", ["y, x:(2)2", "_, z*x:(1)2", "z, y, x", "x*y", "_, y, _, x:(2)2"])
def test_a_drawing_names_the_devices_that_hold_each_tile(text):
    ids = np.random.default_rng(0).permutation(16).tolist()
    mesh = sw.Mesh(("x", "y", "z"), (4, 2, 2), tuple(ids))
    dims = sw.Sharding.parse(text, mesh).dims
    numbers = [mesh.tile_numbers(axes) for axes in dims]
    drawing = draw(mesh, dims)
    for grid in drawing.grids:
        for row, cells in zip(drawing.rows, grid.cells, strict=True):
            for column, cell in zip(drawing.columns, cells, strict=True):
                tile = grid.fixed | {drawing.down: row, drawing.across: column}
                holders = [ids[p] for p in range(16) if all(n[p] == tile.get(d, 0) for d, n in enumerate(numbers))]
                assert cell.holders in (
                    " ".join(map(str, holders)),
                    f"{holders[0]} {holders[1 % len(holders)]} \u2026 {holders[-1]}",
                    f"{holders[0]} +{len(holders) - 1}",
                )


def test_plans_and_shardings_show_in_notebooks(plan):
    assert plan._repr_html_().startswith("<iframe") and "<script" not in plan._repr_html_()
    table = sw.Sharding.parse('"<x>", _', {"<x>": 2, "y": 2})._repr_html_()
    assert ">0 1<" in table and ">2 3<" in table and "<x>" not in table


@needs_chromium
def test_the_schedule_of_a_pipeline_is_drawn(show, plan):
    assert show(plan).each("#pipelines", "node.hidden") == [True]
    staged = plan_a_pipeline()
    page = show(staged)
    assert page.texts("#pipelines h3 .link") == [f"layers.py:{staged.pipelines[0].source.line}"] * 2
    ticks = 16 + 3
    rows = page.each("#pipelines svg g", "[node.getBBox().x, node.getBBox().width]")
    assert rows == [[start, 16] for start in (0, 1, 2, 3, 3, 2, 1, 0)]
    assert page.each("#pipelines svg", "node.viewBox.baseVal.width") == [ticks] * 2
    page.click("#pipelines h3 .link")
    assert page.each(f"#source {CHOSEN} .line", "node.textContent") == [str(staged.pipelines[0].source.line)]
    assert_adds_up(page, staged)


@needs_chromium
def test_rewritten_lines_lead_to_their_source_and_the_tradeoff_is_drawn_when_asked_for(show):
    plan = tight.limited(mesh={"x": 1}, memory_limit="1MB", method="propagate").plan(tight.WEIGHTS[:1], tight.X)
    page = show(plan)
    assert page.each("#rewrites, #tradeoff", "node.hidden") == [False, True]
    assert total(page, "#rewrites tbody .bytes") == pytest.approx(sum(rewrite.bytes for rewrite in plan.rewrites))
    page.click("#rewrites tbody tr")
    assert page.each(f"#source {CHOSEN} .line", "node.textContent") == [str(plan.rewrites[0].source.line)]

    curve = plan.tradeoff(3)
    page = show(plan)
    lefts = page.each("#tradeoff .dot:not(.own)", "parseFloat(node.style.left)")
    peaks = [point.cost.peak_memory for point in curve]
    assert np.divide(lefts, lefts[0]) == pytest.approx(np.divide(peaks, peaks[0]), rel=1e-3)
