// The line at the foot of the panel, which says what came of a press of Offload or Release.

import { html } from "./dom.js";

const SHOWN_MS = 15_000;
const OFFLINE = "ComfyUI is not answering, so these figures are old. The panel keeps trying.";

export class Notice {
  element = html("p", { class: "mm-notice", role: "status", hidden: true });
  #answer = { text: "", until: 0 };
  /** @type {Set<string>} the models whose freeing waits for the run to end */
  #waiting = new Set();
  /** @type {number | null} the server's time up to which late answers have been shown */
  #toldUntil = null;

  /**
   * @param {string} name
   * @param {Promise<{text?: string}>} request
   */
  async tellOf(name, request) {
    this.#answer = { text: `Freeing ${name}…`, until: Infinity };
    this.#show(this.#answer.text);
    const text = await request.then(
      (answer) => answer.text,
      (error) => `Could not free ${name}. ${error.message}`,
    );
    if (text === undefined) this.#waiting.add(name);
    if (text) this.#answer = { text, until: Date.now() + SHOWN_MS };
    else if (this.#answer.until === Infinity) this.#answer.until = 0;
  }

  /**
   * @param {Stats | null} stats null if the server did not answer
   * @param {MemoryHistory | null} history
   */
  follow(stats, history) {
    if (!stats || !history) return this.#show(OFFLINE);
    const since = (this.#toldUntil ??= history.now);
    const late = history.late_frees.filter(({ time }) => time > since);
    if (late.length) {
      this.#toldUntil = Math.max(...late.map(({ time }) => time));
      this.#answer = { text: late.map(({ text }) => text).join(" "), until: Date.now() + SHOWN_MS };
      this.#waiting.clear();
    }
    if (!stats.pending_free || late.length) {
      return this.#show(Date.now() < this.#answer.until ? this.#answer.text : "");
    }
    const names = new Intl.ListFormat("en-GB").format(this.#waiting) || "memory";
    this.#show(`A workflow is running, so ${names} will be freed when it ends.`);
  }

  /** What happens while the panel cannot be seen is not news when it is opened again. */
  forget() {
    this.#toldUntil = null;
    this.#answer.until = 0;
    this.#show("");
  }

  /** @param {string} text */
  #show(text) {
    if (this.element.textContent !== text) this.element.textContent = text;
    this.element.hidden = !text;
  }
}
