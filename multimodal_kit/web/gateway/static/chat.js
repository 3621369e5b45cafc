// The page's state beyond one conversation: the user, the list, the address, dialogs and sound.
//
// All that is on screen is drawn from this one object by `view.js`. An action changes the state and
// calls `redraw`. The open conversation's id is in the address as ?c=...

import { Problem, json, newId, startOfText, storageName, takeToken } from "./api.js";
import { Conversation, expected } from "./conversation.js";
import { patch } from "./dom.js";
import { Player, call } from "./sound.js";
import { page } from "./view.js";

const WATCH_EVERY = 1000; // ms
const COPIED_FOR = 1500; // ms
const TEXT_PREVIEW = 100_000; // bytes
const otherTabs = new BroadcastChannel(storageName("changes"));

class Chat {
  user = null;
  features = {};
  problem = null;
  listed = [];
  nextListed = null;
  current = null;
  isListOpen = false; // on a narrow screen
  newTitle = null;
  copied = null;
  viewing = null; // {asset, url, page, isZoomed, text}
  library = null;
  readsAloud = false;
  callState = null;

  #opened = new Map();
  #listedPages = 1;
  #listings = 0;
  #player = null;
  #isSilenced = false;
  #frame = null;

  redraw() {
    this.#frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const focused = document.activeElement;
    const usedKeyboard = focused.matches(":focus-visible");
    patch(document.body, page(this));
    // When the control in use goes away, the keyboard carries on from the message box.
    if (usedKeyboard && document.activeElement === document.body) document.getElementById("text").focus();
    const title = this.current.info?.title;
    document.title = title ? `${title} · multimodal-kit` : "multimodal-kit";
  }

  set(changes) {
    Object.assign(this, changes);
    this.draw();
  }

  // Loading, and keeping up with other tabs.

  async load() {
    try {
      const { user, ...features } = await json("GET", "user");
      if (this.user && user !== this.user) return location.reload();
      const isFirst = !this.user;
      Object.assign(this, { user, features, problem: null });
      if (isFirst) this.#opened.forEach((conversation) => conversation.adopt());
      await Promise.all([this.current.refresh(), this.#list()]);
    } catch (problem) {
      this.problem = expected(problem);
    }
    this.redraw();
  }

  async #list() {
    const number = (this.#listings += 1);
    const listed = [];
    let next = null;
    for (let count = 0; count < this.#listedPages && (next || !count); count += 1) {
      const found = await json("GET", `conversations${next ? `?after=${encodeURIComponent(next)}` : ""}`);
      listed.push(...found.conversations);
      next = found.next;
    }
    if (number === this.#listings) Object.assign(this, { listed, nextListed: next });
    this.redraw();
  }

  listMore() {
    this.#listedPages += 1;
    return this.current.attempt(() => this.#list());
  }

  // Conversations that exist only as something typed in this browser.
  get drafts() {
    const prefix = storageName("draft", this.user).slice(0, -1) + ",";
    return Object.keys(localStorage).filter((name) => name.startsWith(prefix)).sort().flatMap((name) => {
      const id = JSON.parse(name).at(-1);
      const { draft, outbox } = JSON.parse(localStorage.getItem(name));
      return this.listed.some((other) => other.id === id) ? [] : { id, title: (outbox[0] ?? draft).text.slice(0, 80) };
    });
  }

  announce(id) {
    otherTabs.postMessage(id);
    this.redraw();
    this.#list().catch(expected); // the conversation itself reports a server that is away
  }

  changedElsewhere(id) {
    if (id === this.current.id) this.current.refresh();
    this.#list().catch(expected);
  }

  storedElsewhere(name) {
    if (name === storageName("token")) return this.load();
    for (const conversation of this.#opened.values()) if (conversation.storageName === name) conversation.restore();
    this.redraw();
  }

  async watch() {
    const problem = this.problem ?? this.current.loadProblem;
    if (!document.hidden && problem?.code !== "unauthenticated") {
      if (problem) await this.load();
      else if (this.current.needsWatching) await this.current.refresh();
    }
    if (this.current.outbox.length) this.redraw();
    setTimeout(() => this.watch(), WATCH_EVERY);
  }

  // Conversations.

  show(id) {
    this.current?.line?.hangUp();
    this.silence();
    if (!this.#opened.has(id)) {
      this.#opened.set(id, new Conversation(id, this));
      if (this.user) this.#opened.get(id).restore();
    }
    this.set({ current: this.#opened.get(id), isListOpen: false, newTitle: null, viewing: null });
    if (this.user) this.current.refresh();
  }

  address(id) {
    return `?c=${encodeURIComponent(id)}`;
  }

  open(id = newId()) {
    if (id !== this.current.id) history.pushState(null, "", this.address(id));
    this.show(id);
  }

  send() {
    if (this.current.canSend) this.silence();
    this.current.send();
    this.draw();
    document.getElementById("scroller").scrollTop = 0;
  }

  stop() {
    this.silence();
    const { current } = this;
    if (current.line) return current.line.send({ type: "interrupt" });
    return current.attempt(() => json("POST", `${current.path}/abort`));
  }

  rename() {
    const { current, newTitle } = this;
    const title = newTitle?.trim();
    this.set({ newTitle: null });
    if (!title || title === current.info?.title) return;
    return current.attempt(async () => {
      await json("PATCH", current.path, { title });
      await current.refresh();
      this.announce(current.id);
    });
  }

  // Go on in a copy that ends before this message, or in a whole one.
  branch(before) {
    const { current } = this;
    return current.attempt(async () => {
      const { id } = await json("POST", `${current.path}/fork`, { id: newId(), before: before?.id });
      this.open(id);
      this.announce(id);
    });
  }

  delete() {
    const { current } = this;
    if (!confirm("Delete this conversation and its files?")) return;
    return current.attempt(async () => {
      await json("DELETE", current.path);
      this.open();
      this.#opened.delete(current.id);
      localStorage.removeItem(current.storageName);
      this.announce(current.id);
    });
  }

  async copy(text) {
    await navigator.clipboard.writeText(text);
    this.set({ copied: text });
    setTimeout(() => this.set({ copied: null }), COPIED_FOR);
  }

  // Files.

  view(key, page = 1) {
    return this.current.attempt(async () => {
      const link = await this.current.freshLink(key);
      const isText = link.asset.size > 0 && /^text\/|^application\/(json|xml)$/.test(link.asset.mime_type);
      const text = isText && (await startOfText(link.url, TEXT_PREVIEW)) + (link.asset.size > TEXT_PREVIEW ? "…" : "");
      this.viewing = { ...link, page, isZoomed: false, text };
    });
  }

  openLibrary() {
    return this.current.attempt(async () => {
      const links = [];
      for (let after = 0; after !== null; ) {
        const { assets, next } = await json("GET", `library?after=${after}`);
        links.push(...assets);
        after = next;
      }
      this.library = links;
    });
  }

  // Sound.

  get player() {
    return (this.#player ??= new Player(() => this.redraw()));
  }

  get isReadingAloud() {
    return !this.current.line && this.#player?.isPlaying;
  }

  // Asked as a turn begins. That is in a click, the only time when a browser lets sound start.
  outputModalities() {
    this.#isSilenced = !this.readsAloud;
    if (!this.readsAloud) return ["text"];
    this.player.context.resume();
    return ["text", "audio"];
  }

  play(audio) {
    if (!this.#isSilenced) this.player.play(audio);
  }

  // The rest of this turn's speech is dropped too.
  silence() {
    this.#isSilenced = true;
    this.#player?.stop();
    this.redraw();
  }

  talk() {
    const { current } = this;
    if (current.line) return current.line.hangUp();
    const ticket = async () => (await json("POST", `${current.path}/voice`)).ticket;
    const onEvent = (event) => {
      if (event.type === "state_changed") this.set({ callState: event.state });
      current.hear(event);
    };
    const onClose = (wasClean) => {
      this.callState = null;
      if (!wasClean) current.failedAction ??= { problem: { code: "offline" } };
      current.hungUp();
    };
    return current.attempt(async () => {
      this.silence();
      this.set({ callState: "calling" });
      try {
        current.line = await call(this.player, ticket, onEvent, onClose);
      } catch (error) {
        throw error instanceof DOMException ? new Problem({ code: "microphone" }) : error;
      } finally {
        this.callState = current.line && "idle";
      }
      if (current !== this.current) current.line.hangUp();
    });
  }
}

const chat = new Chat();

function followAddress() {
  takeToken();
  const id = new URLSearchParams(location.search).get("c") ?? newId();
  history.replaceState(null, "", chat.address(id));
  if (id !== chat.current?.id) chat.show(id);
  chat.load();
}

function attachFrom(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  chat.current.attach([...files]);
}

window.onpopstate = followAddress;
window.ononline = () => chat.load();
window.onstorage = ({ key }) => chat.storedElsewhere(key);
otherTabs.onmessage = ({ data }) => chat.changedElsewhere(data);
document.onvisibilitychange = () => document.hidden || chat.load();
// Copied text often comes with a picture of itself.
document.onpaste = (event) => event.clipboardData.getData("text") || attachFrom(event, event.clipboardData);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => attachFrom(event, event.dataTransfer);
followAddress();
setTimeout(() => chat.watch(), WATCH_EVERY);
