// Figures as the server words them. Units are powers of 1024.

const UNITS = ["B", "KB", "MB", "GB", "TB"];
const UNKNOWN = "–";

/** @param {Bytes} bytes */
export function size(bytes) {
  if (bytes === null) return UNKNOWN;
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${UNITS[power]}`;
}

/** @param {number} bytes */
export function change(bytes) {
  return `${bytes < 0 ? "−" : "+"}${size(Math.abs(bytes))}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds <= 0.999) return `${Math.ceil(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds / 60)} min`;
}

/** @param {number} time */
export function clock(time) {
  return new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
}

/** @param {StartedNode} node */
export function nodeName(node) {
  return `${node.title} #${node.node_id}`;
}

// Green and blue are left out: they stand for the GPU and RAM.
const MODEL_COLOURS = ["#f0913a", "#a877ee", "#e8628c", "#35b4cf", "#d1b52c", "#b5745a", "#8bb83a"];

/**
 * A model keeps its colour for as long as it lives.
 * @param {ModelEntry} model
 */
export function colourOf(model) {
  return MODEL_COLOURS[Number(model.id.replace(/\D/g, "")) % MODEL_COLOURS.length];
}

/** @type {Record<string, string>} */
const KINDS = { model: "diffusion model", clip: "text encoder", vae: "VAE" };

/** @param {ModelEntry} model */
export function kindOf(model) {
  return KINDS[model.kind] ?? model.kind;
}

/**
 * All the RAM that a model takes, with the copy that its loader keeps.
 * @param {ModelEntry} model
 */
export function ramOf(model) {
  return (model.held_ram_bytes ?? 0) + (model.host_copy_bytes ?? 0);
}

/**
 * A part that is there never reads as 0%, nor an incomplete one as 100%.
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  if (!part || part >= whole) return part ? "100%" : "0%";
  const rounded = Math.round((100 * part) / whole);
  return rounded < 1 ? "under 1%" : rounded > 99 ? "over 99%" : `${rounded}%`;
}
