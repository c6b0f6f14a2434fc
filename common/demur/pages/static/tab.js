// What belongs to one tab of the browser, and outlasts its reload.

const RELOAD_MILLISECONDS = 500; // for the page that is being reloaded to let go of its lock

/** The tab's identity. A duplicated tab starts with a copy of it, finds it in use, and takes a new one. */
export async function tabIdentity() {
  const stored = sessionStorage.getItem("client");
  if (stored) {
    if (await keepLock(stored)) return stored;
    await new Promise((resolve) => setTimeout(resolve, RELOAD_MILLISECONDS));
    if (await keepLock(stored)) return stored;
  }
  const fresh = crypto.randomUUID();
  sessionStorage.removeItem("image"); // the other tab has that case open
  sessionStorage.setItem("client", fresh);
  await keepLock(fresh);
  return fresh;
}

/** Whether the lock was free. It is then held until the tab closes. @param {string} name @returns {Promise<boolean>} */
function keepLock(name) {
  return new Promise((resolve) => {
    navigator.locks.request(name, { ifAvailable: true }, (lock) => {
      resolve(Boolean(lock));
      return lock && new Promise(() => {});
    });
  });
}
