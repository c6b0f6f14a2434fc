// The worklist page: the list with its filters, and the way from one study to the next.

import { badge, doubt } from "/static/answers.js";
import { ask } from "/static/ask.js";
import { byId, count, element, fill, paragraph, prose, sentence } from "/static/dom.js";
import { EntryList } from "/static/entry_list.js";
import { bindKeys, keyHelp } from "/static/keys.js";
import { download, messageOf, RequestError } from "/static/requests.js";
import { Reading } from "./reading.js";
import { call, enter, onSessionEnd, readerName } from "./session.js";

const SECONDS_BETWEEN_LOOKS = 5;
const FILTERS = ["text", "to_read", "shown_as", "bundle"];
/** @type {Record<string, string>} */
const SIDES = { L: ", left", R: ", right" };

const reading = new Reading();
const list = new EntryList(byId("entries"), (key) => act(() => open(Number(key))));
/** @type {{entries: any[], total: number, waiting: number, held_by: string[], page_size: number, states: Record<string, string>}} */
let listed = { entries: [], total: 0, waiting: 0, held_by: [], page_size: 0, states: {} };
let [start, requests, busy, hasBegun] = [0, 0, false, false];

/** Do one thing at a time, and show what went wrong. @param {() => Promise<unknown>} work */
async function act(work) {
  if (busy) return;
  busy = reading.isBusy = true;
  byId("error").textContent = "";
  try {
    await work();
  } catch (error) {
    fill(byId("error"), ...prose(sentence(messageOf(error))));
  } finally {
    busy = reading.isBusy = false;
  }
}

const query = () => new URLSearchParams([...FILTERS.map((name) => [name, byId(name).value]), ["start", `${start}`]]);

async function refresh() {
  const own = ++requests;
  const answer = await call(`/studies?${query()}`);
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
      entry.blind ? element("span", { className: "blind" }, "Blind read") : badges(entry),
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
  if (!reading.study && hasBegun) reading.view.viewer.say(whatWaits());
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

/** @param {any} entry */
const badges = (entry) => element("span", { className: "badges" }, badge(entry.tone, entry.verdict), doubt(entry));

function whatWaits() {
  const elsewhere = listed.held_by.filter((name) => name !== readerName()).length;
  const free = listed.waiting - elsewhere;
  if (free > 0) return `${count(free, "study awaits", "studies await")} a reader. Enter opens the most pressing.`;
  const others = elsewhere ? `${count(elsewhere, "study is", "studies are")} open at other desks. ` : "";
  return `Nothing awaits you. ${others}New studies appear in the list as they come.`;
}

/** @param {number} number @param {any} [answers] */
async function open(number, answers) {
  if (reading.changed && !(await ask("Your answers are not saved", [], ["Stay", "Leave without them"]))) return;
  const study = await call(`/studies/${number}/open`, {});
  reading.show(study, study.number === number ? answers : []);
  showList();
}

/** The site chooses it, so that two readers never get the same. */
async function openNext() {
  reading.show(await call(`/studies/next?${query()}`, {}));
  if (!reading.study) await refresh();
  else look();
  hasBegun = true;
  showList();
}

/** With no study open, and none that the filters allow, Enter drops those. */
async function openAny() {
  await openNext();
  if (reading.study) return;
  for (const name of ["text", "shown_as", "bundle"]) byId(name).value = "";
  await openNext();
}

function onEnter() {
  if (!reading.study && !busy) act(openAny);
  else if (reading.isWhole()) act(save);
}

async function save() {
  const { study } = reading;
  if (!study.to_read && !reading.changed) {
    byId("saved").textContent = "Nothing was changed, so nothing was saved.";
    return;
  }
  try {
    await reading.send();
  } catch (error) {
    if (!(error instanceof RequestError && error.status === 409)) throw error;
    if (!(await settle(error.message))) return;
  }
  byId("saved").textContent = `Saved: ${study.title}`;
  reading.show(null);
  if (study.to_read) await openNext();
  else await Promise.all([open(study.number), look()]);
}

/**
 * The study changed under the reader's hands. Show how, and let them choose whose answers stand.
 * @param {string} message @returns {Promise<boolean>} whether their read was saved
 */
async function settle(message) {
  const { number } = reading.study;
  const now = await call(`/studies/${number}/open`, {});
  if (now.number !== number) {
    await ask("Not saved", [paragraph("", sentence(message))], ["Open it again"]);
    reading.show(now);
    look();
    return false;
  }
  const content = [sentence(message), `Their answers: ${answersOf(now)}`, "Either way, both reads are kept."];
  const choices = ["Keep theirs", "Save mine over theirs"];
  const choice = await ask(
    "Not saved",
    content.map((text) => paragraph("", text)),
    choices,
  );
  await reading.send({ reads_seen: now.reads.length, second_opinion: choice === 0 });
  return true;
}

/** @param {any} study */
function answersOf({ forms, targets }) {
  const said = Object.values(forms)
    .flat()
    .flatMap((/** @type {any} */ { side, labels }) =>
      targets.map(
        (/** @type {any} */ { name, title, classes }) =>
          `${title}${SIDES[side] ?? ""}: ${classes[labels[name]] ?? "cannot tell"}`,
      ),
    );
  return sentence(said.join("; ") || "none");
}

/** @type {import("/static/keys.js").Binding[]} */
const keys = [
  { shown: "Enter", help: "the next image to answer for, or save", keys: { enter: onEnter } },
  {
    shown: "N  P",
    help: "the next or previous study in the list",
    keys: { n: () => list.step(1), p: () => list.step(-1) },
  },
  { shown: "/", help: "search; Enter opens the first match", keys: { "/": () => byId("text").focus() } },
  ...reading.keys,
];
bindKeys(keys);
byId("help").append(keyHelp(keys));
byId("save").onclick = onEnter;
byId("print").onclick = () => act(() => download("study.pdf", `/studies/${reading.study.number}/page`));
byId("text").onkeydown = (/** @type {KeyboardEvent} */ { key }) => {
  if (key !== "Enter") return;
  byId("text").blur();
  act(async () => {
    await refresh();
    if (listed.entries.length) await open(listed.entries[0].number);
  });
};
byId("earlier").onclick = () => turnPage(-1);
byId("later").onclick = () => turnPage(1);
for (const name of FILTERS) {
  byId(name).addEventListener("input", () => {
    start = 0;
    look();
  });
}
window.addEventListener("beforeunload", (event) => reading.changed && event.preventDefault());

onSessionEnd.keep = () => {
  const { study, answers, changed } = reading;
  if (changed)
    sessionStorage.setItem("unsaved", JSON.stringify({ reader: readerName(), number: study.number, answers }));
  reading.show(null);
};

await act(async () => {
  await enter(true);
  const unsaved = JSON.parse(sessionStorage.getItem("unsaved") ?? "null");
  const linked = Number(location.hash.match(/^#study=(\d+)$/)?.[1]);
  sessionStorage.removeItem("unsaved");
  history.replaceState(null, "", "/");
  if (unsaved?.reader === readerName()) {
    await open(unsaved.number, unsaved.answers);
    byId("saved").textContent = "Your session ended before this read was saved.";
  } else {
    await (linked ? open(linked) : openNext());
  }
  hasBegun = true;
  await refresh();
});
setInterval(() => document.hidden || look(), 1000 * SECONDS_BETWEEN_LOOKS);
