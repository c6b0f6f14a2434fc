// The status page: what `demur site status` says, with the way to each bundle's charts and record.

import { byId, element, fill, paragraph, sentence } from "/static/dom.js";
import { messageOf } from "/static/requests.js";
import { call, enter } from "./session.js";

const SECONDS_BETWEEN_LOOKS = 10;
/** @type {Record<string, string>} */
const MEANINGS = {
  shadow: "People read every study, without seeing the model's answer.",
  live: "Accepted studies need no reader, but for a random share.",
  suspended: "The model's results are void. People read every study, without seeing its answer.",
};

/** @param {Record<string, number>} numbers */
function tiles(numbers) {
  const each = Object.entries(numbers).map(([label, number]) =>
    element("div", {}, element("b", {}, number.toLocaleString("en")), element("span", { className: "quiet" }, label)),
  );
  return element("div", { className: "tiles" }, ...each);
}

/** @param {string} title @param {string[]} header @param {any[][]} rows */
function table(title, header, rows) {
  /** @param {"th" | "td"} tag @param {any[]} cells */
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const whole = element("table", {}, row("th", header), ...rows.map((cells) => row("td", cells)));
  return rows.length ? [element("h3", {}, title), element("div", { className: "scroll" }, whole)] : [];
}

/** @param {string[]} warnings */
const warned = (warnings) => warnings.map((warning) => paragraph("warning", warning));

/** @param {any} bundle */
function section(bundle) {
  const { name, state, blind_reads, reads_needed, history } = bundle;
  /** @param {string} route @param {string} words */
  const link = (route, words) => element("a", { href: `/${route}/${encodeURIComponent(name)}` }, words);
  const watches = bundle.watches.filter((/** @type {any} */ { audits }) => audits);
  return element(
    "section",
    {},
    element(
      "div",
      { className: "row" },
      element("h2", {}, name),
      element("span", { className: `state state-${state}` }, state),
    ),
    paragraph("quiet", `${MEANINGS[state]} Calibration ${bundle.calibration}.`),
    state === "suspended" && paragraph("error", `Suspended by ${history.at(-1).by}. ${history.at(-1).evidence}`),
    paragraph("next", bundle.next_step),
    reads_needed &&
      element("progress", { value: blind_reads, max: blind_reads + reads_needed, ariaLabel: "Blind reads" }),
    ...warned(bundle.warnings),
    tiles({ reported: bundle.reported, "on the worklist": bundle.to_read, "await a blind read": bundle.unread_audits }),
    element(
      "p",
      {},
      link("monitor", "Charts over time and by device"),
      state !== "shadow" && " · ",
      state !== "shadow" && link("record", "Commissioning record"),
    ),
    ...table(
      "Wrong audits before the suspension",
      ["Study", "Date", "Device", "Model", "Reader"],
      bundle.wrong_audits.map((/** @type {any} */ { study, report, date, device, model, reader }) => [
        element("a", { href: `/#study=${report}` }, `Study ${study}`),
        ...[date, device, model, reader],
      ]),
    ),
    ...table(
      "Alarms",
      ["Watched", "Faults", "Audits", "Sum", "Alarm at"],
      watches.map((/** @type {any} */ w) => [
        w.title,
        `${w.faults}`,
        `${w.audits}`,
        w.sum.toFixed(1),
        w.threshold.toFixed(1),
      ]),
    ),
    ...table(
      "Changes of state",
      ["When", "State", "By", "Calibration", "Evidence"],
      [...history].reverse().map((change) => [change.at, change.state, change.by, change.calibration, change.evidence]),
    ),
  );
}

let shown = "";

async function refresh() {
  try {
    const status = await call("/status.json");
    byId("error").textContent = "";
    if (shown === JSON.stringify(status)) return;
    shown = JSON.stringify(status);
    const { studies, waiting, delivered, undelivered } = status;
    fill(
      byId("status"),
      tiles({
        "studies received": studies,
        "await a report": waiting,
        "results delivered": delivered,
        "in the outbox": undelivered,
      }),
      paragraph("quiet", status.last_received && `The last image came at ${status.last_received}.`),
      ...warned(status.warnings),
      ...status.bundles.map(section),
    );
  } catch (error) {
    byId("error").textContent = sentence(messageOf(error));
  } finally {
    setTimeout(refresh, 1000 * SECONDS_BETWEEN_LOOKS);
  }
}

await enter(false);
refresh();
