// What the mouse and the fingers do on a stage.

/**
 * @typedef {{move(event: PointerEvent): void, end?(): void, cancel?(): void}} Drag
 * @typedef {(start: PointerEvent) => Drag | null} Tool  takes a plain drag, or leaves it to move the picture
 */

/** @param {import("./stage.js").Stage} stage @param {Tool} tool */
export function followGestures(stage, tool) {
  const { canvas } = stage;
  /** @type {Map<number, PointerEvent>} the latest event of each pointer that is down */
  const pointers = new Map();
  /** @type {Drag | null} */
  let drag = null;

  /** @param {PointerEvent} event @returns {PointerEvent} */
  const before = (event) => pointers.get(event.pointerId) ?? event;
  /** @type {Drag} */
  const panning = { move: (to) => stage.pan(to.offsetX - before(to).offsetX, to.offsetY - before(to).offsetY) };
  /** @type {Drag} */
  const windowing = {
    move: (to) =>
      stage.setWindow({
        level: stage.windowing.level + (to.offsetY - before(to).offsetY) / 500,
        width: stage.windowing.width + (to.offsetX - before(to).offsetX) / 250,
      }),
  };
  /** @type {Drag} */
  const pinching = {
    move(to) {
      const still = [...pointers.values()].find(({ pointerId }) => pointerId !== to.pointerId) ?? to;
      /** @param {PointerEvent} event */
      const apart = (event) => Math.max(Math.hypot(event.offsetX - still.offsetX, event.offsetY - still.offsetY), 1);
      stage.zoom(apart(to) / apart(before(to)), still.offsetX, still.offsetY);
    },
  };

  canvas.onpointerdown = (event) => {
    if (!stage.picture) return;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    drag?.cancel?.();
    if (pointers.size > 1) drag = pinching;
    else if (event.button === 2) drag = windowing;
    else drag = (event.button === 0 && !event.shiftKey && tool(event)) || panning;
  };
  canvas.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return;
    drag?.move(event);
    pointers.set(event.pointerId, event);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const ended = drag;
    pointers.delete(event.pointerId);
    drag = null;
    if (event.type === "pointerup") ended?.end?.();
    else ended?.cancel?.();
  };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (event.deltaY) stage.zoom(event.deltaY < 0 ? 1.2 : 1 / 1.2, event.offsetX, event.offsetY);
  };
}
