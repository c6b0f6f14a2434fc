// The files that the user has dropped or chosen, folders included.

/** @typedef {{name: string, file: File, inFolder: boolean}} Given  `name` is its path from what was dropped */

/** @param {FileList} files of an `input`, which may have asked for a folder @returns {Given[]} */
export function chosenFiles(files) {
  const given = [...files].map((file) => ({
    name: file.webkitRelativePath || file.name,
    file,
    inFolder: Boolean(file.webkitRelativePath),
  }));
  return inOrder(given);
}

/** Call this at once: a browser empties `transfer` when the event is over. @param {DataTransfer} transfer */
export async function droppedFiles(transfer) {
  const found = [...transfer.items].map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    if (entry?.isDirectory) return filesUnder(entry);
    return file ? [{ name: file.name, file, inFolder: false }] : [];
  });
  return inOrder((await Promise.all(found)).flat());
}

/** @param {any} entry a file's or a folder's `FileSystemEntry` @returns {Promise<Given[]>} */
async function filesUnder(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ name: entry.fullPath.slice(1), file, inFolder: true }];
  }
  const reader = entry.createReader();
  const found = [];
  for (;;) {
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject)); // a hundred at a time
    if (!some.length) return found;
    found.push(...(await Promise.all(some.map(filesUnder))).flat());
  }
}

/** Sorted by name, without a folder's hidden files. @param {Given[]} files */
function inOrder(files) {
  const visible = files.filter(({ name, inFolder }) => !(inFolder && name.includes("/.")));
  return visible.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
}
