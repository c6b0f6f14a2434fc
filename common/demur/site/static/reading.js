// One study in front of a reader: its images, a form for each, and the saving of the read.

import { findingsOf } from "/static/answers.js";
import { byId, element, fill, paragraph } from "/static/dom.js";
import { fetchPicture } from "/static/picture.js";
import { Questions } from "/static/questions.js";
import { StudyView } from "/static/study_view.js";
import { call } from "./session.js";

/** @typedef {{instance: number, side: string, box: number[] | null, labels: Record<string, number | null>}} Asked */

class AskingView extends StudyView {
  /** Called before an image is loaded, and again once it is in view. @type {(loaded: boolean) => void} */
  onImage = () => {};

  /** @param {any} image */
  async open(image) {
    this.onImage(false);
    await super.open(image);
    if (this.image === image) this.onImage(true);
  }
}

export class Reading {
  /** What `showing.opened_study` sends. @type {any} */
  study = null;
  /** The answers so far, by image. @type {Map<string, import("/static/draft.js").SideLabel[]>} */
  #answers = new Map();
  /** The image that the form asks about. @type {string | null} */
  #asked = null;
  #changed = false;

  constructor() {
    /** @param {string} route @param {string} image */
    const address = (route, image) => `/studies/${this.study.number}/${route}?${new URLSearchParams({ image })}`;
    this.view = new AskingView(byId("viewer"), byId("answers"), {
      picture: (image, signal) => fetchPicture(address("pixels", image), { signal }),
      maps: (image) => call(address("maps", image)),
    });
    // The form chooses its keys by the targets that it is made with, and any of a site's bundles may have several.
    const anyTarget = { name: "", title: "", classes: [], boxes: false };
    this.form = new Questions(byId("questions"), this.view.viewer, [anyTarget, anyTarget]);
    this.view.onImage = (loaded) => this.#ask(loaded ? this.view.image?.image : undefined);
    this.form.onChange = () => this.#keep();
    const undo = { shown: "Z", help: "take back the last answer", keys: { z: () => this.form.undo() } };
    /** @type {import("/static/keys.js").Binding[]} */
    this.keys = [...this.form.keys, undo, ...this.view.keys];
  }

  /** Whether there are answers that have not been saved. */
  get changed() {
    return this.#changed;
  }

  /** Show a study, or none. @param {any} study @param {boolean} [keepAnswers] */
  show(study, keepAnswers = false) {
    this.#ask(undefined);
    if (!keepAnswers) [this.#answers, this.#changed] = [new Map(), false];
    this.study = study;
    this.form.targets = study?.targets ?? [];
    this.view.show(null);
    this.view.show(study?.view ?? null);
    byId("save").hidden = !study;
    fill(byId("about"), ...(study ? about(study) : []));
  }

  /** Save the read if it is whole, and say whether it was. Otherwise go to what is still to be answered. */
  async save() {
    const { study } = this;
    if (!study || (this.#asked && !this.form.check())) return false;
    const open = Object.keys(study.forms).find((image) => !this.#isAnswered(image));
    if (open) {
      if (this.view.image?.image !== open)
        this.view.open(study.view.images.find((/** @type {any} */ each) => each.image === open));
      return false;
    }
    const labels = Object.entries(study.forms).flatMap(([image, asked]) =>
      /** @type {Asked[]} */ (asked).flatMap(({ instance }, index) =>
        this.form.targets.map(({ name }) => ({
          image,
          instance,
          target: name,
          label: this.#sides(image)[index].labels[name] ?? null,
        })),
      ),
    );
    await call(`/studies/${study.number}/read`, { labels, reads_seen: study.reads.length });
    this.#changed = false;
    return true;
  }

  /** @param {string} image @returns {import("/static/draft.js").SideLabel[]} */
  #sides(image) {
    return this.#answers.get(image) ?? this.study.forms[image];
  }

  /** @param {string} image */
  #isAnswered(image) {
    return this.#sides(image).every(
      ({ labels, ungradable }) => ungradable || this.form.targets.every(({ name }) => name in labels),
    );
  }

  /** @param {string | undefined} image */
  #ask(image) {
    this.#asked = null;
    const asked = image && this.study?.forms[image];
    this.form.open(asked || [], asked ? { sides: this.#sides(image), boxes: [] } : null);
    this.#asked = asked ? image : null;
  }

  #keep() {
    if (this.#asked) this.#answers.set(this.#asked, this.form.draft.sides);
    this.#changed ||= this.form.draft.changed;
    // The form has just drawn its own outlines, in place of the model's boxes.
    const found = findingsOf(this.view.image?.answers ?? []);
    if (found.length) this.view.viewer.outline(found);
  }
}

/** @param {any} study */
function about({ title, detail, description, blind, warnings, reads }) {
  /** @param {{reader: string, at: string, blind: boolean}} read */
  const line = (read) => paragraph("quiet", `Read ${read.blind ? "blind " : ""}by ${read.reader}, ${read.at}`);
  return [
    element("h2", {}, title),
    paragraph("quiet", [detail, description].filter(Boolean).join(" · ")),
    blind && paragraph("blind", "Blind read: the model's answer is hidden until you have saved yours."),
    ...warnings.map((/** @type {string} */ warning) => paragraph("warning quiet", warning)),
    ...reads.map(line),
  ];
}
