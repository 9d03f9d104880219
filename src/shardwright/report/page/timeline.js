// The step on its two streams. A bar is [start, length, what], in the units of `timeline.py`.

const MAX_ZOOM = 256;
const ZOOM_STEP = 4;
const NEAR_PX = 4; // A click this close to a bar chooses it, since many are thinner than a pixel.

const outline = (bars) => bars.map(([start, length]) => `M${start} 0h${length}v1h${-length}Z`).join("");

// The stretches in which no kernel runs.
function waitsOf({ kernels, units }) {
  const ends = [0, ...kernels.map(([start, length]) => start + length)];
  const starts = [...kernels.map(([start]) => start), units];
  return ends.map((end, i) => [end, starts[i] - end]).filter(([, length]) => length > 0);
}

// As `format_seconds` does, with more digits for a narrow view.
function secondsText(seconds, digits) {
  const units = [["s", 1], ["ms", 1e-3], ["us", 1e-6], ["ns", 1e-9]];
  const [unit, scale] = units.find(([, scale]) => seconds >= scale * 0.9995) ?? units.at(-1);
  return seconds ? `${Number((seconds / scale).toPrecision(digits))} ${unit}` : "0 s";
}

function showShares({ compute, traffic, hidden, step }) {
  const row = add(add($("#timeline table"), "tbody"), "tr");
  const shares = [
    [compute, "compute", "of compute"],
    [traffic.exposed, "exposed", "of collectives, exposed"],
    [step, "step", "in all"],
    [hidden, "hidden", "of collectives, hidden"],
  ];
  for (const [figure, name, text] of shares) {
    addFigure(row, figure, name);
    add(row, "td", `key ${name}-key`, text);
  }
}

function drawStreams(timeline) {
  const { units, kernels, transfers, loops } = timeline;
  const waits = outline(waitsOf(timeline));
  for (const svg of document.querySelectorAll("#timeline svg")) svg.setAttribute("viewBox", `0 0 ${units} 1`);
  // Neighbours take turns between two shades, so that one can see where each ends.
  for (const [turn, name] of ["even", "odd"].entries()) {
    $(`#timeline .kernels .${name}`).setAttribute("d", outline(kernels.filter((_, i) => i % 2 === turn)));
    $(`#timeline .link-stream .${name}`).setAttribute("d", outline(transfers.filter((_, i) => i % 2 === turn)));
  }
  $("#timeline .waits").setAttribute("d", waits);
  for (const { extent, depth, text } of loops) {
    const levels = $("#timeline .loops");
    while (levels.children.length <= depth) add(levels, "div");
    const bracket = add(levels.children[depth], "span", "", text);
    bracket.title = `A loop of ${text}`;
    bracket.style.left = percent(extent[0] / units);
    bracket.style.width = percent(extent[1] / units);
  }
}

function timelinePart(data, choose) {
  const { timeline, collectives, lines } = data;
  showShares(data);
  if (!timeline) {
    $("#timeline .drawing").hidden = true;
    $("#timeline .caption").textContent = data.noTimeline;
    return () => {};
  }
  drawStreams(timeline);
  const { units, kernels, transfers } = timeline;
  const view = $("#timeline .view");
  const canvas = $("#timeline .canvas");
  const cursor = $("#timeline .cursor");
  // The keys go from collective to collective, or from kernel to kernel if nothing moves.
  const stops = transfers.length ? transfers : kernels;
  const transferSet = new Set(transfers);
  let chosen = stops[0];
  let zoom = 1;

  const middle = ([start, length]) => (start + length / 2) / units;

  function describe(bar) {
    const time = secondsText((bar[1] / units) * data.step.value, 3);
    if (!transferSet.has(bar)) return `${time} of kernels at ${lines[bar[2]]?.at ?? "no line"}`;
    const { kind, over, at } = collectives[bar[2]];
    return `${time} of ${kind} over ${over} at ${at}`;
  }

  function pointAt(bar) {
    cursor.style.left = percent(middle(bar));
    $("#timeline .moment").textContent = `At the cursor: ${describe(bar)}`;
  }

  function barUnder(event) {
    const { left, width } = canvas.getBoundingClientRect();
    const at = ((event.clientX - left) / width) * units;
    const distance = ([start, length]) => Math.max(start - at, at - start - length, 0);
    const nearest = (bars) => bars.reduce((best, bar) => (distance(bar) < distance(best) ? bar : best), bars[0]);
    const kernel = event.target.closest(".link-stream") ? undefined : nearest(kernels);
    if (kernel && !distance(kernel)) return kernel;
    // A wait stands for the collective that is waited for.
    const transfer = nearest(transfers);
    return transfer && distance(transfer) <= (NEAR_PX / width) * units ? transfer : kernel;
  }

  function chooseBar(bar) {
    if (!bar) return;
    chosen = bar;
    if (transferSet.has(bar)) choose.collective(bar[2]);
    else choose.line(bar[2]);
  }

  function showScale() {
    const ticks = [...$("#timeline .scale").children];
    ticks.forEach((tick, i) => {
      const share = (view.scrollLeft + (view.clientWidth * i) / (ticks.length - 1)) / canvas.offsetWidth;
      tick.textContent = secondsText(Math.min(share, 1) * data.step.value, zoom > 1 ? 4 : 3);
    });
  }

  function centre() {
    view.scrollLeft = middle(chosen) * canvas.offsetWidth - view.clientWidth / 2;
    showScale();
  }

  function zoomBy(factor) {
    zoom = Math.min(Math.max(zoom * factor, 1), MAX_ZOOM);
    canvas.style.width = percent(zoom);
    centre();
  }

  $("#timeline .zoom-in").onclick = () => zoomBy(ZOOM_STEP);
  $("#timeline .zoom-out").onclick = () => zoomBy(1 / ZOOM_STEP);
  view.onscroll = showScale;
  view.ariaValueMax = stops.length - 1;
  canvas.onmousemove = (event) => pointAt(barUnder(event) ?? chosen);
  canvas.onmouseleave = () => pointAt(chosen);
  canvas.onclick = (event) => chooseBar(barUnder(event));
  view.onkeydown = (event) => {
    const from = Number(view.ariaValueNow);
    const to = positionAfter(event, from, stops.length, { back: "ArrowLeft", forward: "ArrowRight" });
    if (to === undefined) return;
    event.preventDefault();
    chooseBar(stops[to]);
  };

  return (selection) => {
    const ofLine = kernels.filter(([, , line]) => line !== null && line === selection.line);
    const ofRows = transfers.filter(([, , row]) => selection.collectives.includes(row));
    $("#timeline .kernels .marks").setAttribute("d", outline(ofLine));
    $("#timeline .link-stream .marks").setAttribute("d", outline(ofRows));
    const marked = [...ofRows, ...ofLine];
    if (marked.length && !marked.includes(chosen)) chosen = marked[0];
    pointAt(chosen);
    const stop = stops.includes(chosen) ? stops.indexOf(chosen) : stops.findLastIndex(([start]) => start <= chosen[0]);
    view.ariaValueNow = Math.max(stop, 0);
    view.ariaValueText = describe(chosen);
    const x = middle(chosen) * canvas.offsetWidth - view.scrollLeft;
    if (x < 0 || x > view.clientWidth) centre();
    showScale();
  };
}
