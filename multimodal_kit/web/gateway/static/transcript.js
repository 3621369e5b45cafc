// The view of a conversation's messages: questions, answers, tool calls, sources and files.

import { identity, keysOf, textOf } from "./conversation.js";
import { button, h } from "./dom.js";
import { embeddedKeys, externalLink, markdown, withMarks } from "./markdown.js";
import { ENDINGS, degradationNotice, explain, fileSize, isAboutTheFile } from "./words.js";

const STOPPED = "The answer was stopped before it was finished.";
const PROVIDER_STEPS = { web_search: "Searched the web", code_execution: "Ran code" };

export const nameOf = (asset) => asset.filename ?? asset.key;
export const hasPicture = (asset) => asset.kind === "image" || asset.mime_type === "application/pdf";

export function transcript(chat) {
  const { current } = chat;
  const { turns } = current;
  const unstored = [...current.heard, ...current.outbox].filter((said) => said !== turns.at(-1)?.unstored);
  const isWaiting = current.isWorking && !current.live?.hasOutput;
  return [
    current.start > 0 && button("Show earlier messages", () => current.loadEarlier(), { id: "earlier" }),
    turns.map((turn, index) => turnView(chat, turn, turns[index + 1])),
    unstored.map((said) => unstoredView(chat, said)),
    isWaiting && h("p", { key: "waiting", class: "waiting", "aria-hidden": true }, "•••"),
  ];
}

function turnView(chat, turn, next) {
  const { current } = chat;
  const { question, unstored, answers } = turn;
  const isRunning = !next && current.isWorking;
  const traces = new Set([question, ...answers].map((message) => message?.trace_id));
  if (!next) traces.add(current.live?.traceId);
  const notices = [...traces].flatMap((id) => current.degradations.get(id) ?? []).map((degradation) => {
    const asset = degradation.key && current.link(degradation.key)?.asset;
    return degradationNotice(degradation, asset ? nameOf(asset) : degradation.key);
  });
  return h("section", { key: question?.id ?? unstored?.key ?? "earliest", class: "turn" },
    question && questionView(chat, question),
    unstored && unstoredView(chat, unstored),
    answerView(chat, turn, !next),
    [...new Set(notices)].map((notice) => notice && h("p", { class: "note" }, notice)),
    !isRunning && endingView(chat, turn, next),
    !isRunning && answerActions(chat, turn, next),
  );
}

// The user's side.

function userMessage(chat, key, text, keys, ...below) {
  return h("div", { key, class: "message user" },
    keys.length > 0 && h("div", { class: "files" }, keys.map((each) => fileView(chat, each))),
    text.trim() && h("p", { dir: "auto" }, text.trim()),
    below,
  );
}

const canGoBack = (current) => !current.isWorking && !current.line;

function questionView(chat, message) {
  const { current } = chat;
  if (current.editing?.replaces === message.id) return editor(chat, current.editing);
  const edit = button("Edit", () => current.beginEdit(message), { enabled: canGoBack(current) });
  return userMessage(chat, "question", textOf(message), keysOf(message),
    message.withdrawn && h("small", {}, "This message was refused, and the model no longer sees it."),
    h("div", { class: "actions" }, edit),
  );
}

function editor(chat, editing) {
  const { current } = chat;
  const cancel = () => {
    current.editing = null;
    chat.draw();
  };
  const without = (file) => {
    editing.files = editing.files.filter((other) => other !== file);
    chat.draw();
  };
  const box = {
    "aria-label": "Edit the message",
    value: editing.text,
    onmount: (element) => element.focus(),
    oninput: ({ target }) => (editing.text = target.value),
    onkeydown: (event) => (event.key === "Escape" ? cancel() : onEnter(event, () => current.sendEdit())),
  };
  return h("div", { key: "editor", class: "editor" },
    h("div", { class: "chips" }, editing.files.map((file) => chip(chat, file, () => without(file)))),
    h("textarea", box),
    h("div", { class: "controls" },
      h("small", {}, "This replaces the message and all after it."),
      button("Cancel", cancel),
      button("Send", () => current.sendEdit(), { class: "primary" }),
    ),
  );
}

export function onEnter(event, action) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  action();
}

function unstoredView(chat, said) {
  const { current } = chat;
  const isUnsent = current.outbox.includes(said) && !current.isSending(said);
  const enabled = !current.isWorking;
  return userMessage(chat, said.key, said.text, said.files.flatMap(({ asset }) => asset?.key ?? []),
    isUnsent && alert(`Not sent. ${said.problem ? explain(said.problem) : ""}`,
      button("Retry", () => current.deliver(said), { enabled }),
      button("Change", () => current.takeBack(said), { enabled }),
    ),
  );
}

export function alert(words, ...actions) {
  return h("div", { key: "alert", class: "error", role: "alert" }, h("span", {}, words), actions);
}

// The assistant's side.

// Providers split one text into several parts, which must be one piece of Markdown.
function joinedParts({ parts }) {
  const joined = [];
  for (const part of parts) {
    const last = joined.at(-1);
    if (part.type !== "text") joined.push(part);
    else if (last?.type !== "text") joined.push({ ...part, citations: [...(part.citations ?? [])] });
    else {
      const offset = part.citations?.length ? [...last.text].length : 0;
      last.citations.push(...(part.citations ?? []).map((cited) => ({ ...cited, end: cited.end + offset })));
      last.text += part.text;
    }
  }
  return joined;
}

function answerView(chat, { question, answers }, isLast) {
  const parts = answers.filter(({ role, withdrawn }) => role === "assistant" && !withdrawn).flatMap(joinedParts);
  const results = answers.filter(({ role }) => role === "tool").flatMap((message) => message.parts);
  const texts = parts.filter(({ type }) => type === "text");
  // A file that the text shows, or that the question had, is not shown under its call as well.
  const shown = new Set([...texts.flatMap(({ text }) => embeddedKeys(text)), ...(question ? keysOf(question) : [])]);
  const filesOnce = (keys) => {
    const fresh = keys.filter((key) => !shown.has(key) && shown.add(key));
    return fresh.length > 0 && h("div", { key: fresh[0], class: "files" }, fresh.map((key) => fileView(chat, key)));
  };
  const sources = [];
  const views = parts.map((part, index) => {
    if (part.type === "text") return part.text.trim() && textView(chat, part, sources);
    if (part.type === "reasoning") return part.text && step("Reasoning", "", part.text);
    if (part.key) return filesOnce([part.key]);
    const twins = parts.filter(({ type, id }) => type === part.type && id === part.id);
    if (part.type === "provider_tool") return twins[0] === part && providerStep(twins);
    // A call that is resumed comes again as an event, and some providers use an id in each round.
    const ownResults = results.filter(({ call_id }) => call_id === part.id);
    const isEcho = part !== twins[0] && JSON.stringify(part.arguments) === JSON.stringify(twins[0].arguments);
    if (isEcho && isLast && chat.current.live) return null;
    const result = ownResults[twins.indexOf(part)];
    return [callView(chat, part, result, index), result && filesOnce(keysOf({ parts: [result] }))];
  });
  return [views, sources.length > 0 && sourcesView(chat, sources)];
}

function textView(chat, { text, citations }, sources) {
  const numbered = citations.map((cited) => {
    const isSame = ({ url, key, page }) => url === cited.url && key === cited.key && page === cited.page;
    return { ...cited, number: sources.findIndex(isSame) + 1 || sources.push(cited) };
  });
  const show = {
    file: (key, alt) => fileView(chat, key, alt),
    fileLink: (key, words) => fileLink(chat, key, 1, words),
    mark: (number) => sources[number - 1] && h("sup", {}, sourceLink(chat, sources[number - 1], String(number))),
  };
  const marked = numbered.length ? withMarks(text, numbered) : text;
  return h("div", { key: "text", class: "message assistant", dir: "auto" }, markdown(marked, show));
}

function fileLink(chat, key, page, words) {
  return h("button", { type: "button", class: "link", onclick: () => chat.view(key, page) }, words);
}

function sourceLink(chat, { url, key, page }, words) {
  return key ? fileLink(chat, key, page ?? 1, words) : externalLink(url, words);
}

function sourcesView(chat, sources) {
  const item = (source) => {
    const { url, key, page, title } = source;
    const asset = key && chat.current.link(key)?.asset;
    const place = key ? page && `page ${page}` : URL.parse(url)?.host;
    const name = asset?.filename ?? title ?? key ?? url;
    return h("li", {}, sourceLink(chat, source, name), place && h("small", {}, ` · ${place}`));
  };
  return h("ol", { class: "sources", "aria-label": "Sources" }, sources.map(item));
}

function step(label, outcome, detail, key) {
  const badge = outcome && h("span", { class: "outcome", "data-outcome": outcome }, outcome);
  return h("details", { key, class: "step" }, h("summary", {}, label, " ", badge), h("pre", {}, detail));
}

function providerStep(parts) {
  const [{ id, name }] = parts;
  const detail = parts.flatMap(({ input, output, is_error }) => [input, !is_error && output]).filter(Boolean);
  return step(PROVIDER_STEPS[name] ?? name, parts.some(({ is_error }) => is_error) ? "Failed" : "", detail.join("\n\n"), id);
}

// An error's text is for the model and the programmer. The library begins those that it gives in
// place of a result with a fixed word.
function outcomeOf(current, call, result) {
  if (!result) return current.deferred.includes(call.id) ? "Waiting" : current.isWorking ? "Running" : "Held";
  if (!result.is_error) return "Done";
  const word = textOf({ parts: result.content }).split(":")[0];
  return { denied: "Denied", interrupted: "Stopped", "not run": "Skipped" }[word] ?? "Failed";
}

function callView(chat, call, result, index) {
  const { current } = chat;
  const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const given = Object.entries(call.arguments).map(([name, value]) => `${name}: ${written(value)}`).join("\n");
  const isAsked = !result && !current.live?.hasOutput && current.questions.some(({ id }) => id === call.id);
  if (!isAsked) {
    const outcome = outcomeOf(current, call, result);
    const after = { Done: result && textOf({ parts: result.content }), Stopped: "It may still have taken effect." };
    const detail = [given, after[outcome]].filter(Boolean).join("\n\n");
    return step(call.name, outcome, detail || "It was given nothing.", `${index} ${call.id}`);
  }
  // The card stays where it is once it is decided, so that nothing moves under the pointer.
  const choice = (label, isAllowed) =>
    button(label, () => current.decide(call, isAllowed), {
      enabled: !current.isWorking,
      "aria-pressed": String(current.decisions.get(call.id) === isAllowed),
    });
  const awaitsOthers = current.decisions.has(call.id) && current.decisions.size < current.questions.length;
  return h("div", { key: call.id, class: "approval", role: "group", "aria-label": `Allow ${call.name}?` },
    h("div", {}, h("strong", {}, `Allow ${call.name}?`), given && h("pre", {}, given)),
    choice("Deny", false),
    choice("Allow", true),
    h("small", { role: "status" }, awaitsOthers && "This waits until you have answered the others."),
  );
}

// Why a turn has no whole answer, if it has none.
function shortfall(current, { question, answers }, next) {
  const visible = answers.filter(({ role, withdrawn }) => role === "tool" || !withdrawn);
  const response = visible.findLast(({ role }) => role === "assistant");
  if (!next && current.pending.length) return null;
  if (!next && current.failure) return explain(current.failure);
  if (question?.withdrawn) return next ? null : "This was left without an answer.";
  if (response?.finish_reason in ENDINGS) return ENDINGS[response.finish_reason];
  if (visible.at(-1)?.interrupted) return STOPPED;
  const isContinued = next && !visible.length && next.question?.trace_id === question?.trace_id;
  if (visible.at(-1)?.role === "assistant" || isContinued) return null;
  return "This was left without an answer.";
}

function endingView(chat, turn, next) {
  const { current } = chat;
  const words = !turn.unstored && shortfall(current, turn, next);
  if (!words || (!next && current.line)) return null;
  if (next) return h("p", { key: "ending", class: "note" }, words);
  // A broken answer is taken back. Calls that have run stay, and the model goes on after them.
  const last = turn.answers.at(-1);
  const from = last?.role === "assistant" && !last.withdrawn ? last : null;
  const reference = current.failure && h("small", {}, `Reference: ${current.failure.request_id}`);
  const retry = !current.failedAction?.isUnsent && button("Retry", () => current.answerAgain(from));
  if (words === STOPPED) return h("div", { key: "ending", class: "note stopped" }, words, retry); // by the user
  return alert(words, retry, reference);
}

function answerActions(chat, { question, answers }, next) {
  const { current } = chat;
  const said = answers.filter(({ role, withdrawn }) => role === "assistant" && !withdrawn);
  const text = said.flatMap(joinedParts).flatMap((part) => (part.type === "text" ? part.text : [])).join("\n\n");
  if (!text.trim() || (!next && current.pending.length)) return null;
  const enabled = canGoBack(current);
  return h("div", { key: "actions", class: "actions" },
    navigator.clipboard && button(chat.copied === text ? "Copied" : "Copy", () => chat.copy(text), { key: "copy" }),
    !next && question && button("Regenerate", () => current.answerAgain(answers[0]), { enabled }),
    button("Branch", () => chat.branch(next?.question), { enabled, title: "Go on from here in a new conversation" }),
  );
}

// Files.

function thumbnail(chat, link, side, attributes) {
  const onerror = () => chat.current.renewLink(link.asset.key);
  return h("img", { src: `${link.url}?thumbnail=${side}`, loading: "lazy", onerror, ...attributes });
}

function fileView(chat, key, alt) {
  const { current } = chat;
  const link = current.link(key);
  if (!link) return h("figure", { key }, h("figcaption", {}, link === null ? `${alt || key} is not available` : "…"));
  const { asset } = link;
  const name = button(asset.filename ?? (alt || "Open"), () => chat.view(key), { class: "name" });
  return h("figure", { key: identity(asset) },
    !link.isUnshowable && preview(chat, link, alt || (asset.description ?? nameOf(asset))),
    h("figcaption", {}, name, button(asset.key, () => current.reuse(asset), { class: "key", title: "Attach it again" })),
  );
}

function preview(chat, link, alt) {
  const { asset, url } = link;
  if (hasPicture(asset)) {
    const open = { type: "button", class: "picture", title: "Open", onclick: () => chat.view(asset.key) };
    return h("button", open, thumbnail(chat, link, 1024, { alt }));
  }
  if (asset.kind !== "audio" && asset.kind !== "video") return null;
  const onerror = async ({ target }) => {
    const { currentTime, parentNode: figure } = target;
    await chat.current.renewLink(asset.key);
    chat.draw();
    Object.assign(figure.querySelector(asset.kind) ?? {}, { currentTime, autoplay: currentTime > 0 });
  };
  const poster = asset.kind === "video" && `${url}?thumbnail=512`;
  return h(asset.kind, { src: url, poster, controls: true, preload: "metadata", onerror });
}

// A file that is attached to a message which is being written.
export function chip(chat, file, remove) {
  const { current } = chat;
  const { asset, problem, source, name } = file;
  const link = asset && current.link(asset.key);
  const hasThumbnail = link && !link.isUnshowable && (hasPicture(asset) || asset.kind === "video");
  const face = hasThumbnail ? thumbnail(chat, link, 128, { alt: "" }) : /\.(\w{1,4})$/.exec(name)?.[1] ?? "file";
  const state = problem ? `Not sent. ${explain(problem)}` : asset ? fileSize(asset.size) : "Uploading…";
  const open = { type: "button", class: "face", "aria-label": `Open ${name}`, onclick: () => asset && chat.view(asset.key) };
  return h("div", { key: file.id, class: problem ? "chip failed" : "chip" },
    h("button", open, face),
    h("div", {}, h("span", {}, name), h("small", { role: problem && "alert" }, state)),
    problem && source && !isAboutTheFile(problem) && button("Retry", () => current.upload(file)),
    button("×", remove, { class: "quiet", "aria-label": `Remove ${name}` }),
  );
}
