// The runs' settings, side by side.

import { runs } from "./data.js";
import { asText, colourOf, fill, h, linkTo, swatch } from "./dom.js";

const MOST_DIFFERENCES = 8; // on the first page

const settingNames = () => [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
const differs = (name) => name !== "out" && new Set(runs.map((run) => JSON.stringify(run.settings[name]))).size > 1;

function settingsTable(names) {
  const cell = (value) => (value === undefined ? h("td.muted", "not set") : h("td", asText(value)));
  return h(
    "div.scrolls",
    h(
      "table.settings",
      { style: { "--runs": runs.length } },
      h(
        "thead",
        h(
          "tr",
          h("th", "Setting"),
          runs.map((run) => h("th", swatch(colourOf(run.index)), run.name)),
        ),
      ),
      h(
        "tbody",
        names.map((name) =>
          h(
            differs(name) ? "tr.differs" : "tr",
            h("th", name),
            runs.map((run) => cell(run.settings[name])),
          ),
        ),
      ),
    ),
  );
}

export function differences() {
  const names = settingNames().filter(differs);
  return h(
    "section.card.differences",
    h("h3", "How the runs differ"),
    names.length ? settingsTable(names.slice(0, MOST_DIFFERENCES)) : h("p.muted", "Their settings are the same."),
    names.length > MOST_DIFFERENCES &&
      h("a", { href: linkTo({ page: "settings" }) }, `All ${names.length} differences`),
  );
}

export function settingsPage() {
  const card = h("section.card");
  return {
    element: card,
    update: () => fill(card, settingsTable(settingNames().sort((a, b) => differs(b) - differs(a)))),
  };
}
