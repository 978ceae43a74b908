// Making elements, and writing numbers. Whatever is given as a child becomes a text node, never markup.

const SHAPES = new Set(["svg", "path", "line", "circle", "text"]);

/** `kind` is a tag with classes, as in "p.note". The first of the rest may be attributes, listeners and a style. */
export function h(kind, ...rest) {
  const [tag, ...classes] = kind.split(".");
  const node = SHAPES.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const [key, each] of Object.entries(value)) node.style.setProperty(key, each);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, rest);
}

export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

export const isNumber = Number.isFinite;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const mean = (values) => sum(values) / values.length;
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const asText = (value, indent) =>
  typeof value === "string" ? value : (JSON.stringify(value, null, indent) ?? "");

export function figure(value) {
  if (!isNumber(value)) return value == null ? "–" : asText(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-3)) return Number(value.toPrecision(2)).toExponential();
  if (size >= 1e5) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  return (value || 0).toLocaleString(
    "en",
    size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 },
  );
}

export const signed = (value) => (value > 0 ? "+" : "") + figure(value);

export function duration(seconds) {
  if (seconds < 1) return `${figure(Number((seconds * 1000).toPrecision(2)))} ms`;
  if (seconds < 120) return `${figure(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${figure(seconds / 3600)} h`;
}

export const withCode = (text) =>
  String(text)
    .split("`")
    .map((part, index) => (index % 2 ? h("code", part) : part));
export const colourOf = (index) => `var(--c${index % 8})`;
export const swatch = (colour) => h("i.swatch", { style: { "--colour": colour } });
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
export const whose = (run) => h("p.whose", swatch(colourOf(run.index)), run.name);
export const traceback = (text) => text && h("div.text.context.traceback", asText(text).trimEnd());
export const folded = (title, ...body) => h("details", h("summary", title), body);

let pointer = "mouse";
/** A finger cannot hover, so a tap shows what pointing would, and that stays until the next tap or scroll. */
export const byTouch = () => pointer !== "mouse";
addEventListener("pointermove", (event) => (pointer = event.pointerType), true);
addEventListener(
  "pointerdown",
  (event) => {
    pointer = event.pointerType;
    if (byTouch() && !event.target.closest("#tip")) hideTip();
  },
  true,
);
addEventListener("scroll", () => byTouch() && hideTip());

export function showTip(event, ...lines) {
  const tip = fill(document.getElementById("tip"), lines);
  tip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tip;
  const left = event.clientX + 14 + width > innerWidth - 8 ? event.clientX - 14 - width : event.clientX + 14;
  tip.style.left = `${Math.max(left, 4)}px`;
  tip.style.top = `${event.clientY + 18 + height > innerHeight ? event.clientY - 10 - height : event.clientY + 18}px`;
}

export function hideTip() {
  document.getElementById("tip").hidden = true;
}

/** The address holds all that is shown, so that any view can be linked to. */
export const readRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const linkTo = (route) =>
  `#${new URLSearchParams(Object.entries(route).filter(([, v]) => v != null && v !== ""))}`;

/** Writes some of what is shown into the address, with no new entry in the history. */
export function amendRoute(changes) {
  const address = linkTo({ ...readRoute(), ...changes });
  if (address !== (location.hash || "#")) history.replaceState(history.state, "", address);
}

/** A choice of how things are drawn. It is in the address, and is kept for a later page whose address lacks it. */
export function choice(name, usual) {
  let kept = usual;
  const set = (value) => (amendRoute({ [name]: value === usual ? "" : value }), (kept = value));
  return { set, get: () => kept, open: () => set(readRoute()[name] ?? kept) };
}
