// The frame around every page, the choice of page, and the watch for new steps.

import { isReport, refresh, runs } from "./data.js";
import { colourOf, fill, h, hideTip, linkTo, readRoute, swatch } from "./dom.js";
import { episodePage } from "./episode.js";
import { listPage } from "./list.js";
import { overviewPage } from "./overview.js";
import { settingsPage } from "./settings.js";

const POLL_MS = 2000;
const REST = 10; // times as long as a look took, so that watching a long run takes little from its training
const PAGES = new Map([
  ["episodes", listPage],
  ["episode", episodePage],
  ["group", episodePage],
  ["task", episodePage],
  ["settings", settingsPage],
]);
const trouble = h("p.trouble", { role: "alert", hidden: true });
const scrolled = new Map(); // how far down each address was when it was left
let shownPage;

/** Say why, where some work fails. */
async function attempt(work) {
  try {
    await work;
  } catch (error) {
    const gone = error instanceof TypeError && /fetch|load failed/i.test(error.message);
    fill(
      trouble,
      gone
        ? "The server does not answer, so this page stands still. Is burnish view still running?"
        : `This could not be shown. ${error.message}`,
    );
    Object.assign(trouble, { hidden: false, gone });
    if (!gone) reportError(error);
  }
}

function runChip(run) {
  const { steps, method, kind } = run.settings;
  const step = `step ${run.train.step.at(-1) ?? 0}${steps ? ` of ${steps}` : ""}`;
  const about = [method ?? kind, step].filter(Boolean).join(" · ");
  return h(
    "div.chip",
    { title: run.settings.model },
    swatch(colourOf(run.index)),
    h("b", run.name),
    h("span.muted", about),
    h(`span.tag.${run.status}`, run.status),
  );
}

function drawHeader() {
  const { page, run: named } = readRoute();
  const run = runs.find(({ name }) => name === named)?.name;
  const current = !PAGES.has(page) ? "" : page === "settings" ? page : "episodes";
  const tab = (name, label) =>
    h("a", { href: linkTo({ page: name || "overview", run }), "aria-current": name === current && "page" }, label);
  const tabs = h("nav.tabs", tab("", "Overview"), tab("episodes", "Episodes"), tab("settings", "Settings"));
  fill(document.querySelector("header"), h("span.brand", "burnish"), tabs, h("div.chips", runs.map(runChip)), trouble);
  document.title = `${runs.map((each) => each.name).join(", ")} · burnish`;
}

/** An address names its run, so that it opens the same one whichever others are open, and in whatever order. */
function pageOf(route) {
  const run = route.run == null ? runs[0] : runs.find(({ name }) => name === route.run);
  const make = PAGES.get(route.page) ?? overviewPage;
  if (run || make === overviewPage || make === settingsPage) return make(route, run, attempt);
  const open = runs.map(({ name }) => name).join(", ");
  return { element: h("p.empty", `This address is of the run ${route.run}, but those open are ${open}.`), update() {} };
}

async function openPage() {
  const route = readRoute();
  const place = history.state?.visited && scrolled.get(location.hash); // Back and Forward return to where it was.
  history.replaceState({ visited: true }, "");
  hideTip();
  trouble.hidden = true;
  drawHeader();
  const page = (shownPage = pageOf(route));
  fill(document.querySelector("main"), shownPage.element);
  scrollTo(0, 0);
  await page.update();
  if (place && page === shownPage) scrollTo(0, place);
}

async function poll() {
  const changed = await refresh();
  const recovered = trouble.gone;
  if (recovered) Object.assign(trouble, { hidden: true, gone: false });
  if (!shownPage) attempt(openPage());
  else if (changed || recovered) attempt((async () => (drawHeader(), shownPage.update()))());
}

history.scrollRestoration = "manual"; // The browser would scroll before the page is drawn.
addEventListener("hashchange", ({ oldURL }) => {
  scrolled.set(new URL(oldURL).hash, scrollY);
  if (shownPage) attempt(openPage());
});
fill(document.querySelector("header"), trouble);
if (isReport) attempt(openPage());
while (!isReport) {
  const began = performance.now();
  if (!document.hidden || !shownPage) await attempt(poll());
  await new Promise((resume) => setTimeout(resume, Math.max(POLL_MS, REST * (performance.now() - began))));
}
