"use strict";
// Only one page of cards exists at a time, so the number of images hardly matters.
const PAGE = 60;
const SCORES = ["confidence", "fit", "certainty"];
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const images = data.images.map(
  ([name, picture, target, label, confidence, fit, certainty, reliability, seed, top], order) => ({
    name, picture, label, confidence, fit, certainty, reliability, seed, top, order,
    kind: `${label} (${target})`,
    searchable: name.normalize().toLowerCase(),
  }),
);

// Strings become text nodes, so no name is ever parsed as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const row = (cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, String(cell))));
const signed = (value) => (value > 0 ? `+${value}` : String(value).replace("-", "−"));

function shown(value) {
  if (value === null) return "none";
  return value !== 0 && Math.abs(value) < 0.01 ? value.toPrecision(1) : value.toFixed(2);
}

function picture(image) {
  const alt = `${image.name} and its heat map`;
  const source = { loading: "lazy", src: `pictures/${image.picture}.jpg`, alt };
  return make("span", { className: "picture" }, make("img", source));
}

function scores(image) {
  const score = (key) => {
    const bar = make("i", { style: `--share: ${100 * Math.max(image[key], 0)}%` });
    return make("span", {}, `${key} `, make("b", {}, shown(image[key])), bar);
  };
  return make("span", { className: "scores" }, ...SCORES.map(score));
}

function card(image) {
  return make(
    "button",
    { className: "card", title: `${image.name}\n${image.kind}`, onclick: () => enlarge(image) },
    picture(image),
    make("b", {}, image.label),
    make("span", { className: "name small" }, make("bdi", { dir: "ltr" }, image.name)),
    scores(image),
  );
}

function enlarge(image) {
  const large = picture(image);
  const rows = image.top.map(([segment, weight, low, high, place]) => {
    const style = place && `left: ${50 + place[0] / 2}%; top: ${place[1]}%`;
    if (place) large.append(make("span", { style }, String(segment)));
    const effect = low > 0 ? "raises the output" : high < 0 ? "lowers it" : "uncertain";
    return row([segment, signed(weight), `${signed(low)} to ${signed(high)}`, effect]);
  });
  byId("detail-body").replaceChildren(
    make("h2", { id: "detail-name" }, image.kind),
    make("p", { className: "small" }, `${image.name}, seed ${image.seed}`),
    large,
    scores(image),
  );
  byId("detail").querySelector("tbody").replaceChildren(...rows);
  byId("detail").showModal();
}

// Returns a function that shows a list in `container`, a page at a time.
function paged(pager, container, draw, nothing) {
  const [previous, next, status] = pager.children;
  let entries = [];
  let first = 0;
  function turn(to) {
    first = to;
    const last = Math.min(first + PAGE, entries.length);
    container.replaceChildren(...entries.slice(first, last).map(draw));
    const [from, until, total] = [first + 1, last, entries.length].map((n) => n.toLocaleString("en"));
    status.textContent = last ? `${from} to ${until} of ${total}` : nothing;
    previous.hidden = next.hidden = entries.length <= PAGE;
    previous.disabled = first === 0;
    next.disabled = last === entries.length;
  }
  for (const [button, step] of [[previous, -PAGE], [next, PAGE]]) {
    button.onclick = () => {
      turn(first + step);
      if (container.getBoundingClientRect().top < 0) container.scrollIntoView();
    };
  }
  return (list) => {
    entries = list;
    turn(0);
  };
}

const counts = new Map();
for (const { kind } of images) counts.set(kind, (counts.get(kind) ?? 0) + 1);
const kinds = [...counts.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
const classOrder = new Map(kinds.map((kind, at) => [kind, at]));
for (const image of images) image.classOrder = classOrder.get(image.kind);
for (const kind of kinds) byId("class").add(new Option(`${kind}: ${counts.get(kind)}`, kind));

const showImages = paged(byId("gallery-pager"), byId("gallery"), card, "No image matches.");

function update() {
  const kind = byId("class").value;
  const text = byId("search").value.trim().normalize().toLowerCase();
  const ranges = SCORES.map((key) => [key, ...["from", "to"].map((end) => byId(`${key}-${end}`).valueAsNumber)]);
  // An empty bound is NaN, which no value is below or above. An undefined fit counts as zero.
  const kept = images.filter(
    (image) =>
      (!kind || image.kind === kind) &&
      image.searchable.includes(text) &&
      !ranges.some(([key, from, to]) => image[key] < from || image[key] > to),
  );
  const [key, direction] = byId("sort").value.split(" ");
  showImages(kept.sort((a, b) => direction * (a[key] - b[key])));
}

byId("controls").oninput = update;
byId("controls").onsubmit = (event) => event.preventDefault();
byId("controls").onreset = () => setTimeout(update); // the fields are cleared after this event
update();
paged(byId("failures-pager"), byId("failed").tBodies[0], row, "No image failed.")(data.failures);
