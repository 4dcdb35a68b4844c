// The two budgets for a whole workflow, with the last run's peaks drawn against them.

import { html, show } from "./dom.js";
import { size } from "./format.js";
import { Setting } from "./settings.js";

const MEMORIES = { vram: "VRAM", ram: "RAM" };
/** @type {Record<string, string>} */
const LABELS = { vram_budget: "VRAM budget", ram_budget: "RAM budget" };
const PEAKED = {
  running: "running workflow has so far peaked at",
  finished: "latest run peaked at",
  stopped: "latest run did not finish. It had peaked at",
  cached: "",
};
const CACHED = "Every node of the latest run was cached, so there was nothing to measure.";
const DEFERRED =
  "This applies from the next run. The running workflow began without a size here, and to load " +
  "its models in another way now could change its image. Pause frees the GPU at once.";
const CARDS_HINT = "A size applies to each card. To tell them apart: gpu:0 = 7 GB; gpu:1 = 5 GB";

/** @param {string} text */
const note = (text, style = "mm-muted") => html("p", { class: style }, text);

/** @param {string} device as torch names it */
const cardName = (device) => device.replace(/^\w+/, "gpu");

export class Budgets {
  settings = [
    new Setting("vram_budget", LABELS.vram_budget, "A size such as 6 GB, or auto or off."),
    new Setting("ram_budget", LABELS.ram_budget, "Models and frames beyond this wait on disk."),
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

  constructor() {
    this.element.addEventListener("click", ({ target }) => {
      const { offer, value = "" } = target instanceof HTMLElement ? target.dataset : {};
      this.settings.find(({ element }) => element.dataset.setting === offer)?.enter(value);
    });
  }

  /** @param {Stats} stats */
  draw({ budget, devices, deferred_budgets = [] }) {
    const outcome = budget?.outcome ?? "cached";
    const hasPeaks = budget && outcome !== "cached" && !budget.refusal?.has_stopped;
    const refused = budget?.refusal?.offers[0]?.[0] ?? "vram_budget";
    const notTaken = (/** @type {string} */ name) => [
      ...(budget?.refusal && name === refused ? refusal(budget.refusal) : []),
      ...(deferred_budgets.includes(name) ? [note(DEFERRED, "mm-error")] : []),
    ];
    const hasCards = devices.filter(({ type }) => type !== "cpu").length > 1;
    const cards = (hasPeaks ? budget.cards : []).flatMap(
      ({ device, vram_bytes, peak_vram_bytes }) =>
        peakBar("device", outcome, vram_bytes, peak_vram_bytes, hasCards ? cardName(device) : ""),
    );
    this.settings[0].element.classList.toggle("mm-wide", hasCards);
    show(this.#peaks.vram, [
      ...(hasCards ? [note(CARDS_HINT)] : []),
      ...notTaken("vram_budget"),
      ...cards,
    ]);
    show(this.#peaks.ram, [...notTaken("ram_budget"), ...(hasPeaks ? inRam(budget) : [])]);
    show(this.#remarks, budget ? remarks(budget) : []);
  }
}

/** @param {NonNullable<BudgetEntry["refusal"]>} refusal */
function refusal({ text, offers, has_stopped }) {
  const said = text
    .replace(/\bv?ram_budget\b/g, (name) => LABELS[name])
    .replace(" in the Memory Mode panel", "");
  const buttons = offers.map(([offer, value]) => {
    const attributes = { type: "button", class: "mm-button", "data-offer": offer };
    return html(
      "button",
      { ...attributes, "data-value": value },
      `Set the ${LABELS[offer]} to ${value}`,
    );
  });
  const sequel = has_stopped ? "" : " The run went on with the budget that it had.";
  return [note(said + sequel, "mm-error"), ...buttons];
}

/**
 * @param {"device" | "ram"} memory
 * @param {BudgetEntry["outcome"]} outcome
 * @param {Bytes} limit
 * @param {Bytes} peak
 */
function peakBar(memory, outcome, limit, peak, card = "") {
  if (limit === null || peak === null) return [];
  const isOver = peak > limit;
  const peaked = `${card ? `On ${card}, the` : "The"} ${PEAKED[outcome]} ${size(peak)}`;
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
      { class: `mm-bar mm-${outcome}`, role: "img", "aria-label": text },
      part(memory, Math.min(peak, limit)),
      isOver && part("full", peak - limit),
    ),
    note(text, isOver ? "mm-error" : "mm-muted"),
  ];
}

/** @param {BudgetEntry} budget */
function inRam({ outcome, ram_bytes, peak_ram_bytes, scratch_bytes, written_bytes }) {
  const onDisk =
    `It wrote ${size(written_bytes)} of frames and other tensors to disk, ` +
    `and ${size(scratch_bytes)} wait there now.`;
  return [
    ...peakBar("ram", outcome, ram_bytes, peak_ram_bytes),
    ...(scratch_bytes || written_bytes ? [note(onDisk)] : []),
  ];
}

/** @param {BudgetEntry} budget */
function remarks({ outcome, source, beyond, left_to_host, absent_cards, notes }) {
  return [
    ...(outcome === "cached" ? [note(CACHED)] : []),
    ...notes.map((text) =>
      note(
        text.replace(/\bv?ram_budget\b/, (name) => LABELS[name]),
        "mm-error",
      ),
    ),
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
