// The page of `demur serve`.

import { byId, element, paragraph, percent, requestJson, sentence, statusBadge } from "./page.js";

const FORM_BYTES_PER_FILE = 500;
const info = await requestJson("/info");
let busy = false;

function send(bundle, files) {
  const body = new FormData();
  for (const file of files) body.append("files", file);
  return requestJson(`/read/${encodeURIComponent(bundle)}`, { method: "POST", body });
}

function answerCard({ words, status, probabilities, set }) {
  const bars = probabilities.flatMap((probability, number) => {
    const bar = element("div", { className: set.includes(number) ? "bar in-set" : "bar" });
    bar.style.width = `${100 * probability}%`;
    return [element("span", {}, words.classes[number]), bar, element("span", {}, percent(probability))];
  });
  return element(
    "section",
    { className: "answer" },
    element("div", { className: "row spread" }, element("h3", {}, words.title), statusBadge(status)),
    paragraph("result", status === "accepted" ? words.result : "No answer to rely on"),
    paragraph("", words.decision),
    status !== "accepted" && paragraph("quiet", `The model's best guess: ${words.result}.`),
    element("div", { className: "bars" }, ...bars),
    paragraph("quiet", words.set),
  );
}

const overlayPicture = (src) => element("img", { src, alt: "The image, with what the model looked at" });

// The server keeps nothing, so a later overlay means sending its file again.
function overlayButton(bundle, file) {
  const button = element("button", {}, "Show the overlay");
  button.onclick = async () => {
    button.disabled = true;
    try {
      button.replaceWith(overlayPicture((await send(bundle, [file])).images[0].overlay));
    } catch (error) {
      button.replaceWith(paragraph("error", sentence(error.message)));
    }
  };
  return button;
}

function imageCard({ image, answers, refusal, overlay }, bundle, file) {
  const heading = element("div", { className: "row spread" }, element("h2", {}, image), refusal && statusBadge("refused"));
  const body = refusal
    ? paragraph("", refusal)
    : element(
        "div",
        { className: "body" },
        overlay ? overlayPicture(overlay) : overlayButton(bundle, file),
        element("div", { className: "answers" }, ...answers.map(answerCard)),
      );
  return element("article", { className: "image" }, heading, body);
}

function summary({ images, model }) {
  const refused = images.filter((image) => image.refusal).length;
  const referred = images.filter((image) => image.answers.some((answer) => answer.status === "referred")).length;
  const accepted = images.length - refused - referred;
  return `${accepted} accepted, ${referred} for a person to read, ${refused} unreadable. Model: ${model}.`;
}

async function read(files) {
  if (busy || !files.length) return;
  busy = byId("bundle").disabled = byId("download").hidden = true;
  byId("error").textContent = "";
  byId("results").replaceChildren();
  byId("summary").textContent = `Reading ${files.length === 1 ? files[0].name : `${files.length} files`}…`;
  try {
    const bytes = files.reduce((sum, file) => sum + file.size + FORM_BYTES_PER_FILE, 0);
    if (bytes > info.most_bytes || files.length > info.most_files) {
      throw new Error(`that is above the limit of ${limits}; send fewer or smaller files`);
    }
    const bundle = byId("bundle").value;
    const result = await send(bundle, files);
    byId("summary").textContent = summary(result);
    byId("results").append(
      ...result.warnings.map((warning) => paragraph("warning", warning)),
      ...result.images.map((image, index) => imageCard(image, bundle, files[index])),
    );
    URL.revokeObjectURL(byId("download").href);
    byId("download").href = URL.createObjectURL(new Blob([result.table], { type: "text/csv" }));
    byId("download").hidden = false;
  } catch (error) {
    byId("summary").textContent = "";
    byId("error").textContent = sentence(error.message);
  } finally {
    busy = byId("bundle").disabled = false;
  }
}

const limits = `${info.most_files} files and ${info.most_bytes / 1e6} MB at a time`;
byId("notice").textContent = info.notice;
byId("limits").textContent = `Up to ${limits}. They are read by this server and not kept.`;
byId("bundle").append(...info.bundles.map(({ name, task }) => new Option(`${task} (${name})`, name)));
byId("choose").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  read([...target.files]);
  target.value = ""; // so that the same file can be chosen again, for another task
};

// A file that misses the box must not make the browser leave the page.
document.ondragover = (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
};
document.ondragleave = () => byId("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  if ([...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
    byId("error").textContent = "That is a folder; drop the files that are in it.";
  } else {
    read([...event.dataTransfer.files]);
  }
};
