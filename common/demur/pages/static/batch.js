// The files of the reading page, and their way through the server one at a time. Only the browser keeps the files.

import { messageOf, RequestError, request, requestJson } from "./requests.js";

/**
 * @typedef {"waiting" | "reading" | "read" | "not an image" | "failed"} State
 * @typedef {import("./dropped_files.js").Given & {state: State, fault?: string}} Item
 */

const FORM_BYTES = 2000;
const FORGOTTEN = 404;
const NOTHING = { model: "", warnings: [], studies: [] };

/** @param {Record<string, string | File>} fields @returns {RequestInit} */
export function upload(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return { method: "POST", body };
}

export class Batch {
  /** By name. @type {Map<string, Item>} */
  items = new Map();
  task = "";
  /** The server's name for this batch, once the model is loaded. */
  key = "";
  /** @type {{model: string, warnings: string[], studies: import("./answers.js").Study[]}} */
  answers = NOTHING;
  /** Why reading has stopped. */
  fault = "";
  /** Set while files are being read. @type {AbortController | null} */
  running = null;

  /** @param {number} mostBytes of one file @param {() => void} onChange */
  constructor(mostBytes, onChange) {
    this.mostBytes = mostBytes;
    this.onChange = onChange;
  }

  /** @param {...State} states */
  having(...states) {
    return [...this.items.values()].filter(({ state }) => states.includes(state));
  }

  /**
   * Add files. Another file of a name that is taken gets a number.
   * @param {import("./dropped_files.js").Given[]} files @returns {Item[]} those that were not in the batch already
   */
  add(files) {
    const added = files.flatMap((given) => {
      let { name } = given;
      for (let number = 2; this.items.has(name); number++) {
        if (this.items.get(name)?.state === "failed") break;
        const { size, lastModified } = this.file(name);
        if (size === given.file.size && lastModified === given.file.lastModified) return [];
        name = `${given.name} (${number})`;
      }
      /** @type {Item} */
      const item = { ...given, name, state: "waiting" };
      if (given.file.size + FORM_BYTES > this.mostBytes) {
        Object.assign(item, { state: "failed", fault: `it is above the limit of ${this.mostBytes / 1e6} MB` });
      }
      this.items.set(name, item);
      return [item];
    });
    this.run();
    return added;
  }

  /** @param {string} name */
  file(name) {
    return /** @type {Item} */ (this.items.get(name)).file;
  }

  /** Take out files that have not been read. @param {Item[]} items */
  cancel(items) {
    for (const { name } of items) this.items.delete(name);
    if (items.some(({ state }) => state === "reading") || !this.having("waiting").length) this.#stop();
    this.run();
  }

  /** Drop every answer at once, and read the files for this task; with none, wait. @param {string} task */
  setTask(task) {
    this.#stop();
    this.forget();
    [this.task, this.key, this.answers] = [task, "", NOTHING];
    for (const item of this.having("read")) item.state = "waiting";
    this.run();
  }

  clear() {
    this.items.clear();
    this.setTask("");
  }

  /** Tell the server to drop its rows. */
  forget() {
    if (this.key) fetch(`/batches/${this.key}`, { method: "DELETE", keepalive: true }).catch(() => {});
  }

  /** Read the files that are waiting, unless that is under way. After a fault, this tries again. */
  async run() {
    this.fault = "";
    if (this.running || !this.task || !(this.key || this.having("waiting").length)) return this.onChange();
    this.running = new AbortController();
    const { signal } = this.running;
    try {
      await this.#readAll(signal);
      this.#stop();
    } catch (error) {
      if (signal.aborted) return;
      this.#stop();
      if (error instanceof RequestError && error.status === FORGOTTEN) return this.setTask(this.task);
      this.fault = messageOf(error);
    }
    this.onChange();
  }

  #stop() {
    this.running?.abort();
    this.running = null;
    for (const item of this.having("reading")) item.state = "waiting";
  }

  /** @param {AbortSignal} signal */
  async #readAll(signal) {
    this.onChange();
    const task = new URLSearchParams({ task: this.task });
    this.key ||= (await requestJson(`/batches?${task}`, { method: "POST", signal })).batch;
    let due = 0;
    do {
      const [item] = this.having("waiting");
      if (item) await this.#read(item, signal);
      if (performance.now() > due || !this.having("waiting").length) {
        const start = performance.now();
        this.answers = await requestJson(`/batches/${this.key}`, { signal });
        due = start + 6 * (performance.now() - start); // so that listing a long batch takes little time from reading it
      }
    } while (this.having("waiting").length);
  }

  /** @param {Item} item @param {AbortSignal} signal */
  async #read(item, signal) {
    item.state = "reading";
    this.onChange();
    const { name, file, inFolder } = item;
    try {
      const options = { ...upload({ file, name, in_folder: `${inFolder}` }), signal };
      item.state = (await requestJson(`/batches/${this.key}`, options)).image ? "read" : "not an image";
    } catch (error) {
      // A bad image gets an answer too, so an error is the model's or the server's, and would meet every other file.
      if (!(error instanceof RequestError) || error.status) throw error;
      // A file that has changed on disk fails just as a lost server does, so ask the server whether it is there.
      await request("/info", { signal });
      Object.assign(item, { state: "failed", fault: "it could not be sent; add it again" });
    }
  }
}
