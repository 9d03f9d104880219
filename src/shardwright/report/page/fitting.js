// What is computed again or runs in blocks, and the time of the step under other memory limits.

function rewritesPart({ rewrites }, choose) {
  $("#rewrites").hidden = !rewrites.length;
  const table = $("#rewrites table");
  const head = add(add(table, "thead"), "tr");
  for (const title of ["saves", "takes"]) add(head, "th", "number", title);
  for (const title of ["at", "how"]) add(head, "th", "", title);
  const body = add(table, "tbody");
  const choices = new Choices(body, (number) => choose.line(rewrites[number].line));
  for (const [number, { bytes, time, at, line, how }] of rewrites.entries()) {
    const row = add(body, "tr");
    addFigure(row, bytes, "bytes");
    addFigure(row, time, "time");
    add(row, "td", "", at);
    add(row, "td", "what", how);
    if (line !== null) choices.add(number, row);
  }
  const rowsOf = (line) => [...rewrites.keys()].filter((number) => line !== null && rewrites[number].line === line);
  return (selection) => choices.mark(rowsOf(selection.line));
}

// The picture's units are shares of the two scales: memory across, and time from the top down.
function tradeoffPart({ tradeoff }) {
  $("#tradeoff").hidden = !tradeoff;
  if (!tradeoff) return () => {};
  const { points, own, memoryScale, timeScale } = tradeoff;
  const chart = $("#tradeoff .plot");
  const along = (figure) => figure.value / memoryScale.at(-1).value;
  const depth = (figure) => 1 - figure.value / timeScale.at(-1).value;
  for (const tick of timeScale) {
    add($("#tradeoff .scale"), "span", "", tick.text).style.top = percent(depth(tick));
    add(chart, "div", "level").style.top = percent(depth(tick));
  }
  for (const tick of memoryScale) add(chart, "span", "tick", tick.text).style.left = percent(along(tick));
  const corners = points.map(({ memory, time }) => `${along(memory)} ${depth(time)}`);
  $("#tradeoff path").setAttribute("d", `M${corners.join("L")}`);

  const body = add($("#tradeoff table"), "tbody");
  for (const point of [...points, own]) {
    const dot = add(chart, "div", point === own ? "dot own" : "dot");
    dot.style.left = percent(along(point.memory));
    dot.style.top = percent(depth(point.time));
    dot.title = `${point.time.text} in ${point.memory.text}: ${point.how}`;
    const row = add(body, "tr");
    addFigure(row, point.memory, "bytes");
    addFigure(row, point.time, "time");
    add(row, "td", "what", point.how);
  }
  return () => {};
}
