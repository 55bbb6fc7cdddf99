// The parts from which the report and the comparison are built.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const SCORES = ["confidence", "fit", "certainty"];
const SIDE = 448; // of a photo or a heat map, in the half pixels that outlines are given in
const UNITS = {
  probability: { factor: 100, short: " points", long: "percentage points" },
  log_odds: { factor: 1, short: " log-odds", long: "log-odds" },
  value: { factor: 1, short: "", long: "the value’s units" },
};

const unpack = ([picture, label, output, painted, limit, confidence, fit, certainty, top, strength]) => ({
  picture, label, output, painted, limit, confidence, fit, certainty, top, strength,
});

// Strings become text nodes, so no name is ever parsed as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const row = (cells) => make("tr", {}, ...cells.map((cell) => make("td", {}, cell)));
const nameOf = (kind) => kind.replace(/ \(\d+\)$/, "");
const pathOf = (name) => make("span", { className: "name small" }, make("bdi", { dir: "ltr" }, name));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const score = (value) => (value === null ? "none" : value.toFixed(2).replace(/^-0\.00$/, "0.00").replace("-", "−"));

function signed(value, output) {
  const size = Math.abs(value * UNITS[output].factor);
  if (!size) return "0";
  const decimals = Math.max(0, 2 - Math.floor(Math.log10(size)));
  // Only a value's units can make a tiny number matter.
  const extreme = output === "value" && (size < 1e-3 || size >= 1e6);
  const digits = extreme ? size.toExponential(2) : size.toFixed(Math.min(decimals, output === "value" ? 5 : 3));
  return (Number(digits) === 0 ? "" : value < 0 ? "−" : "+") + digits;
}

// Each picture's outlines are in a script of their own, which calls `outlined`.
const outlines = new Map();
const waiting = new Map();
const outlined = (picture, regions) => waiting.get(picture)(regions);

function outlinesOf(picture) {
  if (!outlines.has(picture)) {
    outlines.set(picture, new Promise((resolve) => waiting.set(picture, resolve)));
    document.head.append(make("script", { src: `pictures/${picture}.js` }));
  }
  return outlines.get(picture);
}

// One half of a picture: 0 is the photo and 1 the heat map.
function half(picture, which, label) {
  const image = shape("image", { href: `pictures/${picture}.jpg`, x: -which * SIDE, width: 2 * SIDE, height: SIDE });
  return shape("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, role: "img", "aria-label": label }, image);
}

const outline = (path) => shape("g", { class: "outline" }, shape("path", { d: path }), shape("path", { d: path }));

function colourScale(limit, output) {
  const ends = [-limit, limit].map((value) => make("span", {}, signed(value, output)));
  return make("span", { className: "scale small" }, ends[0], make("i", {}), ends[1], UNITS[output].long);
}

// The photo and the heat map, with segments numbered. Also returns a function that outlines one.
function numbered({ picture }, segments, name) {
  const halves = [half(picture, 0, name), half(picture, 1, "Its heat map")];
  const ready = outlinesOf(picture).then((regions) => {
    const taken = [];
    for (const segment of segments.filter((segment) => regions[segment])) {
      let [x, y] = regions[segment].slice(1).map((at) => Math.min(Math.max(at, 12), SIDE - 12));
      const step = y < SIDE / 2 ? 2 : -2;
      while (taken.some(([left, top]) => Math.abs(left - x) < 44 && Math.abs(top - y) < 24)) y += step;
      taken.push([x, y]);
      halves[1].append(shape("text", { x, y }, segment));
    }
    return regions;
  });
  async function point(segment) {
    const region = (await ready)[segment];
    for (const svg of halves) {
      svg.querySelector(".outline")?.remove();
      if (region) svg.firstChild.after(outline(region[0]));
    }
  }
  return [make("div", { className: "halves" }, ...halves), point];
}

// Returns a function that shows a list in `container`, `size` entries at a time.
function paged(pager, container, draw, size, turned = () => {}) {
  const [previous, next, status] = pager.children;
  let entries, first, nothing;
  function turn(to) {
    first = Math.max(0, Math.min(to, entries.length - 1));
    first -= first % size;
    const last = Math.min(first + size, entries.length);
    container.replaceChildren(...entries.slice(first, last).map((entry, at) => draw(entry, first + at)));
    const [from, until, total] = [first + 1, last, entries.length].map((n) => n.toLocaleString("en"));
    status.textContent = last ? `${from} to ${until} of ${total}` : nothing;
    previous.hidden = next.hidden = entries.length <= size;
    // A button that is truly disabled would drop the focus.
    previous.ariaDisabled = first === 0;
    next.ariaDisabled = last === entries.length;
    turned(first);
  }
  for (const [button, step] of [[previous, -size], [next, size]]) {
    button.onclick = () => {
      turn(first + step);
      if (container.getBoundingClientRect().top < 0) container.scrollIntoView();
    };
  }
  return (list, ifEmpty = "", from = 0) => {
    [entries, nothing] = [list, ifEmpty];
    turn(from);
  };
}

// The photo with some segments outlined. `then` gets the first outline, once that is there.
function marked(picture, segments, name, then = () => {}) {
  const svg = half(picture, 0, name);
  outlinesOf(picture).then((regions) => {
    const paths = segments.filter((segment) => regions[segment]).map((segment) => outline(regions[segment][0]));
    svg.append(...paths);
    if (paths.length) then(paths[0]);
  });
  return svg;
}

// The surroundings of some segments.
function crop(picture, segments, name) {
  const svg = marked(picture, segments, name, (first) => {
    const { x, y, width, height } = first.getBBox();
    const side = Math.min(SIDE, 1.5 * Math.max(width, height, SIDE / 6));
    const start = (middle) => Math.min(Math.max(middle - side / 2, 0), SIDE - side);
    svg.setAttribute("viewBox", `${start(x + width / 2)} ${start(y + height / 2)} ${side} ${side}`);
  });
  svg.prepend(shape("title", {}, name));
  return svg;
}

// What a pattern looks like and where it lies. `crops` holds the arguments of `crop`.
function looks(pattern, crops) {
  const dots = pattern.points.map(([cx, cy]) => shape("circle", { cx, cy, r: 4 }));
  const where = shape("svg", { viewBox: "0 0 100 100", class: "where" }, shape("title", {}, "Where it lies"), ...dots);
  return make("span", { className: "crops" }, ...crops.map((values) => crop(...values)), where);
}

function effectOf({ effect, low, high }, unit) {
  const [mean, from, to] = [effect, low, high].map((value) => signed(value, unit));
  return `${mean}${UNITS[unit].short} (${from} to ${to})`;
}
