// Drawing, moving and resizing boxes in a viewer, by mouse, finger or keyboard.

import { clamp } from "./stage.js";
import { ARROWS } from "./viewer.js";

/** @typedef {import("./draft.js").LabelBox} LabelBox */

const GRIP = 8; // screen pixels within which a corner is caught, and below which a drag draws nothing
const KEY_STEP = 8; // screen pixels by which a key moves an edge

export class BoxEditor {
  /** @type {LabelBox[]} */
  boxes = [];
  /** The position of the selected box. @type {number | null} */
  selected = null;
  /** The finding that a drag draws. With none, a drag moves the picture. @type {string | null} */
  drawing = null;

  /**
   * @param {import("./viewer.js").Viewer} viewer
   * @param {(boxes: LabelBox[]) => void} onChange follows each finished change
   * @param {() => void} onPreview follows each step of a drag, which is in `boxes`
   */
  constructor(viewer, onChange, onPreview) {
    this.stage = viewer.stage;
    /** @param {LabelBox[]} boxes */
    this.onChange = (boxes) => {
      this.stage.showsOutlines = true; // nobody may change a box that they cannot see
      onChange(boxes);
    };
    this.onPreview = onPreview;
    viewer.tool = (event) => this.#drag(event);
    const moves = Object.fromEntries(
      Object.entries(ARROWS).map(([key, [x, y]]) => [`shift+${key}`, () => this.#move(x, y)]),
    );
    const sizes = {
      w: () => this.#grow(1, 0),
      "shift+w": () => this.#grow(-1, 0),
      h: () => this.#grow(0, 1),
      "shift+h": () => this.#grow(0, -1),
    };
    const remove = () => this.selected !== null && this.remove(this.selected);
    const selects = { x: () => this.#selectNext(), escape: () => this.select(null) };
    /** To bind before the viewer's. @type {import("./keys.js").Binding[]} */
    this.keys = [
      { shown: "drag", help: "draw a box, move it, or resize it by a corner" },
      { shown: "Alt + drag", help: "draw a box inside another" },
      { shown: "D", help: "draw a box in the middle of the view", keys: { d: () => this.#add() } },
      { shown: "X, Esc", help: "select the next box, or none", keys: selects },
      { shown: "Shift + arrows", help: "move the selected box", keys: moves, repeats: true },
      { shown: "W H", help: "make it wider, higher; with Shift, smaller", keys: sizes, repeats: true },
      { shown: "Delete", help: "remove it", keys: { delete: remove, backspace: remove } },
    ];
  }

  /** @param {number | null} index */
  select(index) {
    this.selected = index;
    this.onPreview();
  }

  /** @param {number} index */
  remove(index) {
    this.selected = null;
    this.onChange(this.boxes.toSpliced(index, 1));
  }

  #selectNext() {
    if (this.boxes.length) this.select(((this.selected ?? -1) + 1) % this.boxes.length);
  }

  #add() {
    const { canvas, picture } = this.stage;
    if (!this.drawing || !picture) return;
    const [x, y, reach] = [canvas.clientWidth / 2, canvas.clientHeight / 2, 5 * KEY_STEP];
    const [[x1, y1], [x2, y2]] = [this.stage.onImage(x - reach, y - reach), this.stage.onImage(x + reach, y + reach)];
    this.#put(this.boxes.length, tidy({ label: this.drawing, x1, y1, x2, y2 }));
  }

  /** @param {number} across @param {number} down */
  #move(across, down) {
    const [dx, dy] = this.stage.storedStep(across * KEY_STEP, down * KEY_STEP);
    if (this.selected === null) this.stage.pan(-across * 60, -down * 60);
    else this.#put(this.selected, this.#shifted(this.boxes[this.selected], dx, dy));
  }

  /** @param {number} across @param {number} down */
  #grow(across, down) {
    if (this.selected === null || !this.stage.picture) return;
    const { label, x1, y1, x2, y2 } = this.boxes[this.selected];
    const { width, height } = this.stage.picture;
    const [dx, dy] = this.stage.storedStep(across, down).map((by) => (Math.abs(by) * (across + down) * KEY_STEP) / 2);
    const [left, top] = [Math.max(x1 - dx, 0), Math.max(y1 - dy, 0)];
    this.#put(this.selected, { label, x1: left, y1: top, x2: Math.min(x2 + dx, width), y2: Math.min(y2 + dy, height) });
  }

  /** @param {number} index @param {LabelBox} box */
  #put(index, box) {
    if (shorterSide(box) < 1) return;
    this.selected = index;
    this.onChange(this.boxes.toSpliced(index, 1, tidy(box)));
  }

  /** The box moved, as far as the picture allows. @param {LabelBox} box @param {number} across @param {number} down */
  #shifted({ label, x1, y1, x2, y2 }, across, down) {
    const { width, height } = this.stage.picture ?? { width: x2, height: y2 };
    const [dx, dy] = [clamp(across, -x1, width - x2), clamp(down, -y1, height - y2)];
    return { label, x1: x1 + dx, y1: y1 + dy, x2: x2 + dx, y2: y2 + dy };
  }

  /**
   * A corner is resized, a box is moved by its inside or its edge, and anywhere else a box is drawn. With Alt one is
   * drawn anywhere, since a fracture often lies under its implant.
   * @type {import("./gestures.js").Tool}
   */
  #drag(start) {
    if (!this.drawing || !this.stage.showsOutlines) return null;
    const [x, y] = this.stage.onImage(start.offsetX, start.offsetY);
    const reach = ((start.pointerType === "touch" ? 2 : 1) * GRIP) / this.stage.view.scale;
    const before = this.boxes;
    /** @param {LabelBox} box */
    const corner = (box) => [
      /** @type {const} */ (["x1", "x2"]).find((edge) => Math.abs(box[edge] - x) <= reach),
      /** @type {const} */ (["y1", "y2"]).find((edge) => Math.abs(box[edge] - y) <= reach),
    ];
    const caught = start.altKey ? -1 : before.findLastIndex((box) => corner(box).every(Boolean));
    const under = before.filter(
      (box) => box.x1 - reach < x && x < box.x2 + reach && box.y1 - reach < y && y < box.y2 + reach,
    );
    const held = start.altKey ? -1 : before.indexOf(under.sort((a, b) => shorterSide(a) - shorterSide(b))[0]);
    const isNew = caught < 0 && held < 0;
    const index = isNew ? before.length : caught >= 0 ? caught : held;
    const box = before[index] ?? { label: this.drawing, x1: x, y1: y, x2: x, y2: y };
    const [across = "x2", down = "y2"] = caught >= 0 ? corner(box) : [];

    const cancel = () => {
      this.boxes = before;
      this.select(isNew ? null : index);
    };
    /** @param {PointerEvent} event */
    const move = (event) => {
      const [toX, toY] = this.stage.onImage(event.offsetX, event.offsetY);
      const changed =
        isNew || caught >= 0 ? { ...box, [across]: toX, [down]: toY } : this.#shifted(box, toX - x, toY - y);
      this.boxes = before.toSpliced(index, 1, tidy(changed));
      this.select(index);
    };
    const end = () => {
      const after = this.boxes[index];
      if (this.boxes !== before && shorterSide(after) >= (isNew ? reach / 2 : 1)) this.onChange(this.boxes);
      else cancel();
    };
    return { move, end, cancel };
  }
}

/** @param {LabelBox} box */
const shorterSide = ({ x1, y1, x2, y2 }) => Math.min(x2 - x1, y2 - y1);

/** With its edges in order, to a tenth of a pixel. @param {LabelBox} box */
function tidy(box) {
  /** @param {...number} edges */
  const ordered = (...edges) => edges.sort((a, b) => a - b).map((edge) => Math.round(10 * edge) / 10);
  const [[x1, x2], [y1, y2]] = [ordered(box.x1, box.x2), ordered(box.y1, box.y2)];
  return { label: box.label, x1, y1, x2, y2 };
}
