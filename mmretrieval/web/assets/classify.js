// The picture to classify. Gradio supplies `element`, `props`, `trigger` and `watch`.

const box = pictureBox(element.querySelector(".picture-box"), (picture, preview) => {
  props.value = picture;
  box.show(picture, preview);
  trigger("input");
});

watch("value", () => box.show(props.value));
box.show(props.value);
