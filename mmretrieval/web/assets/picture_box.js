// A picture input. The file is exchanged for its vectors at once, so the server never stores it.
// A picture is `{ like, index }` or `{ vectors }`, as in tabs/picture.py.

function pictureBox(box, onChange) {
  const [input, preview, problem] = ["input", "img", ".notice"].map((selector) => box.querySelector(selector));
  let latest = null;

  function show(picture, source) {
    box.classList.toggle("filled", Boolean(picture));
    if (source) preview.src = source;
    if (!picture?.like) return;
    const parameters = new URLSearchParams({ size: "thumbnail", index: picture.index ?? "" });
    preview.src = `api/pictures/${Number(picture.like)}?${parameters}`;
  }

  const complain = (error) => Object.assign(problem, { textContent: error.message, hidden: false });

  async function take(file) {
    latest = file;
    problem.hidden = true;
    box.ariaBusy = "true";
    try {
      const largest = Number(box.dataset.largest);
      if (file.size > largest) throw new Error(`The picture is over the limit of ${largest / 1e6} MB; choose a smaller one.`);
      const upload = await post("upload", file, "application/octet-stream");
      if (file === latest) onChange({ vectors: upload.vectors }, upload.preview);
    } catch (error) {
      complain(error);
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
    onChange(null);
    box.querySelector(".choose").focus();
  });
  input.addEventListener("change", () => {
    if (input.files.length) take(input.files[0]);
    input.value = ""; // Or choosing the same file again would do nothing.
  });
  return { show, complain };
}
