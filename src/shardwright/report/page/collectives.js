// The table of collectives. A column shows the field `key` of each row; one of figures has a total in `data.traffic`.

const COLLECTIVE_COLUMNS = [
  { title: "exposed", key: "exposed", isFigure: true },
  { title: "time", key: "time", isFigure: true },
  { title: "bytes", key: "bytes", isFigure: true },
  { title: "count", key: "count", isFigure: true },
  { title: "collective", key: "kind" },
  { title: "over", key: "over" },
  { title: "at", key: "at" },
];

function collectivesPart(data, choose) {
  const table = $("#collectives table");
  if (!data.collectives.length) {
    $("#collectives p").textContent = "Nothing moves.";
    table.hidden = true;
    return () => {};
  }
  const head = add(add(table, "thead"), "tr");
  const body = add(table, "tbody");
  const choices = new Choices(body, choose.collective);

  function addCells(row, record) {
    for (const { key, isFigure } of COLLECTIVE_COLUMNS) {
      if (isFigure) addFigure(row, record[key], key);
      else add(row, "td", key, record[key]);
    }
  }

  function sortBy({ key, isFigure }, heading) {
    const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : !isFigure;
    const compare = (a, b) => (isFigure ? a.value - b.value : a.localeCompare(b, "en", { numeric: true }));
    const sign = isAscending ? 1 : -1;
    const order = [...data.collectives.keys()];
    order.sort((a, b) => sign * compare(data.collectives[a][key], data.collectives[b][key]));
    for (const other of head.children) other.ariaSort = null;
    heading.ariaSort = isAscending ? "ascending" : "descending";
    for (const number of order) body.append(choices.nodes.get(number));
    choices.moveTabStop(body.firstChild);
    table.parentNode.scrollTop = 0;
  }

  for (const column of COLLECTIVE_COLUMNS) {
    const heading = add(head, "th", column.isFigure ? "number" : "");
    add(heading, "button", "", column.title);
    heading.onclick = () => sortBy(column, heading);
  }
  head.firstChild.ariaSort = "descending";
  data.collectives.forEach((collective, number) => {
    const row = add(body, "tr");
    addCells(row, collective);
    add(row, "td", "reason", collective.reason);
    choices.add(number, row);
  });
  addCells(add(add(table, "tfoot"), "tr"), { ...data.traffic, kind: "in all" });
  return (selection) => choices.mark(selection.collectives);
}
