const PNG_WIDTH = 1380;

async function asPng(source) {
  const image = new Image();
  image.src = source;
  await image.decode();
  const canvas = document.createElement("canvas");
  canvas.width = PNG_WIDTH;
  canvas.height = (PNG_WIDTH * image.height) / image.width;
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

for (const button of document.querySelectorAll("figure button")) {
  button.addEventListener("click", async () => {
    const figure = button.closest("figure");
    const markup = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    const source = "data:image/svg+xml," + encodeURIComponent(markup);
    const link = document.createElement("a");
    link.href = button.value === "png" ? await asPng(source) : source;
    link.download = `${figure.getAttribute("aria-label").toLowerCase().replace(/\W+/g, "-")}.${button.value}`;
    link.click();
  });
}
