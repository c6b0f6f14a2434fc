// A picture's 16-bit values, and the window that turns them into what a screen can show.

import { request } from "./requests.js";

/**
 * @typedef {object} Picture
 * @property {number} width in the file's stored pixels, in which all boxes are measured
 * @property {number} height
 * @property {Placement} placement
 * @property {number[]} shape the rows, columns and channels of `values`, which a huge image has fewer of
 * @property {Uint16Array} values
 *
 * @typedef {{transposed: boolean, x_scale: number, x_shift: number, y_scale: number, y_shift: number}} Placement
 *   how stored pixels were turned, mirrored or stretched to give the upright picture; see `imaging.placement`
 *
 * @typedef {{level: number, width: number, inverted: boolean}} Windowing  level and width are shares of the range
 */

/** @type {Windowing} */
export const FULL_RANGE = { level: 0.5, width: 1, inverted: false };

/**
 * Fetch what `display.pixels_response` sends.
 * @param {string} path @param {RequestInit} [options] @returns {Promise<Picture>}
 */
export async function fetchPicture(path, options) {
  const response = await request(path, options);
  const [shape, stored] = ["Shape", "Stored"].map((name) => JSON.parse(response.headers.get(name) ?? "null"));
  return { ...stored, shape, values: new Uint16Array(await response.arrayBuffer()) };
}

/** Where a box of stored pixels lies on the upright picture. @param {Picture} picture @param {number[]} box */
export function upright({ placement: { transposed, x_scale, x_shift, y_scale, y_shift } }, [x1, y1, x2, y2]) {
  const across = (transposed ? [y1, y2] : [x1, x2]).map((x) => x * x_scale + x_shift);
  const down = (transposed ? [x1, x2] : [y1, y2]).map((y) => y * y_scale + y_shift);
  return [Math.min(...across), Math.min(...down), Math.max(...across), Math.max(...down)];
}

/** The stored point under a point of the upright picture. @param {Picture} picture @param {number} x @param {number} y */
export function stored({ placement: { transposed, x_scale, x_shift, y_scale, y_shift } }, x, y) {
  const point = [(x - x_shift) / x_scale, (y - y_shift) / y_scale];
  return transposed ? point.reverse() : point;
}

/** @param {Picture} picture @param {Windowing} windowing */
export function windowed({ values, shape: [rows, columns, channels] }, { level, width, inverted }) {
  const table = new Uint8ClampedArray(65536).map((_, value) => {
    const shown = 255 * ((value / 65535 - level) / width + 0.5);
    return inverted ? 255 - shown : shown;
  });
  const image = new ImageData(columns, rows);
  const rgba = image.data;
  const step = channels === 1 ? 0 : 1;
  for (let from = 0, to = 0; from < values.length; from += channels, to += 4) {
    rgba[to] = table[values[from]];
    rgba[to + 1] = table[values[from + step]];
    rgba[to + 2] = table[values[from + 2 * step]];
    rgba[to + 3] = 255;
  }
  return image;
}
