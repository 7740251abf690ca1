// The timeline: a lane for the loop's waits, and one for each place where work is done.

const LANE = {height: 22, gap: 4, axis: 18, tickWidth: 90, leastDrag: 4, shortest: 1e-5};

class Timeline {
  constructor(card, {lanes, names, seconds}) {
    this.canvas = add(card, "canvas", "", {role: "img", "aria-label": "What each worker did, and when the loop waited"});
    this.pointed = add(card, "p", "", {id: "pointed", class: "soft"});
    this.pen = this.canvas.getContext("2d");
    this.lanes = Object.entries(lanes).map(([name, tasks]) => ({
      name,
      spans: tasks.flatMap(task => Timeline.spansOf(task, names)),
    }));
    this.seconds = seconds;
    this.from = 0;
    this.to = seconds;
    this.drag = null;  // the pixels where it began and where it is now

    this.canvas.onpointerdown = event => this.press(event);
    this.canvas.onpointermove = event => this.move(event);
    this.canvas.onpointerup = event => this.release(event);
    this.canvas.onpointercancel = () => this.show(this.from, this.to);
    this.canvas.ondblclick = () => this.show(0, this.seconds);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
    drawToFit(card, () => this.draw());
  }

  /** A task's stages, laid end to end. The stage null is a wait. */
  static spansOf([start, parts, note], names) {
    return parts.map(([number, seconds]) => {
      const stage = names[number];
      const colour = stage === null ? WAIT_COLOUR : colourOf(stage);
      const span = {start, end: start + seconds, name: stage ?? "wait", colour, note};
      start += seconds;
      return span;
    });
  }

  get room() {
    return this.canvas.clientWidth - this.left;
  }

  pixelOf(time) {
    return this.clamped(this.left + ((time - this.from) / (this.to - this.from)) * this.room);
  }

  timeAt(pixel) {
    return this.from + ((pixel - this.left) / this.room) * (this.to - this.from);
  }

  clamped(pixel) {
    return Math.min(Math.max(pixel, this.left), this.canvas.clientWidth);
  }

  press(event) {
    if (event.button !== 0) return;
    this.canvas.setPointerCapture(event.pointerId);  // so that the drag may end anywhere
    this.drag = [this.clamped(event.offsetX), this.clamped(event.offsetX)];
    this.describe(event);
  }

  move(event) {
    if (!this.drag) return this.describe(event);
    this.drag[1] = this.clamped(event.offsetX);
    this.draw();
  }

  release(event) {
    if (!this.drag) return;
    const [first, last] = [this.drag[0], this.clamped(event.offsetX)].sort((a, b) => a - b);
    const [from, to] = [this.timeAt(first), this.timeAt(last)];
    if (last - first > LANE.leastDrag && to - from > LANE.shortest) this.show(from, to);
    else this.show(this.from, this.to);
  }

  describe(event) {
    const time = this.timeAt(event.offsetX);
    const lane = event.offsetX < this.left ? null : this.lanes[Math.floor(event.offsetY / LANE.height)];
    const span = lane?.spans.find(({start, end}) => start <= time && time < end);
    const length = span && `${span.name}: ${formatted((span.end - span.start) * 1e3, 2)} ms`;
    this.pointed.textContent = [length, span?.note].filter(Boolean).join(". ");
  }

  show(from, to) {
    Object.assign(this, {from, to, drag: null});
    this.draw();
  }

  draw() {
    const {canvas, pen} = this;
    const lanesHeight = this.lanes.length * LANE.height;
    const theme = getComputedStyle(canvas);
    const [soft, line] = ["--soft", "--line"].map(name => theme.getPropertyValue(name));
    canvas.style.height = `${lanesHeight + LANE.axis}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    this.left = Math.ceil(Math.max(...this.lanes.map(lane => pen.measureText(lane.name).width))) + 8;

    this.lanes.forEach((lane, row) => this.drawLane(lane, row * LANE.height, soft, line));
    pen.fillStyle = soft;
    const labels = this.drawAxis(lanesHeight);
    if (this.drag) {
      pen.fillStyle = "#8886";
      pen.fillRect(this.drag[0], 0, this.drag[1] - this.drag[0], lanesHeight);
    }
    Object.assign(canvas.dataset, {from: this.from, to: this.to, labels: labels.join("|")});
  }

  drawLane({name, spans}, top, textColour, emptyColour) {
    const pen = this.pen;
    const height = LANE.height - LANE.gap;
    pen.fillStyle = textColour;
    pen.fillText(name, 0, top + 14);
    pen.fillStyle = emptyColour;
    pen.fillRect(this.left, top, this.room, height);
    const room = this.room / (this.to - this.from);
    for (const {start, end, colour} of spans) {
      if (end <= this.from || start >= this.to) continue;
      const first = Math.max(start, this.from);
      pen.fillStyle = colour;
      pen.fillRect(this.left + (first - this.from) * room, top, (Math.min(end, this.to) - first) * room, height);
    }
  }

  drawAxis(top) {
    const pen = this.pen;
    return ticks(this.from, this.to, Math.max(this.room / LANE.tickWidth, 2.5)).map(({value, label}) => {
      const text = `${label} s`;
      const width = pen.measureText(text).width;
      const x = this.pixelOf(value);
      pen.fillRect(x, top - LANE.gap, 1, LANE.gap + 1);
      pen.fillText(text, Math.min(x - width / 2, this.canvas.clientWidth - width), top + LANE.axis - 4);
      return text;
    });
  }
}

new Timeline(document.getElementById("timeline"), report.timeline);
