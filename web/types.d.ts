// The host's two modules, and the server's answers as docs/http.md describes them.

declare module "*/scripts/app.js" {
  export const app: import("@comfyorg/comfyui-frontend-types").ComfyApp;
}

declare module "*/scripts/api.js" {
  export const api: import("@comfyorg/comfyui-frontend-types").ComfyApi;
}

type Bytes = number | null;
type GraphNode = import("@comfyorg/comfyui-frontend-types").ComfyApp["rootGraph"]["nodes"][number];

/** What ComfyUI adds to each node, and its published types leave out. */
interface HostAdditions {
  addDOMWidget(
    name: string,
    type: string,
    element: HTMLElement,
    options: import("@comfyorg/comfyui-frontend-types").DOMWidgetOptions<string> & {
      hideInPanel?: boolean;
    },
  ): { serialize?: boolean };
}

interface DeviceEntry {
  id: string;
  type: string;
  name: string | null;
  total_bytes: Bytes;
  free_bytes: Bytes;
  allocated_bytes: Bytes;
  reserved_bytes: Bytes;
  process_bytes: Bytes;
}

interface Tiers {
  device_bytes: number;
  ram_bytes: number;
  disk_bytes: number;
}

interface ModelEntry extends Tiers {
  id: string;
  name: string;
  title: string;
  kind: string;
  owner: string;
  node_id: string | null;
  device: string;
  mode: string | null;
  effective_mode: string | null;
  reason: string | null;
  vram_budget_bytes: Bytes;
  ram_budget_bytes: Bytes;
  total_bytes: number;
  held_device_bytes: Bytes;
  held_ram_bytes: Bytes;
  host_copy_bytes: Bytes;
  peak_device_bytes: Bytes;
  peak_ram_bytes: Bytes;
  transferred_bytes: Bytes;
  disk_read_bytes: Bytes;
  wait_seconds: number | null;
  paged_bytes: Bytes;
  paged_ram_bytes: Bytes;
  paged_wait_seconds: number | null;
  split_operations: string[] | null;
  inexact_operations: string[] | null;
  blocks: (Tiers & { name: string })[] | null;
}

interface BudgetEntry {
  source: "node" | "setting";
  outcome: "running" | "finished" | "stopped" | "cached";
  refusal: {
    text: string;
    offers: [setting: string, value: string][];
    has_stopped: boolean;
  } | null;
  vram_bytes: Bytes;
  ram_bytes: Bytes;
  peak_vram_bytes: Bytes;
  peak_ram_bytes: Bytes;
  scratch_bytes: number;
  written_bytes: number;
  notes: string[];
  cards: { device: string; vram_bytes: Bytes; peak_vram_bytes: number }[];
  absent_cards: string[];
  beyond: { name: string; bytes: number; memory: "vram" | "ram"; card: string | null }[];
  left_to_host: { name: string; reason: string }[];
}

interface PauseState {
  pause: "running" | "pausing" | "paused";
  pause_note: string | null;
}

interface Stats extends PauseState {
  budget?: BudgetEntry | null;
  deferred_budgets?: string[];
  pending_free: boolean;
  devices: DeviceEntry[];
  ram: { total_bytes: Bytes; available_bytes: Bytes; process_bytes: Bytes };
  models: ModelEntry[];
}

interface Sample {
  time: number;
  device_bytes: Bytes;
  ram_bytes: number;
}

interface StartedNode {
  node_id: string;
  class_type: string;
  title: string;
  prompt: number;
  start: number;
}

interface NodeRun extends StartedNode {
  end: number;
  finished: boolean;
  peak_device_bytes: Bytes;
  peak_ram_bytes: number;
  left_device_bytes: Bytes;
  left_ram_bytes: number;
  weights_device_bytes: Bytes;
  weights_ram_bytes: number;
}

interface Move {
  number: number;
  time: number;
  kind: string;
  text: string;
}

interface MemoryHistory {
  now: number;
  running: StartedNode | null;
  samples: Sample[];
  nodes: NodeRun[];
  events: Move[];
  late_frees: { time: number; text: string }[];
}

/** A value is null while the settings file leaves it unknown. */
interface MemorySettings {
  idle_release_minutes: number | null;
  reserved_vram: string | null;
  vram_budget: string | null;
  ram_budget: string | null;
  problems: string[];
}

interface Meter {
  id: string;
  total_bytes: number;
  used_bytes: number;
}

interface Outcome {
  node_id: string;
  class_type: string;
  inputs: Record<string, unknown>;
  upstream: Record<string, Record<string, unknown>>;
  text: string;
  is_refusal: boolean;
  offers: [input: string, value: string][];
}
