// The answer panel: what the model says of a study. Every statement in it comes from `demur.results.wording`.

import { button, element, paragraph, percent } from "./dom.js";
import { findingColour } from "./viewer.js";

/**
 * What `display.shown_studies` sends.
 * @typedef {"finding" | "unsure" | "ungradable" | "quiet" | "clear"} Tone
 * @typedef {{label: string, score: number, x1: number, y1: number, x2: number, y2: number}} FoundBox
 * @typedef {{title: string, verdict: string, result: string, note: string, decision: string, set: string,
 *   classes: string[]}} Words
 * @typedef {{instance: number, side: string, target: string, tone: Tone, prediction: number | null,
 *   gradable: boolean, probabilities: number[], set: number[], boxes: FoundBox[], words: Words}} Answer
 * @typedef {{instance: number, name: string, box: number[]}} Region
 * @typedef {{image: string, answers?: Answer[], regions?: Region[], refusal?: string, tone?: Tone}} StudyImage
 * @typedef {{key: string, title: string, date: string, tone: Tone, verdict: string, findings: string,
 *   reason: string, decision: string, validated: string, validation: string, calibration: string, images: StudyImage[]}} Study
 */

/** An outcome in words, with its colour and its sign. @param {Tone} tone @param {string} words */
export const badge = (tone, words) => element("span", { className: `badge tone-${tone}` }, words);

/** The one statement of a study. @param {Study} study */
export function statement({ tone, verdict, findings, decision }) {
  return element(
    "section",
    { className: `statement tone-${tone}` },
    element("h2", {}, verdict),
    paragraph("findings", findings),
    paragraph("quiet", decision),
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

/**
 * The boxes of an image's findings, numbered from 1, and coloured by finding.
 * @param {Answer[]} answers
 */
export function findingsOf(answers) {
  const targets = [...new Set(answers.map(({ target }) => target))];
  return answers
    .flatMap((answer) => answer.boxes.map((found) => ({ answer, found })))
    .map(({ answer, found: { label, score, x1, y1, x2, y2 } }, index) => ({
      answer,
      score,
      box: [x1, y1, x2, y2],
      name: `${index + 1} ${label}`,
      colour: findingColour(targets.indexOf(answer.target)),
    }));
}

/**
 * A card for each answer of an image.
 * @param {StudyImage} image
 * @param {(box: number[], isRegion: boolean) => void} goTo called when the user picks a finding or a region
 */
export function answerCards({ answers = [], regions = [] }, goTo) {
  const findings = findingsOf(answers);
  return answers.map((answer) => {
    const { words, tone, instance } = answer;
    const region = regions.find((each) => each.instance === instance);
    const places = findings
      .filter((finding) => finding.answer === answer)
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
