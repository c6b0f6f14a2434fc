// The files of the reading page, and their way through the server one at a time. Only the browser keeps the files.

import { messageOf, RequestError, request, requestJson } from "./requests.js";

/**
 * @typedef {"waiting" | "reading" | "read" | "table" | "not an image" | "failed"} State
 * @typedef {import("./dropped_files.js").Given & {state: State, fault?: string, digest?: string}} Item
 */

const FORM_BYTES = 2000;
const FORGOTTEN = 404;
const NOTHING = { model: "", warnings: [], grouping: "", studies: [] };
const TABLE = /\.(csv|tsv|xlsx)$/i;

/** @param {Record<string, string | File>} fields @returns {RequestInit} */
export function upload(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return { method: "POST", body };
}

/** A hash of a file's content; "" if it can no longer be read. @param {File} file */
async function digestOf(file) {
  const content = await file.arrayBuffer().catch(() => null);
  return content ? new Uint8Array(await crypto.subtle.digest("SHA-256", content)).join() : "";
}

export class Batch {
  /** By name. @type {Map<string, Item>} */
  items = new Map();
  task = "";
  /** The server's name for this batch, once the model is loaded. */
  key = "";
  /** @type {{model: string, warnings: string[], grouping: string, studies: import("./answers.js").Study[]}} */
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

  /** Where to ask for results. A file that the server lacks may be of any study, so it is told how many there are. */
  resultsAt(path = "") {
    const unread = this.having("waiting", "reading", "failed").length;
    return `/batches/${this.key}${path}${unread ? `?unread=${unread}` : ""}`;
  }

  /**
   * Add files. Another file of a name that is taken gets a number. Only its content tells that it is the same one:
   * two patients' IM0001 often have one size and one time.
   * @param {import("./dropped_files.js").Given[]} files @returns {Promise<Item[]>} those that are new to the batch
   */
  async add(files) {
    const added = [];
    for (const given of files) {
      const name = await this.#freeName(given);
      if (!name) continue;
      /** @type {Item} */
      const item = { ...given, name, state: "waiting" };
      if (given.file.size + FORM_BYTES > this.mostBytes) {
        Object.assign(item, { state: "failed", fault: `it is above the limit of ${this.mostBytes / 1e6} MB` });
      }
      this.items.set(name, item);
      added.push(item);
    }
    // A table says who is who, also of the images that were read before it came.
    if (this.key && added.some(({ name }) => TABLE.test(name))) this.setTask(this.task);
    else this.run();
    return added;
  }

  /** "" for a file that is in the batch already. @param {import("./dropped_files.js").Given} given */
  async #freeName({ name: wanted, file }) {
    for (let number = 1; ; number++) {
      const name = number === 1 ? wanted : `${wanted} (${number})`;
      const item = this.items.get(name);
      if (!item || item.state === "failed") return name;
      if (item.file.size !== file.size) continue;
      if ((item.digest ?? (await digestOf(item.file))) !== (await digestOf(file))) continue;
      item.file = file; // the one that it had may not have outlasted a reload
      return "";
    }
  }

  /** Keep the batch in the tab's history, which outlasts a reload, and ends with the tab. */
  remember() {
    history.replaceState({ task: this.task, key: this.key, items: [...this.items.values()] }, "");
  }

  /** Take up the batch that was remembered, if there is one. Say whether there was. */
  recall() {
    /** @type {{task: string, key: string, items: Item[]} | null} */
    const kept = history.state;
    if (!kept?.items?.length) return false;
    [this.task, this.key] = [kept.task, kept.key];
    this.items = new Map(kept.items.map((item) => [item.name, item]));
    this.#stop();
    this.run();
    return true;
  }

  /** @param {string} name */
  file(name) {
    const item = this.items.get(name);
    if (!item) throw new Error("this tab does not have that file; add it again to see it");
    return item.file;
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
    if (this.key) fetch(`/batches/${this.key}`, { method: "DELETE" }).catch(() => {});
    [this.task, this.key, this.answers] = [task, "", NOTHING];
    for (const item of this.having("read", "table")) item.state = "waiting";
    this.run();
  }

  clear() {
    this.items.clear();
    this.setTask("");
  }

  /** Read the files that are waiting, unless that is under way. After a fault, this tries again. */
  async run() {
    this.fault = "";
    this.remember();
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
    this.remember();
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
    this.remember();
    let due = 0;
    // The list comes first, so that no study is still shown as clear if the first upload fails.
    for (;;) {
      const asked = this.resultsAt();
      if (performance.now() > due || !this.having("waiting").length) {
        const start = performance.now();
        this.answers = await requestJson(asked, { signal });
        due = start + 6 * (performance.now() - start); // so that listing a long batch takes little time from reading it
      }
      const waiting = this.having("waiting");
      const item = waiting.find(({ name }) => TABLE.test(name)) ?? waiting[0];
      if (item) await this.#read(item, signal);
      else if (asked === this.resultsAt()) return;
    }
  }

  /** @param {Item} item @param {AbortSignal} signal */
  async #read(item, signal) {
    item.state = "reading";
    this.onChange();
    const { name, file, inFolder } = item;
    try {
      const options = { ...upload({ file, name, in_folder: `${inFolder}` }), signal };
      item.digest ||= await digestOf(file);
      Object.assign(item, await requestJson(`/batches/${this.key}`, options));
    } catch (error) {
      // A bad image gets an answer too, so an error is the model's or the server's, and would meet every other file.
      if (!(error instanceof RequestError) || error.status) throw error;
      // A file that has changed on disk fails just as a lost server does, so ask the server whether it is there.
      await request("/info", { signal });
      Object.assign(item, { state: "failed", fault: "it could not be sent; add it again" });
    }
  }
}
