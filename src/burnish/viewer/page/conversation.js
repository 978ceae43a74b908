// Messages as they were exchanged: text, reasoning, pictures, tool calls and their results.

import { mediaUrl } from "./data.js";
import { asText, counted, folded, h } from "./dom.js";

const ROLES = ["system", "user", "assistant", "tool"];
const partsOf = (content) => (Array.isArray(content) ? content : content == null ? [] : [content]);
const sameMessage = (one, other) => JSON.stringify(one) === JSON.stringify(other);

export function picture(run, name) {
  return h("img.picture", { src: mediaUrl(run, name), alt: `The picture ${name}`, loading: "lazy" });
}

export function clip(run, name) {
  const video = h("video.clip", {
    src: mediaUrl(run, name),
    controls: true,
    loop: true,
    autoplay: true,
    playsinline: true,
  });
  return Object.assign(video, { muted: true });
}

export function picturesIn(value) {
  if (typeof value?.$image === "string") return [value.$image];
  return typeof value === "object" ? Object.values(value ?? {}).flatMap(picturesIn) : [];
}

function partText(part) {
  return typeof part?.text === "string" ? part.text : asText(part);
}

function callText(call) {
  const { name, arguments: given } = call?.function ?? call ?? {};
  return `${asText(name)}(${asText(given)})`;
}

export function messageText(message) {
  const parts = partsOf(message?.content).map((part) => (picturesIn(part).length ? "[picture]" : partText(part)));
  return [...parts, ...partsOf(message?.tool_calls).map(callText)].filter(Boolean).join(" ");
}

/** What an episode was asked, and what it last said. */
export function gist({ task, messages }) {
  const given = Array.isArray(task?.prompt) ? messageText(task.prompt.at(-1)) : task?.prompt;
  const replies = partsOf(messages).filter((message) => message?.role === "assistant");
  return [asText(given ?? task), messageText(replies.at(-1))];
}

function message(run, said) {
  const reasoning = said?.reasoning_content ?? said?.reasoning;
  const part = (each) =>
    picturesIn(each).length ? picturesIn(each).map((name) => picture(run, name)) : h("div.text", partText(each));
  return h(
    `div.message.${ROLES.find((role) => role === said?.role) ?? "other"}`,
    h("div.role", asText(said?.role), said?.name && h("span.muted", ` · ${asText(said.name)}`)),
    reasoning && folded("Reasoning", h("div.text.muted", asText(reasoning))),
    partsOf(said?.content)
      .filter((each) => each !== "")
      .map(part),
    partsOf(said?.tool_calls).map((call) => h("div.text.tool-call", callText(call))),
  );
}

export const messagesOf = (run, messages) => partsOf(messages).map((said) => message(run, said));

/** How many of their first messages the conversations have in common. */
export function sharedMessages(first, ...others) {
  const differing = first.findIndex((said, at) => others.some((other) => !sameMessage(said, other[at])));
  return differing < 0 ? first.length : differing;
}

/** Whether each of a run's episodes is a pair of a chosen and a rejected reply. */
export const hasPairs = (run) => ["dpo", "orpo", "simpo", "reward_model"].includes(run.settings.method);

export function conversation(run, { messages, branches = [] }) {
  const isPair = hasPairs(run);
  const branch = (own, number) => {
    const shared = sharedMessages(own, messages);
    const title = isPair
      ? "The rejected reply"
      : `Branch ${number + 1}, ${shared ? `after ${counted(shared, "message")}` : "from the start"}`;
    return h(
      "details.branch",
      { open: branches.length === 1 },
      h("summary", title),
      messagesOf(run, own.slice(shared)),
    );
  };
  return [messagesOf(run, messages), branches.map(branch)];
}
