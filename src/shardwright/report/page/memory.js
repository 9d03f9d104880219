// The bytes held at each moment, and what is alive at the peak.

function showAlive({ alive, peak, peakMoment, curve }) {
  const at = peakMoment === null ? "" : `, at ${curve[peakMoment].at}`;
  $("#memory h3").textContent = `Alive at the peak of ${peak.text}${at}`;
  const table = $("#memory table");
  const body = add(table, "tbody");
  for (const { bytes, what } of alive) {
    const row = add(body, "tr");
    addFigure(row, bytes, "bytes");
    add(row, "td", "what", what);
  }
  const total = add(add(table, "tfoot"), "tr");
  addFigure(total, peak, "bytes");
  add(total, "td", "what", `in all, in ${alive.length} ${alive.length === 1 ? "row" : "rows"}`);
}

// The picture's units are moments across, and shares of the scale from the top down.
function drawCurve({ curve, scale, limit, peak, peakMoment }, chart) {
  const depth = (figure) => 1 - figure.value / scale.at(-1).value;
  const steps = curve.map(({ bytes }, moment) => `V${depth(bytes)}H${moment + 1}`);
  $("#memory svg").setAttribute("viewBox", `0 0 ${curve.length} 1`);
  $("#memory .held").setAttribute("d", `M0 1${steps.join("")}V1Z`);
  for (const tick of scale) {
    add($("#memory .scale"), "span", "", tick.text).style.top = percent(depth(tick));
    add(chart, "div", "level").style.top = percent(depth(tick));
  }
  const along = (peakMoment + 0.5) / curve.length;
  const isRight = along > 0.5;
  if (limit) {
    const level = add(chart, "div", isRight ? "level limit" : "level limit right");
    level.style.top = percent(depth(limit));
    add(level, "span", "", `limit ${limit.text}`);
  }
  const mark = add(chart, "div", isRight ? "peak right" : "peak");
  mark.style.left = percent(along);
  mark.style.top = percent(depth(peak));
  add(mark, "span", "", `peak ${peak.text}`);
}

function memoryPart({ memory, collectives }, choose) {
  const { curve, peakMoment } = memory;
  const chart = $("#memory .curve");
  showAlive(memory);
  if (!curve.length) {
    chart.parentNode.hidden = chart.parentNode.nextElementSibling.hidden = true;
    return () => {};
  }
  drawCurve(memory, chart);
  const cursor = add(chart, "div", "cursor");
  const describe = (moment) => `${curve[moment].bytes.text} at ${curve[moment].at}`;
  let chosen = peakMoment;

  function pointAt(moment) {
    cursor.style.left = percent((moment + 0.5) / curve.length);
    $("#memory .moment").textContent = `At the cursor: ${describe(moment)}`;
  }

  function momentUnder(event) {
    const { left, width } = chart.getBoundingClientRect();
    return Math.min(Math.max(Math.floor(((event.clientX - left) / width) * curve.length), 0), curve.length - 1);
  }

  chart.ariaValueMax = curve.length - 1;
  chart.onmousemove = (event) => pointAt(momentUnder(event));
  chart.onmouseleave = () => pointAt(chosen);
  chart.onclick = (event) => choose.moment(event.target.closest(".peak") ? peakMoment : momentUnder(event));
  chart.onkeydown = (event) => {
    const moment = positionAfter(event, chosen, curve.length, { back: "ArrowLeft", forward: "ArrowRight" });
    if (moment === undefined) return;
    event.preventDefault();
    choose.moment(moment);
  };

  return (selection) => {
    chosen = selection.moment ?? peakMoment;
    pointAt(chosen);
    chart.ariaValueNow = chosen;
    chart.ariaValueText = describe(chosen);
    const moments = new Set(selection.collectives.flatMap((number) => collectives[number].moments));
    $("#memory .marks").setAttribute("d", [...moments].map((moment) => `M${moment + 0.5} 1v-.12`).join(""));
  };
}
