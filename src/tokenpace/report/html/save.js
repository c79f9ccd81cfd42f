// Saves a chart as SVG or PNG. The file gains the lines in its figure's data-notes, so that it stands alone.
const PNG_WIDTH = 1380;
const NOTE_HEIGHT = 9.5;

function svgElement(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

function standalone(figure) {
  const shown = figure.querySelector("svg");
  const { width, height } = shown.viewBox.baseVal;
  const notes = JSON.parse(figure.dataset.notes ?? "[]");
  const fullHeight = height + NOTE_HEIGHT * (notes.length + 1);
  const chart = shown.cloneNode(true);
  chart.querySelector(".spots").remove();
  chart.setAttribute("viewBox", `0 0 ${width} ${fullHeight}`);
  chart.setAttribute("height", `${fullHeight}pt`);
  chart.prepend(svgElement("rect", { width, height: fullHeight, fill: "#fff" }));
  notes.forEach((note, line) => {
    const style = "font: 7px 'DejaVu Sans', Verdana, sans-serif; fill: #555";
    const text = svgElement("text", { x: 7, y: height + NOTE_HEIGHT * (line + 1), style });
    text.textContent = note;
    chart.append(text);
  });
  return "data:image/svg+xml," + encodeURIComponent(new XMLSerializer().serializeToString(chart));
}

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
    const source = standalone(figure);
    const name = figure.dataset.file ?? figure.getAttribute("aria-label").toLowerCase().replace(/\W+/g, "-");
    const link = document.createElement("a");
    link.href = button.value === "png" ? await asPng(source) : source;
    link.download = `${name}.${button.value}`;
    link.click();
  });
}
