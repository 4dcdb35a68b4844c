// Finds our nodes in a workflow, inside subgraphs too.

import { app } from "../../scripts/app.js";

/**
 * A node where a run meets it. One that is inside a subgraph has a place for each copy of that.
 * @typedef {object} Place
 * @property {string} id as a prompt has it, which inside a subgraph is a path such as `12:3`
 * @property {GraphNode} node
 * @property {GraphNode[]} outer the subgraph nodes around it, outermost first
 */

/** @param {GraphNode} node */
export function isOurs(node) {
  return node.comfyClass?.startsWith("MemoryMode") ?? false;
}

/**
 * @param {GraphNode[]} nodes
 * @param {GraphNode[]} outer
 * @returns {Place[]}
 */
export function allPlaces(nodes = app.rootGraph.nodes, outer = []) {
  return nodes.flatMap((node) => {
    if (outer.includes(node)) return []; // a saved subgraph can contain itself
    const path = [...outer, node];
    if (node.isSubgraphNode()) return allPlaces(node.subgraph.nodes, path);
    return [{ id: path.map(({ id }) => id).join(":"), node, outer }];
  });
}

export const ourPlaces = () => allPlaces().filter(({ node }) => isOurs(node));

/**
 * The widget that gives an input its value. For a promoted input, that is the subgraph node's.
 * @param {Omit<Place, "id">} place
 * @param {string} name
 * @returns {{node: GraphNode, widget: NonNullable<GraphNode["widgets"]>[number]} | undefined}
 */
export function widgetFor({ node, outer }, name) {
  const slot = node.findInputSlot(name);
  const [input, around] = [node.inputs[slot], outer.at(-1)];
  if (!input || !node.isInputConnected(slot)) {
    const widget = (input && node.getWidgetFromSlot(input)) ?? widgetNamed(node, name);
    return widget && { node, widget };
  }
  if (!around?.isSubgraphNode()) return undefined; // another node gives the value
  // `node.getInputLink` will not do: on a subgraph's node it answers for an output.
  const promoted = around.subgraph.inputs.find((socket) =>
    socket.getLinks().some((link) => link.target_id === node.id && link.target_slot === slot),
  );
  if (!promoted) return undefined;
  return widgetFor({ node: around, outer: outer.slice(0, -1) }, promoted.name);
}

/**
 * @param {GraphNode} node
 * @param {string} name
 */
function widgetNamed(node, name) {
  return node.widgets?.find((widget) => widget.name === name);
}
