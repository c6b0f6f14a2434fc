// Who is at the page, and requests in their name. A site without accounts only asks for a name, which the tab keeps.

import { button, byId, element, fill, sentence } from "/static/dom.js";
import { messageOf, posting, RequestError, requestJson } from "/static/requests.js";

let session = { accounts: false, name: "", token: "", notice: "", passwords: true, provider: "" };
/** @type {Promise<void> | null} */
let asking = null;

export const readerName = () => (session.accounts ? session.name : (sessionStorage.getItem("reader") ?? ""));

/** Resolves once the page may be used. @param {boolean} needsName whether it does even without accounts */
export async function enter(needsName) {
  session = await requestJson("/session");
  byId("notice").textContent = session.notice;
  if (!readerName() && (session.accounts || needsName)) await ask();
  showWho();
}

/**
 * JSON from the site; with `content`, by POST. If the session has ended, the reader signs in and it is sent again.
 * @param {string} path @param {object} [content] @returns {Promise<any>}
 */
export async function call(path, content) {
  const options = content && posting({ reader: readerName(), ...content });
  if (options) options.headers = { ...options.headers, "X-CSRF-Token": session.token };
  try {
    return await requestJson(path, options);
  } catch (error) {
    if (!(error instanceof RequestError && error.status === 401)) throw error;
    await enter(true);
    return call(path, content);
  }
}

const SECONDS_BETWEEN_SIGNS_OF_LIFE = 20;
let wasActive = false;
const noteActivity = () => {
  wasActive = true;
};
for (const kind of ["keydown", "pointerdown", "wheel"]) addEventListener(kind, noteActivity, true);

/** Tells the site that the reader is at work. When it has signed an idle one out, no patient stays on the screen. */
async function keepSession() {
  if (!session.name) return;
  const signOfLife = { ...posting({}), headers: { "X-CSRF-Token": session.token } };
  if (wasActive) await requestJson("/active", signOfLife).catch(() => {});
  wasActive = false;
  const now = await requestJson("/session").catch(() => session);
  if (!now.name && !asking) location.reload();
}
setInterval(keepSession, 1000 * SECONDS_BETWEEN_SIGNS_OF_LIFE);

function showWho() {
  const leave = async () => {
    if (session.accounts) await call("/sign-out", {});
    sessionStorage.removeItem("reader");
    location.reload();
  };
  const change = button({ className: "small", onclick: leave }, session.accounts ? "Sign out" : "Change");
  fill(byId("who"), ...(readerName() ? [readerName(), change] : []));
}

function ask() {
  asking ??= new Promise((resolve) => {
    const name = element("input", { type: "text", required: true, maxLength: 80, autocomplete: "username" });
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
      asking = null;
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
  return asking;
}
