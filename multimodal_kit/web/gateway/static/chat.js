// The page's controls. It shows one conversation, whose id is in the address as ?c=...

import { events, json, newId } from "./api.js";
import { Log, element } from "./log.js";
import { Player, call } from "./sound.js";

const $ = (id) => document.getElementById(id);
const conversation = new URLSearchParams(location.search).get("c") ?? newId();
const address = (id) => `?c=${encodeURIComponent(id)}`;
const here = `conversations/${encodeURIComponent(conversation)}`;
const unfinished = `unfinished ${conversation}`;
const log = new Log($("log"), (key) => json("GET", `${here}/assets/${key}`), attach);
const attached = new Map();
const STATES = { idle: "Listening", listening: "Hearing you…", processing: "Thinking…", speaking: "Speaking" };
let player, line, heard, callState, working = false, uploads = 0;
// A message that is sent before the history has come would be taken for one left by a reload.
let markShown;
const shown = new Promise((resolve) => (markShown = resolve));

const reporting = (action) => async (...given) => {
  try {
    await action(...given);
  } catch (error) {
    log.note(error.message, "error");
  }
};

function refresh() {
  $("send").disabled = working || uploads > 0;
  $("stop").hidden = !working;
  $("talk").disabled = working;
  $("talk").ariaPressed = Boolean(line);
  $("talk").textContent = line ? "Hang up" : "Talk";
  $("status").textContent = uploads ? "Uploading…" : working ? "Working…" : line ? STATES[callState] : "";
  const chip = ({ key, filename }) => {
    const onclick = () => attached.delete(key) && refresh();
    return element("button", { type: "button", title: "Remove", onclick }, `${filename ?? key} ×`);
  };
  $("attached").replaceChildren(...[...attached.values()].map(chip));
}

function attach(asset) {
  attached.set(asset.key, asset);
  refresh();
}

async function upload(files) {
  uploads += files.length;
  refresh();
  for (const file of files) {
    const path = `${here}/assets?filename=${encodeURIComponent(file.name)}`;
    await json("POST", path, { body: file }).then(
      ({ asset }) => attach(asset),
      (error) => log.note(`${file.name}: ${error.message}`, "error"),
    );
    uploads -= 1;
    refresh();
  }
}

// The request is remembered until it ends. After a reload it is sent again, and its idempotency
// key makes the gateway give that turn's result.
async function run(path, form, onEvent = showEvent) {
  sessionStorage[unfinished] = JSON.stringify([path, form]);
  working = true;
  refresh();
  try {
    for await (const event of events(path, form)) {
      if (event.type === "turn_end" || event.type === "turn_error") sessionStorage.removeItem(unfinished);
      onEvent(event);
    }
  } catch (error) {
    // Anything but a refusal is the connection breaking, as it does in a reload.
    if (error.refused) sessionStorage.removeItem(unfinished);
    throw error;
  } finally {
    working = false;
    refresh();
  }
  await listConversations();
}

function turn(path, fields) {
  const output_modalities = $("aloud").checked ? ["text", "audio"] : ["text"];
  if ($("aloud").checked) player ??= new Player();
  return run(path, { conversation_id: conversation, idempotency_key: newId(), output_modalities, ...fields });
}

function showEvent(event) {
  if (event.type === "turn_start") log.dropQuestions();
  log.event(event);
  if (event.type === "audio_delta") player?.play(event);
  if (event.type === "turn_end") approve(event.pending);
}

const approve = reporting(async (calls) => {
  if (!calls.length) return;
  const decisions = await log.ask(calls);
  await (line ? line.send({ type: "resume", decisions }) : turn("resume", { decisions }));
});

async function send() {
  await shown;
  const text = $("text").value.trim();
  const keys = [...attached.keys()];
  if ($("send").disabled || !(text || keys.length)) return;
  const parts = [...keys.map((key) => ({ type: "key", key })), { type: "text", text }];
  log.message("user", text, keys);
  $("scroller").scrollTop = 0;
  $("text").value = "";
  attached.clear();
  player?.stop();
  refresh();
  await (line ? line.send({ type: "send", parts }) : turn("stream", { parts }));
}

function showCallEvent(event) {
  if (event.type === "state_changed") callState = event.state;
  else if (event.type === "speech_started" && attached.size) {
    const keys = [...attached.keys()];
    line.send({ type: "attach", parts: keys.map((key) => ({ type: "key", key })) });
    log.message("user", "", keys);
    attached.clear();
  } else if (event.type === "transcript") {
    if (event.text || heard) (heard ??= log.message("user", "")).textContent = event.text;
    if (event.final) heard = null;
  } else return showEvent(event);
  refresh();
}

async function talk() {
  if (line) return line.hangUp();
  const ticket = async () => (await json("POST", `${here}/voice`)).ticket;
  const ended = reporting(async () => {
    line = heard = null;
    refresh();
    await listConversations();
  });
  $("talk").disabled = true;
  try {
    line = await call((player ??= new Player()), ticket, showCallEvent, ended);
    callState = "idle";
  } finally {
    refresh();
  }
}

async function listConversations() {
  const entry = ({ id, created_at, turns }) => {
    const begun = new Date(created_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const length = element("small", {}, turns === 1 ? "1 turn" : `${turns} turns`);
    return element("a", { href: address(id), ariaCurrent: id === conversation ? "page" : null }, begun, length);
  };
  $("conversations").replaceChildren(...(await json("GET", "conversations")).conversations.map(entry));
}

async function start() {
  history.replaceState(null, "", address(conversation));
  const { user, voice } = await json("GET", "user");
  $("user").textContent = user;
  $("talk").hidden = !(voice && navigator.mediaDevices);
  await listConversations();
  let record = await json("GET", here);
  log.show(record);
  markShown();
  if (sessionStorage[unfinished]) {
    let last;
    await run(...JSON.parse(sessionStorage[unfinished]), (event) => (last = event));
    log.show((record = await json("GET", here)));
    if (last?.type === "turn_error" || (last?.type === "turn_end" && last.finish_reason !== "abort")) log.event(last);
  }
  approve(record.pending);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  reporting(send)();
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  upload([...target.files]);
  target.value = "";
};
document.onpaste = (event) => upload([...event.clipboardData.files]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  upload([...event.dataTransfer.files]);
};
$("talk").onclick = reporting(talk);
$("stop").onclick = reporting(() => json("POST", `${here}/abort`));
$("new").onclick = () => location.assign(address(newId()));
$("delete").onclick = reporting(async () => {
  if (!confirm("Delete this conversation and its files?")) return;
  await json("DELETE", here);
  $("new").click();
});
reporting(start)().finally(markShown);
