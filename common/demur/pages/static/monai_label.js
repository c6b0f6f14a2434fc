// The labelling server's routes, as far as the annotators' page uses them. Most are MONAI Label's.

import { fetchPicture } from "./picture.js";
import { posting, request, requestJson } from "./requests.js";

/**
 * @typedef {object} About  what there is to label on an image, and its label so far
 * @property {import("./questions.js").Side[]} sides
 * @property {boolean} blind
 * @property {string} fault
 * @property {(import("./draft.js").Label & {annotator: string}) | null} label
 * @property {string | null} saved_at
 * @property {number} revision
 *
 * @typedef {{client_id: string, annotator: string}} Who
 */

/** @param {string} path @param {Record<string, any>} parameters */
const at = (path, parameters) => `${path}?${new URLSearchParams(parameters)}`;

export const info = () => requestJson("/info/");
/** @param {string} image @returns {Promise<About>} */
export const describe = (image) => requestJson(at("/datastore/image/info", { image }));
/** @param {string} image */
export const picture = (image) => fetchPicture(at("/pixels", { image }));
/** @param {string} strategy @param {Who} who @param {string[]} skip @returns {Promise<About & {id?: string}>} */
export const next = (strategy, who, skip) => requestJson(`/activelearning/${strategy}`, posting({ ...who, skip }));
/** @param {string} model @param {string} image */
export const suggest = (model, image) =>
  requestJson(at(`/infer/${model}`, { image, output: "json" }), { method: "POST" });
/** @param {Who} who @param {string | undefined} image @param {boolean} active */
export const presence = (who, image, active) => requestJson("/presence", posting({ ...who, image, active }));
/** @param {string} search */
export const labels = (search) => requestJson(at("/labels", { search }));
/** @param {string} image @param {number} replaces */
export const withdraw = (image, replaces) => request(at("/labels", { image, replaces }), { method: "DELETE" });
/** @param {string} model @param {string} method */
export const startRound = (model, method) => request(`/train/${model}`, posting({ method, switch: false }));
export const stopRound = () => request("/train/", { method: "DELETE" });
/** @param {number} round */
export const chooseModel = (round) => request(at("/model", { round }), { method: "PUT" });

/** @param {string} image @param {object} label @param {number} replaces the revision that the annotator has seen */
export function save(image, label, replaces) {
  const body = new FormData();
  body.append("label", new Blob([JSON.stringify(label)]), "label.json");
  body.append("params", JSON.stringify({ replaces }));
  return request(at("/datastore/label", { image }), { method: "PUT", body });
}
