// MONAI Label's REST interface, as far as the annotators' page uses it.

import { request, requestJson } from "./page.js";

const query = (parameters) => new URLSearchParams(parameters);
const json = (content) => ({ method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(content) });

export const info = () => requestJson("/info/");
export const describe = (image) => requestJson(`/datastore/image/info?${query({ image })}`);
export const next = (strategy, client_id, skip) => requestJson(`/activelearning/${strategy}`, json({ client_id, skip }));
export const suggest = (model, image) => requestJson(`/infer/${model}?${query({ image, output: "json" })}`, { method: "POST" });
export const withdraw = (id) => request(`/datastore/label?${query({ id, tag: "final" })}`, { method: "DELETE" });
export const train = (model) => request(`/train/${model}`, json({}));

export function save(image, label) {
  const body = new FormData();
  body.append("label", new Blob([JSON.stringify(label)]), "label.json");
  return request(`/datastore/label?${query({ image })}`, { method: "PUT", body });
}

export async function pixels(image) {
  const response = await request(`/pixels?${query({ image })}`);
  return { shape: JSON.parse(response.headers.get("Shape")), values: new Uint16Array(await response.arrayBuffer()) };
}
