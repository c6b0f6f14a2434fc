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
 * @typedef {{name: string, title: string, classes: string[], boxes: boolean, followers: string[], implies: string[]}} Target
 *   `followers` are answered by its grade, and it cannot be present if one that it `implies` is absent
 * @typedef {{side: string, box?: number[] | null, assumed?: boolean}} Side
 *   `box` is where it lies, if the image has several; and `assumed`, whether its side comes from that alone
 * @typedef {{side: number, target: Target}} Question
 */

/** @type {Record<string, string>} */
const SIDES = { L: "left", R: "right" };
const TOO_EARLY = "A key came before the image was in view, so it and those after it were not taken. Answer again.";
const PAUSE_MILLISECONDS = 1000; // which ends a run of keys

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
  /** For each change of the draft, the question that was being asked. @type {number[]} */
  #changedAt = [];
  /** The sides that the view has been on. @type {Set<number>} */
  #seen = new Set();
  /** When the last key of a run that began too early came, or the image after it. Null outside such a run. @type {number | null} */
  #refusedAt = null;
  /** The finding whose boxes a drag draws. @type {Target | undefined} */
  #pen;
  #cards = element("div");
  #hint = element("p", { className: "warning hint", role: "status" });

  /**
   * @param {HTMLElement} parent @param {import("./viewer.js").Viewer} viewer @param {Target[]} targets
   * @param {{swaps?: boolean}} [options] whether sides that were assumed can be swapped
   */
  constructor(parent, viewer, targets, { swaps = false } = {}) {
    this.swaps = swaps;
    viewer.onView = () => this.#followView() && this.#show();
    document.addEventListener("pointerdown", () => (this.#refusedAt = null), true);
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
    const cannotTell = {
      shown: "?",
      help: "cannot tell, for this question",
      keys: { "?": () => this.targets.length > 1 && this.#key(null) },
    };
    const ungradable = () => this.#edit(({ side }) => this.#isInView(side) && this.#toggleUngradable(side));
    /** To bind before the viewer's. @type {import("./keys.js").Binding[]} */
    this.keys = [
      { shown: "0 1 2 …", help: "answer, and go to the next question", keys: digits },
      ...(targets.length > 1 ? [cannotTell] : []),
      { shown: "↑ ↓", help: "the previous or next question", keys: steps },
      { shown: "U", help: "ungradable, and go to the next side", keys: { u: ungradable } },
      ...(swaps ? [{ shown: "S", help: "swap two sides that were assumed", keys: { s: () => this.#swap() } }] : []),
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
    [this.editor.selected, this.#changedAt, this.#seen] = [null, [], new Set()];
    if (this.#refusedAt === null) this.#hint.textContent = "";
    else this.#refusedAt = performance.now();
    this.#activate(0, true);
    this.#pen = this.targets.find(({ boxes }) => boxes);
    this.#show();
  }

  /** The answers and boxes, as a label stores them. */
  get label() {
    return this.draft.label;
  }

  /** Whether every question is answered, and every side was in view. If not, the form goes there, and says so. */
  check() {
    if (this.isTooEarly()) return false;
    const open = this.#questions.filter(({ side, target }) => !this.draft.isAnswered(side, target.name));
    const unseen = this.#questions.find(({ side }) => !this.#seen.has(side));
    const impossible = this.#questions.find((question) => this.#contradicted(question));
    const first = open[0] ?? impossible ?? unseen;
    if (!first) return true;
    this.#activate(this.#questions.indexOf(first));
    this.#hint.textContent = open.length
      ? `Not saved. Still to answer: ${open.map((each) => this.#title(each)).join("; ")}.`
      : impossible
        ? `Not saved: this cannot be present if “${this.#contradicted(impossible)?.title}” is absent.`
        : "Not saved yet: this side had not been in view. Check its answer, and press Enter again.";
    this.#show();
    this.#reveal();
    return false;
  }

  /** The target whose answer rules out the one given to this question. @param {Question} question */
  #contradicted({ side, target }) {
    const { labels } = this.draft.sides[side];
    return this.targets.find(({ name }) => labels[target.name] && target.implies.includes(name) && labels[name] === 0);
  }

  /**
   * Whether a key that has just come must be turned down. Once one has been, so is the rest of its run: each of those
   * was meant for a later question than the one that it would answer.
   */
  isTooEarly() {
    const now = performance.now();
    const early = this.locked || (this.#refusedAt !== null && now - this.#refusedAt < PAUSE_MILLISECONDS);
    this.#refusedAt = early ? now : null;
    if (early) {
      this.#hint.textContent = TOO_EARLY;
      this.#show();
    }
    return early;
  }

  /** Take back the last change, and ask its question again. */
  undo() {
    this.#edit(() => {
      this.editor.selected = null;
      this.draft.undo();
      this.#activate(this.#changedAt[this.draft.changes]);
    });
  }

  /** @param {(active: Question) => void} change */
  #edit(change) {
    if (this.isTooEarly() || !this.#questions.length) return;
    this.#followView();
    const [before, changes] = [this.#active, this.draft.changes];
    this.#hint.textContent = "";
    this.#changedAt[changes] = before;
    change(this.#questions[before]);
    this.#show();
    if (this.#active !== before || this.#hint.textContent) this.#reveal();
  }

  /** If the person has moved the picture to another side, ask about that one. Say whether they have. */
  #followView() {
    const shares = this.#sides.map(({ box }) =>
      box && this.viewer.stage.picture ? this.viewer.stage.shareInView(box) : 0,
    );
    const [asked, most] = [this.#questions[this.#active]?.side, Math.max(...shares)];
    if (!(most > 1.25 * shares[asked])) return false;
    this.#active = shares.indexOf(most) * this.targets.length;
    this.#seen.add(shares.indexOf(most));
    return true;
  }

  #swap() {
    if (this.#sides[0]?.assumed) this.#edit(() => this.draft.swapSides());
  }

  #reveal() {
    this.#cards.children[this.#active]?.scrollIntoView({ block: "nearest" });
  }

  /** @param {number | null} number */
  #key(number) {
    this.#edit((question) => this.#isInView(question.side) && this.#answer(question, number));
  }

  /** A key answers only for what is in view. If that side is not, this goes back to it. @param {number} side */
  #isInView(side) {
    const { box } = this.#sides[side];
    if (!box || !this.viewer.stage.picture || this.viewer.stage.shareInView(box) > 0) return true;
    this.viewer.goTo(box, 1.3);
    this.#hint.textContent = "That side was not in view, so the key was not taken.";
    return false;
  }

  /** @param {Question} question @param {number | null} number */
  #answer(question, number) {
    const { side, target } = question;
    if (this.draft.sides[side].ungradable) {
      this.#hint.textContent = "This is marked as ungradable. To answer instead, press U first.";
    } else if (number !== null && number >= target.classes.length) {
      this.#hint.textContent = `The answers run from 0 to ${target.classes.length - 1}.`;
    } else {
      this.#sayingLostBoxes(() => this.draft.answer(side, target.name, number, target.followers));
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

  /** Before a click answers a question. A side that has never been in view is only shown. @param {number} position */
  #turnTo(position) {
    const wasSeen = this.#seen.has(this.#questions[position].side);
    this.#activate(position);
    if (wasSeen) this.#changedAt[this.draft.changes] = position;
    else this.#hint.textContent = "This side had not been in view. Now give its answer.";
    return wasSeen;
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
    this.#seen.add(side);
    if (box && side !== before) this.viewer.goTo(box, 1.3);
  }

  /** @param {Question} question */
  #title({ side, target }) {
    return [target.title, this.#sideName(side)].filter(Boolean).join(", ");
  }

  /** @param {number} side */
  #sideName(side) {
    const name = SIDES[this.draft.sides[side].side] ?? "";
    return this.#sides[side].assumed && !this.draft.swapped ? `${name} (assumed)` : name;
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
    const swap = button({ className: "small", name: "swap", onclick: () => this.#swap() }, "Swap them ", keycap("S"));
    const assumed = this.swaps && this.#sides[0]?.assumed;
    fill(
      this.#cards,
      ...this.#questions.map((question, position) => this.#card(question, position)),
      !this.#questions.length && this.#hint,
      assumed && element("p", { className: "quiet row spread" }, "The file does not say which side is which.", swap),
    );
    this.#outline();
    this.onChange();
  }

  #outline() {
    const asked = this.#questions[this.#active]?.side;
    const regions = this.#sides.flatMap(({ box }, index) => {
      const colour = index === asked ? "#56b4e9" : "white";
      return box ? [{ box, name: this.#sideName(index), colour, region: true, selected: index === asked }] : [];
    });
    const boxes = this.editor.boxes.map(({ label, x1, y1, x2, y2 }, index) => ({
      box: [x1, y1, x2, y2],
      name: `${index + 1} ${label}`,
      colour: this.#colour(label),
      selected: index === this.editor.selected,
      grips: true,
    }));
    this.viewer.outline("form", [...regions, ...boxes]);
  }

  /** @param {Question} question @param {number} position */
  #card(question, position) {
    const { side, target } = question;
    const part = this.draft.sides[side];
    const found = this.#sides[side].side;
    const suggested = this.#suggested.find((answer) => answer.side === found && answer.target === target.name);
    /** @param {number | null} number @param {...any} content */
    const choice = (number, ...content) => {
      const properties = {
        name: `answer ${position} ${number}`,
        value: number ?? "",
        ariaPressed: part.labels[target.name] === number,
        disabled: part.ungradable,
        onclick: () => this.#edit(() => this.#turnTo(position) && this.#answer(question, number)),
      };
      return button(properties, ...content);
    };
    const choices = target.classes.map((name, number) => {
      const chance = suggested?.gradable ? suggested.probabilities[number] : undefined;
      const named = name.endsWith(` ${number}`) ? [name] : [`${name} `, keycap(`${number}`)]; // "Grade 2" is its key
      return choice(number, ...named, chance !== undefined && element("small", {}, percent(chance)));
    });
    if (this.targets.length > 1) choices.push(choice(null, "Cannot tell ", keycap("?")));
    const toggle = () => this.#edit(() => this.#turnTo(position) && this.#toggleUngradable(side));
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
      suggested && (suggested.gradable || target === this.targets[0]) && suggestion(suggested),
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
