// The heading, the fallbacks and the advice.

function summaryPart(data, choose) {
  document.title = data.title;
  add($("#heading"), "h1", "", data.title);
  for (const text of data.totals) add($("#heading"), "p", "", text);

  $("#fallbacks").hidden = !data.fallbacks.length;
  for (const text of data.fallbacks) add($("#fallbacks ul"), "li", "", text);

  for (const { text, line } of data.advice) {
    const item = add($("#advice ul"), "li", "", text);
    if (line === null) continue;
    add(item, "button", "link", "Show the line").onclick = () => {
      choose.line(line);
      $("#source [aria-selected=true]")?.focus();
    };
  }
  return () => {};
}
