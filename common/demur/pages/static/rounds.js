// The part of the annotators' page that starts a round, follows it, and chooses the model.

import { provenance } from "./answers.js";
import { button, element, fill, paragraph, sentence } from "./dom.js";
import * as server from "./monai_label.js";

/** @type {Record<string, string>} */
const METHODS = { adapt: "Adapt the model", finetune: "Fine-tune", calibrate: "Set its thresholds" };

export class RoundsPanel {
  #shown = "";

  /**
   * @param {HTMLElement} parent
   * @param {(doing: string, work: () => Promise<unknown>) => void} attempt runs a request while the page waits
   */
  constructor(parent, attempt) {
    this.parent = parent;
    this.attempt = attempt;
  }

  /** @param {any} info the server's /info/ */
  show(info) {
    const [model] = Object.keys(info.models);
    const { running, progress, lack, latest, last_verdict, methods } = info.train_stats[model];
    const { round, rounds, warnings } = info.demur;
    const state = JSON.stringify([info.train_stats, round, rounds, warnings]);
    if (state === this.#shown) return;
    this.#shown = state;

    /** @param {string} method @param {number} position */
    const starter = (method, position) => {
      const onclick = () => this.attempt("Starting a round…", () => server.startRound(model, method));
      const words = position ? `${METHODS[method]} instead` : METHODS[method];
      return button({ name: method, className: position ? "small" : "", disabled: Boolean(lack), onclick }, words);
    };
    fill(
      this.parent,
      element("h2", { id: "model" }, `Model: ${info.demur.model}`),
      provenance(info.demur),
      element(
        "div",
        { id: "warnings" },
        ...warnings.map((/** @type {string} */ text) => paragraph("warning quiet", text)),
      ),
      element(
        "div",
        { id: "training" },
        ...(running ? this.#running(progress) : [interruption(latest)]),
        ...this.#verdict(last_verdict, round),
      ),
      rounds.length > 1 && this.#chooser(rounds, round),
      !running && paragraph("quiet lack", sentence(lack)),
      !running && element("p", { className: "row" }, ...methods.map(starter)),
    );
  }

  /** @param {{step: string, done: number, total: number}} progress */
  #running({ step, done, total }) {
    const stop = () => this.attempt("Stopping the round…", server.stopRound);
    return [
      paragraph("", "A round is running. You can go on labelling."),
      element("progress", { ariaLabel: step, ...(total ? { max: total, value: done } : {}) }),
      element(
        "div",
        { className: "row spread quiet" },
        total ? `${step}: ${done} of ${total}` : `${step}…`,
        button({ name: "stop", className: "small", onclick: stop }, "Stop"),
      ),
    ];
  }

  /** @param {any} latest the last round that made a model @param {number} inUse */
  #verdict(latest, inUse) {
    if (!latest) return [];
    const { round, warnings, comparison, promises, advice } = latest;
    const [verdict, ...facts] = comparison?.words ?? [];
    const lines = promises.map((/** @type {string} */ line) => paragraph("", line));
    const use = {
      name: "use",
      className: comparison?.verdict === "better" ? "primary" : "",
      onclick: () => this.#choose(round),
    };
    const back = { name: "use", onclick: () => this.#choose(comparison.with) };
    return [
      element(
        "section",
        { className: "round" },
        element("h3", {}, `Round ${round} is ${round === inUse ? "in use" : "ready"}. ${verdict ?? ""}`),
        ...(round === inUse ? [] : warnings).map((/** @type {string} */ text) => paragraph("warning quiet", text)),
        paragraph("quiet", facts.join(" ")),
        paragraph("quiet", advice),
        element("details", { className: "quiet" }, element("summary", {}, "What it can promise"), ...lines),
        round !== inUse && element("p", {}, button(use, `Switch to round ${round}`)),
        round === inUse && comparison && element("p", {}, button(back, "Go back to the model before it")),
      ),
    ];
  }

  /** @param {{round: number, name: string}[]} rounds @param {number} inUse */
  #chooser(rounds, inUse) {
    const options = rounds.map(({ round, name }) => new Option(name, `${round}`, false, round === inUse));
    const select = element("select", { name: "model", onchange: () => this.#choose(Number(select.value)) }, ...options);
    return element("p", {}, element("label", { className: "quiet" }, "For everyone, suggest with ", select));
  }

  /** @param {number} round */
  #choose(round) {
    this.#shown = ""; // if the server refuses, the list must show its model again
    this.attempt("Loading the model…", () => server.chooseModel(round));
  }
}

/** What is to be said of a last round that made no model. @param {any} latest */
function interruption(latest) {
  if (!latest?.error) return null;
  const unchanged = "The labels and the model are unchanged.";
  return latest.stopped
    ? paragraph("quiet", `Round ${latest.round} was stopped. ${unchanged}`)
    : paragraph("error", `Round ${latest.round} failed: ${latest.error}. ${unchanged}`);
}
