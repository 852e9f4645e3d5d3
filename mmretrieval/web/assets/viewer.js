// Shows the chosen tile large. It is apart from the grid, so that new results do not disturb an open dialog.

const dialog = element.querySelector("dialog");
const image = dialog.querySelector("img");
const tiles = () => [...document.querySelectorAll(".tile")];
const hitOf = (tile) => JSON.parse(tile.dataset.hit);

let current = null;

function show(tile) {
  current = tile;
  const { id, path, score, captions, label, copies } = hitOf(tile);
  const fields = { caption: captions.join("\n"), label, score: score?.toFixed(3), path, copies: copies.join("\n") };
  for (const row of dialog.querySelectorAll("[data-field]")) {
    row.querySelector("dd").textContent = fields[row.dataset.field];
    row.hidden = !fields[row.dataset.field];
  }
  // The thumbnail is there at once, and stays until the large picture has arrived.
  Object.assign(image, { src: tile.querySelector("img").src, alt: captions[0] ?? path });
  const large = Object.assign(new Image(), { src: `api/pictures/${id}` });
  large.onload = () => current === tile && (image.src = large.src);
  if (!dialog.open) dialog.showModal();
}

function step(by) {
  const neighbour = tiles()[tiles().indexOf(current) + by];
  if (neighbour) show(neighbour);
}

function searchForSimilar() {
  const address = new URL(location);
  address.searchParams.delete("q");
  address.searchParams.set("like", hitOf(current).id);
  history.pushState(null, "", address);
  current = tiles()[0];
  window.dispatchEvent(new PopStateEvent("popstate"));
  window.scrollTo(0, 0);
}

document.addEventListener("click", ({ target }) => target.closest(".tile") && show(target.closest(".tile")));
window.addEventListener("popstate", () => dialog.close());
dialog.addEventListener("close", () => current.focus());
dialog.addEventListener("keydown", ({ key }) => {
  if (key === "ArrowLeft" || key === "ArrowRight") step(key === "ArrowLeft" ? -1 : 1);
});
dialog.addEventListener("click", ({ target }) => {
  if (target.dataset.step) step(Number(target.dataset.step));
  else if (target.matches(".similar")) searchForSimilar();
  else if (target === dialog || target.matches(".close")) dialog.close();
});
