// The two budgets for a whole workflow, with the last run's peaks drawn against them.

import { html, show } from "./dom.js";
import { size } from "./format.js";
import { Setting } from "./settings.js";

const MEMORIES = { vram: "VRAM", ram: "RAM" };

export class Budgets {
  settings = [
    new Setting("vram_budget", "VRAM budget", "Type a size such as 6 GB, or type auto or off."),
    new Setting("ram_budget", "RAM budget", "This limits the RAM that the models take."),
  ];
  #peaks = { vram: html("div"), ram: html("div") };
  #remarks = html("div", { class: "mm-remarks" });

  element = html(
    "div",
    { class: "mm-stack mm-budgets" },
    html("div", { "data-budget": "vram" }, this.settings[0].element, this.#peaks.vram),
    html("div", { "data-budget": "ram" }, this.settings[1].element, this.#peaks.ram),
    this.#remarks,
  );

  /** @param {Stats} stats */
  draw({ budget }) {
    show(this.#peaks.vram, budget ? peakBar(budget, "vram") : []);
    show(this.#peaks.ram, budget ? peakBar(budget, "ram") : []);
    show(this.#remarks, budget ? remarks(budget) : []);
  }
}

/**
 * @param {BudgetEntry} budget
 * @param {keyof MEMORIES} memory
 */
function peakBar(budget, memory) {
  const [limit, peak] = [budget[`${memory}_bytes`], budget[`peak_${memory}_bytes`]];
  if (limit === null || peak === null) return [];
  const isOver = peak > limit;
  const text = isOver
    ? `The latest run peaked at ${size(peak)}, which is ${size(peak - limit)} over its ${size(limit)}.`
    : `The latest run peaked at ${size(peak)} of its ${size(limit)}.`;
  const part = (/** @type {string} */ tier, /** @type {number} */ bytes) =>
    html("i", {
      class: `mm-tier-${tier}`,
      style: `width: ${(100 * bytes) / Math.max(limit, peak, 1)}%`,
    });
  return [
    html(
      "div",
      { class: "mm-bar", role: "img", "aria-label": text },
      part(memory === "vram" ? "device" : "ram", Math.min(peak, limit)),
      isOver && part("full", peak - limit),
    ),
    html("p", { class: isOver ? "mm-error" : "mm-muted" }, text),
  ];
}

/** @param {BudgetEntry} budget */
function remarks({ source, beyond = [], left_to_host = [] }) {
  const note = (/** @type {string} */ text, style = "mm-muted") =>
    html("p", { class: style }, text);
  return [
    ...(source === "node"
      ? [note("That run had a Memory Budget node. These settings apply where it says auto.")]
      : []),
    ...beyond.map(({ name, bytes, memory }) =>
      note(
        `${name} held ${size(bytes)} of ${MEMORIES[memory]} that Memory Mode cannot move.`,
        "mm-error",
      ),
    ),
    ...left_to_host.map(({ name, reason }) =>
      note(`${name} was left to ComfyUI: ${reason.replace(/\.$/, "")}.`),
    ),
  ];
}
