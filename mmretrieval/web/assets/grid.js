// Tiles and their keys. Gradio supplies `element`, `trigger` and `watch`, and patches the HTML in place when it changes.

const tilesIn = (parent) => [...parent.querySelectorAll(".tile")];
const firstSection = () => element.querySelector("section") ?? element;

let firstNewTile = null;

watch("value", () => {
  // A patched tile would show its old picture until the new one arrives.
  for (const image of element.querySelectorAll("img")) image.classList.toggle("waiting", !image.complete);
  tilesIn(firstSection())[firstNewTile]?.focus({ preventScroll: true });
  firstNewTile = null;
});

for (const outcome of ["load", "error"]) {
  element.addEventListener(outcome, ({ target }) => target.classList.remove("waiting"), { capture: true });
}

element.addEventListener("click", ({ target }) => {
  if (!target.matches(".more")) return;
  element.querySelector(".indexing[hidden]")?.removeAttribute("hidden");
  firstNewTile = tilesIn(firstSection()).length;
  trigger("more", { pages: target.dataset.pages });
});

element.addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (!target.matches(".tile") || event.ctrlKey || event.metaKey || event.altKey) return;
  const tiles = tilesIn(target.closest("section"));
  const top = (tile) => tile.getBoundingClientRect().top;
  const columns = tiles.filter((tile) => top(tile) === top(tiles[0])).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
  if (step) {
    event.preventDefault();
    tiles[tiles.indexOf(target) + step]?.focus();
  }
  if (event.repeat) return; // A held key would mark each picture that moves into this place.
  target.parentElement.querySelector(`.vote[aria-keyshortcuts="${CSS.escape(key.toUpperCase())}"]`)?.click();
});
