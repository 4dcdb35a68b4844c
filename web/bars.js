// One stacked bar for each memory: the models, the rest of this process, and other programs.

import { html } from "./dom.js";
import { colourOf, ramOf, size } from "./format.js";

/**
 * @typedef {object} Part
 * @property {string} key
 * @property {string} label
 * @property {number} bytes
 * @property {string} colour
 * @property {string} [hint]
 */

/**
 * @typedef {object} Memory
 * @property {string} id
 * @property {string} title
 * @property {Bytes} total
 * @property {Bytes} used by anyone
 * @property {Bytes} process
 * @property {string} processHint
 * @property {string} othersHint
 * @property {(model: ModelEntry) => number} heldBy
 */

/** @param {Stats} stats */
export function memoryBars(stats) {
  const devices = stats.devices.filter(({ type }) => type !== "cpu").map(deviceMemory);
  return [...devices, ramMemory(stats.ram)].map((memory) => bar(memory, stats.models));
}

/**
 * @param {DeviceEntry} device
 * @returns {Memory}
 */
function deviceMemory(device) {
  const { total_bytes: total, free_bytes: free } = device;
  // torch's idle cache counts as free for us, but no other program can have it.
  const cache = (device.reserved_bytes ?? 0) - (device.allocated_bytes ?? 0);
  return {
    id: device.id,
    title: device.name ? `${device.name} (${device.id})` : device.id,
    total,
    used: total === null || free === null ? null : total - free + Math.max(cache, 0),
    process: device.process_bytes,
    processHint:
      "The working memory of the running node, results, and memory that torch keeps for reuse",
    othersHint: "Other programs, the desktop, and the driver's own memory",
    heldBy: (model) => (model.device === device.id ? (model.held_device_bytes ?? 0) : 0),
  };
}

/**
 * @param {Stats["ram"]} ram
 * @returns {Memory}
 */
function ramMemory(ram) {
  const { total_bytes: total, available_bytes: available } = ram;
  return {
    id: "ram",
    title: "RAM",
    total,
    used: total === null || available === null ? null : total - available,
    process: ram.process_bytes,
    processHint: "Python, libraries, cached results, and models that have not run yet",
    othersHint: "Other programs and the system",
    heldBy: ramOf,
  };
}

/**
 * @param {Memory} memory
 * @param {ModelEntry[]} models
 * @returns {Part[]}
 */
function partsOf(memory, models) {
  const held = models.map((model) => ({
    key: model.id,
    label: model.title,
    bytes: memory.heldBy(model),
    colour: colourOf(model),
  }));
  const weights = held.reduce((sum, part) => sum + part.bytes, 0);
  const process = Math.max(memory.process ?? 0, weights);
  const rest = [
    {
      key: "process",
      label: "Other use by ComfyUI",
      bytes: process - weights,
      colour: "var(--mm-process)",
      hint: memory.processHint,
    },
    {
      key: "others",
      label: "Other programs",
      bytes: Math.max((memory.used ?? 0) - process, 0),
      colour: "var(--mm-others)",
      hint: memory.othersHint,
    },
  ];
  return [...held, ...rest];
}

/**
 * @param {Memory} memory
 * @param {ModelEntry[]} models
 */
function bar(memory, models) {
  const parts = partsOf(memory, models);
  const sum = parts.reduce((sum, part) => sum + part.bytes, 0);
  const whole = Math.max(memory.total ?? 0, sum);
  const figure = `${size(memory.used)} of ${size(memory.total)}`;
  const segments = parts
    .filter(({ bytes }) => bytes)
    .map(({ label, bytes, colour }) =>
      html("span", {
        style: `width: ${(100 * bytes) / whole}%; background: ${colour}`,
        title: `${label}: ${size(bytes)}`,
      }),
    );
  // An empty part keeps its row, or freeing a model would move the buttons below.
  const legend = parts.map(({ key, label, bytes, colour, hint }) =>
    html(
      "li",
      { class: bytes ? "mm-row" : "mm-row mm-muted", "data-part": bytes > 0 && key, title: hint },
      html("i", { class: "mm-swatch", style: `background: ${colour}` }),
      html("span", { class: "mm-name" }, label),
      html("span", { class: "mm-figure" }, size(bytes)),
    ),
  );
  return html(
    "div",
    { class: "mm-memory", "data-memory": memory.id },
    html(
      "div",
      { class: "mm-row" },
      html("b", { class: "mm-name", title: memory.title }, memory.title),
      html("span", { class: "mm-figure mm-total" }, figure),
    ),
    html("div", { class: "mm-bar", role: "img", "aria-label": figure }, ...segments),
    html("ul", { class: "mm-legend" }, ...legend),
  );
}
