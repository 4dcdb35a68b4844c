// Tucks away the inputs that the chosen mode has no use for.

/** @type {Record<string, string[]>} */
const UNUSED_BY_MODE = {
  resident: ["vram_budget", "ram_budget"],
  swap: ["vram_budget"],
  layer: ["vram_budget"],
};
const BUDGETS = ["vram_budget", "ram_budget"];
const ROW_HEIGHT = 20;
const ROW_GAP = 4;

/**
 * A budget that is set or connected still binds in any mode, so it stays in sight.
 * @param {GraphNode} node
 */
export function tuckInputs(node) {
  const mode = node.widgets?.find(({ name }) => name === "mode");
  const isLinked = (/** @type {string} */ name) =>
    node.inputs.some((input, slot) => input.name === name && node.isInputConnected(slot));
  const unused = (!isLinked("mode") && UNUSED_BY_MODE[String(mode?.value)]) || [];
  for (const widget of node.widgets?.filter(({ name }) => BUDGETS.includes(name)) ?? []) {
    const isAuto = ["", "auto"].includes(String(widget.value).trim().toLowerCase());
    const isTucked = unused.includes(widget.name) && isAuto && !isLinked(widget.name);
    widget.advanced = isTucked; // the canvas reads this one
    Object.assign(widget.options, { advanced: isTucked }); // and the Vue renderer this one
    // The canvas would leave a gap where it was.
    widget.computeSize = isTucked
      ? () => [0, node.showAdvanced ? ROW_HEIGHT : -ROW_GAP]
      : undefined;
  }
  node.expandToFitContent();
  node.setDirtyCanvas(true, true);
}

/** @param {GraphNode} node */
export function followMode(node) {
  const mode = node.widgets?.find(({ name }) => name === "mode");
  if (!mode) return;
  const { callback } = mode;
  mode.callback = function (...given) {
    callback?.apply(this, given);
    tuckInputs(node);
  };
  const { onConfigure, onConnectionsChange } = node;
  node.onConfigure = function (...given) {
    onConfigure?.apply(this, given);
    tuckInputs(node);
  };
  node.onConnectionsChange = function (...given) {
    onConnectionsChange?.apply(this, given);
    tuckInputs(node);
  };
}
