// Shows on each of our nodes, and on the subgraphs around it, what it had to say in the latest run.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { boxOf } from "./boxes.js";
import { html, show } from "./dom.js";
import { allPlaces, ourPlaces, widgetFor } from "./graph.js";
import { getResults } from "./server.js";

/** @typedef {import("./graph.js").Place} Place */

/** @type {Record<number, string>} by LiteGraph's numbers for a node's mode */
const SWITCHED_OFF = { 2: "muted", 4: "bypassed" };

/** @type {{workflow: string, outcomes: Outcome[]}} */
let latest = { workflow: "", outcomes: [] };
/** @type {Map<string, string>} by a workflow's id, which two tabs can share, the last to run it */
const queuedFrom = new Map();
let round = 0; // an answer to an earlier round is dropped

const tabs = () => /** @type {any} */ (app.extensionManager).workflow;

/** @param {string} text */
const aside = (text) => html("p", { class: "mm-muted" }, text);

/** @param {Place} place */
function paragraphs(place) {
  const off = [...place.outer, place.node].map(({ mode }) => SWITCHED_OFF[mode]).find(Boolean);
  if (off) return [aside(`This node is ${off}, so it does nothing.`)];
  const outcomes = latest.workflow === app.rootGraph.id ? latest.outcomes : [];
  const outcome = outcomes.find(
    ({ node_id, class_type }) => node_id === place.id && class_type === place.node.comfyClass,
  );
  if (!outcome) return [aside("The result appears here after a run that uses this node.")];
  const doubt = doubtAbout(place, outcome);
  const style = doubt ? "mm-muted" : outcome.is_refusal ? "mm-refusal" : "";
  return [
    ...(doubt ? [aside(doubt)] : []),
    ...offers(place, outcome),
    ...outcome.text.split("\n").map((line) => {
      const isTableRow = /\S {2,}\S.* {2,}\S/.test(line); // every other line wraps
      return html("p", { class: `${style} ${isTableRow ? "mm-table-row" : ""}` }, line);
    }),
  ];
}

/**
 * A seed that changes by itself after each run does not count, nor does a text with wildcards.
 * @param {Place} place
 * @param {Record<string, unknown>} inputs
 */
function hasChanged(place, inputs) {
  return Object.entries(inputs).some(([name, value]) => {
    const widget = widgetFor(place, name)?.widget;
    const isComparable = widget && !widget.linkedWidgets?.length && typeof value !== "object";
    return isComparable && widget.value !== value && !String(widget.value).includes("{");
  });
}

/**
 * @param {Place} place
 * @param {Outcome} outcome
 */
function doubtAbout(place, { inputs, upstream }) {
  if (hasChanged(place, inputs)) return "The inputs have changed since this result:";
  const places = new Map(allPlaces().map((found) => [found.id, found]));
  const hasMoved = Object.entries(upstream).some(([id, values]) => {
    const earlier = places.get(id);
    return !earlier || earlier.node.mode in SWITCHED_OFF || hasChanged(earlier, values);
  });
  if (hasMoved) return "A node before this one has changed since this result:";
  const { openWorkflows, activeWorkflow } = tabs();
  const isTwin = (/** @type {any} */ tab) =>
    tab.path !== activeWorkflow?.path && tab.activeState?.id === app.rootGraph.id;
  const isOwn = queuedFrom.get(app.rootGraph.id) === activeWorkflow?.path;
  return !isOwn && openWorkflows.some(isTwin)
    ? "This may be from another tab with this workflow:"
    : "";
}

/**
 * They come first, so that a small box shows them without scrolling.
 * @param {Place} place
 * @param {Outcome} outcome
 */
function offers(place, { offers, inputs }) {
  const open = offers.filter(([name]) => {
    const widget = widgetFor(place, name)?.widget;
    return widget && (!(name in inputs) || widget.value === inputs[name]);
  });
  return open.map(([name, value]) => {
    const offer = { "data-place": place.id, "data-input": name, "data-value": value };
    const attributes = { type: "button", class: "mm-button", ...offer };
    return html("button", attributes, `Set ${name} to ${value}`);
  });
}

/** @param {MouseEvent} event */
function takeOffer({ target }) {
  if (!(target instanceof HTMLElement) || !target.matches(".mm-outcome button")) return;
  const { place: id, input = "", value } = target.dataset;
  const place = ourPlaces().find((found) => found.id === id);
  const found = place && widgetFor(place, input);
  if (!found) return;
  app.canvas.emitBeforeChange(); // so that it is saved with the workflow, and can be undone
  found.widget.value = value;
  found.widget.callback?.(value);
  app.canvas.emitAfterChange();
  found.node.setDirtyCanvas(true, true);
  draw();
}

function draw() {
  /** @type {Map<GraphNode, Place[]>} */
  const shownOn = new Map();
  for (const place of ourPlaces()) {
    for (const node of [...place.outer, place.node]) {
      shownOn.set(node, [...(shownOn.get(node) ?? []), place]);
    }
  }
  for (const [node, places] of shownOn) {
    const isNamed = places.length > 1 || node.isSubgraphNode();
    const parts = places.map((place) => [
      ...(isNamed ? [html("p", {}, html("b", {}, `${place.node.title} #${place.id}`))] : []),
      ...paragraphs(place),
    ]);
    const isRefusal = (/** @type {Element[]} */ part) =>
      Number(part.some((element) => element.matches(".mm-refusal")));
    const box = boxOf(node);
    show(box, parts.sort((a, b) => isRefusal(b) - isRefusal(a)).flat());
    box.classList.toggle("mm-columns", node.comfyClass === "MemoryModePlan");
  }
}

async function refresh() {
  const [workflow, mine] = [app.rootGraph.id, ++round];
  if (!ourPlaces().length) return;
  const outcomes = await getResults(workflow).catch(() => null);
  if (outcomes && mine === round) latest = { workflow, outcomes };
  draw();
}

/** Undo, a reload and a change of tab all build the nodes anew. */
export function graphLoaded() {
  draw();
  refresh();
}

export function followOutcomes() {
  document.addEventListener("click", takeOffer, { capture: true });
  api.addEventListener("graphChanged", draw);
  api.addEventListener("promptQueued", () => {
    queuedFrom.set(app.rootGraph.id, tabs().activeWorkflow?.path);
  });
  // A tab becomes the active one only some time after its graph has loaded.
  tabs().$onAction?.(
    (/** @type {any} */ { name, after }) => name === "openWorkflow" && after(draw),
  );
  api.addEventListener("status", refresh); // every page hears it, whichever one queued the run
  /** @type {EventTarget} */ (api).addEventListener("memory_mode.outcomes", refresh);
}
