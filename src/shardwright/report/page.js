"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const SIZES = [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"], [1, "B"]];
const TIMES = [[1, "s"], [1e-3, "ms"], [1e-6, "\u00b5s"], [1e-9, "ns"]];

function scaled(number, units) {
  const [scale, unit] = units.find(([least]) => number >= least * 0.9995) ?? units.at(-1);
  return `${+(number / scale).toPrecision(3)} ${unit}`;
}
const size = (bytes) => scaled(bytes, SIZES);
const time = (seconds) => scaled(seconds, TIMES);
const where = (file, line) => `${line} ${file}`;

function add(parent, tag, text, className) {
  const node = parent.appendChild(document.createElement(tag));
  if (text !== undefined) node.textContent = text;
  if (className) node.className = className;
  return node;
}

// Devices. An axis is a size and a stride, and a device's colour is the same in every picture.

const colour = (device) => `hsl(${(device / data.mesh.size) * 320} 62% ${device % 2 ? 72 : 60}%)`;
const tileOf = (device, axes) => axes.reduce((n, [count, stride]) => n * count + (Math.floor(device / stride) % count), 0);
const span = (axes) => axes.reduce((n, [count]) => n * count, 1);

function painter(canvas, width, height) {
  Object.assign(canvas, { width: width * 2, height: height * 2 });
  canvas.style.width = `${width}px`;
  const pen = canvas.getContext("2d");
  pen.scale(2, 2);
  Object.assign(pen, { font: "11px system-ui", textAlign: "center", textBaseline: "middle" });
  return (x, y, w, h, devices, faded) => {
    const gap = Math.min(w, h) > 5 ? 1.5 : 0;
    const shown = devices.filter((_, i) => i % Math.ceil(devices.length / 8) === 0);
    pen.globalAlpha = faded ? 0.22 : 1;
    shown.forEach((device, i) => {
      pen.fillStyle = colour(device);
      pen.fillRect(x + (i * (w - gap)) / shown.length, y, (w - gap) / shown.length, h - gap);
    });
    const label = devices.length > 4 ? `${devices.length} devices` : devices.join(" ");
    pen.fillStyle = "#10141c";
    if (h > 12 && pen.measureText(label).width < w - 4) pen.fillText(label, x + w / 2, y + h / 2);
  };
}

function drawMesh(row) {
  const { names, sizes, size: devices } = data.mesh;
  let columns = sizes.at(-1) ?? 1;
  for (let i = sizes.length - 2; i >= 0 && columns * columns < devices * 4 && devices > 16; i--) columns *= sizes[i];
  while (columns * columns > devices * 16 && columns % 2 === 0) columns /= 2;
  const rows = devices / columns, w = Math.min(44, 440 / columns), h = Math.min(28, 110 / rows);
  const paint = painter($("#mesh canvas"), w * columns, h * rows);
  const outside = (device) => row.axes.reduce((d, [n, stride]) => d - (Math.floor(device / stride) % n) * stride, device);
  for (let d = 0; d < devices; d++) paint((d % columns) * w, Math.floor(d / columns) * h, w, h, [d], row && outside(d));
  const shape = names.map((name, i) => `${name}=${sizes[i]}`).join(", ");
  $("#mesh figcaption").textContent = row ? `${shape}. Lit: one group of the ${row.kind} over ${row.over}.` : shape;
}

// A tensor is drawn as a matrix: its first split dimension runs down, and the others across.
function drawTiles(index) {
  const figures = $("#tiles .figures"), tensor = data.tensors[index];
  figures.replaceChildren();
  $("#tiles select").value = index;
  if (!tensor) return;
  const rank = tensor.shardings[0].dims.length;
  const split = [...Array(rank).keys()].filter((d) => tensor.shardings.some((s) => s.dims[d].length));
  const down = rank === 2 ? 0 : split[0] ?? 0;
  tensor.shardings.forEach(({ text, dims, terms }, i) => {
    const rows = dims[down] ?? [], columns = dims.filter((_, d) => d !== down).flat(), owners = new Map();
    for (let device = 0; device < data.mesh.size; device++) {
      const tile = tileOf(device, [...rows, ...columns]);
      owners.has(tile) ? owners.get(tile).push(device) : owners.set(tile, [device]);
    }
    const figure = add(figures, "figure"), across = span(columns), w = 220 / across, h = 140 / span(rows);
    const paint = painter(add(figure, "canvas"), 220, 140);
    owners.forEach((devices, tile) => paint((tile % across) * w, Math.floor(tile / across) * h, w, h, devices));
    const role = tensor.shardings.length > 1 ? ["before: ", "after: "][i] : "";
    add(figure, "figcaption", `${role}${text}${terms > 1 ? ` (${terms} terms)` : ""}`);
  });
}

// Choosing a collective, a line or a moment marks it in every other part.

const blocks = new Map(), lines = new Map();

function reveal(node) {
  const box = node.closest(".scroll"), top = node.offsetTop - box.scrollTop;
  if (top < 24 || top + node.offsetHeight > box.clientHeight) box.scrollTop = node.offsetTop - box.clientHeight / 3;
}

function mark(times) {
  $("svg").querySelectorAll("line").forEach((line) => line.remove());
  for (const x of times) drawn("line", { x1: x * 600, x2: x * 600, y1: 82, y2: 100 });
}

function choose(at, rows = data.collectives.filter((row) => where(row.file, row.line) === at)) {
  document.querySelectorAll(".chosen").forEach((node) => node.classList.remove("chosen"));
  for (const node of [...rows.map((row) => blocks.get(row)).reverse(), lines.get(at)].filter(Boolean)) {
    node.classList.add("chosen");
    reveal(node);
  }
  drawMesh(rows[0]);
  if (rows.length) drawTiles(rows[0].tensor);
  mark(rows.flatMap((row) => row.times));
}

function onPick(node, action) {
  node.tabIndex = 0;
  node.onclick = action;
  node.onkeydown = (event) => event.key === "Enter" && action();
}

function showCollectives() {
  const table = $("#collectives table"), head = add(add(table, "thead"), "tr");
  if (!data.collectives.length) return add(head, "td", "Nothing moves.");
  const columns = [["time", "seconds", time], ["bytes", "bytes", size], ["count", "trips", String],
    ["collective", "kind"], ["over", "over"], ["at", "at"]];
  for (const row of data.collectives) {
    const block = add(table, "tbody"), figures = add(block, "tr");
    for (const [, key, format] of columns) add(figures, "td", format ? format(row[key]) : row[key], format && "number");
    add(add(block, "tr"), "td", row.reason, "prose").colSpan = columns.length;
    onPick(block, () => choose(where(row.file, row.line), [row]));
    blocks.set(row, block);
  }
  for (const [title, key, format] of columns) {
    const cell = add(head, "th", title, format && "number");
    if (key === "seconds") cell.ariaSort = "descending";
    onPick(cell, () => {
      const sign = (cell.ariaSort ? cell.ariaSort === "descending" : !format) ? 1 : -1;
      const order = (a, b) => (format ? a[key] - b[key] : a[key].localeCompare(b[key], "en", { numeric: true }));
      for (const other of head.children) other.ariaSort = null;
      cell.ariaSort = sign > 0 ? "ascending" : "descending";
      table.append(...[...data.collectives].sort((a, b) => sign * order(a, b)).map((row) => blocks.get(row)));
    });
  }
}

function showSource() {
  const table = $("#source table"), head = add(table, "tr"), moving = new Map();
  for (const title of ["collectives", "compute", "line", ""]) add(head, "th", title, "number");
  for (const row of data.collectives) {
    const at = where(row.file, row.line);
    moving.set(at, (moving.get(at) ?? 0) + row.seconds);
  }
  let shown;
  for (const [file, line, text, seconds] of data.lines) {
    if (file !== shown) add(add(table, "tr", undefined, "file"), "td", (shown = file).split(/[\\/]/).pop()).colSpan = 4;
    const at = where(file, line), row = add(table, "tr");
    add(row, "td", moving.has(at) ? time(moving.get(at)) : "", "number moved");
    add(row, "td", seconds ? time(seconds) : "", "number");
    add(row, "td", line, "number");
    add(row, "td", text, "code");
    if (seconds || moving.has(at)) onPick(row, () => choose((row.dataset.at = at)));
    lines.set(at, row);
  }
}

function drawn(tag, attributes) {
  const node = $("svg").appendChild(document.createElementNS($("svg").namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
}

function showMemory() {
  const { curve } = data, peak = Math.max(1, ...curve.map(([bytes]) => bytes)), caption = $("#memory p");
  const steps = curve.map(([bytes], i) => `V${100 - (bytes / peak) * 98}H${((i + 1) / curve.length) * 600}`);
  drawn("path", { d: `M0 100${steps.join("")}V100Z` });
  const under = (event) => curve[Math.min(Math.floor((event.offsetX / $("svg").clientWidth) * curve.length), curve.length - 1)];
  $("svg").onmouseleave = () => (caption.textContent = "From the first op to the last. Alive at the peak:");
  $("svg").onmouseleave();
  if (curve.length) {
    $("svg").onclick = (event) => choose(where(...under(event).slice(1)));
    $("svg").onmousemove = (event) => {
      const [bytes, file, line] = under(event);
      caption.textContent = `${size(bytes)} at ${file.split(/[\\/]/).pop()}:${line}`;
    };
  }
  for (const [bytes, what] of data.alive) {
    const row = add($("#memory table"), "tr");
    add(row, "td", size(bytes), "number");
    add(row, "td", what, "prose");
  }
}

document.title = data.heading[0];
data.heading.forEach((text, i) => add($("#heading"), i ? "p" : "h1", text));
data.tensors.forEach(({ name, type }, i) => (add($("#tiles select"), "option", name.endsWith(")") ? name : `${name} (${type})`).value = i));
$("#tiles select").onchange = (event) => {
  const index = +event.target.value, rows = data.collectives.filter((row) => row.tensor === index);
  choose(rows.length ? where(rows[0].file, rows[0].line) : "", rows);
  drawTiles(index);
};
showCollectives();
showSource();
showMemory();
drawTiles(0);
data.collectives.length ? blocks.get(data.collectives[0]).click() : drawMesh();
