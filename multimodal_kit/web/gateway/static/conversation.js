// The state of one conversation, and all that changes it. Nothing here touches the page.
//
// The gateway's history is the truth, and `refresh` is the only way in which it comes. Two things lie
// on top of it until it has caught up: the events of the running turn, and the outbox of messages that
// the gateway has not confirmed. So a conversation looks the same after a reload as before. The draft
// and the outbox are kept in the browser, and nothing in them is ever sent unasked.

import { Problem, events, json, newId, storageName } from "./api.js";

const PREAMBLE = new Set(["turn_start", "asset_added", "degraded"]);
const CONFIRM_WITHIN = 3000; // ms for which another tab's message counts as on its way
const RENEW_AFTER = 10_000; // ms. A link that fails again sooner has not just expired.

// A key is given out again once its conversation has been deleted.
export const identity = (asset) => `${asset.key} ${asset.created_at} ${asset.digest}`;
export const textOf = ({ parts }) => parts.filter(({ type }) => type === "text").map(({ text }) => text).join("\n");
export const keysOf = ({ parts }) => parts.flatMap((part) => part.content ?? part).flatMap(({ key }) => key ?? []);
const asPart = ({ asset }) => ({ type: "key", key: asset.key });

// What has come of a running turn, in the form of stored messages.
class LiveTurn {
  messages = [];
  hasOutput = false;
  hasEnded = false;

  constructor(traceId) {
    this.traceId = traceId;
  }

  apply(event) {
    const { type } = event;
    if (type === "text_delta") this.#write("text", event.text);
    else if (type === "reasoning_delta") this.#write("reasoning", event.text);
    else if (type === "tool_started") this.#parts("assistant").push(event.call);
    else if (type === "tool_finished") this.#parts("tool").push(event.result);
    else if (type.startsWith("provider_tool")) this.#parts("assistant").push({ ...event, type: "provider_tool" });
    this.hasOutput ||= !PREAMBLE.has(type);
    this.hasEnded = type === "turn_end" || type === "turn_error";
  }

  #parts(role) {
    if (this.messages.at(-1)?.role !== role) this.messages.push({ role, parts: [] });
    return this.messages.at(-1).parts;
  }

  #write(type, text) {
    const parts = this.#parts("assistant");
    if (parts.at(-1)?.type === type) parts.at(-1).text += text;
    else parts.push({ type, text });
  }
}

export class Conversation {
  // As the gateway last gave them:
  isLoaded = false;
  info = null;
  messages = [];
  start = 0;
  pending = [];
  deferred = [];
  failure = null;

  // A file of the draft or the outbox has `asset` once it is uploaded, and `source` until then.
  draft = { text: "", files: [] };
  outbox = [];
  live = null;
  degradations = new Map(); // by trace id
  decisions = new Map(); // by call id
  editing = null;
  loadProblem = null;
  failedAction = null; // {problem, again}
  line = null; // the voice call
  heard = []; // what was said or attached on it, until history has it

  #links = new Map();
  #sending = null; // the idempotency key of this tab's request
  #received = false;
  #isActing = false;
  #isReading = false;
  #refreshes = { begun: 0, applied: 0 };
  #app;

  // `app` gives `user`, `outputModalities()`, `play(audio)`, `redraw()` and `announce(id)`.
  constructor(id, app) {
    this.id = id;
    this.path = `conversations/${encodeURIComponent(id)}`;
    this.#app = app;
  }

  get isWorking() {
    return this.#isActing || this.#isReading || (this.line ? this.live?.hasEnded === false : !!this.info?.busy);
  }

  get questions() {
    return this.pending.filter(({ id }) => !this.deferred.includes(id));
  }

  // Whether it may change with no event to say so.
  get needsWatching() {
    const isUnconfirmed = this.outbox.some((message) => !message.problem && this.isSending(message));
    return !this.#isReading && (this.loadProblem || this.info?.busy || this.deferred.length > 0 || isUnconfirmed);
  }

  isSending(message) {
    if (message.problem) return false;
    return this.isWorking || (message.isOnCall && this.line) || Date.now() - message.sentAt < CONFIRM_WITHIN;
  }

  // The messages by turn, with the running turn's events in place of what it has stored so far.
  get turns() {
    const turns = [];
    for (const message of this.messages) {
      if (message.role === "user") turns.push({ question: message, answers: [] });
      else if (message.role !== "assistant" || message.trace_id !== this.live?.traceId) {
        if (!turns.length) turns.push({ answers: [] });
        turns.at(-1).answers.push(message);
      }
    }
    if (!this.live?.hasOutput) return turns;
    const isAsked = this.messages.some(({ trace_id }) => trace_id === this.live.traceId);
    const unstored = isAsked ? null : (this.outbox.find(({ key }) => key === this.#sending) ?? this.heard.at(-1));
    if (unstored || !turns.length) turns.push({ unstored, answers: [] });
    turns.at(-1).answers.push(...this.live.messages.map((message) => ({ ...message, trace_id: this.live.traceId })));
    return turns;
  }

  // Reading history.

  async refresh() {
    const number = (this.#refreshes.begun += 1);
    const ended = this.live?.hasEnded && this.live;
    const stored = [...this.heard, ...this.outbox].filter(({ isStored }) => isStored);
    const sending = this.#sending;
    const keys = [...this.outbox.map(({ key }) => key), sending].filter(Boolean);
    try {
      const page = await json("GET", `${this.path}?${new URLSearchParams(keys.map((key) => ["sent", key]))}`);
      this.#received ||= sending === this.#sending && page.received.includes(sending);
      if (number < this.#refreshes.applied) return;
      this.#refreshes.applied = number;
      if (this.live === ended) this.live = null;
      this.heard = this.heard.filter((said) => !stored.includes(said));
      const unsent = this.outbox.filter((sent) => !page.received.includes(sent.key) && !stored.includes(sent));
      if (unsent.length < this.outbox.length) this.#keep({ outbox: unsent });
      await this.#take(page);
      this.loadProblem = null;
      if (this.info?.busy && !this.#isActing && !this.#isReading && !this.line) this.#follow();
    } catch (problem) {
      this.loadProblem = expected(problem);
    } finally {
      this.#app.redraw();
    }
  }

  async #take(page) {
    const isAnother = !this.isLoaded || page.conversation?.created_at !== this.info?.created_at;
    for (const [name, link] of this.#links) {
      const mayHaveChanged = link?.asset.key !== name; // it was missing, or is an alias
      if (isAnother || mayHaveChanged || (this.loadProblem && link.isUnshowable)) this.#links.delete(name);
    }
    const messages = this.#withLinks(page);
    const kept = page.start - this.start;
    const joins = kept > 0 && this.messages[kept]?.id === messages[0]?.id;
    this.messages = joins ? [...this.messages.slice(0, kept), ...messages] : messages;
    if (!joins) this.start = page.start;
    if (JSON.stringify(page.pending) !== JSON.stringify(this.pending)) this.decisions.clear();
    const { conversation: info, pending, deferred, failure } = page;
    Object.assign(this, { info, pending, deferred, failure, isLoaded: true });
    if (isAnother) await Promise.all([this.draft, ...this.outbox].flatMap(({ files }) => files.map(this.#check)));
  }

  #withLinks({ messages, details, assets }) {
    for (const key of messages.flatMap(keysOf)) {
      const known = this.#links.get(key)?.asset;
      // Each answer has new addresses, and taking them would load every picture again.
      const isSame = known && assets[key] && identity(known) === identity(assets[key].asset);
      if (!isSame) this.#links.set(key, assets[key] ?? null);
    }
    return messages.map((message) => ({ ...message, ...details[message.id] }));
  }

  #check = async (file) => {
    if (!file.asset) return;
    const link = await this.freshLink(file.asset.key).catch((problem) => {
      if (problem.code !== "asset_not_found") throw problem;
    });
    if (link && identity(link.asset) === identity(file.asset)) this.#links.set(file.asset.key, link);
    else Object.assign(file, { asset: null, problem: { code: "asset_not_found" } });
  };

  loadEarlier() {
    return this.attempt(async () => {
      const { start } = this;
      const page = await json("GET", `${this.path}?before=${start}`);
      if (start !== this.start) return;
      this.messages = [...this.#withLinks(page), ...this.messages];
      this.start = page.start;
    });
  }

  // A file's {asset, url}: `undefined` while it is being fetched, and `null` if there is none.
  link(key) {
    if (!this.#links.has(key)) {
      this.#links.set(key, undefined);
      this.renewLink(key);
    }
    return this.#links.get(key);
  }

  freshLink(key) {
    return json("GET", `${this.path}/assets/${key}`);
  }

  // A signed address lasts minutes, and not past a restart.
  async renewLink(key) {
    const known = this.#links.get(key);
    if (known) known.isUnshowable = true;
    this.#app.redraw();
    if (Date.now() - known?.renewedAt < RENEW_AFTER) return;
    try {
      const link = await this.freshLink(key);
      if (known && identity(link.asset) !== identity(known.asset)) return await this.refresh();
      this.#links.set(key, { ...link, renewedAt: known && Date.now() });
    } catch (problem) {
      if (problem.code === "asset_not_found") this.#links.set(key, null);
      else this.loadProblem = expected(problem);
    }
    this.#app.redraw();
  }

  // The draft and the outbox.

  get storageName() {
    return storageName("draft", this.#app.user, this.id);
  }

  // Take up what an earlier visit or another tab has kept. Files that are not uploaded stay.
  restore() {
    const { draft = { text: "", files: [] }, outbox = [] } = JSON.parse(localStorage.getItem(this.storageName)) ?? {};
    this.draft = { ...draft, files: [...draft.files, ...this.draft.files.filter(({ source }) => source)] };
    this.outbox = outbox.map((sent) => Object.assign(this.outbox.find(({ key }) => key === sent.key) ?? {}, sent));
  }

  // Once the user is known: what they typed meanwhile joins what was kept for them.
  adopt() {
    const { draft, outbox } = this;
    this.restore();
    const text = [this.draft.text, draft.text].filter(Boolean).join("\n");
    this.#keep({ draft: { ...this.draft, text }, outbox: [...this.outbox, ...outbox] });
  }

  #keep(changes = {}) {
    Object.assign(this, changes);
    this.#app.redraw();
    if (!this.#app.user) return;
    const draft = { ...this.draft, files: this.draft.files.filter(({ source }) => !source) };
    if (draft.text || draft.files.length || this.outbox.length) {
      localStorage.setItem(this.storageName, JSON.stringify({ draft, outbox: this.outbox }));
    } else localStorage.removeItem(this.storageName);
  }

  type(text) {
    this.#keep({ draft: { ...this.draft, text } });
  }

  // A file that is stored already, to send it again.
  reuse(asset) {
    if (this.draft.files.some((file) => file.asset?.key === asset.key)) return;
    this.draft.files.push({ id: newId(), name: asset.filename ?? asset.key, asset });
    this.#keep();
  }

  async attach(sources) {
    const files = sources.map((source) => ({ id: newId(), name: source.name, source, isUpload: true }));
    this.draft.files.push(...files);
    for (const file of files) await this.upload(file);
  }

  async upload(file) {
    if (!this.draft.files.includes(file)) return;
    file.problem = null;
    this.#app.redraw();
    try {
      const link = await json("POST", `${this.path}/assets?filename=${encodeURIComponent(file.name)}`, file.source);
      Object.assign(file, { asset: link.asset, source: undefined });
      if (!this.draft.files.includes(file)) return await this.remove(file);
      this.#keep();
      await this.refresh(); // the key may be that of a file which has been deleted elsewhere
      this.#app.announce(this.id);
    } catch (problem) {
      file.problem = expected(problem);
    }
    this.#keep();
  }

  // An upload that was never sent is erased too. It stays in the draft until that is done.
  remove(file) {
    return this.attempt(async () => {
      if (file.isUpload && file.asset) await this.refresh();
      const key = file.isUpload && file.asset?.key;
      if (key && !this.messages.flatMap(keysOf).includes(key)) await json("DELETE", `${this.path}/assets/${key}`);
      this.#keep({ draft: { ...this.draft, files: this.draft.files.filter(({ id }) => id !== file.id) } });
    });
  }

  get canSend() {
    const { text, files } = this.draft;
    return Boolean((text.trim() || files.length) && files.every(({ asset }) => asset) && (this.line || !this.isWorking));
  }

  send() {
    if (!this.canSend) return;
    const message = { key: newId(), text: this.draft.text.trim(), files: this.draft.files };
    this.#keep({ draft: { text: "", files: [] }, outbox: [...this.outbox, message] });
    return this.deliver(message);
  }

  // Send a message of the outbox. Its key stays the same, so it can never arrive twice.
  async deliver(message) {
    Object.assign(message, { problem: null, sentAt: Date.now(), isOnCall: Boolean(this.line) });
    this.#keep();
    const parts = [...message.files.filter(({ asset }) => asset).map(asPart), { type: "text", text: message.text }];
    if (this.line) return this.line.send({ type: "send", parts });
    const problem = message.files.some(({ asset }) => !asset)
      ? { code: "asset_not_found" }
      : await this.#run("stream", { parts, idempotency_key: message.key }, message.replaces);
    if (problem) message.problem = { code: problem.code, message: problem.message };
    this.#keep();
  }

  // Put a message that was not sent back into the draft.
  takeBack(message) {
    const text = [message.text, this.draft.text].filter(Boolean).join("\n");
    const draft = { text, files: [...message.files, ...this.draft.files] };
    this.#keep({ draft, outbox: this.outbox.filter((other) => other !== message) });
  }

  // Going back.

  beginEdit(message) {
    const assets = keysOf(message).flatMap((key) => this.link(key)?.asset ?? []);
    const members = assets.flatMap((asset) => asset.members); // they follow their archive by themselves
    const files = assets.filter(({ key }) => !members.includes(key));
    this.editing = {
      replaces: message.id,
      text: textOf(message),
      files: files.map((asset) => ({ id: asset.key, name: asset.filename ?? asset.key, asset })),
    };
    this.#app.redraw();
  }

  sendEdit() {
    const message = { ...this.editing, key: newId() };
    if (this.isWorking || !(message.text.trim() || message.files.length)) return;
    this.#keep({ editing: null, outbox: [...this.outbox, message] });
    return this.deliver(message);
  }

  // Answer from where history stands, after removing the message `from` and all after it.
  answerAgain(from) {
    return this.#runOrOffer("retry", { idempotency_key: newId() }, from?.id);
  }

  // Decisions go together, once each waiting call has one.
  decide(call, isAllowed) {
    this.decisions.set(call.id, isAllowed);
    this.#app.redraw();
    if (this.questions.some(({ id }) => !this.decisions.has(id))) return;
    const decisions = Object.fromEntries(this.decisions);
    if (this.line) return this.line.send({ type: "resume", decisions });
    return this.#runOrOffer("resume", { decisions, idempotency_key: newId() });
  }

  // Running and following turns.

  async #runOrOffer(...request) {
    const problem = await this.#run(...request);
    if (problem) this.failedAction = { problem, isUnsent: true, again: () => this.#runOrOffer(...request) };
    this.#app.redraw();
  }

  // Returns the problem if the gateway did not take the request. A later failure is in history.
  async #run(route, fields, rewindTo) {
    let problem = null;
    this.failedAction = null;
    [this.#isActing, this.#sending, this.#received] = [true, fields.idempotency_key, false];
    this.#app.redraw();
    try {
      if (this.messages.some(({ id }) => id && id === rewindTo)) {
        await json("POST", `${this.path}/rewind`, { message_id: rewindTo });
        await this.refresh();
      }
      const form = { conversation_id: this.id, output_modalities: this.#app.outputModalities(), ...fields };
      await this.#read(events("POST", route, form));
    } catch (error) {
      problem = expected(error);
    }
    await this.refresh();
    [this.#isActing, this.#sending] = [false, null];
    this.#app.announce(this.id);
    return this.#received ? null : problem;
  }

  // Only the worker that runs a turn has its events. Otherwise `needsWatching` finds its end.
  async #follow() {
    const before = this.live;
    await this.#read(events("GET", `${this.path}/events`)).catch(expected);
    if (this.live === before) return this.#app.redraw();
    await this.refresh();
    this.#app.announce(this.id);
  }

  async #read(stream) {
    this.#isReading = true;
    try {
      for await (const event of stream) {
        if (event.type === "audio_delta") this.#app.play(event);
        else this.#apply(event);
        if (event.type === "turn_error") throw new Problem(event);
      }
    } finally {
      this.#isReading = false;
      if (this.live) this.live.hasEnded = true;
    }
  }

  #apply(event) {
    if (event.type === "turn_start") {
      this.live = new LiveTurn(event.trace_id);
      this.degradations.set(event.trace_id, []);
    }
    if (!this.live || this.live.hasEnded) return;
    const { traceId, hasOutput } = this.live;
    if (event.type === "degraded") this.degradations.get(traceId).push(event.degradation);
    this.live.apply(event);
    if (this.live.hasOutput && !hasOutput) {
      // The question is stored by now.
      for (const said of this.heard) said.isStored ||= said.isFinal;
      for (const message of this.outbox) message.isStored ||= message.isOnCall && !message.problem;
      if (!this.live.hasEnded) this.refresh().then(() => this.#app.announce(this.id));
    }
    this.#app.redraw();
  }

  // A voice call.

  hear(event) {
    const unfinished = this.heard.find(({ isFinal }) => !isFinal);
    const said = unfinished ?? { key: newId(), text: "", files: [] };
    if (event.type === "speech_started") {
      const files = this.draft.files.filter(({ asset }) => asset);
      if (files.length) this.line.send({ type: "attach", parts: files.map(asPart) });
      said.files.push(...files);
      this.#keep({ draft: { ...this.draft, files: this.draft.files.filter(({ asset }) => !asset) } });
    } else if (event.type === "transcript") {
      Object.assign(said, { text: event.text, isFinal: event.final && Boolean(event.text) });
    } else return this.#applyOfCall(event);
    if (!unfinished && (said.text || said.files.length)) this.heard.push(said);
    this.#app.redraw();
  }

  async #applyOfCall(event) {
    const isInTurn = this.live?.hasEnded === false;
    if (event.type === "turn_error" && !isInTurn) this.#failUnsent(event);
    else if (!["speech_ended", "state_changed"].includes(event.type)) this.#apply(event);
    if (event.type === "turn_error") this.failedAction = { problem: event };
    if (event.type === "turn_end" || event.type === "turn_error") {
      await this.refresh();
      this.#app.announce(this.id);
    }
  }

  #failUnsent({ code, message }) {
    for (const sent of this.outbox) if (sent.isOnCall && !sent.isStored) sent.problem ??= { code, message };
    this.#keep();
  }

  async hungUp() {
    if (this.live) this.live.hasEnded = true;
    const files = this.heard.filter(({ isFinal }) => !isFinal).flatMap((said) => said.files);
    this.#keep({ line: null, heard: [], draft: { ...this.draft, files: [...files, ...this.draft.files] } });
    await this.refresh();
  }

  // Do something small, and offer it again if it fails.
  async attempt(action) {
    this.failedAction = null;
    try {
      await action();
    } catch (problem) {
      this.failedAction = { problem: expected(problem), again: () => this.attempt(action) };
    }
    this.#app.redraw();
  }
}

// Anything but a `Problem` is a fault of the page, which must not be passed off as the server's.
export function expected(error) {
  if (error instanceof Problem) return error;
  throw error;
}
