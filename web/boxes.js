// The box for text on a node. It gets its size with the node, so a run never makes a node grow.

import { app } from "../../scripts/app.js";
import { html } from "./dom.js";

/** @type {Record<string, number>} */
const WIDTHS_FOR_LONG_TEXT = { MemoryModeBudget: 380, MemoryModeReport: 420, MemoryModePlan: 640 };
const HEIGHT = { least: 44, usual: 104, long: 220 };
const REMOUNT_MS = 300;
const MARGINS = 20; // that the canvas leaves around the element
const TITLE_AND_GAP = 36; // a node's position is that of its body, below its title

/**
 * @typedef {object} Box
 * @property {HTMLElement} element
 * @property {number} height the least that the node gives it
 */

/** @type {WeakMap<GraphNode, Box>} */
const boxes = new WeakMap();

/** @param {GraphNode} node */
const wantedHeight = (node) =>
  (node.comfyClass ?? "") in WIDTHS_FOR_LONG_TEXT ? HEIGHT.long : HEIGHT.usual;

/**
 * After an undo the Vue renderer keeps the element of the node that this one has replaced.
 * @param {GraphNode} node
 */
export function boxOf(node) {
  const element = boxes.get(node)?.element ?? addBox(node);
  if (!element.isConnected) bodyOf(node)?.querySelector(".mm-outcome")?.replaceWith(element);
  return element;
}

/**
 * The node's element in the Vue renderer, if it is in view.
 * @param {GraphNode} node
 */
function bodyOf(node) {
  const isShown = node.graph === app.canvas.graph;
  return isShown ? document.querySelector(`[data-testid="node-body-${node.id}"]`) : null;
}

/**
 * @param {Box} box
 * @param {number} height
 */
function setHeight(box, height) {
  box.height = height;
  box.element.style.setProperty("--mm-height", `${height - MARGINS}px`);
}

/** @param {GraphNode} node */
export function addBox(node) {
  const element = html("div", { class: "mm-outcome", tabindex: 0, "data-capture-wheel": "true" });
  const host = /** @type {GraphNode & HostAdditions} */ (node);
  const widget = host.addDOMWidget("outcome", "memory_mode_outcome", element, {
    serialize: false, // keeps it out of the prompt
    hideInPanel: true, // the properties panel would show it as an input, and take its element
    getMinHeight: () => boxes.get(node)?.height ?? 0,
  });
  widget.serialize = false; // and out of the saved workflow, where values go by position
  if (!node.widgets?.some(({ name }) => name === "outcome")) forceOnto(node, widget, element);
  const box = { element, height: 0 };
  boxes.set(node, box);
  setHeight(box, wantedHeight(node));

  const width = WIDTHS_FOR_LONG_TEXT[node.comfyClass ?? ""];
  if (width) node.setSize([width, node.size[1]]); // a saved size replaces this
  const { onConfigure } = node;
  node.onConfigure = function (saved) {
    setHeight(box, HEIGHT.least);
    onConfigure?.call(this, saved);
    fitBox(node, saved.size?.[1]);
  };
  if (node.graph) fitBox(node);
  else node.expandToFitContent();
  return element;
}

/**
 * Frontend 1.48 gives a subgraph's node only its promoted widgets. The canvas can be handed one
 * more. The Vue renderer cannot, and builds the node's element anew without telling anyone.
 * @param {GraphNode} node
 * @param {object} widget
 * @param {HTMLElement} element
 */
function forceOnto(node, widget, element) {
  const property = Object.getOwnPropertyDescriptor(node, "widgets");
  const get = () => [...(property?.get?.call(node) ?? []), widget];
  Object.defineProperty(node, "widgets", { ...property, get });
  const timer = setInterval(() => {
    if (node.graph?.getNodeById(node.id) !== node) clearInterval(timer);
    else if (!boxOf(node).isConnected) {
      bodyOf(node)?.append(html("div", { class: "mm-outcome-row" }, element));
    }
  }, REMOUNT_MS);
}

/**
 * A workflow may have been laid out without the box, which then takes only what is free below.
 * @param {GraphNode} node
 * @param {number} height the node's, as its user left it
 */
function fitBox(node, height = node.size[1]) {
  const box = boxes.get(node);
  if (!box) return;
  const [x, y] = node.pos;
  const tops = (node.graph?.nodes ?? [])
    .filter(({ pos, size }) => pos[1] > y && pos[0] < x + node.size[0] && pos[0] + size[0] > x)
    .map(({ pos }) => pos[1] - TITLE_AND_GAP - y);
  const room = Math.max(height, Math.min(...tops)) - (node.computeSize()[1] - box.height);
  setHeight(box, Math.max(Math.min(room, wantedHeight(node)), HEIGHT.least));
  node.setSize([node.size[0], Math.max(height, node.computeSize()[1])]);
}
