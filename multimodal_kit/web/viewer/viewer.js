// The pages work without this. It adds zooming, keys, the theme switch and notices for failed media.
"use strict";

const root = document.documentElement;
root.style.colorScheme = localStorage.getItem("multimodal-kit-theme") ?? "";

function switchTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.style.colorScheme = (root.style.colorScheme || preferred) === "dark" ? "light" : "dark";
  localStorage.setItem("multimodal-kit-theme", root.style.colorScheme);
}

function step(by) {
  const stops = [...document.querySelectorAll("[data-step]")];
  let at = stops.findIndex((stop) => stop.contains(document.activeElement));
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
  let scale = 1;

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
    Escape: () => dialog.close(),
  };
  picture.onload = () => zoom(Math.min(fitting(), 1));
  dialog.onclick = (event) => actions[event.target.value]?.();
  dialog.onkeydown = (event) => {
    if (!event.ctrlKey && !event.metaKey && event.key !== "Escape") actions[event.key]?.();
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
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    picture.removeAttribute("src"); // or the last picture would stand under this one's name
    picture.src = link.href;
    picture.alt = dialog.querySelector("b").textContent = link.querySelector("img").alt;
    readout.value = "";
    dialog.showModal();
  });
}

document.addEventListener("error", showFailure, true);
document.addEventListener("input", ({ target }) => {
  target.closest(".wipe")?.style.setProperty("--at", `${target.value}%`);
});
document.addEventListener("keydown", (event) => {
  const busy = event.target.closest("input, select, dialog") || event.ctrlKey || event.metaKey;
  if (!busy && (event.key === "j" || event.key === "k")) step(event.key === "j" ? 1 : -1);
});
document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").onclick = switchTheme;
  setUpZoom(document.querySelector("dialog"));
  const graph = document.querySelector(".graph");
  const chosen = graph?.querySelector("[aria-current]");
  chosen && graph.scrollTo(chosen.offsetLeft - graph.clientWidth / 2, chosen.offsetTop - 160);
});
