// One study in front of a reader: its images, a form for each, and the saving of the read.

import { byId, element, fill, keycap, paragraph } from "/static/dom.js";
import { fetchPicture } from "/static/picture.js";
import { Questions } from "/static/questions.js";
import { RequestError } from "/static/requests.js";
import { StudyView } from "/static/study_view.js";
import { call } from "./session.js";

/**
 * @typedef {import("/static/draft.js").SideLabel} SideLabel
 * @typedef {import("/static/picture.js").Picture} Picture
 */

class AskingView extends StudyView {
  /** Called when an image begins to load, and again once that has ended. @type {(hasEnded: boolean) => void} */
  onImage = () => {};
  #turns = 0;

  /** @param {any} image */
  async open(image) {
    const own = ++this.#turns;
    const opening = super.open(image);
    this.onImage(false);
    await opening;
    if (own === this.#turns) this.onImage(true);
  }
}

export class Reading {
  /** What `pages.opened_study` sends. @type {any} */
  study = null;
  /** The answers so far, by image. @type {Map<string, SideLabel[]>} */
  #answers = new Map();
  /** The images on which the reader has pressed Enter, with every side seen and answered. @type {Set<string>} */
  #done = new Set();
  /** Those of the image in view and of the next. @type {Map<string, Promise<Picture>>} */
  #pictures = new Map();
  /** The images that the site no longer has, so that the reader looks at them in the PACS. @type {Set<string>} */
  #gone = new Set();
  /** The image that the form asks about. @type {string | null} */
  #asked = null;
  #isLoading = false;
  #isBusy = false;

  constructor() {
    this.view = new AskingView(byId("viewer"), byId("answers"), {
      picture: (image) => this.#picture(image),
      maps: (image) => call(this.#address("maps", image)),
    });
    byId("tabs").append(this.view.tabs);
    this.view.outlinesRegions = () => !this.study?.forms[this.view.image?.image ?? ""]?.[1];
    // The form chooses its keys by the targets that it is made with, and any of a site's bundles may have several.
    const anyTarget = { name: "", title: "", classes: [], boxes: false, followers: [], implies: [] };
    this.form = new Questions(byId("questions"), this.view.viewer, [anyTarget, anyTarget]);
    this.view.onImage = (hasEnded) => this.#ask(hasEnded);
    this.form.onChange = () => this.#keep();
    const undo = { shown: "Z", help: "take back the last answer", keys: { z: () => this.form.undo() } };
    /** @type {import("/static/keys.js").Binding[]} */
    this.keys = [...this.form.keys, undo, ...this.view.keys];
  }

  /** While a request is under way, no answer can be given. @param {boolean} value */
  set isBusy(value) {
    this.#isBusy = value;
    this.form.locked = value || this.#isLoading;
    document.body.ariaBusy = String(this.form.locked);
  }

  /** Whether there are answers that have not been saved. */
  get changed() {
    /** @param {SideLabel[]} sides */
    const text = (sides) => JSON.stringify(sides.map((each) => [each.ungradable, Object.entries(each.labels).sort()]));
    return [...this.#answers].some(([image, sides]) => text(sides) !== text(this.study.forms[image]));
  }

  /** The answers so far, as `show` takes them. */
  get answers() {
    return [...this.#answers];
  }

  /** Show a study, or none. @param {any} study @param {[string, SideLabel[]][]} [answers] */
  show(study, answers = []) {
    this.view.show(null);
    this.study = study;
    this.#answers = new Map(answers);
    for (const each of [this.#done, this.#pictures, this.#gone]) each.clear();
    this.form.targets = study?.targets ?? [];
    this.view.show(study?.view ?? null);
    byId("save").hidden = !study;
    byId("tabs").hidden = study?.view.images.length < 2;
    byId("print").hidden = !study || study.blind;
    fill(byId("about"), ...(study ? about(study) : []));
  }

  /** Whether the read is whole. If it is not, this goes on to what is still to be seen or answered. */
  isWhole() {
    if (!this.form.check()) return false;
    if (this.#asked) this.#done.add(this.#asked);
    const next = this.#next();
    if (next) this.view.open(next);
    return !next;
  }

  /** @param {object} [more] further fields of the request */
  send(more) {
    const { study } = this;
    const labels = Object.entries(study.forms).flatMap(([image, asked]) =>
      /** @type {{instance: number}[]} */ (asked).flatMap(({ instance }, index) =>
        this.form.targets.map(({ name }) => ({
          image,
          instance,
          target: name,
          label: this.#sides(image)[index].labels[name] ?? null,
        })),
      ),
    );
    return call(`/studies/${study.number}/read`, { labels, reads_seen: study.reads.length, ...more });
  }

  /** The first image that the reader has yet to pass. @param {string | null} [but] */
  #next(but) {
    return this.study?.view.images.find(
      (/** @type {any} */ { image }) => image in this.study.forms && image !== but && !this.#done.has(image),
    );
  }

  /** @param {string} route @param {string} image */
  #address(route, image) {
    return `/studies/${this.study.number}/${route}?${new URLSearchParams({ image })}`;
  }

  /** @param {string} image */
  async #picture(image) {
    const { study } = this;
    const fetching = this.#pictures.get(image) ?? fetchPicture(this.#address("pixels", image));
    this.#pictures.clear();
    try {
      return await fetching;
    } catch (error) {
      if (study === this.study && error instanceof RequestError && error.status === 400) this.#gone.add(image);
      throw error;
    }
  }

  /** @param {string} image @returns {SideLabel[]} */
  #sides(image) {
    return this.#answers.get(image) ?? this.study.forms[image];
  }

  /** There is a form only while its image is in view. @param {boolean} hasLoaded */
  #ask(hasLoaded) {
    const image = this.view.image?.image ?? "";
    const asked = hasLoaded && (this.view.viewer.stage.picture || this.#gone.has(image)) && this.study?.forms[image];
    [this.#asked, this.#isLoading] = [null, Boolean(image) && !hasLoaded];
    this.isBusy = this.#isBusy;
    this.form.open(asked || [], asked ? { sides: this.#sides(image), boxes: [] } : null);
    this.#asked = asked ? image : null;
    if (asked) this.#done.delete(image);
    const next = this.#next(image);
    fill(byId("save"), next ? "Next image " : "Save ", keycap("Enter"));
    if (!asked || !next) return;
    const fetching = fetchPicture(this.#address("pixels", next.image));
    fetching.catch(() => this.#pictures.delete(next.image));
    this.#pictures.set(next.image, fetching);
  }

  #keep() {
    if (this.#asked) this.#answers.set(this.#asked, this.form.draft.sides);
  }
}

/** @param {any} study */
function about({ title, detail, description, blind, warnings, reads }) {
  /** @param {{reader: string, at: string, blind: boolean, source: string}} read */
  const line = (read) => {
    const kind = read.source === "second opinion" ? "Second opinion" : `Read${read.blind ? " blind" : ""}`;
    return paragraph("quiet", `${kind} by ${read.reader}, ${read.at}`);
  };
  return [
    element("h2", {}, title),
    paragraph("quiet", [detail, description].filter(Boolean).join(" · ")),
    blind && paragraph("blind", "Blind read: the model's answer is hidden until you have saved yours."),
    ...warnings.map((/** @type {string} */ warning) => paragraph("warning quiet", warning)),
    ...reads.map(line),
  ];
}
