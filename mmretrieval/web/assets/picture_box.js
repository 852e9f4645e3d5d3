// A picture input. The file is exchanged for its vector at once, so the server never stores it.
// Gradio supplies `element`, `props`, `trigger` and `watch`.

const box = element.querySelector(".picture-box");
const [input, preview, problem] = ["input", "img", ".notice"].map((selector) => box.querySelector(selector));

let latest = null;

function draw() {
  box.classList.toggle("filled", Boolean(props.value));
  if (props.value?.like) preview.src = `api/pictures/${props.value.like}?size=thumbnail`;
}

function change(value) {
  props.value = value;
  draw();
  trigger("input");
}

async function embed(file) {
  const largest = Number(box.dataset.largest);
  if (file.size > largest) throw new Error(`The picture is over the limit of ${largest / 1e6} MB; choose a smaller one.`);
  const dataUrl = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  const response = await fetch("api/embed", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ images: [dataUrl.split(",")[1] ?? ""] }),
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer.images[0];
}

async function take(file) {
  latest = file;
  problem.hidden = true;
  box.ariaBusy = "true";
  try {
    const vector = await embed(file);
    if (file !== latest) return;
    URL.revokeObjectURL(preview.src);
    preview.src = URL.createObjectURL(file);
    change({ vector });
  } catch (error) {
    Object.assign(problem, { textContent: error.message, hidden: false });
  } finally {
    box.ariaBusy = "false";
  }
}

// A drop or a paste anywhere on the page goes to the box of the tab that is open.
function takeFrom(event, transfer) {
  if (!box.offsetParent || !transfer.files.length) return;
  event.preventDefault();
  take(transfer.files[0]);
}

document.addEventListener("paste", (event) => takeFrom(event, event.clipboardData));
document.addEventListener("drop", (event) => takeFrom(event, event.dataTransfer));
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
for (const action of ["pointerdown", "keydown"]) document.addEventListener(action, () => (problem.hidden = true));

box.querySelector(".choose").addEventListener("click", () => input.click());
box.querySelector(".remove").addEventListener("click", () => {
  change(null);
  box.querySelector(".choose").focus();
});
input.addEventListener("change", () => {
  if (input.files.length) take(input.files[0]);
  input.value = ""; // Or choosing the same file again would do nothing.
});

watch("value", draw);
draw();
