// Requests that fail with the server's own message.

export class RequestError extends Error {
  /** @param {string} message @param {number} status 0 if the server did not answer @param {any} [body] */
  constructor(message, status, body = {}) {
    super(message);
    this.status = status;
    this.body = body;
  }
}

/** @param {string} path @param {RequestInit} [options] */
export async function request(path, options) {
  const response = await fetch(path, options).catch((error) => {
    if (options?.signal?.aborted) throw error;
    throw new RequestError("the server does not answer; check that it is running, and try again", 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message =
    typeof body.detail === "string" ? body.detail : `the server failed (${response.status}); its log says why`;
  throw new RequestError(message, response.status, body);
}

/** @param {string} path @param {RequestInit} [options] @returns {Promise<any>} */
export const requestJson = async (path, options) => (await request(path, options)).json();

/** The options of a request that sends `content` as JSON. @param {unknown} content @returns {RequestInit} */
export const posting = (content) => ({
  method: "POST",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify(content),
});

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** Save what the server sends as a file. A link would fail without a word. @param {string} name @param {string} path @param {RequestInit} [options] */
export async function download(name, path, options) {
  const href = URL.createObjectURL(await (await request(path, options)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
