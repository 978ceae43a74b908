// The table of episodes. It shows the newest at once, and fills while older steps are read.

import { clip, gist } from "./conversation.js";
import { batchOf, batchesOf, readEpisodes, readRows, runs, stepOf } from "./data.js";
import { amendRoute, asText, counted, figure, fill, h, isNumber, linkTo, mean, signed } from "./dom.js";

const PAGE_ROWS = 50;
const GIST_LENGTH = 300;
const COLUMNS = {
  step: "Step",
  task_id: "Task",
  label: "Label",
  reward: "Reward",
  loss: "Loss",
  margin: "Margin",
  cross_entropy: "Cross-entropy",
  advantage: "Advantage",
  length: "Length",
  turns: "Turns",
  outcome: "Outcome",
};
const OUTCOMES = ["finished", "truncated", "failed", "dropped"];

export function outcomeTag({ outcome, failure, dropped }) {
  const kind = dropped ? "dropped" : (OUTCOMES.find((each) => each === outcome) ?? "");
  return h(`span.tag.${kind}`, dropped ? `dropped: ${dropped}` : failure ? `failed: ${failure}` : String(outcome));
}

/** The part of an address that says which episodes the table holds, and in what order. */
export function tableOf({ set, search, from, to, least, most, outcome, domain, sort }) {
  return { set: set || "step", search, from, to, least, most, outcome, domain, sort: sort || "-step" };
}

/** Yields the table's rows so far, all the rows that were read, and the share of the batches that has been read. */
export async function* tableRows(run, table) {
  const batches = batchesOf(run, table.set).filter((batch) => within(stepOf(batch), table.from, table.to));
  for await (const [rows, share] of readRows(run, batches, table.search)) {
    const passed = rows.filter((row) => passes(row, table));
    yield [ordered(passed, table.sort), rows, share];
  }
}

/** The address of the table's page that holds the row at some place, with that row marked. */
export const linkToRow = (run, table, place, id) =>
  linkTo({ page: "episodes", run: run.name, ...table, skip: place - (place % PAGE_ROWS) || "", at: id });

export function listPage(route, run, attempt) {
  route.run = run.name;
  const [summary, table, pager, domains] = [h("p.summary"), h("div.scrolls"), h("div.pager"), h("span")];
  const gists = new Map();
  // Only evaluations have clips.
  route.set ||= run.settings.kind === "diffusion" && batchesOf(run, "eval").length ? "eval" : "step";
  let [turn, drawn, toMarked, typing, inTable] = [0, 0, true];

  function change(changes) {
    amendRoute(Object.assign(route, { skip: "", at: "" }, changes));
    attempt(update());
  }

  async function update() {
    const mine = ++turn;
    for await (const [rows, all, share] of tableRows(run, tableOf(route))) {
      if (mine !== turn || !table.isConnected) return;
      drawDomains(all);
      await draw(rows, share);
    }
    if (toMarked) table.querySelector("tr.marked")?.scrollIntoView({ block: "center" });
    toMarked = false;
  }

  function drawDomains(rows) {
    const names = [...new Set([route.domain, ...rows.map((row) => row.domain)])].filter(Boolean).sort();
    if (names.length && names.length + 1 !== domains.querySelectorAll("option").length) {
      fill(domains, select("domain", "Domain", [["", "Any domain"], ...names.map((name) => [name, name])]));
    }
  }

  async function draw(rows, share) {
    const mine = ++drawn;
    const skip = Math.max(Math.min(Number(route.skip) || 0, Math.floor((rows.length - 1) / PAGE_ROWS) * PAGE_ROWS), 0);
    const shown = rows.slice(skip, skip + PAGE_ROWS);
    const keyOf = (id) => `${id} ${run.batches[batchOf(id)]}`;
    const missing = shown.map((row) => row.id).filter((id) => !gists.has(keyOf(id)));
    for (const episode of await readEpisodes(run, missing)) {
      if (episode)
        gists.set(keyOf(episode.id), {
          texts: gist(episode).map((text) => text.slice(0, GIST_LENGTH)),
          film: episode.clip,
        });
    }
    if (mine !== drawn) return;
    fill(summary, summaryOf(run, rows, share));
    const wanted = JSON.stringify([tableOf(route), route.at, shown.map((row) => keyOf(row.id)), !rows.length && share]);
    if (wanted !== inTable) {
      // rows that are replaced would lose a click, or the text that is selected
      const texts = shown.map((row) => gists.get(keyOf(row.id)));
      fill(
        table,
        rows.length
          ? episodeTable(run, shown, texts, route, change)
          : share === 1 && h("p.empty", "No episode matches."),
      );
      inTable = wanted;
    }
    const turnTo = (label, to) =>
      h("button", { disabled: to < 0 || to >= rows.length, onclick: () => change({ skip: to || "" }) }, label);
    fill(
      pager,
      rows.length > PAGE_ROWS && [
        turnTo("Previous", skip - PAGE_ROWS),
        `${skip + 1} to ${skip + shown.length}`,
        turnTo("Next", skip + PAGE_ROWS),
      ],
    );
  }

  function select(name, label, options, onchange = ({ target }) => change({ [name]: target.value })) {
    return h(
      "select",
      { "aria-label": label, onchange },
      options.map(([value, text]) => h("option", { value, selected: String(value) === route[name] }, text)),
    );
  }

  function input(name, type, placeholder, label = placeholder) {
    const oninput = ({ target }) => {
      route[name] = target.value;
      clearTimeout(typing);
      typing = setTimeout(() => table.isConnected && change({}), 200);
    };
    return h("input", {
      type,
      placeholder,
      "aria-label": label,
      step: type === "number" && "any",
      value: route[name],
      oninput,
    });
  }

  const filters = h(
    "div.filters",
    runs.length > 1 &&
      select(
        "run",
        "Run",
        runs.map((each) => [each.name, each.name]),
        ({ target }) => (location.hash = linkTo({ ...route, run: target.value, skip: "", at: "" })),
      ),
    select("set", "Training or evaluation", [
      ["step", "Training"],
      ["eval", "Evaluation"],
    ]),
    input("search", "search", "Search tasks, replies and errors"),
    h("span.range", "Steps", input("from", "number", "from", "From step"), input("to", "number", "to", "To step")),
    run.scored &&
      !run.from_data &&
      h(
        "span.range",
        "Reward",
        input("least", "number", "min", "Least reward"),
        input("most", "number", "max", "Most reward"),
      ),
    select("outcome", "Outcome", [["", "Any outcome"], ...OUTCOMES.map((name) => [name, name])]),
    domains,
  );
  return { element: [filters, h("section.card", summary, table, pager)], update };
}

const within = (value, least, most) => (!least || value >= Number(least)) && (!most || value <= Number(most));

function passes(row, { least, most, outcome, domain }) {
  const fits = !outcome || (outcome === "dropped" ? row.dropped : row.outcome === outcome);
  return fits && within(row.reward, least, most) && (!domain || row.domain === domain);
}

/** A leading minus reverses the order. Those that lack the figure come last either way. */
function ordered(rows, sort) {
  const [name, sign] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  return rows.sort(({ [name]: a }, { [name]: b }) => (a == null) - (b == null) || sign * (a < b ? -1 : a > b ? 1 : 0));
}

function summaryOf(run, rows, share) {
  const rewards = rows.map((row) => row.reward).filter(isNumber);
  return [
    h("b", counted(rows.length, "episode")),
    rewards.length > 0 && `, mean reward ${figure(mean(rewards))}`,
    run.whole === false && h("span.muted", ". This report holds only a sample of the run's episodes"),
    share < 1 && h("span.muted.reading", " so far. Reading older steps ", h("progress", { value: share })),
  ];
}

function episodeTable(run, rows, gists, route, change) {
  const table = tableOf(route);
  const { sort } = table;
  const names = Object.keys(COLUMNS).filter((name) => sort.endsWith(name) || rows.some((row) => row[name] != null));
  const texts = ["Asked", "Last reply"]
    .map((title, at) => [title, at])
    .filter(([, at]) => gists.some((each) => each?.texts[at]));
  const grouped = sort.endsWith("step") && new Set(rows.map((row) => row.draw)).size < rows.length;
  const hasClips = gists.some((each) => each?.film);
  const rewards = rows.map((row) => row.reward).filter(isNumber);
  const [least, most] = [Math.min(...rewards, 0), Math.max(...rewards, 0)];
  const meter = (reward) => h("i.meter", { style: { "--share": (reward - least) / (most - least) || 0 } });
  const classesOf = (name) => (sort.endsWith(name) ? `${name}.sorted` : name);
  const heading = (name) => {
    const order = sort === name ? "ascending" : sort === `-${name}` && "descending";
    return h(
      `th.${classesOf(name)}`,
      { "aria-sort": order },
      h("button", { onclick: () => change({ sort: order === "descending" ? name : `-${name}` }) }, COLUMNS[name]),
    );
  };
  const line = (row, at) => {
    const href = linkTo({ page: "episode", run: run.name, id: row.id, ...table });
    const cells = {
      step: () => h("a", { href }, row.step),
      task_id: () => asText(row.task_id),
      reward: () => [figure(row.reward), meter(row.reward)],
      label: () => asText(row.label ?? ""),
      margin: () => signed(row.margin),
      advantage: () => signed(row.advantage),
      outcome: () => outcomeTag(row),
    };
    const startsGroup = grouped && row.draw !== rows[at - 1]?.draw;
    return h(
      `tr${startsGroup ? ".first" : ""}${row.id === route.at ? ".marked" : ""}`,
      { onclick: ({ target }) => target.closest("a, video") || String(getSelection()) || (location.hash = href) },
      names.map((name) => h(`td.${classesOf(name)}`, cells[name] ? cells[name]() : figure(row[name]))),
      hasClips && h("td.film", gists[at]?.film && clip(run, gists[at].film)),
      texts.map(([, which]) => h("td.gist", gists[at]?.texts[which])),
    );
  };
  return h(
    "table.episodes",
    h(
      "thead",
      h(
        "tr",
        names.map(heading),
        hasClips && h("th.film", "Clip"),
        texts.map(([title]) => h("th.gist", title)),
      ),
    ),
    h("tbody", rows.map(line)),
  );
}
