// The tiles of the chosen tensor, and the mesh.

// One element of padding in a thousand must still be seen, and so must one that is no padding.
const visibleShare = (filled) => (filled === 0 || filled === 1 ? filled : Math.min(Math.max(filled, 0.25), 0.8));

function addTile(grid, [holders, hue], row, column) {
  const isPadded = row.filled < 1 || column.filled < 1;
  const tile = add(grid, "div", isPadded ? "tile padded" : "tile");
  const elements = add(tile, "div", "elements");
  elements.style.background = `hsl(${hue} 62% 76%)`;
  elements.style.height = percent(visibleShare(row.filled));
  elements.style.width = percent(visibleShare(column.filled));
  add(tile, "span", "", holders);
}

// Tiles are labelled with their devices, and the edges with the tiles' sizes. A null stands for tiles left out.
function addGrid(figure, { down, across }, { caption, cells }) {
  if (caption) add(figure, "p", "", caption);
  if (across.title) add(figure, "p", "across", `${across.title} \u2192`);
  const grid = add(figure, "div", "grid");
  const tracks = (tiles, gap) => tiles.map((tile) => (tile ? "minmax(min-content, 1fr)" : gap)).join(" ");
  grid.style.gridTemplateColumns = `auto ${tracks(across.tiles, "14px")}`;
  grid.style.gridTemplateRows = `auto ${tracks(down.tiles, "12px")}`;
  add(grid, "div", "edge", down.title && `${down.title} \u2193`);
  for (const column of across.tiles) add(grid, "div", "edge", column?.text ?? "");
  down.tiles.forEach((row, i) => {
    add(grid, "div", "edge", row?.text ?? "");
    across.tiles.forEach((column, j) => {
      if (cells[i][j]) addTile(grid, cells[i][j], row, column);
      else add(grid, "div", "edge", row ? "\u2026" : "\u22ee");
    });
  });
}

function addTiling(parent, tiling, role) {
  const figure = add(parent, "figure");
  figure.classList.toggle("replicated", tiling.isReplicated);
  figure.classList.toggle("partial", tiling.isPartial);
  add(figure, "figcaption", "", role + tiling.sharding);
  for (const grid of tiling.grids) addGrid(figure, tiling, grid);
  for (const text of tiling.dimensions) add(figure, "p", "dimension", text);
  add(figure, "p", "note", tiling.note);
}

function tilesPart(data, choose) {
  const menu = $("#tiles select");
  const list = $("#tiles ul");
  const figures = $("#tiles .figures");
  const choices = new Choices(list, choose.tensorOfLine);
  let listedLine;

  const nothing = add(menu, "option", "", "No tensor is chosen");
  nothing.value = "";
  nothing.disabled = nothing.hidden = true;
  data.tensors.forEach(({ name }, number) => (add(menu, "option", "", name).value = number));
  menu.onchange = () => choose.tensor(Number(menu.value));

  function listTensors({ line, tensorsOfLine }) {
    listedLine = line;
    choices.clear();
    list.replaceChildren();
    for (const tensor of tensorsOfLine) {
      const item = add(list, "li", "", data.tensors[tensor].name);
      item.role = "option";
      choices.add(tensor, item);
    }
    const count = tensorsOfLine.length === 1 ? "1 tensor" : `${tensorsOfLine.length || "no"} tensors`;
    $("#tiles .of-line").textContent = line === null ? "" : `${data.lines[line].at} has ${count}`;
  }

  return (selection) => {
    if (selection.line !== listedLine) listTensors(selection);
    choices.mark([selection.tensor]);
    menu.value = selection.tensor ?? "";
    figures.replaceChildren();
    figures.parentNode.scrollTop = 0;
    const roles = selection.isReshard ? ["before: ", "after: "] : [];
    selection.tilings.forEach((tiling, i) => addTiling(figures, data.tilings[tiling], roles[i] ?? ""));
  };
}

function meshPart({ mesh, collectives }) {
  const axes = mesh.axes.map(({ name, size }) => add($("#mesh .axes"), "span", "", `${name}=${size}`));
  const devices = mesh.devices.map((device) => add($("#mesh .devices"), "span", "", device));
  const minor = mesh.axes.findLast(({ size }) => size > 1)?.size ?? 1;
  const columns = minor > 16 ? 16 : minor * Math.ceil(8 / minor);
  $("#mesh .devices").style.gridTemplateColumns = `repeat(${columns}, minmax(0, 32px))`;

  return (selection) => {
    const group = selection.collectives.length === 1 ? collectives[selection.collectives[0]].group : null;
    axes.forEach((node, i) => node.classList.toggle("lit", Boolean(group?.axes.includes(mesh.axes[i].name))));
    devices.forEach((node, i) => node.classList.toggle("lit", Boolean(group?.positions.includes(i))));
    $("#mesh p").textContent = group?.text ?? `${mesh.text}.`;
  };
}
