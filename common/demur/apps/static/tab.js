// What belongs to one tab of the browser, and outlasts its reload.

const RELOAD_MILLISECONDS = 500; // for the page that is being reloaded to let go of its lock

/** The tab's identity. A duplicated tab starts with a copy of it, finds it in use, and takes a new one. */
export async function tabIdentity() {
  const stored = sessionStorage.getItem("client");
  if (stored && (await keepLock(stored))) return stored;
  const fresh = crypto.randomUUID();
  sessionStorage.removeItem("image"); // the other tab has that case open
  sessionStorage.setItem("client", fresh);
  await keepLock(fresh);
  return fresh;
}

/** Whether the lock was free. It is then held until the tab closes. @param {string} name @returns {Promise<boolean>} */
function keepLock(name) {
  return new Promise((resolve) => {
    const hold = () => new Promise(() => resolve(true));
    navigator.locks
      .request(name, { signal: AbortSignal.timeout(RELOAD_MILLISECONDS) }, hold)
      .catch(() => resolve(false));
  });
}
