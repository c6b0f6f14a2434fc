// The canvas of the viewer: a picture at any zoom, with outlines and heat maps over it.

import { FULL_RANGE, stored, upright, windowed } from "./picture.js";

/**
 * @typedef {number[]} Box x1, y1, x2 and y2, in the file's stored pixels
 *
 * @typedef {object} Outline
 * @property {Box} box
 * @property {number[][]} [points] a line through these, in place of the box, which is then their bounds
 * @property {boolean} [closed]
 * @property {boolean} [dashed]
 * @property {boolean} [ticks] whether the line is a distance, with a tick at each end
 * @property {string} name
 * @property {string} colour
 * @property {boolean} [region] a part of the picture, such as one knee: a thin line, with its name inside
 * @property {boolean} [selected]
 * @property {boolean} [grips] whether its corners show that they can be dragged
 *
 * @typedef {{box: Box, image: CanvasImageSource}} Tint  an upright image that is stretched over a box
 */

const SCALES = [0.02, 60];
const LINE = 18; // the height of a name, in screen pixels

/** @param {number} value @param {number} low @param {number} high */
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Stage {
  canvas = document.createElement("canvas");
  /** @type {import("./picture.js").Picture | null} */
  picture = null;
  /** @type {Outline[]} */
  outlines = [];
  /** @type {Tint[]} */
  tints = [];
  showsOutlines = true;
  windowing = FULL_RANGE;
  /** A point of the upright picture is on the canvas at `scale` times itself, plus x and y. */
  view = { scale: 1, x: 0, y: 0 };
  /** What to keep in view when the canvas changes size, until the user moves the picture. @type {Box | null} */
  #framed = null;
  #shown = document.createElement("canvas");
  /** @type {import("./picture.js").Windowing | null} */
  #shownWith = null;
  #due = false;
  /** Where names have been written in this painting. @type {{x: number, y: number, width: number}[]} */
  #names = [];

  /** @param {() => void} onDraw */
  constructor(onDraw) {
    this.onDraw = onDraw;
    new ResizeObserver(() => (this.#framed ? this.frame(this.#framed) : this.draw())).observe(this.canvas);
  }

  /** @param {import("./picture.js").Picture | null} picture */
  show(picture) {
    Object.assign(this, { picture, outlines: [], tints: [] });
    this.#shownWith = null;
    this.reset();
  }

  reset() {
    this.windowing = FULL_RANGE;
    this.frame([0, 0, this.picture?.width ?? 1, this.picture?.height ?? 1]);
  }

  /** Fill the canvas with this part of the image. @param {Box} box */
  frame(box) {
    const [x1, y1, x2, y2] = this.#upright(box);
    const { clientWidth, clientHeight } = this.canvas;
    const scale = clamp(Math.min(clientWidth / (x2 - x1), clientHeight / (y2 - y1)), SCALES[0], SCALES[1]);
    this.view = { scale, x: (clientWidth - (x1 + x2) * scale) / 2, y: (clientHeight - (y1 + y2) * scale) / 2 };
    this.#framed = box;
    this.draw();
  }

  /** Zoom about a point of the canvas. @param {number} factor */
  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const change = clamp(this.view.scale * factor, SCALES[0], SCALES[1]) / this.view.scale;
    this.view.scale *= change;
    this.pan((x - this.view.x) * (1 - change), (y - this.view.y) * (1 - change));
  }

  /** @param {number} across @param {number} down in screen pixels */
  pan(across, down) {
    this.view.x += across;
    this.view.y += down;
    this.#framed = null;
    this.draw();
  }

  /** @param {Partial<import("./picture.js").Windowing>} changes */
  setWindow(changes) {
    const { level, width, inverted } = { ...this.windowing, ...changes };
    this.windowing = { level: clamp(level, 0, 1), width: clamp(width, 0.01, 2), inverted };
    this.draw();
  }

  /** The stored point that is nearest to a point of the canvas. @param {number} x @param {number} y */
  onImage(x, y) {
    if (!this.picture) return [0, 0];
    const { scale, x: left, y: top } = this.view;
    const [across, down] = stored(this.picture, (x - left) / scale, (y - top) / scale);
    return [clamp(across, 0, this.picture.width), clamp(down, 0, this.picture.height)];
  }

  /** The share of a box that is on the canvas. @param {Box} box */
  shareInView(box) {
    const [left, top, width, height] = this.#onCanvas(box);
    const across = Math.min(left + width, this.canvas.clientWidth) - Math.max(left, 0);
    const down = Math.min(top + height, this.canvas.clientHeight) - Math.max(top, 0);
    return (Math.max(across, 0) * Math.max(down, 0)) / (width * height);
  }

  /** A step on the screen, in stored pixels. @param {number} across @param {number} down */
  storedStep(across, down) {
    if (!this.picture) return [0, 0];
    const origin = stored(this.picture, 0, 0);
    return stored(this.picture, across, down).map((end, axis) => (end - origin[axis]) / this.view.scale);
  }

  /** Paint before the next frame, once however often this is called. */
  draw() {
    if (this.#due) return;
    this.#due = true;
    requestAnimationFrame(() => {
      this.#due = false;
      this.#paint();
      this.onDraw();
    });
  }

  #paint() {
    const { canvas, picture } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    if (!picture || !pen) return;
    if (this.#shownWith !== this.windowing) {
      [this.#shown.height, this.#shown.width] = picture.shape;
      this.#shown.getContext("2d")?.putImageData(windowed(picture, this.windowing), 0, 0);
      this.#shownWith = this.windowing;
    }
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.imageSmoothingQuality = "high";
    const whole = this.#onCanvas([0, 0, picture.width, picture.height]);
    pen.drawImage(this.#shown, ...whole);
    pen.save();
    pen.rect(...whole);
    pen.clip(); // a map also covers the padding that the network saw
    for (const { image, box } of this.tints) pen.drawImage(image, ...this.#onCanvas(box));
    pen.restore();
    pen.font = "bold 14px system-ui, sans-serif";
    this.#names = [];
    for (const outline of this.showsOutlines ? this.outlines : []) this.#outline(pen, outline);
  }

  /** @param {Box} box */
  #upright(box) {
    return this.picture ? upright(this.picture, box) : box;
  }

  /** @param {Box} box @returns {[number, number, number, number]} its left, top, width and height */
  #onCanvas(box) {
    const [x1, y1, x2, y2] = this.#upright(box);
    const { scale, x, y } = this.view;
    return [x1 * scale + x, y1 * scale + y, (x2 - x1) * scale, (y2 - y1) * scale];
  }

  /** @param {CanvasRenderingContext2D} pen @param {Outline} outline */
  #outline(pen, { box, points, closed, dashed, ticks, name, colour, region, selected, grips }) {
    const [left, top, width, height] = this.#onCanvas(box);
    const [right, bottom] = [left + width, top + height];
    if (right < 0 || bottom < 0 || left > this.canvas.clientWidth || top > this.canvas.clientHeight) return;
    pen.save();
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, lineWidth: (region ? 1 : 2) + (selected ? 1.5 : 0) });
    pen.setLineDash(dashed ? [7, 7] : []);
    if (points) this.#line(pen, points, closed, ticks);
    else pen.strokeRect(left, top, width, height);
    pen.setLineDash([]);
    for (const across of grips ? [left, right] : []) {
      for (const down of [top, bottom]) pen.fillRect(across - 4, down - 4, 8, 8);
    }
    if (region) {
      pen.beginPath();
      pen.rect(left, top, width, height);
      pen.clip(); // the name of one knee must never be seen on the other
    }
    if (!name) return pen.restore();
    const [x, y] = this.#placeName(
      pen.measureText(name).width,
      region ? left + 6 : left,
      region ? top + LINE : top - 7,
    );
    Object.assign(pen, { strokeStyle: "black", lineWidth: 3 }).strokeText(name, x, y);
    pen.fillText(name, x, y);
    pen.restore();
  }

  /** @param {CanvasRenderingContext2D} pen @param {number[][]} points @param {boolean} [closed] @param {boolean} [ticks] */
  #line(pen, points, closed, ticks) {
    const places = points.map(([x, y]) => this.#onCanvas([x, y, x, y]));
    pen.beginPath();
    for (const [x, y] of places) pen.lineTo(x, y);
    if (closed) pen.closePath();
    for (const [x, y] of ticks ? places : []) {
      pen.moveTo(x - 5, y);
      pen.lineTo(x + 5, y);
    }
    pen.stroke();
  }

  /** As near to (x, y) as is on the canvas and free of other names. @param {number} width @param {number} x @param {number} y */
  #placeName(width, x, y) {
    const place = { x: clamp(x, 4, this.canvas.clientWidth - width - 4), y: Math.max(y, LINE), width };
    const step = place.y > 4 * LINE ? -LINE : LINE;
    const isTaken = () =>
      this.#names.some(
        (name) => Math.abs(name.y - place.y) < LINE && name.x < place.x + width && place.x < name.x + name.width,
      );
    while (isTaken()) place.y += step;
    this.#names.push(place);
    return [place.x, place.y];
  }
}
