// How far the reading page has got with its files.

import { button, count, element, paragraph } from "./dom.js";

const MOST_LISTED = 40;

/** The progress of each file that is still to be read, and those that failed. @param {import("./batch.js").Batch} batch */
export function queueOf(batch) {
  const [pending, failed] = [batch.having("reading", "waiting"), batch.having("failed")];
  const done = batch.items.size - pending.length;
  /** @param {import("./batch.js").Item} item */
  const remove = (item) =>
    button({ name: item.name, ariaLabel: `Cancel ${item.name}`, onclick: () => batch.cancel([item]) }, "✕");
  const rows = pending
    .slice(0, MOST_LISTED)
    .map((item) =>
      element(
        "li",
        {},
        element("span", { title: item.name }, item.name),
        element("span", {}, item.state),
        remove(item),
      ),
    );
  const cancel = button(
    { className: "small", name: "cancel", onclick: () => batch.cancel(batch.having("reading", "waiting")) },
    "Cancel",
  );
  const loading = batch.running && !batch.key;
  const doing = batch.running
    ? `Read ${done} of ${count(batch.items.size, "file")}`
    : `${count(pending.length, "file")} waiting`;
  const progress = [
    element("div", { className: "row spread" }, loading ? "Loading the model…" : doing, cancel),
    batch.running &&
      element("progress", { ariaLabel: "Files read", ...(loading ? {} : { max: batch.items.size, value: done }) }),
    element("ul", { className: "quiet" }, ...rows),
  ];
  const faults = failed
    .slice(0, 3)
    .map(({ name, fault }) => paragraph("error quiet", `${name} was not read: ${fault}.`));
  const more = failed.length > 3 && paragraph("error quiet", `${count(failed.length - 3, "more file")} were not read.`);
  const dismiss =
    failed.length &&
    button({ className: "small", name: "dismiss", onclick: () => batch.cancel(failed) }, "Remove from the batch");
  return [...(pending.length ? progress : []), ...faults, more, dismiss];
}
