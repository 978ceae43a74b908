// The first page: the verdict, the findings, the curves, and where the time goes.

import { chart } from "./chart.js";
import { batchName, runs } from "./data.js";
import {
  asText,
  choice,
  colourOf,
  counted,
  duration,
  facts,
  figure,
  fill,
  h,
  isNumber,
  linkTo,
  mean,
  sum,
  swatch,
  traceback,
  whose,
  withCode,
} from "./dom.js";
import { differences } from "./settings.js";

const HEALTH = new Map([
  ["constant_groups", "Share of groups whose rewards were all equal, which teach nothing"],
  ["entropy", "How unsure the policy is. Near 0, sampling explores no more"],
  ["tokens_per_episode", "Mean number of sampled tokens"],
  ["length", "Mean number of steps in an episode"],
  ["truncated", "Share of episodes that met a limit"],
  ["accuracy", "Share of the answers, or pairs, that the model gets right"],
  ["margin", "How far the chosen reply is preferred to the rejected one"],
  ["divergence", "From the teacher's distribution"],
  ["reward_std", "Spread of the rewards"],
  ["grad_norm", "Before clipping"],
  ["drift", "Mean gap between the sampler's and the learner's log-probabilities"],
  ["failed", "Episodes that could not be scored"],
]);
// An evaluation's counts and times depend on its size, so only its means share a chart with those of training.
const COMPARABLE =
  /(^|\/)(reward|reward_std|loss|accuracy|margin|divergence|truncated|turns|length|tokens_per_episode)$|(^|\/)(reward|log)\//;
const PHASES = ["sampling", "credit", "learning", "publishing"];
const chosen = { filter: choice("filter", ""), smoothing: choice("smoothing", "4") };

export function overviewPage() {
  const [top, health, rest] = [h("div"), h("div.cards"), h("div")];
  const control = (name, attributes, then) =>
    h("input", {
      ...attributes,
      value: chosen[name].open(),
      oninput: ({ target }) => (chosen[name].set(target.value), then()),
    });

  function drawRest() {
    const shown = new Set([...headlines(), ...HEALTH.keys()]);
    const part = chosen.filter.get().toLowerCase();
    const wanted = (name) => (part ? name.toLowerCase().includes(part) : !shown.has(name));
    const names = metricNames().filter(wanted);
    const flat = part ? [] : names.filter((name) => constantOf(name) !== undefined);
    fill(
      rest,
      h(
        "div.cards",
        names.filter((name) => !flat.includes(name)).map((name) => metricCard(name)),
      ),
      flat.length > 0 &&
        h(
          "section.card",
          h("h3", "The same at every step"),
          facts(flat.map((name) => [name, figure(constantOf(name))])),
        ),
      !names.length && h("p.empty", part ? "No metric has that in its name." : "None yet."),
    );
  }

  function update() {
    for (const run of runs) for (const columns of [run.train, run.evals]) addDerived(columns);
    const [names, main] = [metricNames(), headlines()];
    fill(
      top,
      h("div.verdicts", runs.toSorted((a, b) => !a.health.error - !b.health.error).map(verdictCard)),
      h(
        "div.lead",
        h(
          "div",
          main.map((name) => metricCard(name, main.length > 1 ? 220 : 300)),
        ),
        timeCard(),
      ),
      runs.length > 1 && differences(),
    );
    const cards = [...HEALTH.keys()].filter((name) => names.includes(name)).map((name) => metricCard(name));
    fill(health, cards.length ? cards : h("p.empty", "None yet."));
    drawRest();
  }

  const smoothing = h("label", "Smoothing", control("smoothing", { type: "range", min: 0, max: 12 }, update));
  const filter = control(
    "filter",
    { type: "search", placeholder: "Filter metrics", "aria-label": "Filter metrics" },
    drawRest,
  );
  const heading = (title, tool) => h("div.heading", h("h2", title), tool);
  return { element: [top, heading("Health", smoothing), health, heading("Other metrics", filter), rest], update };
}

const headlines = () => [...new Set(runs.flatMap((run) => run.headlines))];
const column = (columns, name) => (Object.hasOwn(columns, name) ? columns[name] : undefined);

function addDerived(columns) {
  const { sampled_tokens: tokens, episodes } = columns;
  if (tokens && episodes)
    columns.tokens_per_episode = tokens.map((count, at) => (episodes[at] ? count / episodes[at] : null));
}

function metricNames() {
  const isEnd = (columns, name) => /_(low|high)$/.test(name) && column(columns, name.replace(/_[a-z]+$/, ""));
  const names = runs.flatMap(({ train, evals }) => [
    ...Object.keys(train),
    ...Object.keys(evals).filter((name) => !isEnd(evals, name) && name !== "tasks"),
  ]);
  return [...new Set(names)].filter((name) => name !== "step").sort();
}

function seriesOf(run, name) {
  const { train, evals } = run;
  const own = { run, colour: colourOf(run.index) };
  const named = (what) => (runs.length > 1 ? `${run.name}, ${what}` : what);
  const [trained, tested] = [column(train, name), column(evals, name)];
  // Each run is smoothed by its own length. A count of rare events is not, since its spikes are what it has to show.
  const spiky = run.counts.includes(name) && trained.includes(0);
  const window = spiky ? 1 : 1 + 2 * Math.round((train.step.length * chosen.smoothing.get()) / 120);
  const [low, high] = [evals[`${name}_low`], evals[`${name}_high`]];
  return [
    trained && { ...own, set: "step", name: named("training"), x: train.step, y: trained, window },
    tested &&
      (!trained || COMPARABLE.test(name)) && {
        ...own,
        set: "eval",
        name: named("evaluation"),
        x: evals.step,
        y: tested,
        low: high && low,
        high,
        marked: true,
      },
  ].filter(Boolean);
}

function constantOf(name) {
  const series = runs.flatMap((run) => seriesOf(run, name));
  const values = series.flatMap(({ y }) => y);
  return values.length > series.length && values.every((value) => value === values[0]) && isNumber(values[0])
    ? values[0]
    : undefined;
}

function metricCard(name, height) {
  const series = runs.flatMap((run) => seriesOf(run, name));
  const format = name.startsWith("memory/") ? (bytes) => `${figure(bytes / 1e9)} GB` : figure;
  const linkOf = ({ run, set }, step) => linkTo({ page: "episodes", run: run.name, set, from: step, to: step });
  const broken = series.flatMap(({ x, y }) => x.filter((_, at) => typeof y[at] === "string"));
  const key = [
    series.some(({ marked }) => !marked) && h("span", h("i.key-line"), "training"),
    series.some(({ marked }) => marked) && h("span", h("i.key-mark"), "evaluation, with its 95% interval"),
    series.some(({ run }) => run.changes.length) && h("span", h("i.key-change"), "a setting changed"),
    runs.length > 1 && runs.map((run) => h("span", swatch(colourOf(run.index)), run.name)),
  ];
  return h(
    "section.card.metric",
    h(
      "h3",
      h("span", name),
      !height && runs.length === 1 && h("span.latest", format(series[0]?.y.findLast((y) => y != null))),
    ),
    height ? h("p.key", key) : HEALTH.has(name) && h("p.hint", HEALTH.get(name)),
    broken.length > 0 &&
      h("p.alarm", `Not a finite number at ${counted(broken.length, "step")}, first step ${broken[0]}`),
    chart(series, { height, format, linkOf }),
  );
}

function verdictCard(run) {
  const { state, title, evidence, findings, error, findings_from: from } = run.health;
  const finding = ({ title, evidence, advice, step, serious, view }) => {
    const route = { page: "episodes", run: run.name, set: "step", from: step, to: step, ...view };
    const label = `See ${route.set === "eval" ? "the evaluation at " : ""}step ${step}`;
    const link = batchName(route.set, step) in run.batches && h("a", { href: linkTo(route) }, label);
    return h(
      serious ? "li.serious" : "li",
      h("b", title),
      h("p", evidence, " ", link),
      advice && h("p.advice", withCode(advice)),
    );
  };
  const tooEarly = `It is too early for most findings, which are looked for from step ${from}.`;
  const isChange = (note) => run.changes.some(({ text }) => text === note);
  return h(
    `section.card.verdict.${state}`,
    runs.length > 1 && whose(run),
    h("h1", title),
    error && [h("div.text.error", asText(error.message)), traceback(error.traceback)],
    evidence.map((line) => h("p", line)),
    findings.length
      ? h("ul.findings", findings.map(finding))
      : !error && h("p.muted", from ? tooEarly : "No known fault has shown."),
    run.parent && h("p.muted", run.parent),
    run.notes.map((note) => h(isChange(note) ? "p.muted" : "p.alarm", withCode(note))),
  );
}

function timeCard() {
  const timed = runs.filter((run) => run.train.seconds);
  const phaseSeries = (run) =>
    phasesOf(run).map(([name, , colour]) => ({
      name,
      colour,
      run,
      x: run.train.step,
      y: run.train[`seconds/${name}`] ?? [],
    }));
  return h(
    "section.card.time",
    h("h3", "Where the time goes"),
    timed.length ? timed.map(timeBar) : h("p.empty", "Nothing yet"),
    runs.length === 1 &&
      timed.length > 0 &&
      chart(phaseSeries(runs[0]), { height: 220, reaches: [0], format: (s) => `${figure(s)} s` }),
  );
}

const finite = (values) => (values ?? []).filter(isNumber);

/** The name, share of the time and colour of each phase that takes at least half a percent. */
function phasesOf({ train }) {
  const parts = PHASES.map((name) => [name, sum(finite(train[`seconds/${name}`])) / sum(finite(train.seconds))]);
  parts.push(["other", 1 - sum(parts.map(([, share]) => share))]);
  return parts.map((part, at) => [...part, `var(--phase${at})`]).filter(([, share]) => share >= 0.005);
}

function timeBar(run) {
  const [total, steps, shown] = [sum(finite(run.train.seconds)), run.train.step.length, phasesOf(run)];
  const left =
    run.status === "running" &&
    (run.settings.steps - run.train.step.at(-1)) * mean(finite(run.train.seconds).slice(-20));
  const totals = [
    `${duration(total / steps)} a step`,
    `${duration(total)} in all`,
    run.evals.seconds && `and ${duration(sum(finite(run.evals.seconds)))} of evaluation`,
    left > 0 && `about ${duration(left)} of training left`,
  ];
  return h(
    "div.phases",
    runs.length > 1 && whose(run),
    h("p.hint", totals.filter(Boolean).join(", ")),
    h(
      "div.bar",
      shown.map(([, share, colour]) => h("i", { style: { "flex-grow": 100 * share, "--colour": colour } })),
    ),
    h(
      "p.key",
      shown.map(([name, share, colour]) => h("span", swatch(colour), `${name} ${Math.round(100 * share)}%`)),
    ),
  );
}
