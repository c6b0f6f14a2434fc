// The viewer of every page: one picture at its full resolution, with zoom, pan, window, and overlays that switch off.
//
//   const viewer = new Viewer(byId("viewer"));
//   viewer.show(await fetchPicture("/pixels?image=a.dcm"), () => requestJson("/maps?image=a.dcm"));
//   viewer.outline("marks", [{ box: [10, 20, 60, 90], name: "1 fracture", colour: findingColour(0) }]);
//   viewer.goTo([10, 20, 60, 90]);
//   bindKeys(viewer.keys);

import { button, element, keycap, prose, sentence } from "./dom.js";
import { followGestures } from "./gestures.js";
import { messageOf } from "./requests.js";
import { Stage } from "./stage.js";

/** @typedef {{title: string, tints: {box: number[], image: string}[]}} HeatMap  from `display.heat_maps` */

const PAN_STEP = 60;
const FINDING_COLOURS = ["#f0e442", "#56b4e9", "#ff8ad8", "#ff8d3a", "#b9a7ff", "#5fe0d0"]; // none is the green of "clear"

/** The colour of the boxes of a bundle's target with this position. @param {number} position */
export const findingColour = (position) => FINDING_COLOURS[position % FINDING_COLOURS.length];

export class Viewer {
  stage = new Stage(() => {
    this.#showState();
    this.onView();
  });
  /** Follows each painting. */
  onView = () => {};
  /** @type {{marks?: import("./stage.js").Outline[], form?: import("./stage.js").Outline[]}} */
  #layers = {};
  /** What a plain drag does, if not move the picture. @type {import("./gestures.js").Tool} */
  tool = () => null;
  /** @type {(() => Promise<HeatMap[]>) | null} */
  #fetchMaps = null;
  /** @type {Promise<HeatMap[]> | null} */
  #maps = null;
  #mapNumber = -1;
  #caption = element("p", { className: "caption", role: "status" });
  #message = element("p", { className: "message", role: "status" });
  #level = element("input", { type: "range", name: "level", min: 0, max: 1, step: 0.002 });
  #width = element("input", { type: "range", name: "width", min: 0.01, max: 2, step: 0.002 });
  #zoom = element("output", {
    className: "quiet",
    title: "Screen pixels for each pixel of the image",
    ariaLive: "off",
  });
  #invert = button({ name: "invert", onclick: () => this.#toggleInversion() }, "Invert ", keycap("I"));
  #boxes = button({ name: "boxes", onclick: () => this.#toggleOutlines() }, "Marks ", keycap("B"));
  #map = button({ name: "map", onclick: () => this.#nextMap() }, "Heat map ", keycap("M"));

  /** @param {HTMLElement} parent which the viewer fills @param {{maps?: boolean}} [options] whether there are heat maps */
  constructor(parent, { maps = true } = {}) {
    const { stage } = this;
    Object.assign(stage.canvas, { role: "img", ariaLabel: "The image" });
    followGestures(stage, (event) => this.tool(event));
    this.#level.oninput = () => stage.setWindow({ level: this.#level.valueAsNumber });
    this.#width.oninput = () => stage.setWindow({ width: this.#width.valueAsNumber });
    const [zoomIn, zoomOut] = [() => stage.zoom(1.25), () => stage.zoom(0.8)];
    const tools = [
      button({ name: "zoom-out", ariaLabel: "Zoom out", onclick: zoomOut }, "−"),
      this.#zoom,
      button({ name: "zoom-in", ariaLabel: "Zoom in", onclick: zoomIn }, "+"),
      element("label", {}, "Level ", this.#level),
      element("label", {}, "Width ", this.#width),
      this.#invert,
      button({ name: "reset", onclick: () => stage.reset() }, "Reset ", keycap("R")),
      this.#boxes,
      maps && this.#map,
    ];
    parent.classList.add("viewer");
    parent.append(
      element("div", { className: "stage" }, stage.canvas, this.#caption, this.#message),
      element("div", { className: "row tools", role: "group", ariaLabel: "View" }, ...tools),
    );

    /** @param {number} by */
    const level = (by) => () => stage.setWindow({ level: stage.windowing.level + by });
    /** @param {number} factor */
    const width = (factor) => () => stage.setWindow({ width: stage.windowing.width * factor });
    const pans = Object.fromEntries(
      Object.entries(ARROWS).map(([key, [x, y]]) => [`shift+${key}`, () => stage.pan(-x * PAN_STEP, -y * PAN_STEP)]),
    );
    /** For `bindKeys` and `keyHelp`. @type {import("./keys.js").Binding[]} */
    this.keys = [
      { shown: "+ −, wheel, pinch", help: "zoom", keys: { "+": zoomIn, "=": zoomIn, "-": zoomOut }, repeats: true },
      { shown: "Shift + arrows, Shift + drag", help: "move the image", keys: pans, repeats: true },
      { shown: "[ ]", help: "darker, brighter", keys: { "[": level(0.03), "]": level(-0.03) }, repeats: true },
      { shown: ", .", help: "less contrast, more", keys: { ",": width(1.1), ".": width(1 / 1.1) }, repeats: true },
      { shown: "right drag", help: "window level and width" },
      { shown: "I", help: "invert", keys: { i: () => this.#toggleInversion() } },
      { shown: "R", help: "reset the view", keys: { r: () => stage.reset() } },
      { shown: "B", help: "hide or show the marks and boxes", keys: { b: () => this.#toggleOutlines() } },
      ...(maps ? [{ shown: "M", help: "the next heat map, or none", keys: { m: () => this.#nextMap() } }] : []),
    ];
    this.say("");
  }

  /**
   * Show a picture whole, with no overlay yet.
   * @param {import("./picture.js").Picture | null} picture
   * @param {(() => Promise<HeatMap[]>) | null} [fetchMaps] called when the user first asks for a heat map
   */
  show(picture, fetchMaps = null) {
    [this.#fetchMaps, this.#maps, this.#mapNumber] = [fetchMaps, null, -1];
    this.#caption.textContent = this.#message.textContent = "";
    this.stage.showsOutlines = true;
    this.#layers = {};
    this.stage.show(picture);
  }

  /** Show words instead of a picture, such as "Loading…" or why there is none. @param {string} message */
  say(message) {
    this.show(null);
    this.#message.append(...prose(message));
  }

  /** Replace the model's marks, or the outlines of a person's form. @param {"marks" | "form"} layer @param {import("./stage.js").Outline[]} outlines */
  outline(layer, outlines) {
    this.#layers[layer] = outlines;
    this.stage.outlines = [...(this.#layers.form ?? []), ...(this.#layers.marks ?? [])];
    this.stage.draw();
  }

  /** Zoom to a box. @param {number[]} box @param {number} [context] how many times its size to show */
  goTo([x1, y1, x2, y2], context = 3) {
    const { width, height } = this.stage.picture ?? { width: x2, height: y2 };
    const [across, down] = [((x2 - x1) * (context - 1)) / 2, ((y2 - y1) * (context - 1)) / 2];
    const [left, top] = [Math.max(x1 - across, 0), Math.max(y1 - down, 0)];
    this.stage.frame([left, top, Math.min(x2 + across, width), Math.min(y2 + down, height)]);
  }

  #toggleInversion() {
    this.stage.setWindow({ inverted: !this.stage.windowing.inverted });
  }

  #toggleOutlines() {
    this.stage.showsOutlines = !this.stage.showsOutlines;
    this.stage.draw();
  }

  async #nextMap() {
    if (!this.#fetchMaps) return;
    this.#maps ??= this.#fetchMaps();
    const asked = this.#maps;
    const number = this.#mapNumber + 1;
    this.#caption.textContent = "Working out the heat map…";
    try {
      const maps = await asked;
      const tints = await Promise.all((maps[number]?.tints ?? []).map(decoded));
      if (asked !== this.#maps) return; // another picture is in view by now
      this.#mapNumber = number < maps.length ? number : -1;
      this.#caption.textContent = mapCaption(maps, number);
      this.stage.tints = tints;
      this.stage.draw();
    } catch (error) {
      if (asked !== this.#maps) return;
      this.#maps = null;
      this.#caption.textContent = sentence(messageOf(error));
    }
  }

  #showState() {
    const { windowing, view, picture, showsOutlines } = this.stage;
    this.#level.valueAsNumber = windowing.level;
    this.#width.valueAsNumber = windowing.width;
    this.#zoom.value = picture ? `${Math.round(100 * view.scale)}%` : "";
    this.#invert.ariaPressed = String(windowing.inverted);
    this.#boxes.ariaPressed = String(showsOutlines);
    this.#map.ariaPressed = String(this.#mapNumber >= 0);
    this.#map.disabled = !this.#fetchMaps;
  }
}

/** The direction of each arrow key, across and down. */
export const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

/** @param {HeatMap["tints"][number]} tint */
async function decoded({ box, image: src }) {
  const image = Object.assign(new Image(), { src });
  await image.decode();
  return { box, image };
}

/** @param {HeatMap[]} maps @param {number} number */
function mapCaption(maps, number) {
  if (!maps.length) return "This model has no heat map for this image.";
  if (number >= maps.length) return "";
  const place = maps.length > 1 ? ` (${number + 1} of ${maps.length})` : "";
  return `Heat map, which is no evidence of disease: ${maps[number].title}${place}`;
}
