// Lays out the report's sections. Everything from the report is set as text, never as markup.

const report = JSON.parse(document.getElementById("report").textContent);
const PALETTE = ["#e8710a", "#2f7ed8", "#1a9e77", "#9a62d1", "#d4a90a", "#d6539b", "#22aebf", "#7f9f2a"];
const WAIT_COLOUR = "#d1495b";
const OTHER_COLOUR = "#98a1b0";
const SVG = "http://www.w3.org/2000/svg";

/** The largest stages each have a colour of their own. */
function colourOf(stage) {
  return PALETTE[[...new Set(report.stages)].indexOf(stage)] ?? OTHER_COLOUR;
}

function formatted(value, digits = 0) {
  return value.toLocaleString("en", {minimumFractionDigits: digits, maximumFractionDigits: digits});
}

function add(parent, tag, text = "", attributes = {}) {
  const child = document.createElementNS(tag === "svg" ? SVG : parent.namespaceURI, tag);
  child.append(text);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  return parent.appendChild(child);
}

function addTable(parent, {header, rows, bars}) {
  const table = add(add(parent, "div", "", {class: "scrolls"}), "table");
  const head = add(table, "tr");
  for (const name of header) add(head, "th", name);
  rows.forEach((row, index) => {
    const line = add(table, "tr");
    const name = row.map(cell => add(line, "td", cell)).at(-1);
    if (bars.length) {
      const bar = add(name, "div", "", {class: "bar"});
      bar.style.width = `${bars[index] * 100}%`;
      bar.style.background = colourOf(report.stages[index]);
    }
  });
}

function addSection(section) {
  const card = add(document.querySelector("main"), "section", "", {id: section.key});
  add(card, "h2", section.title);
  if (section.code) add(card, "pre", section.code);
  if (Object.keys(section.facts).length) {
    const list = add(card, "dl");
    for (const [name, value] of Object.entries(section.facts)) {
      const fact = add(list, "div");
      add(fact, "dt", name);
      add(fact, "dd", value);
    }
  }
  if (section.rows.length) addTable(card, section);
  for (const note of section.notes) add(card, "p", note);
  if (section.items.length) {
    const list = add(card, "ul");
    for (const item of section.items) add(list, "li", item);
  }
}

/** Calls `draw` now, and again whenever the element's width changes. */
function drawToFit(element, draw) {
  let width = element.clientWidth;
  draw();
  new ResizeObserver(() => {
    if (width === element.clientWidth) return;
    width = element.clientWidth;
    requestAnimationFrame(draw);
  }).observe(element);
}

/** At most `most` round numbers in the range, with just the digits that tell them apart. */
function ticks(from, to, most, leastStep = 0) {
  const least = Math.max((to - from) / Math.max(most, 1), leastStep);
  const unit = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map(factor => factor * unit).find(size => size >= least);
  const digits = Math.max(0, -Math.floor(Math.log10(step) + 1e-9));
  const found = [];
  for (let count = Math.ceil(from / step); count * step <= to; count++) {
    found.push({value: count * step, label: formatted(count * step, digits)});
  }
  return found;
}

report.sections.forEach(addSection);
