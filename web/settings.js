// The two settings. The server keeps them, so they hold with no browser open.

import { html } from "./dom.js";
import { changeSettings, getSettings } from "./server.js";

export class SettingsForm {
  #minutes = html("input", { name: "idle_release_minutes", type: "number", min: 0, step: "any" });
  #reserve = html("input", { name: "reserved_vram", type: "text", spellcheck: "false" });
  #status = html("p", { role: "status" });

  element = html(
    "div",
    { class: "mm-settings" },
    field(this.#minutes, "Free the GPU when idle", "After this many minutes; 0 is never"),
    field(this.#reserve, "VRAM for other programs", "Left free by auto budgets: 2 GB, 10%"),
    this.#status,
  );

  constructor() {
    this.#minutes.onchange = () =>
      this.#save({ idle_release_minutes: Number(this.#minutes.value) });
    this.#reserve.onchange = () => this.#save({ reserved_vram: this.#reserve.value });
  }

  async load() {
    const settings = await getSettings();
    this.#minutes.value = String(settings.idle_release_minutes);
    this.#reserve.value = settings.reserved_vram;
    this.#status.textContent = "";
  }

  /** @param {Partial<MemorySettings>} changes */
  async #save(changes) {
    try {
      await changeSettings(changes);
      this.#status.className = "mm-muted";
      this.#status.textContent = "Saved.";
    } catch (error) {
      this.#status.className = "mm-error";
      this.#status.textContent = error instanceof Error ? error.message : String(error);
    }
  }
}

/**
 * @param {HTMLInputElement} input
 * @param {string} label
 * @param {string} hint
 */
function field(input, label, hint) {
  const words = html("span", {}, label, html("small", { class: "mm-muted" }, hint));
  return html("label", { class: "mm-row" }, words, input);
}
