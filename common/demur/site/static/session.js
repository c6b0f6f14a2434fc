// Who is at the page, and requests in their name. A site without accounts only asks for a name, which the tab keeps.

import { button, byId, element, fill, sentence } from "/static/dom.js";
import { messageOf, posting, RequestError, requestJson } from "/static/requests.js";

let session = { accounts: false, name: "", token: "", notice: "", passwords: true, provider: "", seconds_left: 0 };
/** By `Date.now`, when the session will have ended unless the site says otherwise. */
let endsAt = 0;

/** Takes what a page must keep for its reader before it is emptied. */
export const onSessionEnd = { keep: () => {} };

export const readerName = () => (session.accounts ? session.name : (sessionStorage.getItem("reader") ?? ""));

/** Resolves once the page may be used. @param {boolean} needsName whether it does even without accounts */
export async function enter(needsName) {
  session = await requestJson("/session");
  byId("notice").textContent = session.notice;
  if (!readerName() && (session.accounts || needsName)) await ask();
  showWho();
  if (session.name) watch(session.seconds_left);
}

/** No patient stays on the screen, and nothing is sent for whoever signs in next. @returns {Promise<never>} */
function end() {
  onSessionEnd.keep();
  document.body.style.display = "none";
  location.reload();
  return new Promise(() => {});
}

/**
 * JSON from the site; with `content`, by POST. If the session has ended, the page starts again.
 * @param {string} path @param {object} [content] @returns {Promise<any>}
 */
export async function call(path, content) {
  const options = content && posting({ reader: readerName(), ...content });
  if (options) options.headers = { ...options.headers, "X-CSRF-Token": session.token };
  try {
    return await requestJson(path, options);
  } catch (error) {
    const status = error instanceof RequestError ? error.status : 0;
    if (status === 401 || (status === 403 && session.name && !(await isStillMine()))) return end();
    throw error;
  }
}

const SECONDS_BETWEEN_SIGNS_OF_LIFE = 20;
let wasActive = false;
const noteActivity = () => {
  wasActive = true;
};
for (const kind of ["keydown", "pointerdown", "wheel"]) addEventListener(kind, noteActivity, true);

/** Someone else may have signed in, in another tab. A site that does not answer is believed until the session's time is up. */
async function isStillMine() {
  const now = await requestJson("/session").catch(() => null);
  if (now) endsAt = Date.now() + 1000 * now.seconds_left;
  return now ? now.token === session.token : Date.now() < endsAt;
}

/** Tells the site that the reader is at work, and ends the page with the session. @param {number} secondsLeft */
async function watch(secondsLeft) {
  endsAt = Date.now() + 1000 * secondsLeft;
  do {
    const pause = Math.min(1000 * SECONDS_BETWEEN_SIGNS_OF_LIFE, Math.max((endsAt - Date.now()) / 2, 500));
    await new Promise((resolve) => setTimeout(resolve, pause));
    const signOfLife = { ...posting({}), headers: { "X-CSRF-Token": session.token } };
    if (wasActive) await requestJson("/active", signOfLife).catch(() => {});
    wasActive = false;
  } while (await isStillMine());
  end();
}

function showWho() {
  const leave = async () => {
    if (session.accounts) await call("/sign-out", {});
    sessionStorage.removeItem("reader");
    location.reload();
  };
  const change = button({ className: "small", onclick: leave }, session.accounts ? "Sign out" : "Change");
  fill(byId("who"), ...(readerName() ? [readerName(), change] : []));
}

/** @returns {Promise<void>} */
function ask() {
  return new Promise((resolve) => {
    const name = element("input", { type: "text", required: true, maxLength: 80, autocomplete: "username" });
    if (!session.accounts) Object.assign(name, { pattern: ".*\\p{L}.*", title: "Your name, with at least one letter" });
    const password = element("input", { type: "password", required: true, autocomplete: "current-password" });
    const fault = element("p", { className: "error", role: "alert" });
    /** @param {Event} event */
    const onsubmit = async (event) => {
      event.preventDefault();
      try {
        if (session.accounts)
          session = await requestJson("/sign-in", posting({ name: name.value, password: password.value }));
        else sessionStorage.setItem("reader", name.value.trim());
      } catch (error) {
        fault.textContent = sentence(messageOf(error));
      }
      if (!readerName()) return;
      dialog.remove();
      resolve();
    };
    const form = element(
      "form",
      { onsubmit },
      element("h2", {}, session.accounts ? "Sign in" : "Who is reading?"),
      session.provider !== "" && element("a", { href: session.provider }, "Sign in with your hospital account"),
      session.passwords && element("label", {}, "Your name", name),
      session.passwords && session.accounts && element("label", {}, "Password", password),
      fault,
      session.passwords && element("button", { className: "primary" }, "Continue"),
    );
    const dialog = element(
      "dialog",
      { className: "sign-in", onclose: () => dialog.isConnected && dialog.showModal() },
      form,
    );
    document.body.append(dialog);
    dialog.showModal();
  });
}
