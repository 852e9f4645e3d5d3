// The grid. Gradio supplies `element`, `trigger` and `watch`, and patches the HTML in place when it changes.

const shownQuery = () => JSON.parse(element.querySelector("[data-query]").dataset.query);
const tiles = () => [...element.querySelectorAll(".tile")];

let followingAddress = true;
let firstNewTile = null;

function recordAddress({ text, picture }) {
  const address = new URL(location);
  for (const [name, value] of Object.entries({ q: text, like: picture?.like })) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  if (address.href !== location.href) history[followingAddress ? "replaceState" : "pushState"](null, "", address);
  document.title = text ? `${text} – mmretrieval` : "mmretrieval";
  followingAddress = false;
}

watch("value", () => {
  recordAddress(shownQuery());
  // A patched tile would show its old picture until the new one arrives.
  for (const image of element.querySelectorAll("img")) image.classList.toggle("waiting", !image.complete);
  tiles()[firstNewTile]?.focus({ preventScroll: true });
  firstNewTile = null;
});

for (const outcome of ["load", "error"]) {
  element.addEventListener(outcome, ({ target }) => target.classList.remove("waiting"), { capture: true });
}

element.addEventListener("click", ({ target }) => {
  if (!target.matches(".more")) return;
  firstNewTile = tiles().length;
  trigger("more", shownQuery());
});

window.addEventListener("popstate", () => {
  followingAddress = true;
  trigger("navigate");
});
