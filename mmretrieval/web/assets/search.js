// The search form. Every change goes into the address, and from there to the form and to the server, so bookmarks and
// the Back button need nothing more. Gradio supplies `element`, `props` and `trigger`.

const form = element.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];
const unfold = form.querySelector(".unfold");
const box = pictureBox(form.querySelector(".picture-box"), submit);

const filled = (entries) => entries.filter(([, value]) => value);
const fromAddress = (...names) => {
  const address = new URLSearchParams(location.search);
  return Object.fromEntries(filled(names.map((name) => [name, address.get(name)?.trim()])));
};
const typed = () => fromAddress(...fields.map((field) => field.name));
// An upload does not fit into an address, so it goes into that step of the history.
const picture = () => history.state?.upload ?? (fromAddress("like").like ? fromAddress("like", "index") : null);

let pages = 1;

function ask() {
  props.value = { ...typed(), ...picture(), pages };
  trigger("submit");
}

function followAddress() {
  const values = typed();
  for (const field of fields) fill(field, values[field.name] ?? "");
  box.show(picture(), history.state?.preview);
  unfold.classList.toggle("in-use", Object.keys(values).some((name) => name !== "q"));
  document.title = values.q ? `${values.q} – mmretrieval` : "mmretrieval";
  pages = 1;
  ask();
}

function go(values, state = null) {
  const address = new URL(location);
  address.search = new URLSearchParams({ ...values, ...fromAddress("__theme") });
  const isSameStep = address.href === location.href && Boolean(state) === Boolean(history.state);
  history[isSameStep ? "replaceState" : "pushState"](state, "", address);
  followAddress();
}

function submit(chosen, preview) {
  const values = Object.fromEntries(filled([...new FormData(form)]));
  if (chosen?.vectors) go(values, { upload: chosen, preview });
  else go({ ...values, ...chosen });
}

function fill(field, value) {
  if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value, value));
  if (field.value !== value) field.value = value;
}

function offer(select, everything, choices) {
  if (select === document.activeElement) return;
  const { value } = select;
  select.replaceChildren(new Option(everything, ""), ...choices.map(([name, choice]) => new Option(name, choice)));
  fill(select, value);
  select.closest("label").hidden = select.length === 1;
}

async function offerChoices() {
  const { folders, tags } = await (await fetch("api/filters")).json();
  offer(form.elements.folder, "All", folders.map((folder) => [`${folder.name} (${folder.count.toLocaleString()})`, folder.path]));
  offer(form.elements.tag, "Any", tags.map((tag) => [tag, tag]));
}

async function mark(id, good) {
  const query = JSON.parse(document.querySelector("[data-marked-as]").dataset.markedAs);
  await post("marks", JSON.stringify({ query, id: Number(id), good })).then(ask, box.complain);
}

function followLink(event, link) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const { q, ...filters } = typed();
  document.querySelector("[role=tab][data-tab-id=search]").click();
  go({ ...filters, ...Object.fromEntries(new URLSearchParams(link.search)) });
  scrollTo(0, 0);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  submit(picture(), history.state?.preview);
});
form.addEventListener("change", ({ target }) => {
  // A date changes with each digit of its year.
  if (target.matches("select, [type=date]") && !target.value.match(/^0\d{3}-/)) form.requestSubmit();
});
unfold.addEventListener("click", () => (unfold.ariaExpanded = String(unfold.ariaExpanded === "false")));

document.addEventListener("click", (event) => {
  const target = event.target.closest(".vote, .unmark, #results .more, a[href^='?']");
  if (!target) return;
  if (target.matches("a")) followLink(event, target);
  else if (target.matches(".unmark")) mark(target.dataset.id, null);
  else if (target.matches(".vote")) {
    mark(target.parentElement.dataset.id, target.ariaPressed === "true" ? null : target.matches(".good"));
  } else {
    pages = Number(target.dataset.pages);
    ask();
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea, select") || !form.offsetParent) return;
  event.preventDefault();
  form.elements.q.select();
});
window.addEventListener("popstate", followAddress);

setInterval(() => {
  if (document.hidden || !document.querySelector("#results .indexing")) return;
  ask();
  offerChoices();
}, 1500);

followAddress();
offerChoices();
if (matchMedia("(hover: hover)").matches) form.elements.q.focus({ preventScroll: true });
