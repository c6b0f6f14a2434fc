// What both pages need. Text only ever enters a page as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const paragraph = (className, text) => element("p", { className }, text);
export const sentence = (text) => text && text[0].toUpperCase() + text.slice(1).replace(/([^.])$/, "$1.");

const STATUS = { accepted: "Accepted", referred: "Referred", refused: "Could not be read" };
export const statusBadge = (status) => element("span", { className: `status ${status}` }, STATUS[status]);

// No probability is shown as certain.
export const percent = (p) => (p < 0.005 ? "<1%" : p >= 0.995 ? ">99%" : `${Math.round(100 * p)}%`);

// A fetch that throws the server's own message.
export async function request(path, options) {
  let response;
  try {
    response = await fetch(path, options);
  } catch {
    throw new Error("the server does not answer; check that it is running, and try again");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `the server failed (${response.status}); its log says why`);
}

export const requestJson = async (path, options) => (await request(path, options)).json();
