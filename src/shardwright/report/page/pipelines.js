// The schedule of each pipeline: a row for each stage, a column for each tick, and a colour for each microbatch.

const MICROBATCH_COLOURS = 8;

function addShape(parent, tag, attributes) {
  const node = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// All stages do the same work, each a few ticks after the one before. A later round is a lower bar.
function drawStage(picture, { microbatches, rounds, roundCount }, row, start) {
  const outlines = Array(MICROBATCH_COLOURS).fill("");
  for (const [step, microbatch] of microbatches.entries()) {
    const height = 0.85 * (1 - rounds[step] / (roundCount + 1));
    outlines[microbatch % MICROBATCH_COLOURS] += `M${start + step} ${row + 0.9}h1v${-height}h-1z`;
  }
  const stage = addShape(picture, "g", {});
  for (const [colour, d] of outlines.entries()) {
    addShape(stage, "path", { d, fill: `hsl(${215 + (360 * colour) / MICROBATCH_COLOURS} 60% 55%)` });
  }
}

function pipelinesPart({ pipelines }, choose) {
  const section = $("#pipelines");
  section.hidden = !pipelines.length;
  for (const pipeline of pipelines) {
    const { title, text, at, line, ticks, starts, undrawn } = pipeline;
    const heading = add(section, "h3", "", title);
    if (line !== null) add(heading, "button", "link", at).addEventListener("click", () => choose.line(line));
    add(section, "p", "", text + undrawn);
    const picture = add(section, "div", "schedule").appendChild($("#blank-picture").content.firstChild.cloneNode());
    picture.setAttribute("viewBox", `0 0 ${ticks} ${starts.length}`);
    picture.ariaLabel = `${title}: ${text}`;
    picture.style.height = `${Math.min(16 * starts.length, 160)}px`;
    for (const [row, start] of starts.entries()) drawStage(picture, pipeline, row, start);
  }
  return () => {};
}
