// A choice in any part makes a whole new selection, and every part shows that. So nothing stays from an earlier one.

const data = JSON.parse($("#data").textContent);

function collectivesWith(field, value) {
  return [...data.collectives.keys()].filter((number) => value !== null && data.collectives[number][field] === value);
}

// Those that move there come first.
function tensorsOf(line) {
  if (line === null) return [];
  const moved = collectivesWith("line", line).map((number) => data.collectives[number].tensor);
  return [...new Set([...moved, ...data.lines[line].tensors])].filter((tensor) => tensor !== null);
}

let selection;

// Each field is a position in a list of `data`, or several.
function select({ collectives = [], line = null, tensor = null, tilings, isReshard = false, moment = null }) {
  tilings ??= data.tensors[tensor]?.tilings ?? [];
  selection = { collectives, line, tensorsOfLine: tensorsOf(line), tensor, tilings, isReshard, moment };
  for (const show of parts) show(selection);
}

const choose = {
  collective(number) {
    const { line, tensor, tilings } = data.collectives[number];
    select({ collectives: [number], line, tensor, tilings, isReshard: tilings.length === 2 });
  },
  line(line, moment = null) {
    select({ collectives: collectivesWith("line", line), line, tensor: tensorsOf(line)[0], moment });
  },
  moment(moment) {
    choose.line(data.memory.curve[moment].line, moment);
  },
  tensor(tensor) {
    const collectives = collectivesWith("tensor", tensor);
    const made = data.lines.findIndex(({ tensors }) => tensors.includes(tensor));
    const line = collectives.length ? data.collectives[collectives[0]].line : made;
    select({ collectives, line: line < 0 ? null : line, tensor });
  },
  tensorOfLine(tensor) {
    select({ collectives: collectivesWith("tensor", tensor), line: selection.line, tensor });
  },
};

// A part builds itself, and gives the function that shows a selection in it.
const PARTS = [
  summaryPart, timelinePart, pipelinesPart, collectivesPart, tilesPart, meshPart, sourcePart, memoryPart,
  rewritesPart, tradeoffPart,
];
const parts = PARTS.map((build) => build(data, choose));

if (data.collectives.length) choose.collective(0);
else if (data.tensors.length) choose.tensor(0);
else select({});
