// The pack's routes.

import { api } from "../../scripts/api.js";

const PATIENCE_MS = 10_000;
// A record can be stamped just before an answer and stored just after it.
const OVERLAP_SECONDS = 2;
const KEPT = { samples: 1200, nodes: 500, events: 500 };

/**
 * @param {string} route
 * @param {object} [body]
 */
async function call(route, body) {
  const options = body
    ? {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(body),
      }
    : { signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await api.fetchApi(`/memory_mode/${route}`, options).catch(() => {
    throw new Error("ComfyUI is not answering. Check that it is running, then try again.");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Error(answer?.error ?? `ComfyUI answered with status ${response.status}.`);
}

/** @returns {Promise<Stats>} */
export const getStats = () => call("stats");

/**
 * @param {string} workflow
 * @returns {Promise<Outcome[]>}
 */
export const getResults = (workflow) => call(`results?workflow=${encodeURIComponent(workflow)}`);

/** @returns {Promise<MemorySettings>} */
export const getSettings = () => call("settings");

/** @type {Promise<unknown>} settled once every change so far has its answer */
let changing = Promise.resolve();

/**
 * One at a time, since requests can overtake each other.
 * @param {Partial<MemorySettings>} changes
 * @returns {Promise<MemorySettings>}
 */
export function changeSettings(changes) {
  const answer = changing.then(() => call("settings", changes));
  changing = answer.catch(() => null);
  return answer;
}

/**
 * A click on Run also saves the budget that was being typed, and the prompt must not get there
 * first. The host has no hook that can make it wait.
 */
export function queueAfterChanges() {
  const { queuePrompt } = api;
  api.queuePrompt = async function (...given) {
    await changing;
    return queuePrompt.apply(this, given);
  };
}

/**
 * @param {string} to
 * @param {string} [model]
 * @returns {Promise<{text?: string}>}
 */
export const free = (to, model) => call("free", { to, model });

/**
 * @param {boolean} paused
 * @returns {Promise<PauseState>}
 */
export const setPaused = (paused) => call("pause", { paused });

/**
 * Fetches only what `known` lacks.
 * @param {MemoryHistory | null} known
 * @returns {Promise<MemoryHistory>}
 */
export async function getHistory(known) {
  if (!known) return call("history");
  const since = known.now - OVERLAP_SECONDS;
  /** @type {MemoryHistory} */
  const fresh = await call(`history?since=${since}`);
  const samples = [...known.samples.filter(({ time }) => time <= since), ...fresh.samples];
  const nodes = [...known.nodes.filter(({ end }) => end <= since), ...fresh.nodes];
  const events = [...known.events.filter(({ time }) => time <= since), ...fresh.events];
  return {
    ...fresh,
    samples: samples.slice(-KEPT.samples),
    nodes: nodes.slice(-KEPT.nodes),
    events: events.slice(-KEPT.events),
  };
}

export function openMeterSocket() {
  const address = new URL(api.apiURL("/memory_mode/meter"), location.href);
  address.protocol = address.protocol.replace("http", "ws");
  return new WebSocket(address);
}
