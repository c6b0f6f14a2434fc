// The annotators' page.

import { ask } from "./ask.js";
import { button, byId, count, element, fill, paragraph, prose, sentence } from "./dom.js";
import { EntryList } from "./entry_list.js";
import { bindKeys, keyHelp } from "./keys.js";
import * as server from "./monai_label.js";
import { Questions } from "./questions.js";
import { download, messageOf, RequestError } from "./requests.js";
import { RoundsPanel } from "./rounds.js";
import { tabIdentity } from "./tab.js";
import { Viewer } from "./viewer.js";

/** @typedef {import("./monai_label.js").About} About */

/** @type {Record<string, string>} */
const STRATEGIES = { uncertain: "Most uncertain", unfamiliar: "Most unfamiliar", random: "Random" };
const POLL_MILLISECONDS = 2000;
const CONFLICT = 409;

const client = await tabIdentity();
let info = await server.info();
const [model] = Object.keys(info.models);
/** @type {{image: string, about: About, fault: string, warnings: string[]} | null} */
let current = null;
/** What other tabs hold, and the newest revision of the image in view. */
let others = { held: /** @type {any[]} */ ([]), revision: 0 };
/** @type {string[]} */
const skipped = [];
/** The images that this tab has saved, the latest last. @type {string[]} */
let saved = [];
let busy = false;
let active = false; // whether the annotator has done anything since the last poll

const viewer = new Viewer(byId("viewer"), { maps: false });
const form = new Questions(byId("questions"), viewer, info.demur.targets, { swaps: true });
const list = new EntryList(byId("labelled"), (image) => leave(() => openImage(image)));
const rounds = new RoundsPanel(byId("rounds"), attempt);
const who = () => ({ client_id: client, annotator: byId("annotator").value.trim() });

/**
 * Work that talks to the server, one piece at a time. If it fails, the case and its changes stay in view.
 * @param {string} doing @param {() => Promise<unknown>} work may give a sentence that says what was done
 */
async function attempt(doing, work) {
  if (busy) return;
  setBusy(true, doing);
  byId("error").textContent = "";
  let done;
  try {
    done = await work();
  } catch (error) {
    fill(byId("error"), ...prose(sentence(messageOf(error))));
  }
  active = true;
  const refreshing = refresh();
  if (!current) await refreshing; // to say why there is no case; one that is in view takes keys at once
  setBusy(false, typeof done === "string" ? done : "");
}

/** @param {boolean} state @param {string} status */
function setBusy(state, status) {
  busy = form.locked = state;
  document.body.ariaBusy = String(state);
  byId("status").textContent = status;
  showCase();
}

/** @param {string} image @param {About} about */
async function open(image, about) {
  byId("status").textContent = `Loading ${image}…`;
  let fault = about.fault;
  const [picture, suggestion] = await Promise.all([
    fault ? null : server.picture(image),
    fault || about.blind
      ? null
      : server.suggest(model, image).catch((error) => {
          fault = `there is no suggestion: ${messageOf(error)}`; // the image can be labelled all the same
        }),
  ]);
  current = { image, about, fault, warnings: suggestion?.warnings ?? [] };
  others.revision = about.revision;
  sessionStorage.setItem("image", image);
  if (picture) viewer.show(picture);
  else viewer.say("This file cannot be shown.");
  for (const scrolled of [window, byId("case")]) scrolled.scrollTo(0, 0); // the first on a phone
  form.open(about.sides, about.label ? withUnknowns(about.label) : suggestion?.label, suggestion?.answers);
}

/** @param {string} image */
const openImage = async (image) => open(image, await server.describe(image));

/** What a saved label leaves out, its annotator could not tell. @param {import("./draft.js").Label} label */
function withUnknowns({ sides, ...rest }) {
  const unknown = Object.fromEntries(form.targets.map(({ name }) => [name, null]));
  return {
    sides: sides.map((part) => (part.ungradable ? part : { ...part, labels: { ...unknown, ...part.labels } })),
    ...rest,
  };
}

function close() {
  current = null;
  sessionStorage.removeItem("image");
  viewer.say("");
  form.open([]);
}

async function openNext() {
  const about = await server.next(byId("strategy").value, who(), skipped);
  if (about.id) await open(about.id, about);
  else close();
}

/** Go to another case, but never lose changes unasked. @param {() => Promise<unknown>} go */
async function leave(go) {
  const warning = [paragraph("", "The answers and boxes that you changed have not been saved.")];
  if (busy || (form.draft.changed && !(await ask("Leave this case?", warning, ["Stay", "Discard the changes"]))))
    return;
  await attempt("Loading…", go);
}

/** Whether the name is one. If not, ask for it. A grade that was typed there by mistake is none. */
function isNamed() {
  if (/\p{L}/u.test(who().annotator)) return true;
  byId("annotator").value = "";
  byId("annotator").focus();
  byId("error").textContent = "Enter your name first, since each label records who gave it.";
  return false;
}

function save() {
  if (form.isTooEarly()) return;
  if (!current) return isNamed() && attempt("Loading…", openNext);
  const { image, about } = current;
  if (!form.check()) return;
  return attempt("Saving…", async () => {
    const { annotator } = who();
    if (!isNamed()) return;
    const label = { annotator, ...form.label };
    if (
      !(await unlessNewer(image, about.revision, "Replace it with this one", (seen) => server.save(image, label, seen)))
    )
      return;
    saved = [...saved.filter((other) => other !== image), image];
    close();
    await openNext().catch((error) => {
      throw new Error(`${image} was saved, but the next case did not load: ${messageOf(error)}`);
    });
    return `Saved ${image}.`;
  });
}

/**
 * Change an image's label. If someone has changed it meanwhile, show what they did, and let the annotator decide.
 * @param {string} image @param {number} revision @param {string} insist the words of the choice to go ahead
 * @param {(revision: number) => Promise<unknown>} change @returns {Promise<boolean>} whether it was changed
 */
async function unlessNewer(image, revision, insist, change) {
  try {
    await change(revision);
    return true;
  } catch (error) {
    if (!(error instanceof RequestError && error.status === CONFLICT)) throw error;
    const [about, { labels }] = await Promise.all([server.describe(image), server.labels(image)]);
    const theirs = labels.find((/** @type {any} */ row) => row.image === image);
    const boxes = about.label?.boxes.length ? `, with ${count(about.label.boxes.length, "box", "boxes")}` : "";
    const own = about.label?.annotator === who().annotator; // from another tab, or from a save whose reply was lost
    const content = [
      paragraph("", own ? "You have saved another label for it since it was opened here." : sentence(error.message)),
      theirs && paragraph("theirs", `${own ? "That one" : "Theirs"}: ${theirs.answers}${boxes}.`),
    ];
    const choices = ["Cancel", own ? "Open that one, and drop this" : "Open theirs, and drop mine", insist];
    const choice = await ask("This image has a newer label", content, choices);
    if (choice === 1) await open(image, about);
    return choice === 2 && unlessNewer(image, about.revision, insist, change);
  }
}

async function withdraw() {
  const warning = [paragraph("", "The image goes back among those to label.")];
  if (!current || busy || !(await ask("Withdraw this label?", warning, ["Keep it", "Withdraw it"]))) return;
  const { image, about } = current;
  await attempt("Withdrawing…", async () => {
    if (!(await unlessNewer(image, about.revision, "Withdraw it all the same", (seen) => server.withdraw(image, seen))))
      return;
    await openImage(image);
    return `Withdrew the label of ${image}.`;
  });
}

const skip = () =>
  isNamed() &&
  leave(() => {
    if (current) skipped.push(current.image);
    else skipped.length = 0;
    return openNext();
  });

/** The image that this tab saved before the one in view. */
function previous() {
  const position = current ? saved.indexOf(current.image) : -1;
  return saved[(position < 0 ? saved.length : position) - 1];
}

function undo() {
  const image = previous();
  if (form.isTooEarly()) return;
  if (form.draft.changed) form.undo();
  else if (image) attempt("Loading…", () => openImage(image));
}

/** What must be known about the case in view. */
function aboutCase() {
  if (!current) return busy ? [] : whyIdle();
  const { image, about, fault, warnings } = current;
  const holder = others.held.find((hold) => hold.image === image);
  const when = new Date(about.saved_at ?? 0).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const withdrawal = button({ className: "small", name: "withdraw", onclick: withdraw }, "Withdraw");
  return [
    paragraph("error", sentence(fault)),
    ...warnings.filter((text) => !info.demur.warnings.includes(text)).map((text) => paragraph("warning", text)),
    about.label &&
      element("p", { className: "labelled row spread" }, `Labelled by ${about.label.annotator}, ${when}.`, withdrawal),
    others.revision > about.revision &&
      paragraph("warning newer", "Someone has changed this label since you opened it."),
    holder && paragraph("warning held", `${holder.annotator || "Someone else"} has this image open too.`),
    about.blind &&
      paragraph(
        "warning blind",
        "No suggestion: this case is of a random share that checks the model. Please do not skip it.",
      ),
  ];
}

function whyIdle() {
  const waiting = others.held.filter(({ labelled }) => !labelled);
  const held = waiting.map(({ image, annotator, minutes }) => {
    const onclick = () => attempt("Loading…", () => openImage(image));
    const words = `${annotator || "Someone else"} has ${image}. It comes here if they leave it for ${count(minutes, "more minute")}. `;
    return element(
      "p",
      { className: "warning held" },
      words,
      button({ className: "small", name: image, onclick }, "Open it anyway"),
    );
  });
  const more = unlabelled() > waiting.length;
  return [
    ...held,
    more && paragraph("", skipped.length ? "N goes through the skipped images again." : "N asks for the next."),
  ];
}

const unlabelled = () => info.datastore.total - info.datastore.completed;

function showCase() {
  const idle = unlabelled()
    ? `No case is open. ${count(unlabelled(), "image")} still to label.`
    : "Every image has a label.";
  byId("image").textContent = current?.image ?? (busy ? "Loading…" : idle);
  const about = element("div", {}, ...aboutCase());
  if (about.textContent !== byId("about").textContent) fill(byId("about"), about);
  byId("save").disabled = !current;
  byId("undo").disabled = !form.draft.changed && !previous();
  byId("undo").firstChild.textContent = form.draft.changed ? "Undo" : "Back";
}

async function showList() {
  const search = byId("search").value;
  const { found, labels } = await server.labels(search);
  if (search !== byId("search").value) return;
  const entries = labels.map((/** @type {any} */ { image, answers, annotator }) => ({
    key: image,
    title: image,
    lines: [answers, annotator],
  }));
  list.show(entries, current?.image ?? null);
  byId("found").textContent =
    (found > labels.length ? `Newest ${labels.length} of ` : "") + count(found, "labelled image");
}

async function refresh() {
  const [image, wasActive] = [current?.image, active];
  active = false;
  try {
    const [news, presence] = await Promise.all([server.info(), server.presence(who(), image, wasActive), showList()]);
    info = news;
    if (image === current?.image) others = presence;
    byId("lost").hidden = true;
  } catch (error) {
    const why = sentence(messageOf(error));
    byId("lost").textContent = `${why} Keep this tab open: your answers stay here, and can be saved once it is back.`;
    byId("lost").hidden = false;
  }
  const { total, completed, completed_blind: blind } = info.datastore;
  const ranking = info.demur.unranked ? `; ${info.demur.unranked} still to be ranked` : "";
  byId("progress").textContent = `${completed} of ${count(total, "image")} labelled, ${blind} blind${ranking}`;
  byId("export").hidden = !completed;
  rounds.show(info);
  showCase();
}

async function poll() {
  const waitingFor = () => others.held.filter(({ labelled }) => !labelled).length;
  const before = waitingFor();
  if (!busy) await refresh();
  if (!current && waitingFor() < before && unlabelled()) await attempt("Loading…", openNext);
  setTimeout(poll, POLL_MILLISECONDS);
}

/** @type {import("./keys.js").Binding[]} */
const keys = [
  { shown: "Enter", help: "save, and go to the next case", keys: { enter: save } },
  { shown: "N", help: "go to the next case without saving", keys: { n: skip } },
  { shown: "Z", help: "undo a change, or else go back to the case you saved before", keys: { z: undo } },
  ...form.keys,
  ...viewer.keys,
  { shown: "/", help: "search the labelled images", keys: { "/": () => byId("search").focus() } },
];
bindKeys(keys);
byId("help").append(keyHelp(keys));
form.onChange = showCase;
for (const [id, action] of Object.entries({ save, skip, undo })) byId(id).onclick = action;
for (const kind of ["keydown", "pointerdown", "wheel"]) document.addEventListener(kind, () => (active = true), true);
window.onbeforeunload = (event) => (form.draft.changed ? event.preventDefault() : undefined);

byId("notice").textContent = info.description;
byId("strategy").append(...Object.keys(info.strategies).map((name) => new Option(STRATEGIES[name] ?? name, name)));
byId("annotator").value = sessionStorage.getItem("annotator") ?? "";
const named = new Promise((resolve) => {
  byId("annotator").onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || !isNamed()) return;
    byId("annotator").blur();
    event.stopPropagation();
  };
  byId("annotator").onblur = () => {
    if (!/\p{L}/u.test(who().annotator)) return;
    sessionStorage.setItem("annotator", who().annotator);
    byId("error").textContent = "";
    resolve(null);
  };
  if (who().annotator) resolve(null);
});
byId("export").onclick = (/** @type {Event} */ event) => {
  event.preventDefault();
  attempt("Downloading…", () => download("labels.zip", "/datastore/dataset"));
};
byId("search").oninput = () => showList().catch(() => (byId("lost").hidden = false));
byId("search").onkeydown = (/** @type {KeyboardEvent} */ { key }) => {
  if (key !== "Enter" || !list.entries.length) return;
  byId("search").blur();
  list.onPick(list.entries[0].key);
};

const wanted = new URLSearchParams(location.search).get("image") ?? sessionStorage.getItem("image");
history.replaceState(null, "", "/");
if (!who().annotator) {
  // No case is shown until then, or a grade that is typed for it would become part of the name.
  viewer.say("Enter your name above, and press Enter.");
  byId("annotator").focus();
  byId("status").textContent = "";
  document.body.ariaBusy = "false";
}
await named;
await attempt("Loading…", () => (wanted ? openImage(wanted) : openNext()));
poll();
