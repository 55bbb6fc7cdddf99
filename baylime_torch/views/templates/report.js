// Only one page of cards exists at a time, so the number of images hardly matters.
const PAGE = 60;
const CROPS = 9;
const plain = (text) => text.normalize().toLowerCase().replaceAll("_", " ");
const images = data.images.map(([name, seed, kind, truth, predicted, explained, contrast], order) => {
  const own = unpack(explained);
  return {
    ...own, name, seed, kind, truth, predicted, order,
    contrast: contrast && unpack(contrast),
    verdict: truth && predicted && (truth === predicted ? "correct" : "errors"),
    reliability: Math.min(own.fit ?? 0, own.certainty),
    weight: Math.abs(own.strength),
    searchable: plain([name, own.label, truth, predicted].join("\n").replace(/ \(\d+\)$/gm, "")),
  };
});
const controls = byId("controls");
let shown = []; // the images that pass the filters, in order
let inPattern; // for each image of the chosen pattern, its segments
let opened = -1; // the position among them of the one that is enlarged

const mistake = (image) => `Error: predicted ${nameOf(image.predicted)}, truly ${nameOf(image.truth)}`;

function scores(image) {
  const one = (key) => {
    const bar = make("i", { style: `--share: ${100 * Math.max(image[key], 0)}%` });
    return make("span", {}, `${key} `, make("b", {}, score(image[key])), bar);
  };
  return make("span", { className: "scores" }, ...SCORES.map(one));
}

function trust(image) {
  if (image.fit === null) return "No mask moved the output, so there is no fit.";
  const weaker = image.fit < image.certainty ? "fit" : "certainty";
  const why = weaker === "fit" ? "the weights miss much of what the model does" : "more samples are needed";
  return `Reliability ${score(image.reliability)}, limited by its ${weaker}${image.reliability < 0.5 ? `: ${why}` : ""}.`;
}

function saturation({ output, painted }) {
  return output === painted ? "" : make("span", { className: "small" }, "The probability barely moves, so the map shows log-odds.");
}

function card(image, at) {
  const source = { loading: "lazy", src: `pictures/${image.picture}.jpg`, alt: `${image.name} and its heat map` };
  const [weight, odds] = [signed(image.top[0][1], image.output) + UNITS[image.output].short, `${signed(image.strength, "log_odds")} log-odds`];
  const largest = `Largest weight ${image.output !== "probability" ? weight : image.painted === "log_odds" ? odds : `${weight} (${odds})`}.`;
  return make(
    "button",
    { className: "card", title: `${image.name}\n${image.kind}`, onclick: () => enlarge(at) },
    make("img", source),
    inPattern?.has(image) ? marked(image.picture, inPattern.get(image), "The pattern's segments") : "",
    make("b", {}, image.label),
    pathOf(image.name),
    image.verdict === "errors" ? make("span", { className: "error small" }, mistake(image)) : "",
    scores(image),
    saturation(image),
    make("span", { className: "reason small" }, `${largest} ${byId("sort").value.startsWith("reliability") ? trust(image) : ""}`),
  );
}

function inDetail(explained, name) {
  const [pictures, point] = numbered(explained, explained.top.map(([segment]) => segment), name);
  const inOdds = explained.painted !== explained.output;
  const rows = explained.top.map(([segment, ...values]) => {
    const [weight, low, high] = values.map((value) => signed(value, explained.output));
    const effect = values[1] > 0 ? "raises" : values[2] < 0 ? "lowers" : "uncertain";
    const [enter, leave] = [() => point(segment), () => point(null)];
    const events = { tabIndex: 0, onpointerenter: enter, onfocus: enter, onpointerleave: leave, onblur: leave };
    return Object.assign(row(inOdds ? [segment, signed(values[3], "log_odds"), weight, `${low} to ${high}`] : [segment, weight, `${low} to ${high}`, effect]), events);
  });
  const weights = [`Weight, in ${UNITS[explained.output].long}`, "95% interval"];
  const head = inOdds ? ["Segment", "In log-odds", ...weights] : ["Segment", ...weights, "Effect"];
  const table = make(
    "table",
    {},
    make("thead", {}, make("tr", {}, ...head.map((text) => make("th", {}, text)))),
    make("tbody", {}, ...rows),
  );
  return [pictures, colourScale(explained.limit, explained.painted), saturation(explained), scores(explained), table];
}

function enlarge(at) {
  const image = shown[at];
  if (!image) return;
  opened = at;
  byId("detail-body").replaceChildren(
    make("h2", { id: "detail-name" }, nameOf(image.kind) === image.label ? image.kind : image.label),
    make("p", { className: "small" }, `${image.name}, seed ${image.seed}. ${trust(image)}`),
    image.verdict === "errors" ? make("p", { className: "error" }, mistake(image)) : "",
    ...inDetail(image, image.name),
    image.contrast ? make("h2", {}, `Why ${nameOf(image.predicted)} and not ${nameOf(image.truth)}`) : "",
    ...(image.contrast ? inDetail(image.contrast, image.name) : []),
  );
  byId("earlier").ariaDisabled = at === 0;
  byId("later").ariaDisabled = at === shown.length - 1;
  byId("detail").showModal();
  if (!byId("detail").contains(document.activeElement)) byId("later").focus();
}

// A button that shows the gallery with these filters alone.
function filterButton(filters, className, ...children) {
  const onclick = () => {
    history.pushState(null, "", `?${new URLSearchParams({ sort: byId("sort").value, ...filters })}`);
    restore();
    byId("images").scrollIntoView();
    byId("images").focus();
  };
  return make("button", { className, onclick }, ...children);
}

function patternsOf({ kind, images: count, unit, heat, limit, patterns }) {
  const tiles = patterns.map((pattern) => {
    const crops = pattern.members.slice(0, CROPS).map(([at, ...segments]) => [images[at].picture, segments, images[at].name]);
    const errors = pattern.error_rate === null ? "" : ` ${percent(pattern.error_rate)} are errors.`;
    return filterButton(
      { class: kind, pattern: pattern.rank, sort: "weight -1" },
      "pattern",
      make("b", {}, `${pattern.rank}. ${percent(pattern.evidence)} of the evidence`),
      looks(pattern, crops),
      make("span", { className: "small" }, `In ${counted(pattern.images, "image")} (${percent(pattern.share)}), ${pattern.place}.${errors}`),
      make("span", { className: "small" }, `Mean effect ${effectOf(pattern, unit)}.`),
    );
  });
  const mean = make("img", { src: `data:image/png;base64,${heat}`, alt: `The mean heat map of ${kind}` });
  return make(
    "section",
    { className: "class" },
    make("h3", {}, `${kind}: ${counted(count, "image")}`),
    make("figure", {}, make("figcaption", {}, "Mean heat map"), mean, colourScale(limit, unit)),
    make("div", { className: "patterns" }, ...tiles, tiles.length ? "" : "No influential segments are alike in two images."),
  );
}

function showAccuracy() {
  const judged = new Map(images.filter((image) => image.verdict).map((image) => [image.name, image]));
  const groups = (list, key) => [...Map.groupBy(list, key).values()];
  const wrong = (group) => group.filter((image) => image.verdict === "errors");
  const classes = groups(judged.values(), (image) => image.truth).map((group) => [group[0].truth, group.length, wrong(group).length]);
  classes.sort((a, b) => b[2] / b[1] - a[2] / a[1] || b[1] - a[1]);
  const byClass = ([truth, count, errors]) =>
    row([truth, count, percent(1 - errors / count), errors && filterButton({ truth, show: "errors" }, "link", errors)]);
  paged(byId("classes-pager"), byId("by-class").tBodies[0], byClass, 10)(classes);
  const pairs = groups(wrong([...judged.values()]), (image) => `${image.truth}\n${image.predicted}`);
  const confusion = ({ 0: { truth, predicted }, length }) => row([truth, predicted, filterButton({ truth, predicted }, "link", length)]);
  pairs.sort((a, b) => b.length - a.length);
  paged(byId("confusions-pager"), byId("confusions").tBodies[0], confusion, 10)(pairs, "No image is an error.");
}

// Fills a list of classes, and returns them in its order.
function offer(id, key) {
  const groups = Map.groupBy(images.filter((image) => image[key]), (image) => image[key]);
  const kinds = [...groups.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
  for (const kind of kinds) byId(id).add(new Option(`${kind}: ${groups.get(kind).length}`, kind));
  return kinds;
}

// The filters live in the address, so that they outlast a reload and can be shared.
function remember(first) {
  const chosen = [...new FormData(controls), ["from", first]].filter(([, value]) => value);
  history.replaceState(null, "", `?${new URLSearchParams(chosen)}${location.hash}`);
}

function restore() {
  const query = new URLSearchParams(location.search);
  for (const field of controls.querySelectorAll("[name]")) {
    if (field.name === "pattern") offerPatterns();
    field.value = query.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.selectedIndex = 0;
  }
  update(Number(query.get("from")) || 0);
}

const patternsOnOffer = () => data.classes.find(({ kind }) => kind === byId("class").value)?.patterns ?? [];

function offerPatterns() {
  const options = patternsOnOffer().map(({ rank, images }) => new Option(`${rank}: ${counted(images, "image")}`, rank));
  byId("pattern").replaceChildren(new Option("Any", ""), ...options);
  byId("pattern").disabled = !options.length;
}

function update(from = 0) {
  const chosen = Object.fromEntries(new FormData(controls));
  const text = plain(chosen.search.trim());
  const members = patternsOnOffer()[chosen.pattern - 1]?.members;
  inPattern = members && new Map(members.map(([at, ...segments]) => [images[at], segments]));
  const equal = Object.entries({ kind: chosen.class, truth: chosen.truth, predicted: chosen.predicted, verdict: chosen.show });
  // A bound is held against the score as a card shows it. An undefined fit counts as zero.
  const bounds = SCORES.map((key) => [key, chosen[`${key}-from`], chosen[`${key}-to`]]).filter(([, low, high]) => low || high);
  const beyond = (value, low, high) =>
    (low && Math.max(value, value.toFixed(2)) < low) || (high && Math.min(value, value.toFixed(2)) > high);
  shown = images.filter(
    (image) =>
      (!inPattern || inPattern.has(image)) &&
      equal.every(([key, value]) => !value || image[key] === value) &&
      image.searchable.includes(text) &&
      !bounds.some(([key, low, high]) => beyond(image[key] ?? 0, low, high)),
  );
  const [key, direction] = chosen.sort.split(" ");
  shown.sort((a, b) => direction * (a[key] - b[key]));
  const failures = data.failures.filter((failure) => plain(failure.join("\n")).includes(text));
  const failed = text && failures.length ? `, but ${counted(failures.length, "failure")} below` : "";
  showImages(shown, `No explained image matches${failed}.`, from);
  showFailures(failures, text ? "No failure matches." : "No image failed.");
}

const classOrder = new Map(offer("class", "kind").map((kind, at) => [kind, at]));
for (const image of images) image.classOrder = classOrder.get(image.kind);
const showImages = paged(byId("gallery-pager"), byId("gallery"), card, PAGE, remember);
const showFailures = paged(byId("failures-pager"), byId("failed").tBodies[0], row, PAGE);
const showClasses = paged(byId("patterns-pager"), byId("class-patterns"), patternsOf, 4);
showClasses(data.classes);
byId("find-class")?.addEventListener("input", ({ target }) =>
  showClasses(data.classes.filter(({ kind }) => plain(kind).includes(plain(target.value.trim())))),
);
if (byId("accuracy")) {
  for (const key of ["truth", "predicted"]) offer(key, key);
  showAccuracy();
}

controls.oninput = ({ target }) => {
  if (target.name === "class") offerPatterns();
  update();
};
controls.onsubmit = (event) => event.preventDefault();
controls.onreset = () => setTimeout(() => (offerPatterns(), update())); // the fields are cleared after this event
byId("earlier").onclick = () => enlarge(opened - 1);
byId("later").onclick = () => enlarge(opened + 1);
byId("detail").onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  enlarge(opened + step);
};
byId("detail").onclose = () => {
  update(opened);
  byId("gallery").children[opened % PAGE]?.focus();
};
onpopstate = restore;
restore();
