// What all parts of the page are built with. Text enters the page only through `add`, and so is never markup.

const $ = (selector) => document.querySelector(selector);
const percent = (share) => `${100 * share}%`;

function add(parent, tag, className, text) {
  const node = parent.appendChild(document.createElement(tag));
  if (className) node.className = className;
  if (text !== undefined) node.textContent = text;
  return node;
}

// A cell for a figure, which is a number with its text, or null.
function addFigure(row, figure, className) {
  const cell = add(row, "td", `number ${className}`, figure?.text ?? "");
  if (figure) cell.dataset.value = figure.value;
  return cell;
}

// Scroll the node's own box, and never the page: that would take away what the user has just chosen from.
function reveal(node) {
  const box = node.closest(".scroll");
  const frame = box.getBoundingClientRect();
  const top = frame.top + (box.querySelector("thead")?.offsetHeight ?? 0);
  const bottom = frame.top + box.clientHeight - (box.querySelector("tfoot")?.offsetHeight ?? 0);
  const own = node.getBoundingClientRect();
  if (own.top < top || own.bottom > bottom) {
    box.scrollTop += own.top - top - Math.max(0, (bottom - top - own.height) / 3);
  }
}

// Where a key leads from `position`, among `count` positions. Undefined for a key that does not move.
function positionAfter(event, position, count, { back, forward }) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const page = Math.max(5, Math.round(count / 20));
  const steps = { [back]: -1, [forward]: 1, PageUp: -page, PageDown: page, Home: -count, End: count, Enter: 0, " ": 0 };
  if (!(event.key in steps)) return undefined;
  return Math.min(Math.max(position + steps[event.key], 0), count - 1);
}

// The items in `box`, each chosen by a click or by the arrow keys. Together they are one stop for Tab.
class Choices {
  constructor(box, onChoose) {
    this.box = box;
    this.onChoose = onChoose;
    this.clear();
    box.addEventListener("click", (event) => this.choose(event.target.closest(".choice")));
    box.addEventListener("keydown", (event) => this.onKey(event));
  }

  clear() {
    this.nodes = new Map();
    this.keys = new Map();
    this.marked = [];
    this.tabStop = null;
  }

  add(key, node) {
    node.classList.add("choice");
    node.tabIndex = -1;
    node.ariaSelected = "false";
    this.nodes.set(key, node);
    this.keys.set(node, key);
    if (!this.tabStop) this.moveTabStop(node);
  }

  mark(keys) {
    for (const node of this.marked) node.ariaSelected = "false";
    this.marked = keys.map((key) => this.nodes.get(key)).filter(Boolean);
    for (const node of this.marked) node.ariaSelected = "true";
    if (!this.marked.length) return;
    this.moveTabStop(this.marked[0]);
    reveal(this.marked[0]);
  }

  moveTabStop(node) {
    if (this.tabStop) this.tabStop.tabIndex = -1;
    this.tabStop = node;
    node.tabIndex = 0;
  }

  choose(node) {
    if (!node) return;
    node.focus({ preventScroll: true });
    this.onChoose(this.keys.get(node));
  }

  onKey(event) {
    const shown = [...this.box.querySelectorAll(".choice")];
    const from = shown.indexOf(event.target);
    const to = positionAfter(event, from, shown.length, { back: "ArrowUp", forward: "ArrowDown" });
    if (from < 0 || to === undefined) return;
    event.preventDefault();
    this.choose(shown[to]);
    shown[to].scrollIntoView({ block: "nearest" });
  }
}
