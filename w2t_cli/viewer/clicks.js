// Runs once for each panel. Gradio provides `element`, `trigger` and `watch`.
element.addEventListener("click", (event) => {
  const target = event.target.closest("[data-word], [data-option], [data-x], [data-frame]");
  if (!target) return;
  const { word, option, x, y, frame } = target.dataset;
  if (frame) {
    const [left, top, width, height] = frame.split(" ").map(Number);
    const shown = target.getBoundingClientRect();
    trigger("select", {
      x: Math.floor(left + ((event.clientX - shown.left) / shown.width) * width),
      y: Math.floor(top + ((event.clientY - shown.top) / shown.height) * height),
    });
  } else if (x) {
    trigger("select", { x: Number(x), y: Number(y) });
  } else {
    trigger("select", word ? { word: Number(word) } : { option });
  }
});

// Rings the place on the map that the full-resolution panel shows.
watch("value", () => {
  const [stage, zoom] = [".stage", "#zoom"].map((selector) => document.querySelector(selector));
  const ring = stage?.querySelector(".here");
  if (!ring) return;
  ring.hidden = !zoom;
  if (!zoom) return;
  const [whole, part] = [stage, zoom].map((node) => node.dataset.frame.split(" ").map(Number));
  ring.style.left = `${(100 * (part[0] + part[2] / 2 - whole[0])) / whole[2]}%`;
  ring.style.top = `${(100 * (part[1] + part[3] / 2 - whole[1])) / whole[3]}%`;
});
