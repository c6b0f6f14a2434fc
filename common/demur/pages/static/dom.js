// Building a page. Text only ever enters it as text, never as markup.

/** @param {string} id @returns {any} */
export const byId = (id) => document.getElementById(id);

/**
 * An element with these properties. Children that are false, null or empty are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown>} [properties]
 * @param {...any} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/**
 * Replace the children of `parent`. If the focus was among them, it goes to the new element of the same `name`.
 * @param {HTMLElement} parent
 * @param {...any} children
 */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement?.getAttribute("name");
  parent.replaceChildren(...children.filter(Boolean));
  /** @type {HTMLElement | null | undefined} */
  const successor = focused ? parent.querySelector(`[name="${CSS.escape(focused)}"]`) : null;
  successor?.focus({ preventScroll: true });
}

/** A message in which what stands between backticks, such as a command, is set as code. @param {string} text */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

/** A paragraph, or nothing if there is no text. @param {string} className @param {any} text */
export const paragraph = (className, text) => (text ? element("p", { className }, ...prose(`${text}`)) : null);

/** For searching: without capitals or accents. @param {string} text */
export const folded = (text) => text.toLowerCase().normalize("NFKD").replace(/\p{M}/gu, "").replaceAll("ß", "ss");

/** @param {Record<string, unknown>} properties @param {...any} content */
export const button = (properties, ...content) => element("button", { type: "button", ...properties }, ...content);

/** @param {string} name */
export const keycap = (name) => element("kbd", { ariaHidden: "true" }, name);

/** A message with a full stop, and with a capital unless it starts with a file's name. @param {string} text */
export const sentence = (text) =>
  text.replace(/^[a-z](?=[a-z]*[ ,;])/, (first) => first.toUpperCase()).replace(/([^.?!…])$/, "$1.");

/** No probability is shown as certain. @param {number} p */
export const percent = (p) => (p < 0.005 ? "<1%" : p >= 0.995 ? ">99%" : `${Math.round(100 * p)}%`);

/** A number with its unit, such as "3 studies". @param {number} number @param {string} one @param {string} [many] */
export const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
