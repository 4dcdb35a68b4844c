// The two budgets for a whole workflow, with the last run's peaks drawn against them.

import { html, show } from "./dom.js";
import { size } from "./format.js";
import { Setting } from "./settings.js";

const MEMORIES = { vram: "VRAM", ram: "RAM" };
const CARDS_HINT = "A size applies to each card. To tell them apart: gpu:0 = 7 GB; gpu:1 = 5 GB";

/** @param {string} text */
const note = (text, style = "mm-muted") => html("p", { class: style }, text);

/** @param {string} device as torch names it */
const cardName = (device) => device.replace(/^\w+/, "gpu");

export class Budgets {
  settings = [
    new Setting("vram_budget", "VRAM budget", "Type a size such as 6 GB, or type auto or off."),
    new Setting("ram_budget", "RAM budget", "Models and frames beyond this wait on disk."),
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
  draw({ budget, devices }) {
    const hasCards = devices.filter(({ type }) => type !== "cpu").length > 1;
    const cards = (budget?.cards ?? []).flatMap(({ device, vram_bytes, peak_vram_bytes }) =>
      peakBar("device", vram_bytes, peak_vram_bytes, hasCards ? cardName(device) : ""),
    );
    this.settings[0].element.classList.toggle("mm-wide", hasCards);
    show(this.#peaks.vram, [...(hasCards ? [note(CARDS_HINT)] : []), ...cards]);
    show(this.#peaks.ram, budget ? inRam(budget) : []);
    show(this.#remarks, budget ? remarks(budget) : []);
  }
}

/**
 * @param {"device" | "ram"} memory
 * @param {Bytes} limit
 * @param {Bytes} peak
 */
function peakBar(memory, limit, peak, card = "") {
  if (limit === null || peak === null) return [];
  const isOver = peak > limit;
  const peaked = `${card ? `On ${card}, the` : "The"} latest run peaked at ${size(peak)}`;
  const text = isOver
    ? `${peaked}, which is ${size(peak - limit)} over its ${size(limit)}.`
    : `${peaked} of its ${size(limit)}.`;
  const part = (/** @type {string} */ tier, /** @type {number} */ bytes) =>
    html("i", {
      class: `mm-tier-${tier}`,
      style: `width: ${(100 * bytes) / Math.max(limit, peak, 1)}%`,
    });
  return [
    html(
      "div",
      { class: "mm-bar", role: "img", "aria-label": text },
      part(memory, Math.min(peak, limit)),
      isOver && part("full", peak - limit),
    ),
    note(text, isOver ? "mm-error" : "mm-muted"),
  ];
}

/** @param {BudgetEntry} budget */
function inRam({ ram_bytes, peak_ram_bytes, scratch_bytes, written_bytes }) {
  const onDisk =
    `It wrote ${size(written_bytes)} of frames and other tensors to disk, ` +
    `and ${size(scratch_bytes)} wait there now.`;
  return [
    ...peakBar("ram", ram_bytes, peak_ram_bytes),
    ...(scratch_bytes || written_bytes ? [note(onDisk)] : []),
  ];
}

/** @param {BudgetEntry} budget */
function remarks({ source, beyond, left_to_host, absent_cards, notes }) {
  return [
    ...notes.map((text) => note(text, "mm-error")),
    ...(source === "node"
      ? [note("That run had a Memory Budget node. These settings apply where it says auto.")]
      : []),
    ...absent_cards.map((card) =>
      note(`This machine has no ${card}, so the figure for it does nothing.`, "mm-error"),
    ),
    ...beyond.map(({ name, bytes, memory, card }) => {
      const held = `${size(bytes)} of ${MEMORIES[memory]}${card ? ` on ${card}` : ""}`;
      return note(`${name} held ${held} that Memory Mode cannot move.`, "mm-error");
    }),
    ...left_to_host.map(({ name, reason }) =>
      note(`${name} was left to ComfyUI: ${reason.replace(/\.$/, "")}.`),
    ),
  ];
}
