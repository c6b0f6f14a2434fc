// The answer panel: what the model says of a study. Every statement in it comes from `demur.results.wording`.

import { button, element, paragraph, percent } from "./dom.js";

/**
 * What `display.shown_studies` sends.
 * @typedef {"finding" | "unsure" | "ungradable" | "quiet" | "clear"} Tone
 * @typedef {{label: string, score: number, x1: number, y1: number, x2: number, y2: number}} FoundBox
 * @typedef {{title: string, verdict: string, result: string, note: string, decision: string, set: string,
 *   classes: string[]}} Words
 * @typedef {{instance: number, side: string, target: string, tone: Tone, prediction: number | null,
 *   gradable: boolean, probabilities: number[], set: number[], boxes: FoundBox[], words: Words}} Answer
 * @typedef {{instance: number, name: string, box: number[]}} Region
 * @typedef {{kind: string, points: number[][], closed: boolean, dashed: boolean, colour: string, text: string}} Mark
 * @typedef {{image: string, title?: string, answers?: Answer[], regions?: Region[], refusal?: string, tone?: Tone,
 *   marks?: Mark[], key_to_marks?: string, measured?: string[]}} StudyImage
 * @typedef {{key: string, title: string, date: string, tone: Tone, verdict: string, findings: string,
 *   impression: string, next_step: string, likeliest: string, accepted: boolean,
 *   reason: string, decision: string, validated: string, validation: string, calibration: string, images: StudyImage[]}} Study
 */

/** An outcome in words, with its colour and its sign. @param {Tone} tone @param {string} words */
export const badge = (tone, words) => element("span", { className: `badge tone-${tone}` }, words);

/** A finding that the model is not sure of must not look like one that it is. @param {{tone: Tone, accepted: boolean}} study */
export const doubt = ({ tone, accepted }) => tone === "finding" && !accepted && badge("unsure", "Needs a reader");

/** The one statement of a study. @param {Study} study */
export function statement(study) {
  const { tone, verdict, impression, likeliest, decision, next_step } = study;
  return element(
    "section",
    { className: `statement tone-${tone}` },
    element("div", { className: "row spread" }, element("h2", {}, verdict), doubt(study)),
    paragraph("findings", impression),
    paragraph("", likeliest),
    tone !== "ungradable" && paragraph("quiet", decision),
    paragraph("quiet", `Next: ${next_step}`),
  );
}

/**
 * Where the thresholds come from, unless the decision above has just said so, and the hash that identifies them.
 * @param {{validated: string, validation: string, calibration: string, decision?: string}} source
 */
export function provenance({ validated, validation, calibration, decision }) {
  const origin = decision?.includes(validation) ? [] : [validation, element("br")];
  const facts = ["validated: ", element("b", {}, validated), ", calibration: ", element("code", {}, calibration)];
  const className = `provenance quiet validated-${validated}`;
  return element("p", { className }, ...origin, element("small", {}, ...facts));
}

/** The model's marks on an image, as the viewer draws them. Its boxes are numbered from 1. @param {StudyImage} [image] */
export function marksOf(image) {
  let boxes = 0;
  return (image?.marks ?? []).map(({ kind, points, closed, dashed, colour, text }) => {
    const [across, down] = [0, 1].map((axis) => points.map((point) => point[axis]));
    const box = [Math.min(...across), Math.min(...down), Math.max(...across), Math.max(...down)];
    const isBox = kind === "finding" || kind === "likeliest";
    const name = isBox ? `${++boxes} ${text}` : text;
    return { box, points, closed, dashed, colour, name, ticks: kind === "distance", isBox };
  });
}

/**
 * A card for each answer of an image.
 * @param {StudyImage} image
 * @param {(box: number[], isRegion: boolean) => void} goTo called when the user picks a finding or a region
 */
export function answerCards(image, goTo) {
  const { answers = [], regions = [] } = image;
  const boxes = marksOf(image).filter(({ isBox }) => isBox); // in the order of the answers
  return answers.map((answer) => {
    const { words, tone, instance } = answer;
    const region = regions.find((each) => each.instance === instance);
    const places = boxes
      .splice(0, answer.boxes.length)
      .map(({ box, name, colour }) =>
        button({ className: "small", name, onclick: () => goTo(box, false) }, swatch(colour), `Box ${name}`),
      );
    if (region && regions.length > 1) {
      const onclick = () => goTo(region.box, true);
      places.push(button({ className: "small", name: words.title, onclick }, `Go to ${region.name}`));
    }
    return element(
      "section",
      { className: "answer" },
      element("div", { className: "row spread" }, element("h3", {}, words.title), badge(tone, words.verdict)),
      paragraph("result", words.result),
      places.length && element("div", { className: "row" }, ...places),
      answer.gradable && bars(answer),
      paragraph("quiet note", words.note),
      element(
        "details",
        { className: "quiet" },
        element("summary", {}, "How far to trust it"),
        paragraph("", words.decision),
        paragraph("", words.set),
      ),
    );
  });
}

/** @param {string} colour */
export function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = colour;
  return made;
}

/** A bar for each class; the model's answer is in bold, and the plausible ones are blue. @param {Answer} answer */
function bars({ probabilities, set, prediction, words }) {
  const cells = probabilities.flatMap((probability, number) => {
    const bar = element("div", { className: set.includes(number) ? "bar in-set" : "bar" });
    bar.style.width = `${100 * probability}%`;
    const name = element(number === prediction ? "b" : "span", {}, words.classes[number]);
    return [name, bar, element("span", {}, percent(probability))];
  });
  return cells.length && element("div", { className: "bars" }, ...cells);
}
