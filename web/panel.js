// The sidebar tab. It polls only while it can be seen.

import { api } from "../../scripts/api.js";
import { moves, nodeRuns } from "./activity.js";
import { memoryBars } from "./bars.js";
import { Budgets } from "./budgets.js";
import { html, show } from "./dom.js";
import { freeButton, modelCards } from "./models.js";
import { free, getHistory, getSettings, getStats } from "./server.js";
import { otherSettings } from "./settings.js";
import { timeline } from "./timeline.js";

const POLL_MS = 1000;
const ANSWER_SHOWN_MS = 10_000;
const OFFLINE = "ComfyUI is not answering. These figures are old; trying again.";
const PENDING = "A prompt is running. The memory will be freed when it ends.";
const SPANS = [
  ["", "Last run"],
  ["60", "Last minute"],
  ["600", "Last 10 minutes"],
];

export class Panel {
  #notice = html("p", { class: "mm-notice", role: "status", hidden: true });
  #bars = html("div", { class: "mm-stack" });
  #models = html("div", { class: "mm-stack" });
  #timeline = html("div", { class: "mm-timeline" });
  #moves = html("div");
  #nodes = html("div");
  #budgets = new Budgets();
  #settings = otherSettings();
  #span = html(
    "select",
    { "aria-label": "Time span" },
    ...SPANS.map(([value, label]) => html("option", { value }, label)),
  );
  #root = html(
    "div",
    { class: "mm-panel" },
    html(
      "header",
      { class: "mm-row" },
      html("h2", { class: "mm-name" }, "Memory"),
      freeButton("ram", "Offload all", "Every model leaves the GPU and waits in RAM"),
      freeButton("release", "Release all", "Every model leaves RAM too"),
    ),
    html(
      "div",
      { class: "mm-body" },
      section("Budget for every workflow", this.#budgets.element),
      section("In use now", this.#bars),
      section("Timeline", this.#span, this.#timeline),
      section("Models", this.#models),
      section("What moved, and why", this.#moves),
      section("Nodes of the last run", this.#nodes),
      section("Settings", ...this.#settings.map((setting) => setting.element)),
    ),
    this.#notice,
  );

  /** @type {Stats | null} */
  #stats = null;
  /** @type {MemoryHistory | null} null until the server has answered, and after it fails to */
  #history = null;
  #isOffline = false;
  #answer = { text: "", until: 0 };
  #round = 0; // an answer to an earlier round is dropped
  #timer = 0;
  #isOnScreen = false;
  // The host hands the same container to the next custom tab, without telling us.
  #successor = new MutationObserver(() => this.unmount());

  constructor() {
    this.#root.addEventListener("click", (event) => this.#clicked(event));
    this.#span.addEventListener("change", () => this.#draw());
    document.addEventListener("visibilitychange", () => this.#poll());
    api.addEventListener("reconnected", () => {
      this.#history = null; // a restarted server has another history
      this.#poll();
    });
    new IntersectionObserver((entries) => {
      this.#isOnScreen = entries.at(-1)?.isIntersecting ?? false;
      this.#poll();
    }).observe(this.#root);
  }

  /** @param {HTMLElement} container */
  mount(container) {
    if (this.#root.parentElement === container) return;
    this.#successor.disconnect();
    container.replaceChildren(this.#root);
    this.#successor.observe(container, { childList: true });
    this.#history = null;
  }

  unmount() {
    this.#successor.disconnect();
    this.#root.remove();
  }

  async #poll() {
    const round = ++this.#round;
    clearTimeout(this.#timer);
    if (!this.#isOnScreen || !this.#root.isConnected || document.hidden) return;
    const asked = performance.now();
    const [stats, history, settings] = await Promise.all([
      getStats(),
      getHistory(this.#history),
      getSettings(),
    ]).catch(() => [null, null, null]);
    if (round !== this.#round) return;
    this.#stats = stats ?? this.#stats;
    this.#history = history;
    this.#isOffline = !stats;
    for (const setting of [...this.#budgets.settings, ...this.#settings]) {
      if (settings) setting.follow(settings, asked);
    }
    this.#timer = setTimeout(() => this.#poll(), POLL_MS);
    this.#draw();
  }

  #draw() {
    this.#drawNotice();
    if (!this.#stats || !this.#history) return;
    this.#budgets.draw(this.#stats);
    show(this.#bars, memoryBars(this.#stats));
    show(this.#models, modelCards(this.#stats));
    show(this.#timeline, timeline(this.#history, Number(this.#span.value) || null));
    show(this.#moves, moves(this.#history));
    show(this.#nodes, nodeRuns(this.#history));
  }

  #drawNotice() {
    const answer = Date.now() < this.#answer.until ? this.#answer.text : "";
    const text = this.#isOffline ? OFFLINE : this.#stats?.pending_free ? PENDING : answer;
    if (this.#notice.textContent !== text) this.#notice.textContent = text;
    this.#notice.hidden = !text;
    this.#root.classList.toggle("mm-offline", this.#isOffline);
  }

  /** @param {MouseEvent} event */
  async #clicked({ target }) {
    if (!(target instanceof HTMLElement) || !target.dataset.free) return;
    this.#answer = { text: "Freeing…", until: Infinity };
    this.#drawNotice();
    const text = await free(target.dataset.free, target.dataset.id).then(
      (answer) => answer.text ?? "",
      (error) => error.message,
    );
    this.#answer = { text, until: Date.now() + ANSWER_SHOWN_MS };
    await this.#poll();
  }
}

/**
 * @param {string} title
 * @param {Element[]} content
 */
function section(title, ...content) {
  return html("details", { open: true }, html("summary", {}, title), ...content);
}
