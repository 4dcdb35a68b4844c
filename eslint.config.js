import js from "@eslint/js";
import globals from "globals";

const asText = "Names come from users: build elements with dom.js, so that text stays text.";

export default [
  js.configs.recommended,
  {
    files: ["web/**/*.js"],
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      "no-eval": "error",
      "no-restricted-syntax": [
        "error",
        {
          selector: "AssignmentExpression > MemberExpression.left[property.name=/^on[a-z]+$/]",
          message: "Use addEventListener: a handler that returns false swallows the key or click.",
        },
      ],
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: asText,
        })),
        {
          property: "link",
          message: "Newer frontends deprecate a slot's link. Use node.isInputConnected(slot).",
        },
      ],
    },
  },
];
