// The worklist page: the list with its filters, and the way from one study to the next.

import { badge } from "/static/answers.js";
import { ask } from "/static/ask.js";
import { byId, count, element, fill, paragraph, sentence } from "/static/dom.js";
import { EntryList } from "/static/entry_list.js";
import { bindKeys, keyHelp } from "/static/keys.js";
import { messageOf, RequestError } from "/static/requests.js";
import { Reading } from "./reading.js";
import { call, enter, readerName } from "./session.js";

const SECONDS_BETWEEN_LOOKS = 5;
const FILTERS = ["text", "to_read", "shown_as", "bundle"];

const reading = new Reading();
const list = new EntryList(byId("entries"), (key) => act(() => open(Number(key))));
/** @type {{entries: any[], total: number, page_size: number, states: Record<string, string>}} */
let listed = { entries: [], total: 0, page_size: 0, states: {} };
let [start, requests, busy] = [0, 0, false];

/** Do one thing at a time, and show what went wrong. @param {() => Promise<unknown>} work */
async function act(work) {
  if (busy) return;
  busy = reading.form.locked = true;
  byId("error").textContent = "";
  try {
    await work();
  } catch (error) {
    byId("error").textContent = sentence(messageOf(error));
  } finally {
    busy = reading.form.locked = false;
  }
}

async function refresh() {
  const query = new URLSearchParams([...FILTERS.map((name) => [name, byId(name).value]), ["start", `${start}`]]);
  const own = ++requests;
  const answer = await call(`/studies?${query}`);
  if (own !== requests) return;
  listed = answer;
  if (start && !listed.entries.length) return turnPage(-1);
  showList();
}

/** As `refresh`, but a failure is shown in the list, and leaves the open study alone. */
const look = () => refresh().catch((error) => (byId("total").textContent = sentence(messageOf(error))));

function showList() {
  const { entries, total, page_size, states } = listed;
  const several = Object.keys(states).length > 1;
  const rows = entries.map((entry) => ({
    key: `${entry.number}`,
    title: entry.title,
    tone: entry.tone,
    lines: [
      entry.blind ? element("span", { className: "blind" }, "Blind read") : badge(entry.tone, entry.verdict),
      entry.findings,
      entry.recalled && entry.to_read && "Put back by an alarm",
      several ? `${entry.bundle} · ${entry.detail}` : entry.detail,
      isHeld(entry) && `Open at ${entry.held_by}'s desk`,
    ],
  }));
  list.show(rows, reading.study && `${reading.study.number}`);
  const shown = total > page_size ? `${start + 1} to ${start + entries.length} of ` : "";
  byId("total").textContent = shown + count(total, "study", "studies");
  byId("pages").hidden = total <= page_size;
  [byId("earlier").disabled, byId("later").disabled] = [!start, start + page_size >= total];
  const pills = Object.entries(states).map(([name, state]) =>
    element("span", { className: `state state-${state}` }, `${name}: ${state}`),
  );
  fill(byId("states"), ...pills);
  if (several && byId("bundle").hidden) {
    byId("bundle").append(...Object.keys(states).map((name) => element("option", {}, name)));
    byId("bundle").hidden = false;
  }
}

/** @param {any} entry */
const isHeld = (entry) => entry.held_by && entry.held_by !== readerName();

/** @param {number} by @returns {Promise<unknown>} */
function turnPage(by) {
  start = Math.max(start + by * listed.page_size, 0);
  return look();
}

/** @param {number} number */
async function open(number) {
  if (reading.changed && !(await ask("Your answers are not saved", [], ["Stay", "Leave without them"]))) return;
  reading.show(await call(`/studies/${number}/open`, {}));
  showList();
}

/** The most urgent study that nobody else has open. */
async function openNext() {
  const next = listed.entries.find((entry) => entry.to_read && !isHeld(entry));
  if (next) return open(next.number);
  reading.show(null);
  reading.view.viewer.say("Nothing here awaits you. New studies appear in the list as they come.");
  showList();
}

/** @returns {Promise<void>} */
async function save() {
  const { study } = reading;
  try {
    if (!(await reading.save())) return;
  } catch (error) {
    if (!(error instanceof RequestError && error.status === 409)) throw error;
    return settle(error.message);
  }
  byId("saved").textContent = `Saved: ${study.title}`;
  await refresh();
  await (study.to_read ? openNext() : open(study.number));
}

/** The study changed under the reader's hands. Show how, and let them choose whose answers stand. @param {string} message @returns {Promise<void>} */
async function settle(message) {
  const now = await call(`/studies/${reading.study.number}/open`, {});
  const isSame = now.number === reading.study.number;
  const content = [
    paragraph("", sentence(message)),
    ...(isSame ? [paragraph("", `Their answers: ${answersOf(now)}`)] : []),
  ];
  const choice = await ask("Not saved", content, isSame ? ["Keep theirs", "Save mine over theirs"] : ["Open it again"]);
  reading.show(now, choice === 1);
  await (choice === 1 ? save() : refresh());
}

/** @param {any} study */
function answersOf({ forms, targets }) {
  const said = Object.values(forms)
    .flat()
    .flatMap((/** @type {any} */ { side, labels }) =>
      targets.map(
        (/** @type {any} */ { name, title, classes }) =>
          `${title}${side && ` (${side})`}: ${classes[labels[name]] ?? "cannot tell"}`,
      ),
    );
  return sentence(said.join("; ") || "none");
}

/** @type {import("/static/keys.js").Binding[]} */
const keys = [
  { shown: "Enter", help: "the next image to answer for, or save", keys: { enter: () => act(save) } },
  {
    shown: "N  P",
    help: "the next or previous study in the list",
    keys: { n: () => list.step(1), p: () => list.step(-1) },
  },
  { shown: "/", help: "search", keys: { "/": () => byId("text").focus() } },
  ...reading.keys,
];
bindKeys(keys);
byId("help").append(keyHelp(keys));
byId("save").onclick = () => act(save);
byId("earlier").onclick = () => turnPage(-1);
byId("later").onclick = () => turnPage(1);
for (const name of FILTERS) {
  byId(name).addEventListener("input", () => {
    start = 0;
    look();
  });
}
window.addEventListener("beforeunload", (event) => reading.changed && event.preventDefault());

await act(async () => {
  await enter(true);
  await refresh();
  await openNext();
});
setInterval(() => document.hidden || look(), 1000 * SECONDS_BETWEEN_LOOKS);
