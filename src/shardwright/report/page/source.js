// The lines of the model, each with the time that it takes.

function sourcePart(data, choose) {
  const table = $("#source table");
  const head = add(add(table, "thead"), "tr");
  for (const title of ["exposed", "compute", "line"]) add(head, "th", "number", title);
  add(head, "th", "code");
  const body = add(table, "tbody");
  const choices = new Choices(body, choose.line);

  data.lines.forEach((line, number) => {
    const previous = data.lines[number - 1];
    if (line.file !== previous?.file) add(add(body, "tr", "file"), "td", "", line.file);
    const row = add(body, "tr", line.file === previous?.file && line.number > previous.number + 1 ? "after-gap" : "");
    addFigure(row, line.collectives, "moving");
    addFigure(row, line.compute, "compute");
    add(row, "td", "number line", line.number);
    const code = line.text.trimStart();
    add(row, "td", "code", code).style.setProperty("--indent", line.text.length - code.length);
    if (line.collectives || line.compute || line.tensors.length) choices.add(number, row);
  });

  const totals = add(add(table, "tfoot"), "tr");
  addFigure(totals, data.traffic.exposed, "moving");
  addFigure(totals, data.compute, "compute");
  add(totals, "td", "number", "in all");
  return (selection) => choices.mark([selection.line]);
}
