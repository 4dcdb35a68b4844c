// Registers the panel, the meter, and the additions to our own nodes.

import { app } from "../../scripts/app.js";
import { addBox } from "./boxes.js";
import { html } from "./dom.js";
import { isOurs } from "./graph.js";
import { followMode } from "./inputs.js";
import { TopBarMeter } from "./meter.js";
import { followOutcomes, graphLoaded } from "./outcomes.js";
import { Panel } from "./panel.js";
import { queueAfterChanges } from "./server.js";

const TAB = "memory-mode";
const METER_SETTING = /** @type {any} */ ("MemoryMode.ShowMeter"); // the types list the host's own

const meter = new TopBarMeter(() =>
  app.extensionManager.command.execute(`Workspace.ToggleSidebarTab.${TAB}`),
);

app.registerExtension({
  name: "MemoryMode",
  settings: [
    {
      id: METER_SETTING,
      category: ["Memory Mode", "Top bar", "Meter"],
      name: "Show the memory meter in the top bar",
      type: "boolean",
      defaultValue: true,
      onChange: (isWanted) => meter.setWanted(Boolean(isWanted)),
    },
  ],

  setup() {
    for (const sheet of ["panel.css", "outside.css"]) {
      const href = new URL(sheet, import.meta.url).href;
      document.head.append(html("link", { rel: "stylesheet", href }));
    }
    const panel = new Panel();
    app.extensionManager.registerSidebarTab({
      id: TAB,
      type: "custom",
      icon: "pi pi-microchip",
      title: "Memory",
      tooltip: "Where the memory went, and why",
      render: (container) => panel.mount(container),
      destroy: () => panel.unmount(),
    });
    app.menu.settingsGroup.element.before(meter.element);
    followOutcomes();
    queueAfterChanges();
  },

  nodeCreated(node) {
    if (!isOurs(node)) return;
    followMode(node);
    addBox(node);
  },

  afterConfigureGraph: graphLoaded,
});
