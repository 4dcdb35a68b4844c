// The account: why weights moved, and what each node did to the memory.

import { html } from "./dom.js";
import { change, clock, duration, nodeName, size } from "./format.js";

const MOVES_SHOWN = 100;
const NOTICEABLE_BYTES = 1 << 20;
const SUSPICIOUS_RUNS = 3;

/** @param {MemoryHistory} history */
export function moves({ events }) {
  if (!events.length) return [html("p", { class: "mm-muted" }, "No weights have moved yet.")];
  const items = events
    .slice(-MOVES_SHOWN)
    .reverse()
    .map(({ time, kind, text }) =>
      html(
        "li",
        { "data-kind": kind },
        html("time", { class: "mm-muted" }, clock(time)),
        html("span", {}, text),
      ),
    );
  return [html("ol", { class: "mm-moves", tabindex: 0 }, ...items)];
}

/**
 * What stayed after a node, other than weights.
 * @param {NodeRun} run
 */
function leftBehind(run) {
  return {
    device: (run.left_device_bytes ?? 0) - (run.weights_device_bytes ?? 0),
    ram: run.left_ram_bytes - Math.max(run.weights_ram_bytes, 0),
  };
}

/**
 * @param {NodeRun} run
 * @param {NodeRun[]} all
 * @param {"device" | "ram"} memory
 */
function keepsGrowing(run, all, memory) {
  const same = all.filter((o) => o.node_id === run.node_id && o.class_type === run.class_type);
  const last = same.filter(({ finished }) => finished).slice(-SUSPICIOUS_RUNS);
  const hasGrown = (/** @type {NodeRun} */ one) => leftBehind(one)[memory] >= NOTICEABLE_BYTES;
  return last.length === SUSPICIOUS_RUNS && last.every(hasGrown);
}

/**
 * @param {NodeRun} run
 * @param {NodeRun[]} all
 * @param {"device" | "ram"} memory
 */
function memoryCell(run, all, memory) {
  const left = leftBehind(run)[memory];
  const grows = keepsGrowing(run, all, memory);
  const hint = grows
    ? `It left memory behind in each of its last ${SUSPICIOUS_RUNS} runs. That is either its cached results or a leak.`
    : "The node left this much behind, besides weights.";
  return html(
    "td",
    {},
    size(run[`peak_${memory}_bytes`]),
    left >= NOTICEABLE_BYTES &&
      html("small", { class: grows ? "mm-growing" : "mm-muted", title: hint }, change(left)),
  );
}

/** @param {MemoryHistory} history */
export function nodeRuns({ nodes }) {
  const latest = nodes.filter(({ prompt }) => prompt === nodes.at(-1)?.prompt);
  // A lazy node starts more than once, and only its last start does its work.
  const runs = [...new Map(latest.map((run) => [run.node_id, run])).values()];
  if (!runs.length) return [html("p", { class: "mm-muted" }, "No node has run yet.")];
  const hasDevice = runs.some((run) => run.peak_device_bytes !== null);
  const heads = ["Node", ...(hasDevice ? ["VRAM"] : []), "RAM"];
  const rows = runs.map((run) =>
    html(
      "tr",
      { "data-node": run.node_id },
      html(
        "th",
        { scope: "row", title: `${nodeName(run)} (${run.class_type})` },
        nodeName(run),
        html("small", { class: "mm-muted" }, duration(run.end - run.start)),
      ),
      hasDevice && memoryCell(run, nodes, "device"),
      memoryCell(run, nodes, "ram"),
    ),
  );
  const head = html("tr", {}, ...heads.map((name) => html("th", { scope: "col" }, name)));
  return [
    html("table", { class: "mm-table mm-nodes" }, head, ...rows),
    html(
      "p",
      { class: "mm-muted" },
      "Each figure is the node's peak. Under it is what the node left behind, besides weights.",
    ),
  ];
}
