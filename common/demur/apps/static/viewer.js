// A picture on a canvas, with zoom, windowing, and boxes to draw and correct. Boxes are in the image's own pixels.

const GRIP = 8; // screen pixels within which a corner is caught, and below which a drag draws nothing
const COLOURS = { box: "#f0e442", selected: "#56b4e9", side: "#ffffff" };
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Viewer {
  boxes = [];
  regions = []; // {name, box, active}: outlines that say which side is which
  selected = null;
  drawing = null; // the label that a drag draws; with none, a drag moves the picture
  window = { level: 0.5, width: 1, inverted: false };
  #picture = null;
  #windowed = document.createElement("canvas");
  #view = { scale: 1, x: 0, y: 0 };
  #drag = null;

  // `onBoxes(boxes, selected)` follows each finished change, and `onWindow()` each change of the window.
  constructor(canvas, onBoxes, onWindow) {
    Object.assign(this, { canvas, onBoxes, onWindow });
    canvas.onpointerdown = (event) => this.#press(event);
    canvas.onpointermove = (event) => this.#drag?.move(event);
    canvas.onpointerup = canvas.onpointercancel = () => {
      const drag = this.#drag;
      this.#drag = null;
      drag?.end?.();
    };
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onwheel = (event) => {
      event.preventDefault();
      this.zoom(event.deltaY < 0 ? 1.2 : 1 / 1.2, event.offsetX, event.offsetY);
    };
    new ResizeObserver(() => this.#fit()).observe(canvas);
  }

  // `picture` has the image's width and height, and 16-bit `values` of `shape`, which may be smaller; or is null.
  show(picture) {
    this.#picture = picture;
    this.#drag = this.selected = null;
    this.reset();
  }

  reset() {
    this.#fit();
    this.setWindow({ level: 0.5, width: 1, inverted: false });
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const view = this.#view;
    const change = clamp(view.scale * factor, 0.02, 60) / view.scale;
    this.#view = { scale: view.scale * change, x: x - (x - view.x) * change, y: y - (y - view.y) * change };
    this.draw();
  }

  setWindow(changes) {
    const { level, width, inverted } = Object.assign(this.window, changes);
    this.onWindow(this.window);
    if (this.#picture) {
      const table = Uint8ClampedArray.from({ length: 65536 }, (_, value) => {
        const shown = 255 * ((value / 65535 - level) / width + 0.5);
        return inverted ? 255 - shown : shown;
      });
      const { values, shape: [rows, columns, channels] } = this.#picture;
      const image = new ImageData(columns, rows);
      const [rgba, step] = [image.data, channels === 1 ? 0 : 1];
      for (let from = 0, to = 0; from < values.length; from += channels, to += 4) {
        rgba[to] = table[values[from]];
        rgba[to + 1] = table[values[from + step]];
        rgba[to + 2] = table[values[from + 2 * step]];
        rgba[to + 3] = 255;
      }
      Object.assign(this.#windowed, { width: columns, height: rows }).getContext("2d").putImageData(image, 0, 0);
    }
    this.draw();
  }

  draw() {
    const { canvas } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    canvas.style.cursor = this.drawing ? "crosshair" : "grab";
    if (!this.#picture) return;
    const pen = canvas.getContext("2d");
    const { scale, x, y } = this.#view;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.imageSmoothingQuality = "high";
    pen.drawImage(this.#windowed, x, y, this.#picture.width * scale, this.#picture.height * scale);
    pen.font = "bold 15px system-ui, sans-serif";
    for (const { name, box, active } of this.regions) {
      this.#outline(pen, box, name, active ? COLOURS.selected : COLOURS.side, false);
    }
    this.boxes.forEach(({ label, x1, y1, x2, y2 }, index) => {
      this.#outline(pen, [x1, y1, x2, y2], label, index === this.selected ? COLOURS.selected : COLOURS.box, true);
    });
  }

  #outline(pen, box, name, colour, grips) {
    const { scale, x, y } = this.#view;
    const [left, top, right, bottom] = box.map((edge, index) => edge * scale + (index % 2 ? y : x));
    const text = [name, Math.max(Math.min(left, right), 4), Math.max(Math.min(top, bottom) - 7, 16)];
    Object.assign(pen, { strokeStyle: "black", lineWidth: 3 }).strokeText(...text);
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: grips ? 2 : 1 }).fillText(...text);
    pen.strokeRect(left, top, right - left, bottom - top);
    for (const across of grips ? [left, right] : []) {
      for (const down of [top, bottom]) pen.fillRect(across - 4, down - 4, 8, 8);
    }
  }

  #fit() {
    if (this.#picture) {
      const { clientWidth, clientHeight } = this.canvas;
      const { width, height } = this.#picture;
      const scale = Math.min(clientWidth / width, clientHeight / height);
      this.#view = { scale, x: (clientWidth - width * scale) / 2, y: (clientHeight - height * scale) / 2 };
    }
    this.draw();
  }

  #onImage({ offsetX, offsetY }) {
    const { scale, x, y } = this.#view;
    return [clamp((offsetX - x) / scale, 0, this.#picture.width), clamp((offsetY - y) / scale, 0, this.#picture.height)];
  }

  #press(event) {
    if (!this.#picture) return;
    this.canvas.setPointerCapture(event.pointerId);
    if (event.button === 2) this.#drag = this.#windowDrag(event);
    else if (event.button === 1 || event.shiftKey) this.#drag = this.#panDrag(event);
    else this.#drag = this.#boxDrag(event) ?? this.#panDrag(event);
  }

  #windowDrag(start) {
    const { level, width } = this.window;
    const move = ({ offsetX, offsetY }) =>
      this.setWindow({
        level: clamp(level + (offsetY - start.offsetY) / 500, 0, 1),
        width: clamp(width + (offsetX - start.offsetX) / 250, 0.01, 2),
      });
    return { move };
  }

  #panDrag(start) {
    const { x, y } = this.#view;
    const move = ({ offsetX, offsetY }) => {
      Object.assign(this.#view, { x: x + offsetX - start.offsetX, y: y + offsetY - start.offsetY });
      this.draw();
    };
    return { move };
  }

  // A corner is resized, the inside of a box is moved, and anywhere else a box is drawn. Inside a box of another
  // finding than the one being drawn, a new box is drawn too, since a fracture often lies under its implant.
  #boxDrag(event) {
    const [x, y] = this.#onImage(event);
    const reach = GRIP / this.#view.scale;
    const before = this.boxes;
    const corner = (box) => [
      ["x1", "x2"].find((edge) => Math.abs(box[edge] - x) <= reach),
      ["y1", "y2"].find((edge) => Math.abs(box[edge] - y) <= reach),
    ];
    const holds = (box) => box.label === this.drawing && box.x1 < x && x < box.x2 && box.y1 < y && y < box.y2;
    const [caught, held] = [before.findLastIndex((box) => corner(box).every(Boolean)), before.findLastIndex(holds)];
    if (caught < 0 && !this.drawing) return null;

    const index = caught >= 0 ? caught : held >= 0 ? held : before.length;
    const box = before[index] ?? { label: this.drawing, x1: x, y1: y, x2: x, y2: y };
    const [across, down] = caught >= 0 ? corner(box) : ["x2", "y2"];
    const { width, height } = this.#picture;
    const changed = (toX, toY) => {
      if (index !== held || caught >= 0) return { ...box, [across]: toX, [down]: toY };
      const [dx, dy] = [clamp(toX - x, -box.x1, width - box.x2), clamp(toY - y, -box.y1, height - box.y2)];
      return { ...box, x1: box.x1 + dx, y1: box.y1 + dy, x2: box.x2 + dx, y2: box.y2 + dy };
    };
    const move = (next) => {
      this.boxes = before.toSpliced(index, 1, tidy(changed(...this.#onImage(next))));
      this.draw();
    };
    const end = () => {
      const after = this.boxes[index];
      const sound = after && Math.min(after.x2 - after.x1, after.y2 - after.y1) >= (before[index] ? 1 : reach / 2);
      this.onBoxes(sound ? this.boxes : before, sound || before[index] ? index : null);
    };
    this.selected = index;
    this.draw();
    return { move, end };
  }
}

function tidy({ label, x1, y1, x2, y2 }) {
  const ordered = (...edges) => edges.sort((a, b) => a - b).map((edge) => Math.round(10 * edge) / 10);
  [[x1, x2], [y1, y2]] = [ordered(x1, x2), ordered(y1, y2)];
  return { label, x1, y1, x2, y2 };
}
