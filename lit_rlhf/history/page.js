// Draws the page of `lit-rlhf inspect` from the JSON that page.py has put into it.
// Text from the run only ever becomes text nodes, so none of it is read as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const overview = JSON.parse(byId("overview-json").textContent);
const rounds = JSON.parse(byId("rounds-json").textContent); // The key is "<id of the fit>/<round>".
const images = JSON.parse(byId("images-json").textContent);

const COLOURS = ["#2a78d6", "#e07b00", "#1a9e6b", "#b05bd0", "#c9a100", "#0fa3b1", "#8a6a4f"];
const CHART = { width: 320, height: 150, left: 44, right: 10, top: 8, bottom: 20 };
const GROUPS_AT_A_TIME = 50;
const EXAMPLES_OF_A_FINDING = 3;
const hasBranches = overview.branches.length > 1;
const allLegs = overview.branches.flatMap((branch) => branch.legs);
const firstRound = Math.min(...allLegs.map((leg) => leg.first));
const lastRound = Math.max(...allLegs.map((leg) => leg.last));

// What the list of groups shows: one round, or else a search or one prompt over all the rounds of a branch.
const view = { branch: overview.latestBranch, round: lastRound, followed: null };

// Building elements

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function button(label, onClick) {
  const made = element("button", "", label);
  made.addEventListener("click", onClick);
  return made;
}

function searchPattern() {
  const query = byId("search").value;
  if (!query) return null;
  return new RegExp(`(${query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
}

/** Return a block of the run's text, in which what the user searches for is marked. */
function textBlock(text, className = "text") {
  const block = element("div", className);
  block.dir = "auto";
  const pattern = searchPattern();
  const pieces = pattern ? text.split(pattern) : [text];
  pieces.forEach((piece, index) => block.append(index % 2 ? element("mark", "", piece) : piece));
  return block;
}

function imageElements(digests = []) {
  return digests.map((digest) => {
    if (!images[digest]) return element("div", "note", "An image's file is gone, or has changed.");
    const image = element("img", "");
    image.alt = "An image that the policy saw";
    image.src = images[digest];
    return image;
  });
}

function formatNumber(value) {
  return value === null ? "no score" : String(Number(value.toPrecision(3)));
}

// Looking up rounds

const branchOf = (number) => overview.branches[number - 1];
const colourOf = (branch) => COLOURS[(branch.number - 1) % COLOURS.length];

function roundOf(branch, number) {
  const leg = branch.legs.find((each) => each.first <= number && number <= each.last);
  return leg && rounds[`${leg.fit}/${number}`];
}

/** Return the rounds of a branch of which the page has samples. */
function shownRounds(branch) {
  const numbers = [];
  for (let number = firstRound; number <= lastRound; number++) {
    if (roundOf(branch, number)) numbers.push(number);
  }
  return numbers;
}

function nearest(items, distanceOf) {
  return items.reduce((best, item) => (distanceOf(item) < distanceOf(best) ? item : best), items[0]);
}

// Samples

function advantageElement(advantages) {
  if (!advantages.length) return element("span", "note", "not in the loss");
  if (advantages[0] === null) return element("span", "note", "in the loss");
  const text = advantages.map((value) => (value > 0 ? "+" : "") + formatNumber(value)).join(", ");
  const direction = { 1: "up", "-1": "down" }[Math.sign(advantages[0])] ?? "";
  return element("span", `advantage ${direction}`, `advantage ${text}`);
}

function sampleElement(sample) {
  const rewards = Object.entries(sample.rewards ?? {}).map(([name, value]) => `${name} ${formatNumber(value)}`);
  const scores = element(
    "div",
    "scores",
    element("div", "", element("b", "", formatNumber(sample.total)), " · ", advantageElement(sample.advantages)),
    element("div", "note", [...rewards, `${sample.tokens} tokens${sample.isTruncated ? ", cut off" : ""}`].join(", ")),
  );
  const body = element("div", "");
  if (sample.prompt) body.append(textBlock(sample.prompt, "text note"));
  body.append(sample.text ? textBlock(sample.text) : element("div", "note", "The completion is empty."));
  body.append(...imageElements(sample.images));
  for (const error of sample.errors ?? []) body.append(textBlock(error, "note error"));
  for (const [name, value] of Object.entries(sample.extras ?? {})) body.append(textBlock(`${name}: ${value}`, "note"));
  return element("div", "sample", scores, body);
}

function bestFirst(samples) {
  return [...samples].sort((one, other) => (other.total ?? -Infinity) - (one.total ?? -Infinity) || 0);
}

function groupElement({ number, group, samples }) {
  const title = [`Round ${number}`, group.row, group.isTrained ? "" : "not trained on"].filter(Boolean).join(" · ");
  const header = element("header", "");
  if (view.followed === null) header.append(button("Follow this prompt", () => follow(group.id)));
  header.append(element("h3", "", title), ...imageElements(group.images), textBlock(group.prompt));
  for (const [name, value] of Object.entries(group.columns)) header.append(textBlock(`${name}: ${value}`, "note"));
  return element("article", "", header, ...bestFirst(samples).map(sampleElement));
}

/** Return those of a group's samples that the search and the filter for errors leave. */
function matchingSamples(group) {
  const pattern = searchPattern();
  const hasMatch = (texts) => texts.some((text) => text && pattern.test(text));
  let samples = group.samples;
  if (byId("errors").checked) samples = samples.filter((sample) => sample.errors);
  if (!pattern || hasMatch([group.prompt, group.row, ...Object.values(group.columns)])) return samples;
  return samples.filter((sample) =>
    hasMatch([sample.text, sample.prompt, ...(sample.errors ?? []), ...Object.values(sample.extras ?? {})]),
  );
}

function listGroups(entries, start = 0) {
  const list = byId("groups");
  if (!start) list.replaceChildren();
  const stop = start + GROUPS_AT_A_TIME;
  list.append(...entries.slice(start, stop).map(groupElement));
  if (stop < entries.length) {
    const more = button(`Show more of the other ${entries.length - stop} groups`, () => {
      more.remove();
      listGroups(entries, stop);
    });
    list.append(more);
  }
}

function showRound(branch) {
  const number = nearest(shownRounds(branch), (each) => Math.abs(each - view.round));
  if (number === undefined) {
    byId("status").replaceChildren("The page has no samples of this branch.");
    return listGroups([]);
  }
  const { size, groups } = roundOf(branch, number);
  const status = [`Round ${number}: ${groups.length} of its ${size} groups, each with its best completion first. `];
  if (number !== view.round) status.unshift(`The page has no samples of round ${view.round}, and this is the nearest. `);
  if (groups.length < size || number !== view.round) {
    status.push("For more: ", element("code", "", `lit-rlhf inspect ${overview.quotedRun} --rounds ${view.round}`));
  }
  byId("status").replaceChildren(...status);
  listGroups(groups.map((group) => ({ number, group, samples: group.samples })));
}

function showMatches(branch) {
  const entries = [];
  for (const number of shownRounds(branch)) {
    for (const group of roundOf(branch, number).groups) {
      const samples = view.followed === null || group.id === view.followed ? matchingSamples(group) : [];
      if (samples.length) entries.push({ number, group, samples });
    }
  }
  const count = entries.reduce((sum, entry) => sum + entry.samples.length, 0);
  const subject = view.followed === null ? "match" : "are of this prompt";
  let text = `${count} of the page's samples ${subject}`;
  if (count) text += `, in rounds ${entries[0].number} to ${entries.at(-1).number}`;
  byId("status").replaceChildren(`${text}. `, button(`Back to round ${view.round}`, () => goTo(view.branch, view.round)));
  listGroups(entries);
}

function update() {
  const branch = branchOf(view.branch);
  byId("branch").value = view.branch;
  byId("round").value = view.round;
  for (const cursor of document.querySelectorAll(".cursor")) {
    cursor.setAttribute("transform", `translate(${xOf(view.round)})`);
  }
  if (view.followed !== null || searchPattern() || byId("errors").checked) showMatches(branch);
  else showRound(branch);
}

function goTo(branch, round) {
  const legs = branchOf(branch).legs;
  if (legs.length) round = Math.min(Math.max(round, legs[0].first), legs.at(-1).last);
  Object.assign(view, { branch, round, followed: null });
  byId("search").value = "";
  byId("errors").checked = false;
  update();
}

function step(direction) {
  const further = shownRounds(branchOf(view.branch)).filter((number) => direction * (number - view.round) > 0);
  if (further.length) goTo(view.branch, direction > 0 ? further[0] : further.at(-1));
}

function follow(id) {
  view.followed = id;
  byId("search").value = "";
  byId("errors").checked = false;
  update();
  byId("samples").scrollIntoView();
}

// Curves

function xOf(round) {
  const share = lastRound > firstRound ? (round - firstRound) / (lastRound - firstRound) : 0.5;
  return CHART.left + share * (CHART.width - CHART.left - CHART.right);
}

/** Return about four round numbers between two values, for an axis. */
function ticks(low, high, smallestStep = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const tidyStep = [1, 2, 5, 10].map((factor) => factor * power).find((each) => (high - low) / each <= 5);
  const tickStep = Math.max(tidyStep || 1, smallestStep);
  const values = [];
  for (let index = Math.ceil(low / tickStep); index * tickStep <= high; index++) values.push(index * tickStep);
  return values;
}

function verticalLine(round, attributes, title = "") {
  const line = { x1: xOf(round), x2: xOf(round), y1: CHART.top, y2: CHART.height - CHART.bottom };
  return svgElement("line", { ...line, ...attributes }, svgElement("title", {}, title));
}

function drawAxes(svg, low, high, yOf) {
  for (const value of ticks(low, high)) {
    const y = yOf(value);
    svg.append(svgElement("line", { class: "grid", x1: CHART.left, x2: CHART.width - CHART.right, y1: y, y2: y }));
    svg.append(svgElement("text", { x: CHART.left - 4, y: y + 3, "text-anchor": "end" }, Number(value.toPrecision(4))));
  }
  for (const round of ticks(firstRound, lastRound, 1)) {
    svg.append(svgElement("text", { x: xOf(round), y: CHART.height - 5, "text-anchor": "middle" }, round));
  }
}

function drawBranch(svg, branch, name, yOf) {
  const stroke = colourOf(branch);
  for (const { round, changes } of branch.restarts) {
    const className = changes.length ? "change" : "restart";
    svg.append(verticalLine(round - 0.5, { class: className, stroke }, changes.join("\n") || "A restart"));
  }
  const curve = branch.curves[name];
  const points = curve.map(([round, value]) => `${xOf(round).toFixed(1)},${yOf(value).toFixed(1)}`).join(" ");
  svg.append(svgElement("polyline", { class: "curve", stroke, points }));
  const dot = ([round, value], style) => svgElement("circle", { cx: xOf(round), cy: yOf(value), stroke, ...style });
  if (curve.length <= 60) svg.append(...curve.map((point) => dot(point, { r: 1.3, fill: stroke })));
  svg.append(...branch.validation[name].map((point) => dot(point, { r: 3, fill: "Canvas" })));
}

function chartElement({ name, title }) {
  const points = overview.branches.flatMap((branch) =>
    [...branch.curves[name], ...branch.validation[name]].map(([round, value]) => ({ branch, round, value })),
  );
  const values = points.map((point) => point.value);
  const margin = 0.05 * (Math.max(...values) - Math.min(...values) || Math.abs(values[0]) || 1);
  const low = Math.min(...values) - margin;
  const high = Math.max(...values) + margin;
  const yOf = (value) => CHART.top + ((high - value) / (high - low)) * (CHART.height - CHART.top - CHART.bottom);

  const svg = svgElement("svg", { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img", "aria-label": title });
  drawAxes(svg, low, high, yOf);
  for (const finding of overview.findings) svg.append(verticalLine(finding.round, { class: "onset" }, finding.text));
  // The original branch is drawn last, so the rounds that the branches share have its colour.
  for (const branch of [...overview.branches].reverse()) drawBranch(svg, branch, name, yOf);
  svg.append(svgElement("line", { class: "cursor", y1: CHART.top, y2: CHART.height - CHART.bottom }));

  function pointAt(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    // The round counts far more than the height, which only chooses between the branches.
    return nearest(points, (point) => 50 * Math.abs(xOf(point.round) - x) + Math.abs(yOf(point.value) - y));
  }
  const readout = element("div", "note");
  svg.addEventListener("mousemove", (event) => {
    const { branch, round, value } = pointAt(event);
    readout.textContent = `${hasBranches ? `Branch ${branch.number}, round` : "Round"} ${round}: ${value}`;
  });
  svg.addEventListener("mouseleave", () => readout.replaceChildren());
  svg.addEventListener("click", (event) => {
    const { branch, round } = pointAt(event);
    goTo(branch.number, round);
    byId("samples").scrollIntoView();
  });
  return element("figure", "", element("figcaption", "", title), svg, readout);
}

function branchElement(branch) {
  const swatch = element("b", "", "━ ");
  swatch.style.color = colourOf(branch);
  const changes = branch.restarts
    .filter((restart) => restart.changes.length)
    .map((restart) => element("li", "note", `From round ${restart.round}: ${restart.changes.join("; ")}`));
  return element("li", "", swatch, branch.text, element("ul", "", ...changes));
}

// Findings

/** Return the completion with the median score in each of a round's first groups. */
function examplesElement(heading, branch, number) {
  const open = button("All its groups", () => {
    goTo(branch.number, number);
    byId("samples").scrollIntoView();
  });
  const side = element("div", "", element("h3", "", `${heading}, in round ${number} `, open));
  for (const group of roundOf(branch, number)?.groups.slice(0, EXAMPLES_OF_A_FINDING) ?? []) {
    const typical = bestFirst(group.samples)[Math.floor(group.samples.length / 2)];
    const promptEnd = group.prompt.length > 120 ? `…${group.prompt.slice(-120)}` : group.prompt;
    side.append(sampleElement({ ...typical, prompt: promptEnd.replace(/\s+/g, " ") }));
  }
  return side;
}

function findingElement(finding, index) {
  const branch = branchOf(finding.branch);
  let advice = ["It shows from the first round, so there is no earlier state to go back to."];
  if (finding.round > 1) {
    const option = hasBranches ? ` --branch ${branch.number}` : "";
    const command = `lit-rlhf rewind ${overview.quotedRun} --round ${finding.round - 1}${option} --output rewound.ckpt`;
    advice = ["If the samples show that this is not what you want, go back to before it: ", element("code", "", command)];
  }
  const sides = [
    examplesElement(finding.before < finding.round ? "Before" : "At first", branch, finding.before),
    examplesElement("After", branch, finding.after),
  ];
  const summary = element("summary", "", "Typical completions, before and after");
  const examples = element("details", "", summary, element("div", "sides", ...sides));
  examples.open = index === 0;
  const text = hasBranches ? `Branch ${branch.number}: ${finding.text}` : finding.text;
  return element("div", "finding", element("p", "", element("b", "", text)), element("p", "note", ...advice), examples);
}

// Start

byId("summary").append(`${overview.algorithm}, rounds ${firstRound} to ${lastRound}. ${overview.notice}`);
byId("left-out").append(overview.leftOut || "The page has all of the run's training samples.");
byId("findings").append(...overview.findings.map(findingElement));
byId("findings").append(element("p", "note", overview.verdict));
byId("branches").append(...overview.branches.map(branchElement));
byId("charts").append(...overview.charts.map(chartElement));
byId("branch").append(...overview.branches.map((branch) => new Option(branch.number)));
byId("branch-label").hidden = !hasBranches;

byId("branch").addEventListener("change", (event) => {
  view.branch = Number(event.target.value);
  update();
});
byId("round").addEventListener("change", (event) => goTo(view.branch, Math.round(event.target.value) || view.round));
byId("previous").addEventListener("click", () => step(-1));
byId("next").addEventListener("click", () => step(1));
for (const id of ["search", "errors"]) {
  byId(id).addEventListener("input", () => {
    view.followed = null; // Both cover all prompts.
    update();
  });
}
goTo(view.branch, view.round);
