// Where the figures come from: the server, or the data inside a report.

const report = JSON.parse(document.getElementById("report")?.textContent ?? "null");
const accessToken = new URLSearchParams(location.search).get("token"); // which the server wants with every request
const AT_ONCE = 200; // names in one address
const STRUCTURE = ["role", "type", "id", "tool_call_id", "weight"]; // keys of a message that hold no text that was said
const loadedRows = new Map(); // by run and search, then by batch
const seenVersions = [];

export const isReport = report !== null;
export const runs = (report ?? []).map((run, index) => ({ ...run, index }));
export const stepOf = (batch) => Number.parseInt(batch.slice(5), 10);
export const batchName = (set, step) => `${set}-${String(step).padStart(6, "0")}`;
export const batchOf = (id) => id.split(":")[0];
export const batchesOf = (run, set) => Object.keys(run.batches).filter((batch) => batch.startsWith(set));
export const mediaUrl = (run, name) =>
  isReport
    ? run.media[name]
    : `runs/${run.index}/files/${encodeURIComponent(name).replaceAll("%2F", "/")}?token=${accessToken}`;

async function ask(path, query = {}) {
  const response = await fetch(`${path}?${new URLSearchParams({ ...query, token: accessToken })}`);
  if (response.status === 401) throw new Error("burnish view was started again. Open the new address that it printed.");
  if (!response.ok) throw new Error(`The server answered ${response.status} ${response.statusText}.`);
  return response.json();
}

/** Brings `runs` up to date, and says whether any had changed. */
export async function refresh() {
  const versions = await ask("versions");
  const stale = [...versions.keys()].filter((index) => versions[index] !== seenVersions[index]);
  const fresh = await Promise.all(stale.map((index) => ask(`runs/${index}`)));
  for (const [place, index] of stale.entries()) {
    runs[index] = Object.assign(runs[index] ?? { index }, fresh[place]);
    seenVersions[index] = versions[index];
  }
  runs.length = versions.length;
  return stale.length > 0;
}

/** The text and the numbers of a task or some messages, as `_searched` in episodes.py gives them to the server. */
function searched(value, inMessage = false) {
  if (typeof value !== "object" || !value) return ["string", "number"].includes(typeof value) ? [String(value)] : [];
  inMessage ||= "role" in value && ("content" in value || "tool_calls" in value);
  return Object.entries(value).flatMap(([key, item]) =>
    key === "$image" || (inMessage && STRUCTURE.includes(key)) ? [] : searched(item, inMessage && key !== "arguments"),
  );
}

/** The rows of the first of these batches: at least one batch, and as many as can be had quickly. */
async function askRows(run, batches, search) {
  if (!isReport) return ask(`runs/${run.index}/rows`, { batches: batches.slice(0, AT_ONCE), search });
  const matches = ({ task, messages, branches, error, traceback }) =>
    searched([task, messages, branches, error, traceback]).some((text) =>
      text.toLowerCase().includes(search.toLowerCase()),
    );
  return batches.map((batch) => run.rows[batch].filter((row) => !search || matches(run.episodes[row.id])));
}

/** Yields the rows found so far, and the share of the batches that has been read. The newest are read first. */
export async function* readRows(run, batches, search = "") {
  const key = `${run.index}:${search}`;
  for (const other of loadedRows.keys()) if (search && other !== key && !/^\d+:$/.test(other)) loadedRows.delete(other);
  const known = loadedRows.get(key) ?? loadedRows.set(key, new Map()).get(key);
  const stamps = { ...run.batches };
  const isKnown = (batch) => known.has(batch) && known.get(batch).stamp === stamps[batch];
  const wanted = batches.filter((batch) => !isKnown(batch)).reverse();
  do {
    for (const rows of wanted.length ? await askRows(run, wanted, search) : []) {
      const batch = wanted.shift();
      known.set(batch, { stamp: stamps[batch], rows: rows.map((row) => Object.assign(row, { step: stepOf(batch) })) });
    }
    const share = wanted.length ? 1 - wanted.length / batches.length : 1;
    yield [batches.filter(isKnown).flatMap((batch) => known.get(batch).rows), share];
  } while (wanted.length);
}

/** One that is no longer there is null. Without `tokens` they have no calls. */
export async function readEpisodes(run, ids, tokens = false) {
  if (isReport) return ids.map((id) => (Object.hasOwn(run.episodes, id) ? run.episodes[id] : null));
  const episodes = [];
  for (let start = 0; start < ids.length; start += AT_ONCE) {
    const query = { ids: ids.slice(start, start + AT_ONCE), ...(tokens && { tokens }) };
    episodes.push(...(await ask(`runs/${run.index}/episodes`, query)));
  }
  return episodes;
}
