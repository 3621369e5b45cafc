// The page around the messages, as a function of the state in `chat.js`.

import { button, h } from "./dom.js";
import { alert, chip, hasPicture, nameOf, onEnter, transcript } from "./transcript.js";
import { explain, fileSize } from "./words.js";

const UNTITLED = "New conversation";
const SHOWN_BY_BROWSERS = /^image\/(png|jpeg|gif|webp|avif|bmp)$/;
const CALL_STATES = {
  calling: "Calling…",
  idle: "Listening",
  listening: "Hearing you…",
  processing: "Thinking…",
  speaking: "Speaking",
};
const DATE = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });
const byId = (id) => document.getElementById(id);

export function page(chat) {
  const { current } = chat;
  const isEmpty = current.isLoaded && !current.isWorking && ![current.messages, current.outbox, current.heard].flat().length;
  return [
    sidebar(chat),
    chat.isListOpen && h("div", { id: "shade", onclick: () => showList(chat, false) }),
    h("main", {},
      header(chat),
      h("div", { id: "scroller", key: current.id },
        h("div", { id: "log", role: "log", "aria-busy": current.isWorking }, transcript(chat)),
        isEmpty && welcome(),
      ),
      h("div", { id: "problems" }, problem(chat)),
      composer(chat),
    ),
    chat.viewing && viewer(chat, chat.viewing),
    chat.library && library(chat),
  ];
}

function welcome() {
  return h("div", { id: "welcome" },
    h("h2", {}, "Show it something."),
    h("p", {}, "Add a picture, a recording, a video or a document, and ask about it."),
  );
}

function problem(chat) {
  const { failedAction, loadProblem, outbox, draft, failure } = chat.current;
  if (failedAction) {
    const { problem, again, isUnsent } = failedAction;
    if (!again && problem.code === failure?.code) return null;
    return alert(`${isUnsent ? "Not sent. " : ""}${explain(problem)}`, again && button("Retry", again));
  }
  const general = chat.problem ?? loadProblem;
  const isTold = [...outbox, ...draft.files].some((each) => each.problem?.code === general?.code);
  return general && !isTold && alert(explain(general), button("Retry", () => chat.load()));
}

// The list of conversations, which on a narrow screen slides over the page.

function showList(chat, isListOpen) {
  chat.set({ isListOpen });
  byId(isListOpen ? "new" : "menu").focus();
}

function sidebar(chat) {
  const entry = ({ id, title, updated_at, forked_from, busy }) => {
    const onclick = (click) => {
      if (click.ctrlKey || click.metaKey || click.shiftKey) return;
      click.preventDefault();
      if (chat.isListOpen) showList(chat, false);
      chat.open(id);
    };
    const when = busy ? "Answering…" : updated_at ? DATE.format(new Date(updated_at)) : "Draft";
    return h("a", { key: id, href: chat.address(id), "aria-current": id === chat.current.id && "page", onclick },
      h("span", { dir: "auto" }, title || UNTITLED),
      h("small", {}, forked_from ? `Branch · ${when}` : when),
    );
  };
  const begin = () => {
    chat.open();
    byId("text").focus();
  };
  const onkeydown = ({ key }) => key === "Escape" && chat.isListOpen && showList(chat, false);
  return h("aside", { class: chat.isListOpen && "open", onkeydown },
    h("h1", {}, "multimodal-kit"),
    button(UNTITLED, begin, { id: "new" }),
    h("nav", { "aria-label": "Conversations" },
      [...chat.drafts, ...chat.listed].map(entry),
      chat.nextListed && button("Show more", () => chat.listMore(), { id: "more", class: "quiet" }),
    ),
    h("footer", { id: "user" }, chat.user),
  );
}

function header(chat) {
  const { info } = chat.current;
  const finish = (action) => {
    action();
    byId("rename")?.focus();
  };
  const box = {
    id: "new-title",
    "aria-label": "Title",
    maxlength: 200,
    value: chat.newTitle,
    onmount: (element) => {
      element.focus();
      element.select();
    },
    oninput: ({ target }) => (chat.newTitle = target.value),
    onblur: () => setTimeout(() => chat.newTitle !== null && chat.rename()), // a redraw itself may blur it
    onkeydown: (event) => {
      if (event.key === "Escape") finish(() => chat.set({ newTitle: null }));
      else onEnter(event, () => finish(() => chat.rename()));
    },
  };
  const menu = { id: "menu", class: "quiet", "aria-label": "Conversations", "aria-expanded": String(chat.isListOpen) };
  return h("header", {},
    button("☰", () => showList(chat, true), menu),
    chat.newTitle === null ? h("h2", { id: "title", dir: "auto" }, info?.title || UNTITLED) : h("input", box),
    info && button("Rename", () => chat.set({ newTitle: info.title }), { id: "rename", class: "quiet" }),
    info && button("Delete", () => chat.delete(), { id: "delete", class: "quiet" }),
  );
}

function composer(chat) {
  const { current, features } = chat;
  const box = {
    id: "text",
    rows: 1,
    dir: "auto",
    placeholder: "Write a message, or drop a file",
    "aria-label": "Message",
    onmount: (element) => element.focus(),
    value: current.draft.text,
    oninput: ({ target }) => {
      current.type(target.value);
      chat.draw();
    },
    onkeydown: (event) => onEnter(event, () => chat.send()),
  };
  const chosen = ({ target }) => {
    current.attach([...target.files]);
    target.value = "";
  };
  const setAloud = ({ target }) => {
    if (!target.checked && !current.line) chat.silence();
    chat.set({ readsAloud: target.checked });
  };
  const talk = {
    id: "talk",
    key: "talk",
    enabled: Boolean(current.line) || !(current.isWorking || chat.callState),
    "aria-pressed": String(Boolean(current.line)),
  };
  const canStop = current.isWorking || chat.callState === "speaking";
  return h("div", { id: "composer", key: "composer" },
    h("div", { id: "attached", class: "chips" },
      current.draft.files.map((file) => chip(chat, file, () => current.remove(file))),
    ),
    h("textarea", box),
    h("div", { class: "controls" },
      h("input", { id: "files", type: "file", multiple: true, hidden: true, onchange: chosen }),
      button("Attach", () => byId("files").click(), { id: "attach" }),
      features.library && button("Library", () => chat.openLibrary()),
      features.voice && navigator.mediaDevices && button(current.line ? "Hang up" : "Talk", () => chat.talk(), talk),
      features.speech &&
        h("label", {}, h("input", { id: "aloud", type: "checkbox", checked: chat.readsAloud, onchange: setAloud }), "Read aloud"),
      h("span", { id: "status", role: "status" }, CALL_STATES[chat.callState] ?? (current.isWorking && "Working…")),
      canStop && button("Stop", () => chat.stop(), { id: "stop" }),
      !canStop && chat.isReadingAloud && button("Stop reading", () => chat.silence(), { id: "hush" }),
      button("Send", () => chat.send(), { id: "send", class: "primary", enabled: current.canSend }),
    ),
  );
}

// Dialogs. The browser keeps the focus inside one, closes it on Escape, and gives the focus back.

function dialog(id, title, onclose, controls, content) {
  const onclick = ({ target, currentTarget }) => target === currentTarget && target.close();
  return h("dialog", { id, key: id, "aria-label": title, onmount: (element) => element.showModal(), onclose, onclick },
    h("div", { class: "controls" },
      h("strong", {}, title),
      controls,
      button("Close", () => byId(id).close(), { autofocus: true }),
    ),
    content,
  );
}

function viewer(chat, viewing) {
  const { asset, url, page, isZoomed, text } = viewing;
  const change = (changes) => chat.set({ viewing: { ...viewing, ...changes } });
  const pages = hasPicture(asset) ? (asset.pages ?? 1) : 1;
  const turn = (label, to) => {
    const exists = to >= 1 && to <= pages;
    const onclick = () => exists && change({ page: to }); // each of several quick clicks counts
    return h("button", { type: "button", "aria-disabled": !exists, onclick }, label);
  };
  const isOriginal = SHOWN_BY_BROWSERS.test(asset.mime_type);
  const controls = [
    pages > 1 && [turn("Previous", page - 1), h("span", {}, `${page} of ${pages}`), turn("Next", page + 1)],
    hasPicture(asset) && button(isZoomed ? "Fit" : "Zoom", () => change({ isZoomed: !isZoomed }), { key: "zoom" }),
    h("a", { class: "button", href: url, download: asset.filename ?? "" }, "Save"),
  ];
  let content = h("p", {}, `This file has no preview. Save it to open it (${fileSize(asset.size)}).`);
  if (asset.kind === "audio" || asset.kind === "video") content = h(asset.kind, { src: url, controls: true });
  else if (text) content = h("pre", { dir: "auto" }, text);
  else if (hasPicture(asset)) {
    const src = isOriginal ? url : `${url}?thumbnail=full&page=${page}`;
    content = h("img", { src, alt: asset.description ?? nameOf(asset), onclick: () => change({ isZoomed: !isZoomed }) });
  }
  const stage = h("div", { class: isZoomed ? "stage zoomed" : "stage", tabindex: 0 }, content);
  return dialog("viewer", nameOf(asset), () => chat.set({ viewing: null }), controls, stage);
}

function library(chat) {
  const item = ({ asset, url }) => {
    const onclick = () => {
      chat.current.reuse(asset);
      byId("library").close();
    };
    const picture = hasPicture(asset) && h("img", { src: `${url}?thumbnail=256`, alt: "", loading: "lazy" });
    return h("button", { key: asset.key, type: "button", onclick }, picture, h("span", {}, nameOf(asset)));
  };
  const shelf = h("div", { class: "shelf" }, chat.library.length ? chat.library.map(item) : "The library is empty.");
  return dialog("library", "Attach from the library", () => chat.set({ library: null }), null, shelf);
}
