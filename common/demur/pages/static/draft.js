// A person's answers for the image in view. Each change keeps answers and boxes consistent, and can be undone.

/**
 * @typedef {{label: string, x1: number, y1: number, x2: number, y2: number}} LabelBox
 * @typedef {{side: string, labels: Record<string, number | null>, ungradable?: boolean}} SideLabel
 *   a target that `labels` lacks is unanswered, and null means "cannot tell"
 * @typedef {{sides: SideLabel[], boxes: LabelBox[], swapped?: boolean}} Label
 */

/** @type {Record<string, string>} */
const OTHER_SIDE = { L: "R", R: "L" };

export class Draft {
  /** @type {string[]} */
  #earlier = [];

  /** @param {string[]} sides as they were found @param {Label | null} [start] a saved label or a suggestion */
  constructor(sides, start) {
    /** Whether each side is the other one than it was found to be. */
    this.swapped = start?.swapped ?? false;
    /** @type {SideLabel[]} */
    this.sides = sides.map((found) => {
      const side = this.swapped ? OTHER_SIDE[found] : found;
      const given = start?.sides.find((part) => part.side === side);
      return { side, labels: { ...given?.labels }, ungradable: given?.ungradable ?? false };
    });
    this.boxes = start?.boxes ?? [];
  }

  /** How many changes can be undone. */
  get changes() {
    return this.#earlier.length;
  }

  get changed() {
    return this.#earlier.length > 0;
  }

  /** As it is stored, where "cannot tell" is a target left out. @returns {Label} */
  get label() {
    const sides = this.sides.map((part) => {
      const known = Object.entries(part.labels).filter(([, number]) => number !== null);
      return { ...part, labels: Object.fromEntries(known) };
    });
    return { sides, boxes: this.boxes, ...(this.swapped ? { swapped: true } : {}) };
  }

  /** @param {number} side @param {string} target */
  isAnswered(side, target) {
    return this.sides[side].ungradable || target in this.sides[side].labels;
  }

  /**
   * Only a finding that is present has boxes.
   * @param {number} side @param {string} target @param {number | null} number
   * @param {string[]} followers the targets that this one answers too, and that an older label may have by themselves
   */
  answer(side, target, number, followers) {
    this.#change(() => {
      if (number !== null) for (const name of followers) delete this.sides[side].labels[name];
      this.sides[side].labels[target] = number;
      this.#dropStrayBoxes();
    });
  }

  /** Exchange the names of the two sides. Each answer stays with its part of the picture. */
  swapSides() {
    this.#change(() => {
      this.swapped = !this.swapped;
      for (const part of this.sides) part.side = OTHER_SIDE[part.side];
    });
  }

  /** @param {number} side */
  toggleUngradable(side) {
    this.#change(() => {
      Object.assign(this.sides[side], { labels: {}, ungradable: !this.sides[side].ungradable });
      this.#dropStrayBoxes();
    });
  }

  /**
   * A box makes its finding present. A finding that loses its last box is unanswered again, since the box may have
   * been wrong or only misplaced.
   * @param {number} side @param {LabelBox[]} boxes
   */
  setBoxes(side, boxes) {
    this.#change(() => {
      const { labels } = this.sides[side];
      for (const { label } of this.boxes) delete labels[label];
      for (const { label } of boxes) labels[label] = 1;
      this.boxes = boxes;
    });
  }

  undo() {
    Object.assign(this, JSON.parse(this.#earlier.pop() ?? "{}"));
  }

  #dropStrayBoxes() {
    this.boxes = this.boxes.filter((box) => this.sides.some(({ labels }) => labels[box.label] === 1));
  }

  /** @param {() => void} apply */
  #change(apply) {
    const before = this.#state();
    apply();
    if (this.#state() !== before) this.#earlier.push(before);
  }

  /** With the answers in a fixed order, so that equal drafts have equal states. */
  #state() {
    const sides = this.sides.map((part) => ({
      ...part,
      labels: Object.fromEntries(Object.entries(part.labels).sort()),
    }));
    return JSON.stringify({ sides, boxes: this.boxes, swapped: this.swapped });
  }
}
