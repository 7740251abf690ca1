// The line charts. They are drawn at their size on the screen, so their labels never shrink.

const CHART = {height: 170, top: 28, bottom: 38, right: 16, digitWidth: 7, tickWidth: 60};

function drawChart(svg, {points, line, level, xLabel, yLabel, xStep}) {
  const highest = Math.max(...points.map(point => point.y), level?.y ?? 0) * 1.1 || 1;
  const last = Math.max(...points.map(point => point.x)) || 1;
  const yTicks = ticks(0, highest, 4);
  const left = yTicks.at(-1).label.length * CHART.digitWidth + 12;
  const right = svg.clientWidth - CHART.right;
  const base = CHART.height - CHART.bottom;
  const x = value => left + (value / last) * (right - left);
  const y = value => base - (value / highest) * (base - CHART.top);
  const rule = (value, style) => add(svg, "line", "", {x1: left, x2: right, y1: y(value), y2: y(value), ...style});

  svg.replaceChildren();
  add(svg, "text", yLabel, {x: 0, y: 10});
  add(svg, "text", xLabel, {x: right, y: CHART.height - 3, "text-anchor": "end"});
  for (const {value, label} of yTicks) {
    rule(value, {stroke: "var(--line)"});
    add(svg, "text", label, {x: left - 8, y: y(value) + 4, "text-anchor": "end"});
  }
  for (const {value, label} of ticks(0, last, (right - left) / CHART.tickWidth, xStep)) {
    add(svg, "text", label, {x: x(value), y: base + 19, "text-anchor": "middle"});
  }
  if (level) {
    rule(level.y, {stroke: "var(--ink)", "stroke-dasharray": "4 3"});
    add(svg, "text", `dashed: ${level.title}`, {x: right, y: 10, "text-anchor": "end"});
  }
  const path = line.map(point => `${x(point.x)},${y(point.y)}`).join(" ");
  add(svg, "polyline", "", {points: path, fill: "none", stroke: PALETTE[1], "stroke-width": 2});
  for (const point of points) {
    const look = point.best ? {r: 6, fill: PALETTE[0]} : {r: 3, fill: PALETTE[1]};
    add(add(svg, "circle", "", {cx: x(point.x), cy: y(point.y), ...look}), "title", point.title);
  }
}

for (const [key, chart] of Object.entries(report.charts)) {
  const label = `${chart.yLabel} by ${chart.xLabel}`;
  const svg = add(document.getElementById(key), "svg", "", {height: CHART.height, role: "img", "aria-label": label});
  drawToFit(svg.parentNode, () => drawChart(svg, chart));
}
