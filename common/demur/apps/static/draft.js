// The label of the image in view. Each change keeps answers and boxes consistent, and can be undone.

export class Draft {
  #earlier = [];

  // `start` is a saved label, a suggestion, or null.
  constructor(sides, start) {
    const given = (side) => structuredClone(start?.sides.find((part) => part.side === side));
    this.sides = sides.map((side) => ({ side, labels: {}, ungradable: false, ...given(side) }));
    this.boxes = start?.boxes ?? [];
  }

  get changed() {
    return this.#earlier.length > 0;
  }

  answer(side, target, number) {
    this.#change(() => {
      const part = this.sides[side];
      part.ungradable = false;
      if (number === null) delete part.labels[target];
      else part.labels[target] = number;
      if (number !== 1) this.boxes = this.boxes.filter((box) => box.label !== target);
    });
  }

  toggleUngradable(side) {
    this.#change(() => {
      Object.assign(this.sides[side], { labels: {}, ungradable: !this.sides[side].ungradable });
      this.boxes = [];
    });
  }

  setBoxes(side, boxes) {
    this.#change(() => {
      this.boxes = boxes;
      for (const { label } of boxes) {
        this.sides[side].labels[label] = 1;
        this.sides[side].ungradable = false;
      }
    });
  }

  undo() {
    Object.assign(this, JSON.parse(this.#earlier.pop()));
  }

  #change(apply) {
    const before = JSON.stringify(this);
    apply();
    if (JSON.stringify(this) !== before) this.#earlier.push(before);
  }
}
