// This process's memory over time, with the nodes that ran.

import { html, svg } from "./dom.js";
import { clock, duration, nodeName, size } from "./format.js";

const WIDTH = 1000;
const HEIGHT = 100;
const REST_SECONDS = 60;
const LABELLED_FROM = 0.14; // of the width

/** @typedef {{from: number, to: number}} Span */
/** @typedef {StartedNode & {end: number, isRunning?: boolean}} Band */

/**
 * @param {MemoryHistory} history
 * @param {number | null} seconds how far back to look; null for the last run
 */
export function timeline(history, seconds) {
  const span = seconds ? { from: history.now - seconds, to: history.now } : lastRun(history);
  /** @type {Band[]} */
  const bands = history.nodes.filter(({ start, end }) => end > span.from && start < span.to);
  if (history.running) bands.push({ ...history.running, end: history.now, isRunning: true });
  const samples = samplesIn(history.samples, span);
  const hasDevice = samples.some((sample) => sample.device_bytes !== null);
  const status = history.running
    ? html("b", { class: "mm-name mm-running" }, `Running ${nodeName(history.running)}`)
    : html("span", { class: "mm-name" }, duration(span.to - span.from));
  return [
    ...(hasDevice ? [chart("device", "VRAM", samples, bands, span)] : []),
    chart("ram", "RAM", samples, bands, span),
    html("div", { class: "mm-strip" }, ...bands.map((band) => bandLabel(band, span))),
    html(
      "div",
      { class: "mm-row mm-axis mm-muted" },
      html("span", {}, clock(span.from)),
      status,
      html("span", {}, clock(span.to)),
    ),
  ];
}

/**
 * @param {MemoryHistory} history
 * @returns {Span}
 */
function lastRun({ running, nodes, now }) {
  const last = running ?? nodes.at(-1);
  if (!last) return { from: now - REST_SECONDS, to: now };
  const start = (nodes.find(({ prompt }) => prompt === last.prompt) ?? last).start;
  const end = running ? now : (nodes.at(-1)?.end ?? now);
  const margin = Math.max((end - start) * 0.03, 0.01);
  return { from: start - margin, to: running ? now : end + margin };
}

/**
 * A steady figure is not sampled again, so the last sample before the span holds at its start.
 * @param {Sample[]} samples
 * @param {Span} span
 */
function samplesIn(samples, { from, to }) {
  const before = samples.findLast(({ time }) => time <= from);
  const inside = samples.filter(({ time }) => time > from && time <= to);
  return before ? [before, ...inside] : inside;
}

/**
 * From 0 at the span's start to 1 at its end.
 * @param {number} time
 * @param {Span} span
 */
function place(time, { from, to }) {
  return Math.min(Math.max((time - from) / (to - from), 0), 1);
}

/**
 * @param {"device" | "ram"} tier
 * @param {string} label
 * @param {Sample[]} samples
 * @param {Band[]} bands
 * @param {Span} span
 */
function chart(tier, label, samples, bands, span) {
  const values = samples.map((sample) => sample[`${tier}_bytes`] ?? 0);
  const peak = Math.max(...values, 0);
  const x = (/** @type {number} */ time) => (place(time, span) * WIDTH).toFixed(1);
  const y = (/** @type {number} */ bytes) =>
    (HEIGHT * (1 - (0.92 * bytes) / (peak || 1))).toFixed(1);
  const steps = samples.map(({ time }, index) => `H${x(time)}V${y(values[index])}`).join("");
  const left = x(samples[0]?.time ?? span.to);
  const line = `M${left} ${y(values[0] ?? 0)}${steps}H${WIDTH}`;
  const shades = bands.map((band) =>
    svg(
      "rect",
      {
        class: band.isRunning ? "mm-band mm-band-running" : "mm-band",
        x: x(band.start),
        width: ((place(band.end, span) - place(band.start, span)) * WIDTH).toFixed(1),
        height: HEIGHT,
      },
      svg("title", {}, bandHint(band)),
    ),
  );
  const caption = `${label} used by ComfyUI`;
  return html(
    "div",
    { class: `mm-chart mm-chart-${tier}` },
    html(
      "div",
      { class: "mm-row mm-muted" },
      html("span", { class: "mm-name" }, caption),
      html("span", { class: "mm-figure" }, `peak ${size(peak)}`),
    ),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-label": caption },
      svg("path", { class: "mm-area", d: `${line}V${HEIGHT}H${left}Z` }),
      svg("path", { class: "mm-line", d: line }),
      ...shades,
    ),
  );
}

/** @param {Band} band */
function bandHint(band) {
  return `${nodeName(band)}: ${duration(band.end - band.start)}`;
}

/**
 * @param {Band} band
 * @param {Span} span
 */
function bandLabel(band, span) {
  const left = place(band.start, span);
  const width = place(band.end, span) - left;
  return html(
    "span",
    {
      class: band.isRunning && "mm-band-running",
      style: `left: ${100 * left}%; width: ${100 * width}%`,
      title: bandHint(band),
    },
    width >= LABELLED_FROM && band.title,
  );
}
