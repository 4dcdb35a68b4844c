// The button that pauses and resumes, and the line that says where the run stands.

import { html } from "./dom.js";
import { setPaused } from "./server.js";

const SAID = {
  running: "",
  pausing: "Pausing…",
  paused: "Paused. The GPU is free, and workflows wait until you resume.",
};
const HINT = "Stops the running workflow and frees the GPU. It resumes with the same result.";

export class PauseControl {
  button = html("button", { type: "button", class: "mm-button mm-pause", title: HINT }, "Pause");
  line = html("p", { class: "mm-paused", role: "status", hidden: true });
  #isPaused = false;
  #changedAt = -Infinity;

  constructor() {
    this.button.addEventListener("click", ({ detail }) => detail > 1 || this.#toggle());
  }

  async #toggle() {
    try {
      const state = await setPaused(!this.#isPaused);
      this.#changedAt = performance.now();
      this.follow(state, this.#changedAt);
    } catch (error) {
      this.#say(/** @type {Error} */ (error).message);
    }
  }

  /**
   * @param {PauseState} state
   * @param {number} asked when it was asked for: a press since then has outdated it
   */
  follow({ pause, pause_note }, asked) {
    if (asked < this.#changedAt) return;
    this.#isPaused = pause !== "running";
    const label = this.#isPaused ? "Resume" : "Pause";
    if (this.button.textContent !== label) this.button.textContent = label;
    const start = pause === "paused" ? "Paused." : SAID[pause];
    this.#say(pause_note ? `${start} ${pause_note}` : SAID[pause]);
  }

  /** @param {string} text */
  #say(text) {
    if (this.line.textContent !== text) this.line.textContent = text;
    this.line.hidden = !text;
  }
}
