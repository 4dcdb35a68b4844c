// A card for each model: what was asked for, what was measured, and where its blocks are.

import { html } from "./dom.js";
import { colourOf, duration, kindOf, size } from "./format.js";

const TIERS = /** @type {const} */ ([
  { field: "device_bytes", name: "device", label: "GPU" },
  { field: "ram_bytes", name: "ram", label: "RAM" },
  { field: "disk_bytes", name: "disk", label: "File" },
]);

/** @param {Stats} stats */
export function modelCards(stats) {
  if (stats.models.length) return stats.models.map(card);
  return [html("p", { class: "mm-muted" }, "No model is loaded. Run a workflow to see them here.")];
}

/**
 * @param {string} to
 * @param {string} label
 * @param {string} hint
 * @param {{model?: string, disabled?: boolean}} options
 */
export function freeButton(to, label, hint, { model, disabled } = {}) {
  const attributes = { "data-free": to, "data-id": model, title: hint, disabled };
  return html("button", { type: "button", class: "mm-button", ...attributes }, label);
}

/** @param {ModelEntry} model */
function card(model) {
  const facts = [kindOf(model), size(model.total_bytes), model.node_id && `node #${model.node_id}`];
  return html(
    "article",
    { class: "mm-card", "data-model": model.id },
    html(
      "div",
      { class: "mm-row" },
      html("i", { class: "mm-swatch", style: `background: ${colourOf(model)}` }),
      html("b", { class: "mm-name", title: model.name }, model.name),
    ),
    html("p", { class: "mm-muted" }, facts.filter(Boolean).join(" · ")),
    blockMap(model),
    tierLegend(model),
    model.mode !== null && comparison(model),
    html("p", { class: "mm-muted" }, remarks(model)),
    html("div", { class: "mm-row mm-actions" }, ...buttons(model)),
  );
}

/** @param {ModelEntry} model */
function buttons(model) {
  const onDevice = Boolean(model.held_device_bytes);
  return [
    freeButton("ram", "Offload", "Leave the GPU and wait in RAM", {
      model: model.id,
      disabled: !onDevice,
    }),
    freeButton("release", "Release", "Leave RAM too, and come back from the file", {
      model: model.id,
      disabled: !onDevice && !model.held_ram_bytes,
    }),
  ];
}

/**
 * ComfyUI does not say where the blocks of its own models are, so such a model is one block.
 * @param {ModelEntry} model
 */
function blockMap(model) {
  const blocks = (model.blocks?.length ? model.blocks : [model]).map((block) => {
    const tiers = TIERS.filter(({ field }) => block[field]);
    const places = tiers.map(({ field, label }) => `${label} ${size(block[field])}`);
    const share = tiers.reduce((sum, { field }) => sum + block[field], 0) / model.total_bytes;
    return html(
      "span",
      { style: `flex-grow: ${1000 * share || 1}`, title: `${block.name}: ${places.join(", ")}` },
      ...tiers.map(({ field, name }) =>
        html("i", { class: `mm-tier-${name}`, style: `flex-grow: ${block[field]}` }),
      ),
    );
  });
  const shape = blocks.length === 1 ? "mm-whole" : blocks.length > 64 ? "mm-dense" : "";
  const label = "The model's blocks, coloured by where they are";
  return html("div", { class: `mm-blocks ${shape}`, role: "img", "aria-label": label }, ...blocks);
}

/** @param {ModelEntry} model */
function tierLegend(model) {
  const tiers = TIERS.filter(({ name }) => name !== "device" || model.device !== "cpu");
  const items = tiers.map(({ field, name, label }) =>
    html(
      "span",
      { "data-tier": name },
      html("i", { class: `mm-swatch mm-tier-${name}` }),
      `${label} ${size(model[field])}`,
    ),
  );
  return html("div", { class: "mm-keys" }, ...items);
}

/** @param {ModelEntry} model */
function comparison(model) {
  const row = (/** @type {string} */ name, /** @type {string[]} */ ...cells) =>
    html(
      "tr",
      { "data-row": name },
      html("th", { scope: "row" }, name),
      ...cells.map((cell) => html("td", {}, cell)),
    );
  const memory = (/** @type {string} */ name, /** @type {Bytes[]} */ [budget, ...measured]) =>
    row(name, budget === null ? "auto" : size(budget), ...measured.map(size));
  const heads = ["", "Policy", "Measured", "Peak"].map((name) =>
    html("th", { scope: "col" }, name),
  );
  return html(
    "table",
    { class: "mm-table" },
    html("tr", {}, ...heads),
    row("Mode", model.mode ?? "", model.effective_mode ?? "not run yet", ""),
    model.device !== "cpu" &&
      memory("VRAM", [model.vram_budget_bytes, model.held_device_bytes, model.peak_device_bytes]),
    memory("RAM", [model.ram_budget_bytes, model.held_ram_bytes, model.peak_ram_bytes]),
  );
}

/** @param {ModelEntry} model */
function remarks(model) {
  const traffic = [
    model.disk_read_bytes && `read ${size(model.disk_read_bytes)}`,
    model.transferred_bytes && `sent ${size(model.transferred_bytes)}`,
    model.wait_seconds && `waited ${duration(model.wait_seconds)}`,
  ].filter(Boolean);
  const sentences = [
    model.reason && (model.owner === "comfyui" ? model.reason : `Why: ${model.reason}`),
    traffic.length && `So far: ${traffic.join(", ")}`,
    model.host_copy_bytes && `Its stock loader holds ${size(model.host_copy_bytes)} more in RAM`,
  ];
  return sentences.flatMap((sentence) => (sentence ? [`${sentence}.`] : [])).join(" ");
}
