// The settings' fields. The server keeps the values, so they hold with no browser open.

import { html, show } from "./dom.js";
import { changeSettings } from "./server.js";

const SAVED_SHOWN_MS = 4000;
const UNKNOWN = "unknown";
const REFUSING = "Until both budgets are known, a workflow runs only with a Memory Budget node.";

/** One field. It follows the server's value, except while it holds what the user has typed. */
export class Setting {
  #input = html("input", { type: "text", spellcheck: "false", autocomplete: "off" });
  #status = html("p", { role: "status" });
  #name;
  #label;
  #parse;
  #known = ""; // the server's value, as last seen
  #isEdited = false;
  #savedAt = -Infinity;

  /**
   * @param {keyof MemorySettings} name
   * @param {string} label
   * @param {string} hint
   * @param {(text: string) => string | number} parse
   */
  constructor(name, label, hint, parse = (text) => text) {
    this.#name = name;
    this.#label = label;
    this.#parse = parse;
    const words = html("span", {}, label, html("small", { class: "mm-muted" }, hint));
    this.element = html(
      "div",
      { class: "mm-setting", "data-setting": name },
      html("label", { class: "mm-row" }, words, this.#input),
      this.#status,
    );
    // What is typed replaces the value, as in ComfyUI's own fields on the canvas.
    this.#input.addEventListener("focus", () => this.#input.select());
    this.#input.addEventListener("input", () => (this.#isEdited = true));
    this.#input.addEventListener("blur", () => this.#save());
    this.#input.addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Enter" && !isComposing) this.#save();
    });
  }

  /**
   * @param {MemorySettings} settings
   * @param {number} asked when they were asked for: a save since then has outdated them
   */
  follow(settings, asked) {
    if (asked < this.#savedAt) return;
    const value = String(settings[this.#name] ?? "");
    this.#input.placeholder = value ? "" : UNKNOWN;
    const hasFocus = document.activeElement === this.#input;
    if (value !== this.#known && !(hasFocus && this.#isEdited)) {
      this.#take(value, "");
      if (hasFocus) this.#input.select();
    } else if (!this.#isEdited && asked > this.#savedAt + SAVED_SHOWN_MS) this.#say("");
  }

  /**
   * As if it had been typed.
   * @param {string} value
   */
  enter(value) {
    this.#input.value = value;
    this.#isEdited = true;
    return this.#save();
  }

  async #save() {
    if (!this.#isEdited) return;
    const typed = this.#input.value;
    try {
      const settings = await changeSettings({ [this.#name]: this.#parse(typed) });
      this.#savedAt = performance.now();
      if (this.#input.value === typed) this.#take(String(settings[this.#name]), "Saved.");
    } catch (error) {
      const cause = /** @type {Error} */ (error).message.replace(this.#name, this.#label);
      this.#say(`Not saved, so it is still ${this.#known || UNKNOWN}. ${cause}`, "mm-error");
    }
  }

  /**
   * @param {string} value
   * @param {string} status
   */
  #take(value, status) {
    this.#input.value = this.#known = value;
    this.#isEdited = false;
    this.#say(status);
  }

  /** @param {string} text */
  #say(text, style = "mm-muted") {
    this.#status.className = style;
    this.#status.textContent = text;
  }
}

/**
 * Shows what the server could not use of its settings file.
 * @param {HTMLElement} element
 * @param {MemorySettings} settings
 */
export function showProblems(element, { problems, vram_budget, ram_budget }) {
  const isRefusing = vram_budget === null || ram_budget === null;
  const texts = [...problems, ...(isRefusing ? [REFUSING] : [])];
  show(
    element,
    texts.map((text) => html("p", { class: "mm-error" }, text)),
  );
  element.hidden = !texts.length;
}

/**
 * What is not a number goes to the server as text, which refuses it in words.
 * @param {string} text
 */
function minutes(text) {
  const number = Number(text.replace(/,(?=\d{1,2}\s*$)/, "."));
  return Number.isFinite(number) ? number : text;
}

export function otherSettings() {
  return [
    new Setting(
      "idle_release_minutes",
      "Free the GPU when idle",
      "Models move to RAM after this many minutes without a run. 0 means never.",
      minutes,
    ),
    new Setting(
      "reserved_vram",
      "VRAM for other programs",
      "Budgets that are set to auto leave this much free, such as 2 GB or 10%.",
    ),
  ];
}
