// The annotators' page.

import { Draft } from "./draft.js";
import * as server from "./monai_label.js";
import { byId, element, paragraph, percent, sentence, statusBadge } from "./page.js";
import { Viewer } from "./viewer.js";

const SIDES = { L: "left", R: "right" };
const STRATEGIES = { uncertain: "Most uncertain", unfamiliar: "Most unfamiliar", random: "Random" };
const POLL_MILLISECONDS = 2000;

// One for each tab, and the same after a reload, which thus brings the same case back.
const client = (sessionStorage.client ??= crypto.randomUUID());
const skipped = [];
const saved = []; // {image, draft, before} for each save that can be undone
let info = await server.info();
const [model] = Object.keys(info.models);
let current = null; // {image, about, suggestion, draft, questions, active}
let busy = false;

const viewer = new Viewer(
  byId("picture"),
  (boxes, selected) =>
    edit(({ side }) => {
      current.draft.setBoxes(side, boxes);
      viewer.selected = selected;
    }),
  ({ level, width }) => {
    byId("level").value = level;
    byId("width").value = width;
  },
);

// Work that talks to the server, one piece at a time. If it fails, the case and its changes stay in view.
async function attempt(work) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  byId("error").textContent = "";
  try {
    await work();
    await refresh();
  } catch (error) {
    byId("error").textContent = sentence(error.message);
  } finally {
    showCase();
    document.body.ariaBusy = busy = false;
  }
}

function edit(change) {
  if (busy || !current) return;
  change(current.questions[current.active]);
  showCase();
}

async function open(image, about, draft) {
  const [pixels, suggestion] = await Promise.all([
    about.fault ? null : server.pixels(image),
    about.fault || about.blind ? null : server.suggest(model, image),
  ]);
  draft ??= new Draft(about.sides.map(({ side }) => side), about.label ?? suggestion?.label);
  const questions = about.sides.flatMap((_, side) => info.demur.targets.map((target) => ({ side, target })));
  current = { image, about, suggestion, draft, questions, active: 0 };
  viewer.show(pixels && { ...pixels, width: about.width, height: about.height });
  byId("error").textContent = about.fault;
}

async function openNext() {
  current = null;
  viewer.show(null);
  const about = await server.next(byId("strategy").value, client, skipped);
  if (about.id) await open(about.id, about);
}

const save = () =>
  attempt(async () => {
    if (!current) return openNext();
    const annotator = byId("annotator").value.trim();
    if (!annotator) {
      byId("annotator").focus();
      throw new Error("enter your name first; each label records who gave it");
    }
    const { image, about, draft } = current;
    await server.save(image, { annotator, sides: draft.sides, boxes: draft.boxes });
    saved.push({ image, draft, before: about.label });
    await openNext();
  });

const skip = () =>
  attempt(() => {
    if (current) skipped.push(current.image);
    else skipped.length = 0;
    return openNext();
  });

function undo() {
  if (current?.draft.changed) {
    viewer.selected = null;
    edit(() => current.draft.undo());
  } else if (saved.length) {
    attempt(async () => {
      const { image, draft, before } = saved.at(-1);
      await (before ? server.save(image, before) : server.withdraw(image));
      saved.pop();
      await open(image, await server.describe(image), draft);
    });
  }
}

function answer(number) {
  edit(({ side, target }) => {
    if (number >= target.classes.length) return;
    current.draft.answer(side, target.name, number);
    viewer.selected = null;
    if (!(target.boxes && number === 1)) step(1); // else its boxes are drawn next
  });
}

function step(by) {
  current.active = Math.min(Math.max(current.active + by, 0), current.questions.length - 1);
}

function removeBox(index) {
  viewer.selected = null;
  edit(({ side }) => current.draft.setBoxes(side, current.draft.boxes.filter((_, other) => other !== index)));
}

function questionCard({ side, target }, position) {
  const part = current.draft.sides[side];
  const suggested = current.suggestion?.answers.find((a) => a.side === part.side && a.target === target.name);
  const button = (properties, pressed, change, ...content) =>
    element("button", { ...properties, ariaPressed: pressed, onclick: change }, ...content);
  const choices = target.classes.map((name, number) => {
    const chosen = part.labels[target.name] === number;
    const change = () => edit(() => current.draft.answer(side, target.name, chosen ? null : number));
    const word = name.replace(new RegExp(` ${number}$`), ""); // "Grade 2" shows its number as the key
    const chance = suggested && element("small", {}, percent(suggested.probabilities[number]));
    return button({ value: number }, chosen, change, `${word} `, element("kbd", {}, `${number}`), chance);
  });
  const boxes = current.draft.boxes.map(
    (box, index) =>
      box.label === target.name && button({ className: "small" }, null, () => removeBox(index), `Remove box ${index + 1}`),
  );
  const toggle = () => edit(() => current.draft.toggleUngradable(side));
  const title = element("h3", {}, [target.title, SIDES[part.side]].filter(Boolean).join(", "));
  const first = target === current.questions[0].target;
  const card = element(
    "div",
    { className: position === current.active ? "question active" : "question" },
    element(
      "div",
      { className: "row spread" },
      title,
      first && button({ className: "small" }, part.ungradable, toggle, "Ungradable ", element("kbd", {}, "U")),
    ),
    element("div", { className: "choices" }, ...choices),
    element("div", { className: "row" }, ...boxes),
    suggested &&
      element(
        "p",
        { className: "quiet suggestion", title: `${suggested.words.set}\n${suggested.words.decision}` },
        `Suggested: ${suggested.words.result}. `,
        statusBadge(suggested.status),
        suggested.reason && ` ${sentence(suggested.reason)}`,
      ),
    target.boxes && position === current.active && paragraph("quiet", "Drag on the image to draw a box."),
  );
  card.addEventListener("click", () => edit(() => (current.active = position)));
  return card;
}

function showCase() {
  const { side, target } = current?.questions[current.active] ?? {};
  const left = info.datastore.total - info.datastore.completed;
  const idle = left ? "No case is open. Skip asks for one, those that were skipped included." : "Every image has a label.";
  byId("image").textContent = current?.image ?? idle;
  byId("blind").hidden = !current?.about.blind;
  byId("questions").replaceChildren(...(current?.questions.map(questionCard) ?? []));
  byId("save").disabled = !current;
  byId("undo").disabled = !current?.draft.changed && !saved.length;
  viewer.boxes = current?.draft.boxes ?? [];
  viewer.drawing = target?.boxes ? target.name : null;
  viewer.regions = (current?.about.sides ?? [])
    .map((part, index) => ({ name: SIDES[part.side], box: part.box, active: index === side }))
    .filter(({ box }) => box);
  viewer.draw();
}

async function refresh() {
  info = await server.info();
  const { total, completed, completed_blind: blind } = info.datastore;
  const { running, lack, latest } = info.train_stats[model];
  const { unranked, warnings } = info.demur;
  const failure = latest?.error && `round ${latest.round} failed: ${latest.error}`;
  byId("progress").textContent =
    `${completed} of ${total} labelled, ${blind} blind` + (unranked ? `; ${unranked} still to be ranked` : "");
  byId("model").textContent = `Model: ${info.demur.model}`;
  byId("warnings").replaceChildren(...warnings.map((warning) => paragraph("warning", warning)));
  byId("training").textContent = running
    ? "Fine-tuning. You can go on labelling."
    : [failure, lack].filter(Boolean).map(sentence).join(" ");
  byId("promises").hidden = !latest?.promises.length;
  byId("promises").lastChild.replaceChildren(...(latest?.promises ?? []).map((line) => paragraph("", line)));
  byId("train").disabled = running || Boolean(lack);
  byId("export").hidden = !completed;
}

const invert = () => viewer.setWindow({ inverted: !viewer.window.inverted });
const [zoomIn, zoomOut, reset] = [() => viewer.zoom(1.25), () => viewer.zoom(0.8), () => viewer.reset()];
const train = () => attempt(() => server.train(model));
const removeSelected = () => viewer.selected !== null && removeBox(viewer.selected);
const KEYS = {
  ...{ enter: save, n: skip, z: undo, i: invert, r: reset, "+": zoomIn, "=": zoomIn, "-": zoomOut },
  ...{ arrowup: () => edit(() => step(-1)), arrowdown: () => edit(() => step(1)) },
  ...{ delete: removeSelected, backspace: removeSelected },
  u: () => edit(({ side }) => current.draft.toggleUngradable(side)),
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (event.target === byId("annotator")) return key === "enter" ? event.target.blur() : undefined;
  if (key === "enter" && event.target.matches("button, a, summary")) return; // reached with Tab
  const action = /^\d$/.test(key) ? () => answer(Number(key)) : KEYS[key];
  if (!action || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
  event.preventDefault();
  if (!event.repeat) action(); // a key that is held down must not accept case after case
};
// After a click, Enter should still save, and not press that control again.
document.onclick = (event) => event.detail && event.target.closest("button, a, summary")?.blur();
for (const [id, action] of Object.entries({ save, skip, undo, train, invert, reset, "zoom-in": zoomIn, "zoom-out": zoomOut })) {
  byId(id).onclick = action;
}
for (const id of ["level", "width"]) byId(id).oninput = ({ target }) => viewer.setWindow({ [id]: target.valueAsNumber });
byId("notice").textContent = info.description;
byId("annotator").value = localStorage.annotator ?? "";
byId("annotator").oninput = ({ target }) => (localStorage.annotator = target.value);
byId("strategy").append(...Object.keys(info.strategies).map((name) => new Option(STRATEGIES[name] ?? name, name)));
byId("strategy").onchange = ({ target }) => target.blur();
window.onbeforeunload = (event) => (current?.draft.changed ? event.preventDefault() : undefined);
setInterval(() => (info.train_stats[model].running || info.demur.unranked) && refresh().catch(() => {}), POLL_MILLISECONDS);

const wanted = new URLSearchParams(location.search).get("image");
await attempt(async () => (wanted ? open(wanted, await server.describe(wanted)) : openNext()));
