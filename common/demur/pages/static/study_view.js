// One study: its images in the viewer, and its statement and answers beside it.
//
//   const view = new StudyView(byId("viewer"), byId("answers"), {
//     picture: (image, signal) => fetchPicture(`/pixels?${new URLSearchParams({ image })}`, { signal }),
//     maps: (image) => requestJson(`/maps?${new URLSearchParams({ image })}`),
//   });
//   view.show(study); // one of `display.shown_studies`; for a blind read, just { key, images: [{ image }] }
//   bindKeys(view.keys);

import { answerCards, marksOf, provenance, statement } from "./answers.js";
import { button, element, fill, paragraph, sentence } from "./dom.js";
import { messageOf } from "./requests.js";
import { Viewer } from "./viewer.js";

/**
 * @typedef {import("./answers.js").Study} Study
 * @typedef {Study | Pick<Study, "key" | "images">} StudyOrBlind
 * @typedef {object} Source
 * @property {(image: string, signal: AbortSignal) => Promise<import("./picture.js").Picture>} picture
 * @property {(image: string) => Promise<import("./viewer.js").HeatMap[]>} [maps]
 */

export class StudyView {
  /** @type {StudyOrBlind | null} */
  study = null;
  /** The image in view. @type {import("./answers.js").StudyImage | undefined} */
  image;
  #loading = new AbortController();
  /** @type {number[] | null} */
  #selected = null;

  /** The buttons for the study's images. They are in the panel, unless a page has put them elsewhere. */
  tabs = element("nav", { className: "row images", ariaLabel: "The study's images" });

  /** @param {HTMLElement} viewerParent @param {HTMLElement} panel @param {Source} source */
  constructor(viewerParent, panel, source) {
    this.viewer = new Viewer(viewerParent, { maps: Boolean(source.maps) });
    this.panel = panel;
    this.source = source;
    const turn = { arrowleft: () => this.#turn(-1), arrowright: () => this.#turn(1) };
    /** For `bindKeys` and `keyHelp`. @type {import("./keys.js").Binding[]} */
    this.keys = [
      { shown: "← →", help: "the study's previous or next image", keys: turn },
      { shown: "F", help: "go to the next finding or region", keys: { f: () => this.#nextPlace() } },
      ...this.viewer.keys,
    ];
  }

  /** Show a study, or none. News of the one in view leaves the zoom and the window alone. @param {StudyOrBlind | null} study */
  show(study) {
    if (JSON.stringify(study) === JSON.stringify(this.study)) return;
    const same = study?.key === this.study?.key && study?.images.find(({ image }) => image === this.image?.image);
    this.study = study;
    if (same) {
      this.image = same;
      this.#describe();
    } else {
      this.open(study?.images.find(({ tone }) => tone === "finding") ?? study?.images[0]);
    }
  }

  /** Put one of the study's images in view. @param {import("./answers.js").StudyImage | undefined} image */
  async open(image) {
    this.#loading.abort();
    this.#loading = new AbortController();
    const { signal } = this.#loading;
    [this.image, this.#selected] = [image, null];
    this.viewer.say(image ? "Loading the image…" : "");
    this.#describe();
    if (!image) return;
    try {
      const picture = await this.source.picture(image.image, signal);
      if (signal.aborted) return;
      const { maps } = this.source;
      this.viewer.show(picture, maps && image.answers?.length ? () => maps(image.image) : null);
      this.#outline();
    } catch (error) {
      if (!signal.aborted) this.viewer.say(sentence(messageOf(error)));
    }
  }

  #describe() {
    const { study, image } = this;
    if (!study || !image) {
      fill(this.tabs);
      return fill(this.panel);
    }
    const tabs = study.images.map((each) => {
      const className = each.tone ? `small sign tone-${each.tone}` : "small";
      const properties = { className, name: each.image, ariaCurrent: each === image, onclick: () => this.open(each) };
      return button(properties, each.title ?? each.image);
    });
    fill(this.tabs, ...tabs);
    fill(
      this.panel,
      "verdict" in study && statement(study),
      "verdict" in study && provenance(study),
      (!this.tabs.isConnected || this.panel.contains(this.tabs)) && this.tabs,
      paragraph("refusal", image.refusal && sentence(image.refusal)),
      ...answerCards(image, (box, isRegion) => this.#goTo(box, isRegion)),
      ...(image.measured ?? []).map((line) => paragraph("measured", line)),
      paragraph("quiet key", image.key_to_marks),
    );
    this.#outline();
  }

  /** Whether the parts of the image, such as each knee, are outlined. A form that asks about them does that itself. */
  outlinesRegions = () => true;

  /** @returns {import("./stage.js").Outline[]} */
  #regions() {
    return (this.image?.regions ?? []).map(({ box, name }) => ({ box, name, colour: "white", region: true }));
  }

  /** @param {{box: number[]}} place */
  #isSelected({ box }) {
    return String(box) === String(this.#selected);
  }

  #outline() {
    const drawn = [...(this.outlinesRegions() ? this.#regions() : []), ...marksOf(this.image)];
    this.viewer.outline(
      "marks",
      drawn.map((each) => ({ ...each, selected: this.#isSelected(each) })),
    );
  }

  /** @param {number[]} box @param {boolean} [isRegion] */
  #goTo(box, isRegion) {
    this.#selected = box;
    this.viewer.goTo(box, isRegion ? 1.3 : 3);
    this.viewer.stage.canvas.scrollIntoView({ block: "nearest" });
    this.#outline();
  }

  #nextPlace() {
    /** @type {import("./stage.js").Outline[]} */
    const places = [...marksOf(this.image).filter(({ isBox }) => isBox), ...this.#regions()];
    const next = places[(places.findIndex((place) => this.#isSelected(place)) + 1) % places.length];
    if (next) this.#goTo(next.box, next.region);
  }

  /** @param {number} by */
  #turn(by) {
    const images = this.study?.images ?? [];
    const next = this.image && images[images.indexOf(this.image) + by];
    if (next) this.open(next);
  }
}
