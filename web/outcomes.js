// Text on our nodes: what a node said when it ran, and how its model fared afterwards.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { html } from "./dom.js";

/** @type {Record<string, number>} */
const LONG_TEXT_WIDTHS = { MemoryModeReport: 420, MemoryModePlan: 640 };
const OFTEN_SILENT = /(Loader|Scope)$/; // these get their box with their first text
const HEIGHT = { short: 76, long: 220 };

/** @type {WeakMap<GraphNode, HTMLElement>} */
const boxes = new WeakMap();
/** @type {Map<string, Outcome>} the last prompt's, by the id that the node had in it */
const outcomes = new Map();

/**
 * Every node with its id in a prompt, which inside a subgraph is a path such as `12:3`.
 * @param {GraphNode[]} nodes
 * @returns {Generator<[string, GraphNode]>}
 */
function* allNodes(nodes = app.rootGraph.nodes, prefix = "") {
  for (const node of nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.isSubgraphNode()) yield* allNodes(node.subgraph.nodes, `${prefix}${node.id}:`);
  }
}

/**
 * Another workflow may have a node of the same number.
 * @param {Outcome} outcome
 * @param {GraphNode} node
 */
function isMeantFor({ class_type, inputs }, node) {
  const differs = (/** @type {{name: string, value?: unknown}} */ { name, value }) =>
    name in inputs && !Array.isArray(inputs[name]) && inputs[name] !== value;
  return class_type === node.comfyClass && !node.widgets?.some(differs);
}

/**
 * @param {GraphNode} node
 * @param {unknown} text
 */
function write(node, text) {
  if (!text || !isOurs(node)) return;
  const box = boxes.get(node) ?? addBox(/** @type {GraphNode & HostAdditions} */ (node));
  box.textContent = Array.isArray(text) ? text.join("\n") : String(text);
}

/** @param {GraphNode} node */
export function isOurs(node) {
  return node.comfyClass?.startsWith("MemoryMode") ?? false;
}

/** @param {GraphNode & HostAdditions} node */
function addBox(node) {
  const width = LONG_TEXT_WIDTHS[node.comfyClass ?? ""];
  const height = width ? HEIGHT.long : HEIGHT.short;
  const box = html("div", { class: "mm-outcome", tabindex: 0, "data-capture-wheel": "true" });
  box.classList.toggle("mm-columns", node.comfyClass === "MemoryModePlan");
  box.style.setProperty("--mm-height", `${height - 20}px`);
  const widget = node.addDOMWidget("outcome", "memory_mode_outcome", box, {
    serialize: false, // keeps it out of the prompt
    getMinHeight: () => height,
  });
  widget.serialize = false; // and out of the saved workflow, where values go by position
  boxes.set(node, box);
  if (width) node.setSize([width, node.size[1]]); // a saved size replaces this
  node.expandToFitContent();
  return box;
}

/** @param {GraphNode & HostAdditions} node */
export function prepareOutcome(node) {
  if (!OFTEN_SILENT.test(node.comfyClass ?? "")) addBox(node);
  const onExecuted = node.onExecuted;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    write(node, output?.text);
  };
}

/** Switching tabs builds the nodes anew. */
export function restoreOutcomes() {
  for (const [id, node] of allNodes()) write(node, app.nodeOutputs[id]?.text);
  showOutcomes();
}

function showOutcomes() {
  for (const [id, node] of allNodes()) {
    const outcome = outcomes.get(id);
    if (outcome && isMeantFor(outcome, node)) write(node, outcome.text);
  }
}

export function followOutcomes() {
  api.addEventListener("execution_start", () => outcomes.clear());
  /** @type {EventTarget} */ (api).addEventListener("memory_mode.outcomes", (event) => {
    for (const outcome of /** @type {CustomEvent<Outcome[]>} */ (event).detail) {
      outcomes.set(outcome.node_id, outcome);
    }
    showOutcomes();
  });
}
