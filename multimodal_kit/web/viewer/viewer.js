// The pages work without this. It adds zooming, keys, live updates, the theme switch and notices
// for media that fails to load.
"use strict";

const POLL_MILLISECONDS = 1500;
const PAN_PIXELS = 80;

const root = document.documentElement;
root.style.colorScheme = localStorage.getItem("multimodal-kit-theme") ?? "";

function switchTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.style.colorScheme = (root.style.colorScheme || preferred) === "dark" ? "light" : "dark";
  localStorage.setItem("multimodal-kit-theme", root.style.colorScheme);
}

const isModified = (event) => event.ctrlKey || event.metaKey || event.altKey;

function step(by) {
  const stops = [...document.querySelectorAll("[data-step]")];
  let at = stops.findIndex((stop) => (stop.closest("tr") ?? stop).contains(document.activeElement));
  if (at < 0) at = stops.findIndex((stop) => stop.hasAttribute("aria-current"));
  stops[Math.max(at + by, 0)]?.focus();
}

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

// The server knows why media failed, and says so on its error page.
async function explain(media) {
  const answer = await fetch(media.src, { headers: { range: "bytes=0-0" } }).catch(() => null);
  let title = "Cannot be shown";
  let detail = "The viewer is not running.";
  if (answer?.ok) {
    const download = Object.assign(element("a", "Download it."), { href: media.src, download: "" });
    detail = element("span", "This browser cannot show the file. ", download);
  } else if (answer) {
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    title = page.querySelector("h1")?.textContent ?? title;
    detail = (page.querySelector("main p") ?? page.body).textContent;
  }
  return [title, detail];
}

async function showFailure({ target }) {
  if (!target.matches?.("img, audio, video")) return;
  const [title, detail] = await explain(target);
  if (target.closest("dialog")) {
    document.querySelector("dialog output").replaceChildren(detail);
    return;
  }
  const notice = element("div", element("div", element("b", title), element("p", detail)));
  notice.className = "absent";
  notice.dataset.why = title.toLowerCase().replace(" ", "-");
  (target.closest(".zoom") ?? target).replaceWith(notice);
}

function setUpZoom(dialog) {
  const stage = dialog.querySelector(".stage");
  const picture = stage.querySelector("img");
  const readout = dialog.querySelector("output");
  const pager = dialog.querySelector(".pager");
  const pageNumber = pager.querySelector("input");
  let pages = []; // the links to a document's pages, or the one to a picture
  let at = 0;
  let scale = 1;

  const numberOf = (link) => Number(link.querySelector(".page")?.textContent);

  function show(index) {
    if (!pages[index]) return;
    at = index;
    picture.removeAttribute("src"); // or the last picture would stand under this one's name
    picture.src = pages[at].href;
    picture.alt = dialog.querySelector("b").textContent = pages[at].querySelector("img").alt;
    readout.value = "Loading…";
    pager.hidden = pages.length < 2;
    pageNumber.value = numberOf(pages[at]) || "";
    pager.querySelector("span").textContent = `of ${numberOf(pages.at(-1))}`;
  }

  // Left and right turn the page, unless the picture is too wide to be seen at once.
  function sideways(by) {
    if (stage.scrollWidth > stage.clientWidth) stage.scrollBy(by * PAN_PIXELS, 0);
    else show(at + by);
  }

  const fitting = () =>
    Math.min(stage.offsetWidth / picture.naturalWidth, stage.offsetHeight / picture.naturalHeight);

  // The point (x, y) of the window stays over the same pixel.
  function zoom(to, x = innerWidth / 2, y = innerHeight / 2) {
    if (!picture.naturalWidth) return;
    const before = picture.getBoundingClientRect();
    scale = Math.min(Math.max(to, Math.min(fitting(), 1) / 2), Math.max(fitting(), 32));
    picture.style.width = `${Math.floor(picture.naturalWidth * scale)}px`;
    picture.style.imageRendering = scale >= 3 ? "pixelated" : "";
    const after = picture.getBoundingClientRect();
    const grown = after.width / before.width;
    stage.scrollBy(after.x + (x - before.x) * grown - x, after.y + (y - before.y) * grown - y);
    readout.value = `${picture.naturalWidth}×${picture.naturalHeight} at ${Math.round(scale * 100)}%`;
  }

  const actions = {
    "+": () => zoom(scale * 1.5),
    "=": () => zoom(scale * 1.5),
    "-": () => zoom(scale / 1.5),
    0: () => zoom(fitting()),
    1: () => zoom(1),
    ArrowLeft: () => sideways(-1),
    ArrowRight: () => sideways(1),
    ArrowUp: () => stage.scrollBy(0, -PAN_PIXELS),
    ArrowDown: () => stage.scrollBy(0, PAN_PIXELS),
    PageUp: () => show(at - 1),
    PageDown: () => show(at + 1),
    Escape: () => dialog.close(),
  };
  picture.onload = () => zoom(Math.min(fitting(), 1));
  dialog.onclick = (event) => actions[event.target.closest("button")?.value]?.();
  dialog.onkeydown = (event) => {
    if (isModified(event) || event.target === pageNumber || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key]();
  };
  dialog.onclose = () => pages[at]?.focus();
  pageNumber.onchange = () => {
    const index = pages.findIndex((link) => numberOf(link) >= pageNumber.valueAsNumber);
    show(index < 0 ? pages.length - 1 : index);
  };
  stage.onwheel = (event) => {
    event.preventDefault();
    zoom(scale * 1.2 ** -Math.sign(event.deltaY), event.clientX, event.clientY);
  };
  stage.onpointermove = (event) => {
    if (event.buttons === 1 && event.target === picture) {
      stage.scrollBy(-event.movementX, -event.movementY);
    }
  };
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a.zoom");
    if (!link || isModified(event) || event.shiftKey) return;
    event.preventDefault();
    pages = [...(link.closest(".pages")?.children ?? [link])];
    show(pages.indexOf(link));
    dialog.showModal();
  });
}

// Each child of a live element has a version. One that has not changed stays where it is, so that
// its players go on playing and its text stays selected.
function update(live, fresh) {
  const focused = document.activeElement;
  const place = focused.closest("[data-live] > *");
  const wanted = [...fresh.children];
  const old = [...live.children];
  for (const [index, child] of wanted.entries()) {
    const same = old.findIndex((each) => each.dataset.version === child.dataset.version);
    if (same >= 0) [wanted[index]] = old.splice(same, 1);
  }
  for (const child of old) child.remove();
  for (const [index, child] of wanted.entries()) {
    if (live.children[index] !== child) live.insertBefore(child, live.children[index] ?? null);
  }
  if (place && document.activeElement !== focused) {
    const successor = [...live.querySelectorAll("[data-step]")].find((stop) =>
      place.id ? stop.id === place.id : stop.href === focused.href,
    );
    successor?.focus({ preventScroll: true });
  }
}

async function keepCurrent(live) {
  const began = performance.now();
  if (!document.hidden && !document.querySelector("dialog").open) {
    const answer = await fetch(location.href).catch(() => null);
    const text = answer?.ok ? await answer.text().catch(() => "") : "";
    const page = new DOMParser().parseFromString(text, "text/html");
    const fresh = page.getElementById(live.id);
    if (fresh) update(live, fresh);
    if (fresh && !fresh.hasAttribute("data-live")) return;
  }
  // A page that is slow to make is asked for less often.
  setTimeout(keepCurrent, Math.max(POLL_MILLISECONDS, 10 * (performance.now() - began)), live);
}

// Bring the chosen call or asset to the middle of its own panel, without moving the page.
function reveal(panel) {
  const chosen = panel.querySelector("[aria-current]");
  panel.scrollTo(
    chosen.offsetLeft + (chosen.offsetWidth - panel.clientWidth) / 2,
    chosen.offsetTop + (chosen.offsetHeight - panel.clientHeight) / 2,
  );
  if (chosen.hasAttribute("data-focus")) chosen.focus({ preventScroll: true });
}

document.addEventListener("error", showFailure, true);
document.addEventListener("input", ({ target }) => {
  target.closest(".wipe")?.style.setProperty("--at", `${target.value}%`);
});
document.addEventListener("keydown", (event) => {
  if (event.target.closest("input, select, dialog") || isModified(event)) return;
  if (event.key === "j" || event.key === "k") step(event.key === "j" ? 1 : -1);
  if (event.key === "Enter" && event.target.matches(".turn")) {
    event.target.querySelector("[data-open]")?.click();
  }
});
document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").onclick = switchTheme;
  setUpZoom(document.querySelector("dialog"));
  document.querySelectorAll(".graph, .calls").forEach(reveal);
  document.querySelector(".turn[autofocus]")?.scrollIntoView();
  const live = document.querySelector("[data-live]");
  if (live) setTimeout(keepCurrent, POLL_MILLISECONDS, live);
});
