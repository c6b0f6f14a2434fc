// The page of `demur serve`.

import { badge, doubt } from "./answers.js";
import { Batch, upload } from "./batch.js";
import { button, byId, count, element, fill, folded, keycap, paragraph, sentence } from "./dom.js";
import { chosenFiles, droppedFiles } from "./dropped_files.js";
import { EntryList } from "./entry_list.js";
import { bindKeys, keyHelp } from "./keys.js";
import { fetchPicture } from "./picture.js";
import { queueOf } from "./queue.js";
import { download, messageOf, RequestError, requestJson } from "./requests.js";
import { StudyView } from "./study_view.js";

/** @typedef {import("./answers.js").Study} Study */

const EXAMPLES_NOTE =
  "These images were drawn by a program. They show the page, and say nothing of how good a model is.";
const LOOKED_AT = 3; // files of each addition, from which the task is suggested

const info = await requestJson("/info");
/** @type {Record<string, string>} */
const tasks = Object.fromEntries(info.bundles.map((/** @type {any} */ { name, task }) => [name, task]));
const batch = new Batch(info.most_bytes, show);
const list = new EntryList(byId("studies"), pick);
const view = new StudyView(byId("viewer"), byId("answers"), {
  picture: async (image, signal) => fetchPicture("/pixels", { ...upload({ file: batch.file(image) }), signal }),
  maps: (image) => requestJson(`/maps/${encodeURIComponent(batch.task)}`, upload({ file: batch.file(image) })),
});
/** The key of the study that the user picked. Until then, the first of the list is open. */
let picked = "";
/** The tone of the studies to list; with none, all. */
let filter = "";
/** Whether the user chose the task, which then stays when the batch is cleared. */
let chosen = false;
let pressing = false;
let looking = new AbortController();

/** @param {string} key */
function pick(key) {
  picked = key;
  show();
  byId("viewer").scrollIntoView({ block: "nearest" }); // on a phone, it is below the list
}

/** @param {string} task @param {boolean} byUser */
function setTask(task, byUser) {
  looking.abort();
  [chosen, picked, filter] = [byUser && Boolean(task), "", ""];
  byId("bundle").value = task;
  fill(byId("task"));
  batch.setTask(task);
}

/** @param {import("./dropped_files.js").Given[]} files @param {boolean} [areExamples] */
async function add(files, areExamples = false) {
  const added = await batch.add(files);
  if (added.length) return suggestTask(added, areExamples);
  if (batch.task)
    fill(
      byId("task"),
      paragraph("quiet", files.length ? "Those files are in the batch already." : "There are no files there."),
    );
}

/**
 * Choose the task if the images leave no doubt, and else ask. A task that is set is only ever questioned.
 * @param {import("./batch.js").Item[]} items @param {boolean} [areExamples]
 */
async function suggestTask(items, areExamples) {
  if (info.bundles.length === 1) return fill(byId("task"));
  looking.abort();
  looking = new AbortController();
  const { signal } = looking;
  fill(byId("task"), !batch.task && paragraph("quiet", "Looking at the images, to choose the task…"));
  const { suitable, likeliest } = await suggestion(items, signal);
  if (signal.aborted) return;

  /** @param {string} question @param {string[]} names */
  const offer = (question, names, className = "warning") => {
    const choices = names.map((name) =>
      button({ className: "small", name, onclick: () => setTask(name, true) }, `${tasks[name]} (${name})`),
    );
    fill(byId("task"), element("p", { className: `${className} row` }, question, ...choices));
  };
  if (likeliest.length && (areExamples ? !likeliest.includes(batch.task) : !batch.task && likeliest.length === 1)) {
    setTask(likeliest.at(-1) ?? "", false);
    const others = suitable.filter((name) => name !== batch.task);
    offer(`The task was chosen from the images.${others.length ? " They also suit:" : ""}`, others, "quiet");
  } else if (!batch.task) {
    offer(
      suitable.length ? "Which task are these images for?" : "No task recognises these images. Choose one:",
      suitable.length ? suitable : Object.keys(tasks),
    );
  } else if (likeliest.length && !likeliest.includes(batch.task)) {
    offer("The images just added look like another task's. Read the whole batch for:", likeliest);
  }
}

/** @param {import("./batch.js").Item[]} items @param {AbortSignal} signal @returns {Promise<Record<string, string[]>>} */
function suggestion(items, signal) {
  const sendable = items.filter(({ state }) => state !== "failed");
  const stride = Math.ceil(sendable.length / LOOKED_AT);
  const body = new FormData();
  for (const { file } of sendable.filter((_, index) => index % stride === 0)) body.append("files", file);
  return requestJson("/suggest", { method: "POST", body, signal }).catch(() => ({
    suitable: Object.keys(tasks),
    likeliest: [],
  }));
}

/** @param {string} kind */
async function tryExamples(kind) {
  fill(byId("task"), paragraph("quiet", "Making synthetic images…"));
  try {
    const files = Object.entries(await requestJson(`/examples/${kind}`)).map(([name, content]) => {
      const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
      return { name, file: new File([bytes], name), inFolder: false };
    });
    await add(files, true);
    if (batch.task) fill(byId("task"), paragraph("quiet", EXAMPLES_NOTE));
  } catch (error) {
    fill(byId("task"), paragraph("error", sentence(messageOf(error))));
  }
}

/** "Needs a reader" has every study that the model is not sure of, with or without a finding. @param {Study} study @param {string} tone */
const isOf = (study, tone) => study.tone === tone || (tone === "unsure" && study.tone === "finding" && !study.accepted);

/** @param {Study} study */
function matches(study) {
  const { title, findings, likeliest, images } = study;
  const found = study.tone === "finding" ? study.impression : likeliest;
  const text = folded([title, findings, found, ...images.map(({ image }) => image)].join(" "));
  const words = folded(byId("search").value).split(/\s+/);
  return (!filter || isOf(study, filter)) && words.every((/** @type {string} */ word) => text.includes(word));
}

/** A button for each outcome that occurs, with its number of studies. @param {Study[]} studies */
function filters(studies) {
  return ["finding", "unsure", "ungradable", "quiet", "clear"].map((tone) => {
    const own = studies.filter((study) => isOf(study, tone));
    if (!own.length) return null;
    const verdict = { finding: "Finding", unsure: "Needs a reader" }[tone] ?? own[0].verdict;
    const onclick = () => {
      filter = filter === tone ? "" : tone;
      show();
    };
    const properties = { className: `small sign tone-${tone}`, name: tone, ariaPressed: filter === tone, onclick };
    return button(properties, `${verdict}: ${count(own.length, "study", "studies")}`);
  });
}

/** @param {Study[]} studies @param {number} listed */
function summary(studies, listed) {
  const [images, others] = [studies.flatMap((study) => study.images).length, batch.having("not an image").length];
  return [
    studies.length &&
      `${count(studies.length, "study", "studies")} with ${count(images, "image")}, read by ${batch.answers.model}.`,
    others && `Left out ${count(others, "file that is not an image", "files that are not images")}.`,
    ...batch.having("table").map(({ name }) => `${name} says who is who.`),
    batch.answers.grouping,
    listed < studies.length && `${listed} listed.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function show() {
  if (pressing) return void setTimeout(show, 100);
  const { studies, warnings } = batch.answers;
  if (!studies.some((study) => isOf(study, filter))) filter = "";
  const listed = studies.filter(matches);
  // While answers are coming in, the study in view stays, whatever moves ahead of it.
  const open = listed.find(({ key }) => key === (picked || (batch.running && view.study?.key))) ?? listed[0];
  const entries = listed.map((study) => {
    const { key, title, tone, verdict, likeliest, findings, reason } = study;
    const badges = element("span", { className: "badges" }, badge(tone, verdict), doubt(study));
    return { key, title, tone, lines: [badges, likeliest || findings || reason] };
  });
  list.show(entries, open?.key ?? null);
  view.show(open ?? null);
  byId("study").textContent = [open?.title, open?.date].filter(Boolean).join(", ");

  if (!batch.items.size) byId("task").querySelector(".warning")?.remove(); // a question about cancelled files
  document.body.classList.toggle("empty", !batch.items.size);
  document.body.ariaBusy = String(Boolean(batch.running));
  byId("clear").hidden = !batch.items.size;
  byId("search").hidden = !studies.length;
  byId("summary").textContent = summary(studies, listed.length);
  const retry = button({ className: "small", name: "retry", onclick: () => batch.run() }, "Try again");
  fill(byId("error"), ...(batch.fault ? [paragraph("", sentence(batch.fault)), retry] : []));
  fill(byId("warnings"), ...warnings.map((warning) => paragraph("warning", warning)));
  fill(byId("queue"), ...queueOf(batch));
  fill(byId("filters"), ...filters(studies));
  const links = ["outcomes", "predictions", "measurements", "boxes"].map((name) => {
    const href = batch.resultsAt(`/${name}.csv`);
    /** @param {Event} event */
    const onclick = (event) => {
      event.preventDefault();
      save(() => download(`${name}.csv`, href));
    };
    return element("a", { name, href, onclick }, name);
  });
  fill(byId("download"), ...(studies.length ? ["Download:", ...links] : []));
  byId("print").hidden = !open;
}

/** Download something, and say why if that fails. @param {() => Promise<void>} work */
async function save(work) {
  try {
    await work();
  } catch (error) {
    const isForgotten = error instanceof RequestError && error.status === 404;
    if (isForgotten) batch.setTask(batch.task);
    const why = isForgotten ? "the server had lost the answers, so the files are being read again" : messageOf(error);
    fill(byId("task"), paragraph("error", `Nothing was downloaded: ${why}.`));
  }
}

/** The study in view as one page of PDF. */
const printStudy = () =>
  save(async () => {
    if (!view.study) return;
    const body = new FormData();
    for (const { image } of view.study.images) {
      body.append("files", batch.file(image));
      body.append("names", image);
    }
    await download("study.pdf", batch.resultsAt("/page.pdf"), { method: "POST", body });
  });

/** @type {import("./keys.js").Binding[]} */
const keys = [
  {
    shown: "↑ ↓",
    help: "the previous or next study",
    keys: { arrowup: () => list.step(-1), arrowdown: () => list.step(1) },
  },
  ...view.keys,
  { shown: "P", help: "the study as one page, to print", keys: { p: printStudy } },
  { shown: "/", help: "search", keys: { "/": () => byId("search").focus() } },
];
bindKeys(keys);
byId("help").append(keyHelp(keys));
byId("notice").textContent = info.notice;
byId("bundle").append(...Object.entries(tasks).map(([name, task]) => new Option(`${task} (${name})`, name)));
byId("bundle").onchange = () => {
  setTask(byId("bundle").value, true);
  if (!batch.task && batch.items.size) suggestTask([...batch.items.values()]);
};
byId("examples").append(
  ...info.examples.map((/** @type {string} */ kind) => button({ onclick: () => tryExamples(kind) }, kind)),
);
byId("print").append(keycap("P"));
byId("print").onclick = printStudy;
byId("search").oninput = show;
byId("search").onkeydown = (/** @type {KeyboardEvent} */ { key }) => {
  if (key === "Enter") byId("search").blur();
};
byId("clear").onclick = () => {
  const kept = chosen ? batch.task : "";
  byId("search").value = "";
  batch.clear();
  setTask(kept, chosen);
};
for (const [opener, input] of [
  [byId("choose"), byId("files")],
  [byId("choose-folder"), byId("folder")],
]) {
  opener.onclick = () => input.click();
  input.onchange = () => {
    add(chosenFiles(input.files));
    input.value = ""; // so that the same files can be chosen again after Clear
  };
}
// Whoever has begun to examine a study has picked it.
const keepStudy = () => (picked = view.study?.key ?? "");
for (const id of ["viewer", "answers"]) byId(id).addEventListener("pointerdown", keepStudy);
byId("viewer").addEventListener("wheel", keepStudy, { passive: true });
document.addEventListener("keydown", keepStudy, true);

// A click would be lost if its button were drawn again between the press and the release.
document.addEventListener("pointerdown", ({ target }) => {
  pressing = target instanceof Element && Boolean(target.closest("button, a"));
});
for (const kind of ["pointerup", "pointercancel"]) {
  document.addEventListener(kind, () => {
    pressing = false;
  });
}

// Files can be dropped anywhere, and must never make the browser leave the page.
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("over");
};
document.ondragleave = () => document.body.classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("over");
  if (!event.dataTransfer) return;
  droppedFiles(event.dataTransfer).then(add, (error) =>
    fill(byId("task"), paragraph("error", `That could not be opened: ${messageOf(error)}`)),
  );
};
window.onbeforeunload = () => batch.remember();
if (info.bundles.length === 1) byId("bundle").firstChild.remove();
if (batch.recall()) {
  byId("bundle").value = batch.task;
  if (!batch.task) suggestTask([...batch.items.values()]);
} else if (info.bundles.length === 1) {
  setTask(info.bundles[0].name, true);
}
show();
