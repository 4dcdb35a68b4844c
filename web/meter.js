// The live meter in the top bar. The server pushes changes, so nothing polls.

import { api } from "../../scripts/api.js";
import { html, show } from "./dom.js";
import { size } from "./format.js";
import { openMeterSocket } from "./server.js";

const NEARLY_FULL = 0.92;

export class TopBarMeter {
  element = html("button", { type: "button", class: "mm-meter", hidden: true });
  /** @type {WebSocket | null} */
  #socket = null;
  #isWanted = false;

  /** @param {() => void} onClick */
  constructor(onClick) {
    this.element.addEventListener("click", onClick);
    document.addEventListener("visibilitychange", () => this.#connect());
    // The host sends a status whenever its own socket opens, so this follows a restart.
    api.addEventListener("status", ({ detail }) => detail && this.#connect());
  }

  /** @param {boolean} isWanted */
  setWanted(isWanted) {
    this.#isWanted = isWanted;
    if (!isWanted) this.element.hidden = true;
    this.#connect();
  }

  #connect() {
    if (!this.#isWanted || document.hidden) {
      this.#socket?.close();
      this.#socket = null;
    } else if (!this.#socket) {
      const socket = (this.#socket = openMeterSocket());
      socket.addEventListener("message", ({ data }) => this.#draw(JSON.parse(data)));
      socket.addEventListener("close", () => {
        if (this.#socket !== socket) return;
        this.#socket = null;
        this.element.classList.add("mm-offline");
      });
    }
  }

  /** @param {Meter[]} meters */
  #draw(meters) {
    const nameOf = (/** @type {Meter} */ { id }) =>
      id === "ram" ? "RAM" : meters.length > 2 ? id : "VRAM";
    const rows = meters.flatMap((meter) => {
      const share = meter.used_bytes / meter.total_bytes;
      const tier = share > NEARLY_FULL ? "full" : meter.id === "ram" ? "ram" : "device";
      const level = html("i", { class: `mm-tier-${tier}`, style: `width: ${100 * share}%` });
      return [
        html("span", { class: "mm-muted" }, nameOf(meter)),
        html("span", { class: "mm-bar" }, level),
        html("span", { class: "mm-figure", "data-memory": meter.id }, size(meter.used_bytes)),
      ];
    });
    show(this.element, rows);
    const lines = meters.map(
      (m) => `${nameOf(m)}: ${size(m.used_bytes)} of ${size(m.total_bytes)}`,
    );
    this.element.title = [...lines, "Click to see where it went."].join("\n");
    this.element.classList.remove("mm-offline");
    this.element.hidden = !this.#isWanted;
  }
}
