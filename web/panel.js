// The sidebar tab. It polls only while it can be seen.

import { api } from "../../scripts/api.js";
import { moves, nodeRuns } from "./activity.js";
import { memoryBars } from "./bars.js";
import { Budgets } from "./budgets.js";
import { html, show } from "./dom.js";
import { asGone, freeButton, modelCards } from "./models.js";
import { Notice } from "./notice.js";
import { PauseControl } from "./pause.js";
import { free, getHistory, getSettings, getStats } from "./server.js";
import { otherSettings, showProblems } from "./settings.js";
import { timeline } from "./timeline.js";

const POLL_MS = 1000;
const SPANS = [
  ["", "Last run"],
  ["60", "Last minute"],
  ["600", "Last 10 minutes"],
];

export class Panel {
  #notice = new Notice();
  #pause = new PauseControl();
  #problems = html("div", { class: "mm-problems", role: "alert", hidden: true });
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
  #body = html(
    "div",
    { class: "mm-body" },
    this.#problems,
    section("Budget for every workflow", this.#budgets.element),
    section("In use now", this.#bars),
    section("Timeline", this.#span, this.#timeline),
    section("Models", this.#models),
    section("What moved, and why", this.#moves),
    section("Nodes of the last run", this.#nodes),
    section("Settings", ...this.#settings.map((setting) => setting.element)),
  );
  #root = html(
    "div",
    { class: "mm-panel" },
    html(
      "header",
      { class: "mm-row" },
      html("h2", { class: "mm-name" }, "Memory"),
      this.#pause.button,
      freeButton("ram", "Offload all", "Moves every model from the GPU to RAM."),
      freeButton("release", "Release all", "Frees the RAM of every model too."),
    ),
    this.#pause.line,
    this.#body,
    this.#notice.element,
  );

  /** @type {Stats | null} */
  #stats = null;
  /** @type {MemoryHistory | null} null until the server has answered, and after it fails to */
  #history = null;
  #round = 0; // an answer to an earlier round is dropped
  #timer = 0;
  #isOnScreen = false;
  #isFreeing = false;
  // The host hands the same container to the next custom tab, without telling us.
  #successor = new MutationObserver(() => this.unmount());

  constructor() {
    this.#root.addEventListener("click", (event) => this.#clicked(event));
    this.#root.addEventListener("mouseleave", () => this.#body.style.removeProperty("--mm-shift"));
    this.#span.addEventListener("change", () => this.#draw());
    // The host spares only text fields its one-key shortcuts, but a list is typed into as well.
    this.#span.addEventListener("keydown", (event) => {
      if (!event.ctrlKey && !event.metaKey && !event.altKey) event.stopPropagation();
    });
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
    if (!this.#isOnScreen || !this.#root.isConnected || document.hidden) {
      return this.#notice.forget();
    }
    const asked = performance.now();
    const [stats, history, settings] = await Promise.all([
      getStats(),
      getHistory(this.#history),
      getSettings(),
    ]).catch(() => [null, null, null]);
    if (round !== this.#round) return;
    if (stats) this.#stats = { ...stats, models: this.#steady(stats.models) };
    if (stats) this.#pause.follow(stats, asked);
    this.#history = history;
    this.#root.classList.toggle("mm-offline", !stats);
    this.#notice.follow(stats, history);
    for (const setting of [...this.#budgets.settings, ...this.#settings]) {
      if (settings) setting.follow(settings, asked);
    }
    if (settings) showProblems(this.#problems, settings);
    this.#timer = setTimeout(() => this.#poll(), POLL_MS);
    this.#draw();
  }

  /**
   * While the pointer or the focus is on the cards, a model that has gone keeps its card, so that no
   * other takes its spot.
   * @param {ModelEntry[]} models
   */
  #steady(models) {
    const isInUse = this.#root.matches(":hover") || this.#models.matches(":focus-within");
    const shown = (isInUse && this.#stats?.models) || [];
    const byId = new Map(shown.map((model) => [model.id, asGone(model)]));
    for (const model of models) byId.set(model.id, model);
    return [...byId.values()];
  }

  #draw() {
    if (!this.#stats || !this.#history) return;
    const pointedAt = this.#models.querySelector(".mm-card:hover");
    const top = pointedAt?.getBoundingClientRect().top ?? 0;
    this.#budgets.draw(this.#stats);
    show(this.#bars, memoryBars(this.#stats));
    show(this.#models, modelCards(this.#stats));
    show(this.#timeline, timeline(this.#history, Number(this.#span.value) || null));
    show(this.#moves, moves(this.#history));
    show(this.#nodes, nodeRuns(this.#history));
    if (pointedAt) this.#keepAt(pointedAt, top);
  }

  /**
   * Scrolls by as much as what is above the card has grown or shrunk, and pads where it cannot.
   * @param {Element} card
   * @param {number} top
   */
  #keepAt(card, top) {
    const { style } = this.#body;
    this.#body.scrollTop += card.getBoundingClientRect().top - top;
    const shift = parseFloat(style.getPropertyValue("--mm-shift") || "0");
    style.setProperty("--mm-shift", `${shift + top - card.getBoundingClientRect().top}px`);
  }

  /** @param {MouseEvent} event */
  async #clicked({ target, detail }) {
    if (!(target instanceof HTMLElement) || !target.dataset.free) return;
    if (detail > 1 || this.#isFreeing) return; // the second press would answer that nothing moved
    this.#isFreeing = true;
    const { free: to, id } = target.dataset;
    const name = this.#stats?.models.find((model) => model.id === id)?.title ?? "every model";
    await this.#notice.tellOf(name, free(to, id));
    this.#isFreeing = false;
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
