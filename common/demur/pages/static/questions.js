// The form in which a person answers for one image: a question for each side and target, and boxes in the viewer.
//
//   const form = new Questions(byId("questions"), viewer, targets); // `display.questions` gives the targets
//   form.open([{ side: "R", box }, { side: "L", box }], savedLabelOrNull); // once the viewer shows the picture
//   bindKeys([...form.keys, { shown: "Enter", help: "save", keys: { enter: () => form.check() && save(form.label) } }]);

import { badge, swatch } from "./answers.js";
import { BoxEditor } from "./box_editor.js";
import { button, count, element, fill, keycap, paragraph, percent } from "./dom.js";
import { Draft } from "./draft.js";
import { findingColour } from "./viewer.js";

/**
 * @typedef {{name: string, title: string, classes: string[], boxes: boolean}} Target
 * @typedef {{side: string, box?: number[] | null}} Side  `box` is where it lies, if the image has several
 * @typedef {{side: number, target: Target}} Question
 */

/** @type {Record<string, string>} */
const SIDES = { L: "left", R: "right" };
const TOO_EARLY = "An answer was given while the page was busy, and was not taken. Check the answers.";

export class Questions {
  draft = new Draft([]);
  /** While true, nothing can be changed. */
  locked = false;
  /** Follows each change. */
  onChange = () => {};
  /** @type {Side[]} */
  #sides = [];
  /** @type {Question[]} */
  #questions = [];
  /** @type {import("./answers.js").Answer[]} */
  #suggested = [];
  #active = 0;
  /** The finding whose boxes a drag draws. @type {Target | undefined} */
  #pen;
  #cards = element("div");
  #hint = element("p", { className: "warning hint", role: "status" });

  /** @param {HTMLElement} parent @param {import("./viewer.js").Viewer} viewer @param {Target[]} targets */
  constructor(parent, viewer, targets) {
    this.viewer = viewer;
    this.targets = targets;
    this.editor = new BoxEditor(
      viewer,
      (boxes) => this.#setBoxes(boxes),
      () => this.#outline(),
    );
    parent.append(this.#cards);
    const digits = Object.fromEntries([...Array(10).keys()].map((digit) => [digit, () => this.#key(digit)]));
    const steps = { arrowup: () => this.#step(-1), arrowdown: () => this.#step(1) };
    const cannotTell = { shown: "?", help: "cannot tell, for this question", keys: { "?": () => this.#key(null) } };
    const ungradable = () => this.#edit(({ side }) => this.#toggleUngradable(side));
    /** To bind before the viewer's. @type {import("./keys.js").Binding[]} */
    this.keys = [
      { shown: "0 1 2 …", help: "answer, and go to the next question", keys: digits },
      ...(targets.length > 1 ? [cannotTell] : []),
      { shown: "↑ ↓", help: "the previous or next question", keys: steps },
      { shown: "U", help: "ungradable, and go to the next side", keys: { u: ungradable } },
      ...(targets.some(({ boxes }) => boxes) ? this.editor.keys : []),
    ];
  }

  /**
   * Ask about an image, or with no sides about none.
   * @param {Side[]} sides
   * @param {import("./draft.js").Label | null} [start] the answers to fill in
   * @param {import("./answers.js").Answer[]} [suggested] the model's answers, to show beside the questions
   */
  open(sides, start = null, suggested = []) {
    [this.#sides, this.#suggested] = [sides, suggested];
    this.draft = new Draft(
      sides.map(({ side }) => side),
      start,
    );
    this.#questions = sides.flatMap((_, side) => this.targets.map((target) => ({ side, target })));
    this.editor.selected = null;
    if (this.#hint.textContent !== TOO_EARLY) this.#hint.textContent = "";
    this.#activate(0, true);
    this.#pen = this.targets.find(({ boxes }) => boxes);
    this.#show();
  }

  /** The answers and boxes, as a label stores them. */
  get label() {
    return this.draft.label;
  }

  /** Whether every question is answered. If not, the form goes to the first that is open, and says so. */
  check() {
    const open = this.#questions.filter(({ side, target }) => !this.draft.isAnswered(side, target.name));
    if (!open.length) return true;
    this.#activate(this.#questions.indexOf(open[0]));
    this.#hint.textContent = `Not saved. Still to answer: ${open.map((each) => this.#title(each)).join("; ")}.`;
    this.#show();
    this.#reveal();
    return false;
  }

  undo() {
    this.#edit(() => {
      this.editor.selected = null;
      this.draft.undo();
    });
  }

  /** @param {(active: Question) => void} change */
  #edit(change) {
    const before = this.#active;
    if (this.locked) {
      this.#hint.textContent = TOO_EARLY; // or the keys that follow would answer the wrong questions unnoticed
    } else if (this.#questions.length) {
      this.#hint.textContent = "";
      change(this.#questions[this.#active]);
    }
    this.#show();
    if (this.#active !== before || this.#hint.textContent) this.#reveal();
  }

  #reveal() {
    this.#cards.children[this.#active]?.scrollIntoView({ block: "nearest" });
  }

  /** @param {number | null} number */
  #key(number) {
    this.#edit((question) => this.#answer(question, number));
  }

  /** @param {Question} question @param {number | null} number */
  #answer(question, number) {
    const { side, target } = question;
    if (this.draft.sides[side].ungradable) {
      this.#hint.textContent = "This is marked as ungradable. To answer instead, press U first.";
    } else if (number !== null && number >= target.classes.length) {
      this.#hint.textContent = `The answers run from 0 to ${target.classes.length - 1}.`;
    } else {
      this.#sayingLostBoxes(() => this.draft.answer(side, target.name, number));
      if (target.boxes && number === 1) this.#pen = target;
      this.#activate(this.#questions.indexOf(question) + 1);
    }
  }

  /** @param {number} side */
  #toggleUngradable(side) {
    this.#sayingLostBoxes(() => this.draft.toggleUngradable(side));
    const next = this.draft.sides[side].ungradable && side + 1 < this.#sides.length ? side + 1 : side;
    this.#activate(next * this.targets.length);
  }

  /** @param {() => void} change */
  #sayingLostBoxes(change) {
    const before = this.draft.boxes.length;
    change();
    const lost = before - this.draft.boxes.length;
    this.editor.selected = null;
    if (lost) this.#hint.textContent = `That removed ${count(lost, "box", "boxes")}. Z takes it back.`;
  }

  /** @param {import("./draft.js").LabelBox[]} boxes */
  #setBoxes(boxes) {
    this.#edit(({ side }) => {
      const emptied = this.draft.boxes.find(({ label }) => !boxes.some((box) => box.label === label));
      this.draft.setBoxes(side, boxes);
      if (!emptied) return;
      this.#choose(this.#questions.findIndex((each) => each.side === side && each.target.name === emptied.label));
      this.#hint.textContent = `That was the last ${emptied.label} box. Answer again, or draw another.`;
    });
  }

  /** @param {number} by */
  #step(by) {
    this.#edit(() => this.#choose(this.#active + by));
  }

  /** Go to a question because the user asked for it, which also picks what a drag draws. @param {number} position */
  #choose(position) {
    this.#activate(position);
    const { target } = this.#questions[this.#active];
    if (target.boxes) this.#pen = target;
  }

  /** The view follows the side that is being asked about. @param {number} position @param {boolean} [isNew] */
  #activate(position, isNew = false) {
    const before = isNew ? null : this.#questions[this.#active]?.side;
    this.#active = Math.max(Math.min(position, this.#questions.length - 1), 0);
    const side = this.#questions[this.#active]?.side;
    const box = this.#sides[side]?.box;
    if (box && side !== before) this.viewer.goTo(box, 1.3);
  }

  /** @param {Question} question */
  #title({ side, target }) {
    return [target.title, SIDES[this.#sides[side].side]].filter(Boolean).join(", ");
  }

  /** @param {string} label */
  #colour(label) {
    return findingColour(this.targets.findIndex(({ name }) => name === label));
  }

  #show() {
    const side = this.draft.sides[this.#questions[this.#active]?.side];
    this.editor.boxes = this.draft.boxes;
    this.editor.drawing = (side && !side.ungradable && this.#pen?.name) || null;
    this.viewer.stage.canvas.style.cursor = this.editor.drawing ? "crosshair" : "";
    fill(this.#cards, ...this.#questions.map((question, position) => this.#card(question, position)));
    this.#outline();
    this.onChange();
  }

  #outline() {
    const asked = this.#questions[this.#active]?.side;
    const regions = this.#sides.flatMap(({ side, box }, index) => {
      const colour = index === asked ? "#56b4e9" : "white";
      return box ? [{ box, name: SIDES[side] ?? "", colour, region: true, selected: index === asked }] : [];
    });
    const boxes = this.editor.boxes.map(({ label, x1, y1, x2, y2 }, index) => ({
      box: [x1, y1, x2, y2],
      name: `${index + 1} ${label}`,
      colour: this.#colour(label),
      selected: index === this.editor.selected,
      grips: true,
    }));
    this.viewer.outline([...regions, ...boxes]);
  }

  /** @param {Question} question @param {number} position */
  #card(question, position) {
    const { side, target } = question;
    const part = this.draft.sides[side];
    const suggested = this.#suggested.find((answer) => answer.side === part.side && answer.target === target.name);
    /** @param {number | null} number @param {...any} content */
    const choice = (number, ...content) => {
      const properties = {
        name: `answer ${position} ${number}`,
        value: number ?? "",
        ariaPressed: part.labels[target.name] === number,
        disabled: part.ungradable,
        onclick: () => this.#edit(() => this.#answer(question, number)),
      };
      return button(properties, ...content);
    };
    const choices = target.classes.map((name, number) => {
      const chance = suggested?.gradable ? suggested.probabilities[number] : undefined;
      const named = name.endsWith(` ${number}`) ? [name] : [`${name} `, keycap(`${number}`)]; // "Grade 2" is its key
      return choice(number, ...named, chance !== undefined && element("small", {}, percent(chance)));
    });
    if (this.targets.length > 1) choices.push(choice(null, "Cannot tell ", keycap("?")));
    const toggle = () => this.#edit(() => this.#toggleUngradable(side));
    const ungradable = {
      className: "small",
      name: `ungradable ${side}`,
      ariaPressed: part.ungradable,
      onclick: toggle,
    };
    /** @param {MouseEvent} event */
    const onclick = ({ target: clicked }) => {
      if (!(clicked instanceof Element && clicked.closest("button"))) this.#edit(() => this.#choose(position));
    };
    return element(
      "section",
      { className: "question", ariaCurrent: position === this.#active, onclick },
      element(
        "div",
        { className: "row spread" },
        element("h3", {}, target.boxes && swatch(this.#colour(target.name)), this.#title(question)),
        target === this.targets[0] && button(ungradable, "Ungradable ", keycap("U")),
      ),
      element("div", { className: "choices" }, ...choices),
      this.#boxButtons(target),
      suggested && suggestion(suggested),
      position === this.#active && this.#hint,
    );
  }

  /** @param {Target} target */
  #boxButtons(target) {
    const buttons = this.draft.boxes.flatMap(({ label, x1, y1, x2, y2 }, index) => {
      if (label !== target.name) return [];
      const goTo = () => {
        this.editor.select(index);
        this.viewer.goTo([x1, y1, x2, y2]);
      };
      const remove = {
        className: "small",
        ariaLabel: `Remove box ${index + 1}`,
        onclick: () => this.editor.remove(index),
      };
      const show = { className: "small", name: `box ${index}`, onclick: goTo };
      return [element("span", { className: "pair" }, button(show, `Box ${index + 1}`), button(remove, "✕"))];
    });
    const pen = this.editor.drawing === target.name && paragraph("quiet pen", "A drag on the image draws its box.");
    return element("div", { className: "row" }, ...buttons, pen);
  }
}

/** @param {import("./answers.js").Answer} answer */
function suggestion({ tone, words, gradable }) {
  const title = [words.decision, words.set].join("\n");
  const said = [badge(tone, words.verdict), ". ", gradable ? `${words.result}. ${words.note}` : words.decision];
  return element("p", { className: "quiet suggestion", title }, "Model: ", ...said);
}
