"use strict";
// Every weight, interval and R² was computed in Python. This only looks them up and draws them.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const sliders = ["samples", "width", "prior"].map($);
const savedFit = data.fits[data.saved];
const { quantity } = data;
const POINTS = { factor: 100, unit: " percentage points", scale: "percentage points" };
const plain = (scale) => ({ factor: 1, unit: "", scale });
const UNITS = {
  probability: POINTS,
  pixels: POINTS,
  log_odds: plain("log-odds"),
  value: plain("the value’s units"),
  detection: plain(quantity),
  similarity: plain(quantity),
};
const { unit } = UNITS[data.output];
const NUMBERED = 5;

let fit, order, rows; // the fit on show, its segments by size, and each one's bar
let picture = data.firstPicture;
let chosen = null;
let held = false; // whether it was chosen by a click or a key, and so stays as the pointer moves

function add(parent, tag, attributes = {}, text = "") {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function signed(value, output = data.output) {
  const size = Math.abs(value * UNITS[output].factor);
  if (!size) return "0";
  const decimals = Math.max(0, 2 - Math.floor(Math.log10(size)));
  // Only a value's units can make a tiny number matter.
  const extreme = output === "value" && (size < 1e-3 || size >= 1e6);
  const digits = extreme ? size.toExponential(2) : size.toFixed(Math.min(decimals, output === "value" ? 5 : output === "similarity" ? 4 : 3));
  return (Number(digits) === 0 ? "" : value < 0 ? "−" : "+") + digits;
}

const bySize = (f) => [...f.weight.keys()].sort((a, b) => Math.abs(f.weight[b]) - Math.abs(f.weight[a]));
const regionIn = (p, s) => data.pictures[p].regions.find(([at]) => at === s);
const certain = (s) => fit.low[s] > 0 || fit.high[s] < 0;
const inert = (s) => !fit.low[s] && !fit.high[s];

function describe(s) {
  const name = `Segment ${data.labels[s]}`;
  let effect = `The samples cannot tell whether it raises or lowers the ${quantity}.`;
  if (certain(s)) effect = `Showing it ${fit.weight[s] > 0 ? "raises" : "lowers"} the ${quantity}.`;
  if (!fit.weight[s]) effect = "Hiding it made no difference in these samples.";
  const before = fit === savedFit ? "" : ` Its saved weight is ${signed(savedFit.weight[s])}.`;
  return `${name}: weight ${signed(fit.weight[s])}${unit}, 95% interval ${signed(fit.low[s])} to ${signed(fit.high[s])}. ${effect}${before}`;
}

const colour = (level) => data.palette[Math.round(((1 + Math.max(-1, Math.min(1, level))) / 2) * (data.palette.length - 1))];

// The photo, or with a layer its heat map, painted as views/heat.py paints it.
function drawPicture(svg, layer) {
  const { photo, pale, width, height, outside, marked, regions } = data.pictures[picture];
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  add(svg, "image", { href: layer ? pale : photo, width, height });
  const [veils, colours] = ["veils", "colours"].map((name) => add(svg, "g", { class: name }));
  for (const [s, d] of regions) {
    const path = add(colours, "path", { d, class: "region", "data-segment": s });
    if (!layer) continue;
    const level = (layer.values[s] / layer.limit) * (layer.certain?.[s] === false ? data.fade : 1);
    path.style.fill = colour(level);
    if (layer.certain?.[s]) path.style.stroke = colour(1.6 * level);
    add(veils, "path", { d, opacity: 0.55 * Math.min(1, 2.5 * Math.abs(level)) });
  }
  add(colours, "path", { d: outside, class: "outside" });
  for (const _ of ["light", "dark"]) add(svg, "path", { d: marked, class: "marked" });
  for (const _ of ["dark", "light"]) add(svg, "path", { class: "chosen" });
  if (!layer) return;
  const { limit, output } = layer;
  const words = output ? [signed(-limit, output), UNITS[output].scale, signed(limit, output)] : ["against", "no units", "for"];
  $(`${svg.id}-scale`).replaceChildren();
  for (const word of words) add($(`${svg.id}-scale`), "span", {}, word);
}

function drawPictures() {
  const { width, height, slice } = data.pictures[picture];
  // The saved scale stays unless it is exceeded, so that shrinking weights are seen to fade.
  const limit = Math.max(data.smallestScale, ...fit.weight.map(Math.abs), ...savedFit.weight.map(Math.abs)) || 1;
  drawPicture($("photo"));
  drawPicture($("map"), { values: fit.weight, certain: fit.weight.map((_, s) => certain(s)), limit, output: data.output });
  data.layers.forEach((layer, at) => drawPicture($(`layer-${at}`), layer));
  const [size, placed] = [Math.max(width, height) / 26, []];
  for (const [s, , x, y] of order.slice(0, NUMBERED).map((s) => regionIn(picture, s)).filter(Boolean)) {
    const crowded = placed.some(([u, v]) => Math.abs(u - x) < 0.8 * size * data.labels[s].length && Math.abs(v - y) < size);
    if (crowded || !fit.weight[s] || data.negligible) continue;
    placed.push([x, y]);
    add($("map"), "text", { x, y, "font-size": size }, data.labels[s]);
  }
  if ($("slice")) {
    $("slice").value = picture;
    $("slice-value").textContent = slice;
    $("slice").setAttribute("aria-valuetext", slice);
  }
}

function drawBars() {
  const left = Math.min(0, ...fit.low, ...savedFit.low);
  const span = Math.max(0, left + data.smallestScale, ...fit.high, ...savedFit.high) - left || 1;
  const place = (a, b) => `left:${(100 * (Math.min(a, b) - left)) / span}%;width:${(100 * Math.abs(b - a)) / span}%`;
  $("bars").replaceChildren();
  rows = [];
  for (const s of order) {
    const attributes = { id: `bar-${s}`, class: "row", role: "option", "aria-label": describe(s), "data-segment": s };
    const row = (rows[s] = add($("bars"), "div", attributes));
    add(row, "span", {}, data.labels[s]);
    const track = add(row, "span", { class: "track" });
    add(track, "i", { class: "zero", style: place(0, 0) });
    const look = (fit.weight[s] < 0 ? "negative" : "positive") + (certain(s) ? "" : " unsure");
    if (!inert(s)) {
      add(track, "i", { class: look, style: place(0, fit.weight[s]) });
      add(track, "i", { class: "whisker", style: place(fit.low[s], fit.high[s]) });
    }
    add(row, "span", {}, signed(fit.weight[s]));
  }
}

function choose(s, scroll) {
  rows[chosen]?.removeAttribute("aria-selected");
  chosen = s;
  const region = regionIn(picture, s);
  for (const path of document.querySelectorAll(".chosen")) path.setAttribute("d", region?.[1] ?? "");
  if (s === null) {
    $("bars").removeAttribute("aria-activedescendant");
    $("readout").textContent = "Point at a segment or its bar to read its weight, and click to keep it. By keyboard, tab to the list and use the arrow keys.";
    return;
  }
  const [list, row] = [$("bars"), rows[s]];
  row.setAttribute("aria-selected", "true");
  list.setAttribute("aria-activedescendant", row.id);
  $("readout").textContent = describe(s) + (region ? "" : " It is not in the picture shown.") + (held ? " Click it again to let go." : "");
  // Not scrollIntoView, which would also move the page from under the pointer.
  if (scroll) list.scrollTop = Math.min(row.offsetTop, Math.max(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight));
}

function chooseBar(s, scroll) {
  if (!regionIn(picture, s)) {
    const areas = data.pictures.map((_, p) => regionIn(p, s)?.[4] ?? 0);
    if (areas.some(Boolean)) picture = areas.indexOf(Math.max(...areas));
    drawPictures();
  }
  choose(s, scroll);
}

function describeFit() {
  if (!fit.weight.some(Boolean)) return "Every weight is zero and R² is undefined: the model gave the same answer to all these samples.";
  const sure = `${order.filter(certain).length} of ${order.length} segments clearly raise or lower the ${quantity}.`;
  if (fit.r2 === null) return `R² is undefined: too few samples count at these settings to check the fit. ${sure}`;
  const verdict = fit.r2 >= 0.7 ? "most" : fit.r2 >= 0.3 ? "only part" : fit.r2 > 0 ? "little" : "none";
  return `R² ${fit.r2 < 0 ? "is below zero" : `= ${fit.r2.toFixed(2)}`}: the weights account for ${verdict} of how the model responds to hiding (1 would be all of it). ${sure}`;
}

function describeState(at) {
  if (fit === savedFit) return "This is the explanation as it was saved.";
  const top = bySize(savedFit).slice(0, NUMBERED).filter((s) => savedFit.weight[s]);
  if (!top.length) return "A what-if.";
  const turned = top.filter((s) => fit.weight[s] * savedFit.weight[s] < 0).length;
  const kept = top.filter((s) => fit.weight[s] * savedFit.weight[s] > 0 && order.indexOf(s) < top.length).length;
  const verdict = turned || 2 * kept <= top.length ? "The answer changed" : "A what-if";
  const reversed = turned ? `, and ${turned} now ${turned > 1 ? "have" : "has"} the opposite sign` : "";
  const forced = at[2] > data.saved[2] ? " The prior is forced on a plain linear fit, so the intervals hold only if it is right." : "";
  return `${verdict}: ${kept} of the saved top ${top.length} segments stay on top with their sign${reversed}.${forced}`;
}

function update(moved) {
  let at = sliders.map((slider) => slider.valueAsNumber);
  if (!data.fits[at] || moved === undefined) at = data.saved.map((step, axis) => (axis === moved ? at[axis] : step));
  sliders.forEach((slider, axis) => {
    slider.value = at[axis];
    slider.setAttribute("aria-valuetext", data.steps[axis][at[axis]]);
    $(`${slider.id}-value`).textContent = data.steps[axis][at[axis]];
  });
  fit = data.fits[at];
  order = bySize(fit);
  $("fit").textContent = describeFit();
  $("state").textContent = describeState(at);
  drawPictures();
  drawBars();
  choose(chosen, false);
}

// Not pointerover, which also fires when the list scrolls under a resting pointer.
for (const type of ["pointermove", "click"]) {
  document.addEventListener(type, ({ target }) => {
    const node = target.closest?.("[data-segment]");
    if (!node) return;
    const s = Number(node.dataset.segment);
    if (type === "click") held = !held || s !== chosen;
    else if (held || s === chosen) return;
    if (node.matches(".row")) chooseBar(s, false);
    else choose(s, true);
  });
}
$("bars").addEventListener("focus", () => chosen === null && $("bars").matches(":focus-visible") && chooseBar(order[0], true));
$("bars").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity }[event.key];
  if (!step) return;
  event.preventDefault();
  held = true;
  chooseBar(order[Math.max(0, Math.min(order.length - 1, order.indexOf(chosen) + step))], true);
});
document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  held = false;
  choose(null);
});
sliders.forEach((slider, axis) => slider.addEventListener("input", () => update(axis)));
$("reset").addEventListener("click", () => update());
$("slice")?.addEventListener("input", () => {
  picture = $("slice").valueAsNumber;
  drawPictures();
  choose(chosen, false);
});
update();
if ($("change")) $("change").textContent = signed(data.layers.at(-1).values.reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a))) + unit;

// In a notebook, the frame follows the page's height.
if (window.frameElement) {
  new ResizeObserver(() => (frameElement.style.height = `${document.body.offsetHeight + 2}px`)).observe(document.body);
}
