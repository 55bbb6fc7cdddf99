const changes = data.changes.map(([name, truth, was, now, changed, segments, largest, before, after]) => ({
  name, truth, was, now, changed, segments, largest, before: unpack(before), after: unpack(after),
}));

function tile({ label, pattern, crops, found, verdict, images, reclassified, before, after, low, high }) {
  const [from, to] = [low, high].map((end) => signed(end, "probability"));
  const shares = `From ${percent(before)} to ${percent(after)} of the positive effects in ${counted(images, "image")}: a change of ${from} to ${to} points.`;
  return make(
    "div",
    { className: "pattern" },
    make("b", {}, `${label}: ${verdict}`),
    looks(pattern, crops),
    make("span", { className: "small" }, `Pattern ${pattern.rank} ${found}, in ${counted(pattern.images, "image")}, ${pattern.place}.`),
    make("span", { className: "small" }, images > 1 ? shares : "Too few of its images have the same class and segments in both audits.", reclassified ? ` The prediction changed for ${reclassified}.` : ""),
  );
}

function pair({ name, truth, was, now, changed, segments, largest, before, after }) {
  const panel = (svg, caption) => make("figure", {}, svg, make("figcaption", { className: "small" }, caption));
  const side = (title, own) => panel(half(own.picture, 1, `The heat map ${title.toLowerCase()}`), `${title}: ${own.label}, ${score(own.confidence)}`);
  const outcome = truth === now ? "Now correct." : truth === was ? "Now an error." : truth ? "Still an error." : "";
  const what = changed
    ? `From ${nameOf(was)} to ${nameOf(now)}. ${outcome}`
    : `Segment ${segments[0]} differs most, by ${signed(largest, after.output)}${UNITS[after.output].short}.`;
  const photo = panel(marked(before.picture, segments, name), truth ? `Truly ${nameOf(truth)}` : "");
  return make(
    "div",
    { className: "card" },
    make("b", {}, what),
    pathOf(name),
    make("div", { className: "thirds" }, photo, side("Before", before), side("After", after)),
    before.output === after.output ? "" : colourScale(before.limit, before.output),
    colourScale(after.limit, after.output),
  );
}

const list = (id, draw, size, ...shown) => paged(byId(`${id}-pager`), byId(id), draw, size)(...shown);
list("shifts", tile, 6, data.shifts, "Neither audit has a pattern.");
list("predictions", pair, 12, changes.filter((change) => change.changed), "No prediction changed.");
list("explanations", pair, 24, changes.filter((change) => !change.changed), data.compared ? `None of the ${data.compared} that could be compared differs.` : "No explanation could be compared. The top of the page says why.");
