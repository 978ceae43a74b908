// One episode, its group side by side, and its task across the steps.

import { chart } from "./chart.js";
import { clip, conversation, gist, messagesOf, picture, picturesIn, sharedMessages } from "./conversation.js";
import { batchOf, batchesOf, readEpisodes, readRows, stepOf } from "./data.js";
import {
  asText,
  colourOf,
  counted,
  facts,
  figure,
  fill,
  folded,
  h,
  isNumber,
  linkTo,
  mean,
  signed,
  traceback,
  whose,
} from "./dom.js";
import { linkToRow, outcomeTag, tableOf, tableRows } from "./list.js";
import { colouredTokens, contextText } from "./tokens.js";

const MOST_VISITS = 24; // of a task, spread over all
const MOST_DIMENSIONS = 8; // of an observation or an action
const EPISODE_TOKENS = 20000; // shown until more are asked for
const MEMBER_TOKENS = 1500;

/** An address that came from the table has its `sort` and its filters, and then Previous and Next follow the table. */
export function episodePage(route, run) {
  const [top, body, pager] = [h("div"), h("div"), h("div.pager")];
  const table = route.sort && tableOf(route);
  const linkFor = (page, id) => linkTo({ page, run: run.name, id, ...table });
  const [id = "", batch] = [route.id, batchOf(route.id ?? "")];
  const [set, step] = [batch.slice(0, 4), stepOf(batch)];
  let [seen, turn] = [null, 0];

  async function update() {
    const stamp = JSON.stringify(route.page === "task" ? run.batches : [run.batches[batch]]);
    const mine = ++turn;
    if (stamp !== seen) await draw(stamp, mine); // what is open or selected stays so while the run goes on
    if (!table) return;
    for await (const [rows, , share] of tableRows(run, table)) {
      if (mine !== turn || !body.isConnected) return;
      const place = rows.findIndex((row) => row.id === id);
      if (share === 1 && place >= 0) drawPager(rows, h("a", { href: linkToRow(run, table, place, id) }, "Table"));
    }
  }

  /** Previous and Next go through these rows: one at a time, or on the other pages to another group or task. */
  function drawPager(rows, ...links) {
    const own = rows.find((row) => row.id === id);
    const byTask = route.page === "task" && own?.task_id != null;
    const keyOf = (row) =>
      byTask
        ? `${row.domain} ${row.task_id}`
        : route.page === "episode" || row.draw == null
          ? row.id
          : `${row.step} ${row.draw}`;
    const stops = [...Map.groupBy(rows, keyOf).values()];
    const place = stops.findIndex((stop) => stop.includes(own));
    const open = ([first]) => (location.hash = linkFor(route.page, first.id));
    const move = (label, to) => h("button", { disabled: !stops[to], onclick: () => open(stops[to]) }, label);
    fill(pager, links, move("Previous", place - 1), `${place + 1} of ${figure(stops.length)}`, move("Next", place + 1));
  }

  async function draw(stamp, mine) {
    const [episode] = await readEpisodes(run, [id], true);
    if (!episode)
      return (
        fill(top, h("p.empty", "This run has no such episode. A resume may have taken its step again.")),
        fill(body)
      );
    const [rows] = (await readRows(run, [batch]).next()).value;
    const group = rows.filter(
      (row) => row.draw != null && row.draw === episode.draw && row.task_id === episode.task_id,
    );
    fill(top, episodeHeading(episode, group));
    if (!table) drawPager(rows);
    if (route.page === "group")
      fill(
        body,
        groupView(
          run,
          (
            await readEpisodes(
              run,
              group.map((row) => row.id),
              true,
            )
          ).filter(Boolean),
        ),
      );
    else if (route.page !== "task") fill(body, episodeView(run, episode));
    else {
      for await (const [all, share] of readRows(run, batchesOf(run, set))) {
        const view = await taskView(
          run,
          all.filter((row) => row.task_id === episode.task_id && (row.domain ?? "") === (episode.domain ?? "")),
          episode,
          share,
        );
        if (mine !== turn || !body.isConnected) return;
        fill(body, view);
      }
    }
    seen = stamp;
  }

  function episodeHeading(episode, group) {
    const tab = (page, label) =>
      h("a", { href: linkFor(page, id), "aria-current": route.page === page && "page" }, label);
    const where = h(
      "a",
      { href: linkTo({ page: "episodes", run: run.name, set, from: step, to: step }) },
      set === "eval" ? `Evaluation at step ${step}` : `Step ${step}`,
    );
    return [
      whose(run),
      h(
        "div.heading",
        h(
          "h1",
          where,
          episode.task_id != null && ` · task ${episode.task_id}`,
          episode.domain && ` · ${episode.domain}`,
        ),
        pager,
      ),
      h(
        "nav.tabs",
        tab("episode", "Episode"),
        group.length > 1 && tab("group", `Its group of ${group.length}`),
        episode.task_id != null && tab("task", "Its task across steps"),
      ),
    ];
  }

  return { element: [top, body], update };
}

const episodeLink = (run, id, ...label) => h("a", { href: linkTo({ page: "episode", run: run.name, id }) }, label);
const titled = (title, ...body) => h("section.card", h("h3", title), body);
const asJson = (value) => h("div.text.context", asText(value, 2));

function factsOf(episode) {
  const named = (values, prefix = "") =>
    Object.entries(values ?? {}).map(([name, value]) => [prefix + name, figure(value)]);
  const pairs = [
    episode.reward != null && ["reward", figure(episode.reward)],
    ...(Array.isArray(episode.rewards)
      ? []
      : named(episode.rewards, "reward/").filter(([name]) => name !== "reward/reward")),
    !episode.logs?.loss && episode.loss != null && ["loss", figure(episode.loss)],
    episode.label != null && ["label", asText(episode.label)],
    episode.logs?.margin == null && episode.margin != null && ["margin", signed(episode.margin)],
    episode.chosen_score != null && ["score/chosen", figure(episode.chosen_score)],
    episode.rejected_score != null && ["score/rejected", figure(episode.rejected_score)],
    episode.cross_entropy != null && ["cross-entropy", figure(episode.cross_entropy)],
    episode.advantage != null && ["mean advantage", signed(episode.advantage)],
    episode.length != null && [episode.turns == null ? "steps" : "tokens", figure(episode.length)],
    episode.seed != null && ["seed", String(episode.seed)],
    ...named(episode.counts),
    ...named(episode.logs, "log/"),
    ["outcome", outcomeTag(episode)],
  ];
  const error = episode.error && h("div.text.alarm", asText(episode.error));
  return h("section.card", facts(pairs.filter(Boolean)), error, traceback(episode.traceback));
}

function episodeView(run, episode) {
  const { task, tools, messages, calls } = episode;
  const tokens = calls.length > 0 && colouredTokens(run, [episode], { limit: EPISODE_TOKENS, withPrompt: true });
  const unspelt = !episode.spelt && h("p.hint", "This run holds no vocabulary, so these are the tokens' ids.");
  const extras = [
    task &&
      h(
        "details",
        { open: !messages },
        h("summary", "The task"),
        !messages?.length && picturesIn(task).map((name) => picture(run, name)),
        asJson(task),
      ),
    tools?.length > 0 && folded(`${counted(tools.length, "tool")} offered`, asJson(tools)),
  ];
  return [
    factsOf(episode),
    h(
      "div.panes",
      episode.clip && titled("Clip", clip(run, episode.clip)),
      (messages || task) && titled(messages ? "Conversation" : "Task", messages && conversation(run, episode), extras),
      tokens && titled("Tokens", tokens.controls, unspelt, tokens.show(episode)),
    ),
    h(
      "div.cards",
      ["rewards", "actions", "observations"]
        .filter((name) => Array.isArray(episode[name]))
        .map((name) => trajectory(name, episode[name])),
    ),
  ];
}

/** A control episode's values at each of its steps. */
function trajectory(name, values) {
  const flat = values.map((value) => [value].flat(Infinity));
  const x = [...flat.keys()];
  const series = (flat[0] ?? [])
    .slice(0, MOST_DIMENSIONS)
    .map((_, at) => ({ name: `${name}[${at}]`, colour: colourOf(at), x, y: flat.map((each) => each[at]) }));
  return titled(
    flat[0]?.length > MOST_DIMENSIONS ? `${name}, the first ${MOST_DIMENSIONS}` : name,
    chart(series, { height: 190, axis: "Time" }),
  );
}

function memberHeading(run, episode, label) {
  const { reward, loss, advantage, outcome, dropped } = episode;
  return h(
    "h3",
    episodeLink(run, episode.id, label),
    (outcome !== "finished" || dropped) && outcomeTag(episode),
    h(
      "span.latest",
      loss != null && reward == null ? `loss ${figure(loss)}` : reward != null && ["reward ", h("b", figure(reward))],
      advantage != null && ` · advantage ${signed(advantage)}`,
    ),
  );
}

function groupView(run, members) {
  if (!members.length) return h("p.empty", "This episode is in no group.");
  // Even where all gave the same reply, it is each one's own.
  const lastReply = members[0].messages.findLastIndex((said) => said?.role === "assistant");
  const shared = Math.min(
    sharedMessages(...members.map((each) => each.messages)),
    lastReply < 0 ? Infinity : lastReply,
  );
  const prompt = members[0].messages.slice(
    0,
    Array.isArray(members[0].task?.prompt) ? Math.min(shared, members[0].task.prompt.length) : shared,
  );
  // An environment may edit its messages, but the first call holds the prompt that the model really saw.
  const { spelt } = members[0];
  const firsts = members.flatMap(({ calls }) => calls.slice(0, 1));
  const alike = new Set(firsts.map(({ context }) => JSON.stringify(context))).size <= 1;
  const conversations = members.flatMap(({ messages, branches = [] }) => [messages, ...branches]);
  const opening = members[0].messages.findIndex((said) => said?.role === "assistant");
  const edited = firsts.length > 0 && sharedMessages(...conversations) < Math.max(prompt.length, opening, 1);
  const tokens = spelt && colouredTokens(run, members, { limit: MEMBER_TOKENS, withPrompt: !alike });
  const card = ([number, episode]) =>
    h(
      "section.card.member",
      memberHeading(run, episode, `Episode ${number + 1}`),
      episode.error && h("div.text.alarm", asText(episode.error)),
      episode.traceback && folded("Traceback", traceback(episode.traceback)),
      tokens
        ? tokens.show(episode)
        : edited
          ? conversation(run, episode)
          : messagesOf(run, episode.messages.slice(prompt.length)),
    );
  const rank = ([, { reward }]) => (isNumber(reward) ? reward : -Number.MAX_VALUE);
  return [
    edited && spelt && alike && titled("What all began with", contextText(run, firsts[0])),
    !edited &&
      prompt.length > 0 &&
      titled(
        "What all began with",
        prompt.length > 2 &&
          folded(counted(prompt.length - 1, "earlier message"), messagesOf(run, prompt.slice(0, -1))),
        messagesOf(run, prompt.length > 2 ? prompt.slice(-1) : prompt),
      ),
    tokens && tokens.controls,
    h("div.cards.members", [...members.entries()].sort((a, b) => rank(b) - rank(a)).map(card)),
  ];
}

async function taskView(run, rows, episode, share) {
  const figures = ["reward", "loss", "cross_entropy", "margin"];
  const name = figures.find((name) => rows.some((row) => row[name] != null)) ?? "reward";
  const score = (row) => (isNumber(row[name]) ? row[name] : -Infinity);
  const visits = [...Map.groupBy(rows, (row) => row.step)].map(([step, own]) => ({
    step,
    count: own.length,
    mean: mean(own.map((row) => row[name]).filter(isNumber)),
    best: own.reduce((best, row) => (score(row) > score(best) ? row : best)),
  }));
  const spread = Array.from(
    { length: Math.min(visits.length, MOST_VISITS) },
    (_, at) => visits[visits.length > MOST_VISITS ? Math.round((at * (visits.length - 1)) / (MOST_VISITS - 1)) : at],
  );
  const bests = await readEpisodes(
    run,
    spread.map((visit) => visit.best.id),
  );
  const colour = colourOf(run.index);
  const series = [
    { name: "episodes", colour, dots: true, x: rows.map((row) => row.step), y: rows.map((row) => row[name]) },
    {
      name: `mean ${name}`,
      colour,
      marked: true,
      run,
      x: visits.map((visit) => visit.step),
      y: visits.map((visit) => visit.mean),
    },
  ];
  const linkOf = (_, step) => {
    const { best, count } = visits.find((visit) => visit.step === step);
    return linkTo({ page: count > 1 ? "group" : "episode", run: run.name, id: best.id });
  };
  const card = ({ step, count, mean }, best) =>
    h(
      "section.card.member",
      memberHeading(run, best, `Step ${step}`),
      count > 1 && isNumber(mean) && h("p.hint", `The best of ${count}, whose mean ${name} was ${figure(mean)}`),
      best.clip ? clip(run, best.clip) : h("div.text", gist(best)[1]),
    );
  return [
    h(
      "section.card",
      h(
        "h3",
        `Met at ${counted(visits.length, "step")}`,
        run.whole === false && h("span.muted", "of those in this report's sample"),
        share < 1 && h("span.muted.reading", "so far ", h("progress", { value: share })),
      ),
      h("div.text.asked", gist(episode)[0]),
      visits.some((visit) => isNumber(visit.mean)) && chart(series, { height: 200, linkOf }),
    ),
    visits.length > MOST_VISITS && h("p.hint", `${MOST_VISITS} of them are below. Click the chart for any other.`),
    h(
      "div.cards.members",
      spread.map((visit, at) => bests[at] && card(visit, bests[at])),
    ),
  ];
}
