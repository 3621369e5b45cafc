// The conversation on screen. Whatever users, models and tools wrote goes in as text, never as HTML.

const REFERENCE = /!?\[[^\[\]\n]{0,300}\]\(asset:(?:\/\/)?([\w-]+)\)/g;
const ENDINGS = {
  abort: "Interrupted.",
  length: "The answer was cut off at its length limit.",
  refusal: "The model declined to answer.",
};

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export class Log {
  // `link(key)` fetches {asset, url}; `reuse(asset)` attaches it to the next message.
  constructor(root, link, reuse) {
    Object.assign(this, { root, link, reuse, known: {}, reply: null });
  }

  show({ messages, assets, pending }) {
    this.root.replaceChildren();
    this.known = assets;
    for (const message of messages) {
      const parts = message.parts.flatMap((part) => part.content ?? part);
      const said = message.parts.filter((part) => part.type === "text").map((part) => part.text);
      const keys = parts.filter((part) => part.key).map((part) => part.key);
      this.message(message.role, said.join(message.role === "user" ? "\n" : "").trim(), keys);
      const made = (part) => part.type === "tool_call" && !pending.some(({ id }) => id === part.id);
      parts.filter(made).forEach((call) => this.note(describe(call)));
      if (message.interrupted) this.note("Interrupted.");
    }
  }

  // Returns the paragraph, for text that is still arriving.
  message(role, text, keys = []) {
    const files = element("div", { className: "files" }, ...keys.map((key) => this.figure(key)));
    const words = element("p", {}, ...(role === "assistant" ? this.withMedia(text) : [text]));
    this.add(element("div", { className: `message ${role}` }, files, words));
    return words;
  }

  note(text, className = "note") {
    this.add(element("p", { className }, text));
  }

  add(node) {
    this.reply = null;
    this.root.append(node);
  }

  event(event) {
    if (event.type === "text_delta") this.write(event.text);
    else if (event.type === "turn_start") this.reply = null;
    else if (event.type === "asset_referenced") this.redraw();
    else if (event.type === "tool_started") this.note(describe(event.call));
    else if (event.type === "tool_finished" && event.result.is_error) this.note(event.result.content[0]?.text);
    else if (event.type === "asset_added" && event.asset.tool) this.made(event.asset.key);
    else if (event.type === "degraded") this.note(event.degradation.reason);
    else if (event.type === "turn_error") this.note(event.message, "error");
    else if (event.type === "turn_end") this.ended(event.finish_reason);
  }

  ended(reason) {
    if (reason === "stop" || reason === "approval") return;
    if (reason in ENDINGS) this.note(ENDINGS[reason]);
    else this.note("The model stopped for an unknown reason, so its answer may be incomplete.", "error");
  }

  made(key) {
    // A key that the user sends again is announced too, and is on screen already.
    if (!this.root.querySelector(`[data-key="${key}"]`)) this.message("tool", "", [key]);
  }

  write(text) {
    this.reply ??= { words: this.message("assistant", ""), text: "" };
    if (!this.reply.text) text = text.trimStart();
    this.reply.text += text;
    this.reply.words.append(text);
  }

  redraw() {
    this.reply?.words.replaceChildren(...this.withMedia(this.reply.text));
  }

  withMedia(text) {
    return text.split(REFERENCE).map((piece, index) => (index % 2 ? this.figure(piece) : piece.trimStart()));
  }

  // Resolves with a decision for each call, once all are made.
  async ask(calls) {
    const decide = (call) =>
      new Promise((resolve) => {
        const choice = (label, className, allowed) =>
          element("button", { className, onclick: () => resolve([call.id, allowed]) }, label);
        const question = element("code", {}, describe(call));
        const buttons = [choice("Deny", "", false), choice("Allow", "primary", true)];
        const card = element("div", { className: "approval" }, question, ...buttons);
        buttons.forEach((button) => button.addEventListener("click", () => card.remove()));
        this.add(card);
      });
    return Object.fromEntries(await Promise.all(calls.map(decide)));
  }

  dropQuestions() {
    this.root.querySelectorAll(".approval").forEach((card) => card.remove());
  }

  figure(key) {
    const figure = element("figure");
    figure.dataset.key = key;
    Promise.resolve(this.known[key] ?? this.link(key)).then(
      (link) => figure.append(...this.contents(link)),
      () => figure.append(element("figcaption", {}, `${key} is not available`)),
    );
    return figure;
  }

  contents({ asset, url }) {
    const fresh = async () => (await this.link(asset.key)).url; // a signed URL lasts minutes
    const open = async (click) => {
      click.preventDefault();
      window.open(await fresh(), "_blank", "noopener");
    };
    const key = element("button", { className: "key", onclick: () => this.reuse(asset) }, asset.key);
    const name = element("a", { href: url, onclick: open }, asset.filename ?? asset.mime_type);
    return [...preview(asset, url, fresh), element("figcaption", {}, key, name)];
  }
}

function preview(asset, url, fresh) {
  const picture = `${url}?thumbnail=512`;
  if (asset.kind === "image" || asset.mime_type === "application/pdf") {
    return [element("img", { src: picture, alt: asset.description ?? asset.filename ?? asset.key })];
  }
  if (asset.kind !== "audio" && asset.kind !== "video") return [];
  const player = element(asset.kind, { src: url, poster: picture, controls: true, preload: "metadata" });
  let renewedAt = Date.now();
  player.onerror = async () => {
    if (Date.now() - renewedAt < 10_000) return; // not expiry: the browser cannot play this format
    renewedAt = Date.now();
    const { currentTime } = player;
    Object.assign(player, { src: await fresh(), currentTime, autoplay: true });
  };
  return [player];
}

function describe(call) {
  const given = Object.entries(call.arguments).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return `${call.name}(${given.join(", ")})`;
}
