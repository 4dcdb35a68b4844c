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
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: asText,
        })),
      ],
    },
  },
];
