// Shows the chosen tile large. It steps through the tiles as they were when it opened, because a mark reorders them.

const dialog = element.querySelector("dialog");
const [image, votes, similar] = ["img", ".votes", ".similar"].map((selector) => dialog.querySelector(selector));

let [tiles, hits, place] = [[], [], 0];

function open(tile) {
  tiles = [...tile.closest("section").querySelectorAll(".tile")];
  hits = tiles.map((each) => ({
    ...JSON.parse(each.dataset.hit),
    index: each.dataset.index,
    thumbnail: each.querySelector("img").src,
    mark: each.parentElement.querySelector(".vote[aria-pressed=true]")?.ariaLabel,
  }));
  votes.hidden = !tile.closest(".markable");
  show(tiles.indexOf(tile));
  dialog.showModal();
}

function show(chosen) {
  if (!hits[chosen]) return;
  place = chosen;
  const { id, index, thumbnail, path, score, taken, captions, label, tags, copies } = hits[place];
  const date = taken && new Date(taken).toLocaleString([], { dateStyle: "long", timeStyle: "short" });
  const lists = { caption: captions.join("\n"), tags: tags.join(", "), copies: copies.join("\n") };
  const fields = { path, score: score?.toFixed(3), date, label, ...lists };
  for (const row of dialog.querySelectorAll("[data-field]")) {
    row.querySelector("dd").textContent = fields[row.dataset.field];
    row.hidden = !fields[row.dataset.field];
  }
  const isCompared = tiles[place]?.closest(".compared");
  similar.setAttribute("href", `?${new URLSearchParams({ like: id, ...(isCompared && { index }) })}`);
  votes.dataset.id = id;
  showMark();
  // The thumbnail is there at once, and stays until the large picture has arrived.
  Object.assign(image, { src: thumbnail, alt: captions[0] ?? path });
  const large = Object.assign(new Image(), { src: thumbnail.replace("size=thumbnail", "size=large") });
  large.onload = () => hits[place]?.thumbnail === thumbnail && (image.src = large.src);
}

function showMark() {
  for (const vote of votes.children) vote.ariaPressed = String(vote.ariaLabel === hits[place].mark);
}

document.addEventListener("click", ({ target }) => target.closest(".tile") && open(target.closest(".tile")));
// On the window, so that the search form has read the button's state first.
window.addEventListener("click", ({ target }) => {
  const vote = target.closest("#viewer .vote");
  if (!vote) return;
  hits[place].mark = vote.ariaPressed === "true" ? null : vote.ariaLabel;
  showMark();
});
window.addEventListener("popstate", () => dialog.close());
dialog.addEventListener("close", () => tiles[place]?.focus());
dialog.addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey }) => {
  if (ctrlKey || metaKey || altKey) return;
  if (key === "ArrowLeft" || key === "ArrowRight") show(place + (key === "ArrowLeft" ? -1 : 1));
  if (!votes.hidden) votes.querySelector(`[aria-keyshortcuts="${CSS.escape(key.toUpperCase())}"]`)?.click();
});
dialog.addEventListener("click", ({ target }) => {
  const button = target.closest("button, a") ?? target;
  if (button.dataset.step) show(place + Number(button.dataset.step));
  if (button === similar) place = 0;
  if (button === dialog || button.matches(".close, .similar")) dialog.close();
});
