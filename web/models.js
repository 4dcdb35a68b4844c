// A card for each model: what was asked for, what was measured, and where its blocks are.

import { html } from "./dom.js";
import { colourOf, duration, kindOf, percent, ramOf, size } from "./format.js";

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
 * @param {ModelEntry} model
 * @returns {ModelEntry}
 */
export function asGone(model) {
  const tiers = { device_bytes: 0, ram_bytes: 0, disk_bytes: model.total_bytes, blocks: null };
  const held = { held_device_bytes: 0, held_ram_bytes: 0, host_copy_bytes: 0 };
  return { ...model, ...tiers, ...held, owner: "comfyui", reason: "It is no longer loaded" };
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
      html("b", { class: "mm-name" }, model.title),
    ),
    html("div", { class: "mm-row mm-actions" }, ...buttons(model)),
    html("p", { class: "mm-muted" }, facts.filter(Boolean).join(" · ")),
    blockMap(model),
    tierLegend(model),
    comparison(model),
    html("p", { class: "mm-muted", "data-row": "Mode" }, modeSentence(model)),
    html("p", { class: "mm-muted" }, remarks(model)),
    html("p", { class: "mm-muted", "data-row": "Paging" }, paging(model)),
  );
}

/** @param {ModelEntry} model */
function buttons(model) {
  const onDevice = Boolean(model.held_device_bytes);
  return [
    freeButton("ram", "Offload", "Moves this model from the GPU to RAM.", {
      model: model.id,
      disabled: !onDevice,
    }),
    freeButton(
      "release",
      "Release",
      "Frees its RAM too. It is read from its file when it is next used.",
      {
        model: model.id,
        disabled: !onDevice && !model.held_ram_bytes,
      },
    ),
  ];
}

/**
 * ComfyUI does not say where the blocks of its own models are, so such a model is one block.
 * @param {ModelEntry} model
 */
function blockMap(model) {
  const blocks = (model.blocks?.length ? model.blocks : [model]).map((block) => {
    const tiers = TIERS.filter(({ field }) => block[field]);
    const nbytes = tiers.reduce((sum, { field }) => sum + block[field], 0);
    const places = tiers.map(({ field, label }) => `${label} ${percent(block[field], nbytes)}`);
    const share = nbytes / model.total_bytes;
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

/**
 * In shares, since a weight can take fewer bytes while it waits than when it computes.
 * @param {ModelEntry} model
 */
function tierLegend(model) {
  const tiers = TIERS.filter(({ name }) => name !== "device" || model.device !== "cpu");
  const items = tiers.map(({ field, name, label }) =>
    html(
      "span",
      { "data-tier": name },
      html("i", { class: `mm-swatch mm-tier-${name}` }),
      `${label} ${percent(model[field], model.total_bytes)}`,
    ),
  );
  return html(
    "div",
    { class: "mm-keys" },
    html("span", { class: "mm-muted" }, "Weights"),
    ...items,
  );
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
  const hasPolicy = model.mode !== null;
  const memory = (/** @type {string} */ name, /** @type {Bytes[]} */ [budget, ...measured]) =>
    row(name, hasPolicy && budget === null ? "auto" : size(budget), ...measured.map(size));
  const heads = ["", "Budget", "Now", "Peak"].map((name) => html("th", { scope: "col" }, name));
  return html(
    "table",
    { class: "mm-table" },
    html("tr", {}, ...heads),
    model.device !== "cpu" &&
      memory("VRAM", [model.vram_budget_bytes, model.held_device_bytes, model.peak_device_bytes]),
    memory("RAM", [model.ram_budget_bytes, model.held_ram_bytes, model.peak_ram_bytes]),
  );
}

/** @param {ModelEntry} model */
function modeSentence({ owner, mode, effective_mode, reason }) {
  if (owner === "comfyui" || owner === "scope") return `${reason}.`;
  if (!effective_mode) return `Its mode is ${mode}, and it is not loaded.`;
  if (mode === effective_mode) return `Its mode is ${mode}: ${reason}.`;
  return `Its mode is ${mode}. Its latest plan is ${effective_mode}, because ${reason}.`;
}

/** @param {ModelEntry} model */
function remarks(model) {
  const traffic = [
    model.disk_read_bytes ? `read ${size(model.disk_read_bytes)} from its file` : "",
    model.transferred_bytes ? `sent ${size(model.transferred_bytes)} to the GPU` : "",
    model.wait_seconds ? `waited ${duration(model.wait_seconds)} for weights` : "",
  ].filter(Boolean);
  const sentences = [
    model.host_copy_bytes &&
      `Its loader keeps a copy of ${size(model.host_copy_bytes)} besides, so it takes ${size(ramOf(model))} of RAM in all.`,
    traffic.length && `So far it has ${new Intl.ListFormat("en-GB").format(traffic)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** @param {ModelEntry} model */
function paging(model) {
  const list = new Intl.ListFormat("en-GB");
  const inexact = model.inexact_operations ?? [];
  const exact = (model.split_operations ?? []).filter((name) => !inexact.includes(name));
  const sentences = [
    model.paged_ram_bytes &&
      `Its activations did not fit, so they are paged through ${size(model.paged_ram_bytes)} of RAM.`,
    model.paged_bytes &&
      `So far paging has moved ${size(model.paged_bytes)} and cost ${duration(model.paged_wait_seconds ?? 0)} of waiting.`,
    exact.length && `It ran ${list.format(exact)} in pieces, which gives the same result.`,
    inexact.length &&
      `It ran ${list.format(inexact)} in pieces, which can change the last bits of the output.`,
  ];
  return sentences.filter(Boolean).join(" ");
}
