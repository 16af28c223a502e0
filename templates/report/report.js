// The panels of an opened case.

const number = (value) =>
  value.toLocaleString("en-US", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const percent = (value) => (value == null ? "" : `${Math.floor(value * 1000 + 1e-6) / 10}%`);
const bytes = (value) =>
  value < 1024 ? `${number(value)} B` : value < 2 ** 20 ? `${(value / 1024).toFixed(1)} KiB` : `${(value / 2 ** 20).toFixed(2)} MiB`;
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const counter = ([name, value]) =>
  [name.replace(/_bytes$/, "").replaceAll("_", " ").replace(/^ram$/, "RAM"), (name.endsWith("_bytes") ? bytes : number)(value)];

function panel(title, ...content) {
  return html("details", { class: "panel", open: "" }, html("summary", {}, html("h3", {}, title)), content);
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return html("dl", {}, known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

// A row may have a `mark`, and `keys` to sort its cells by. Columns from `figuresFrom` on wrap on a phone.
function table(headings, rows, { figuresFrom } = {}) {
  const label = (column) => (column >= figuresFrom ? { "data-label": [headings[column]].flat()[0] } : {});
  const cell = (value, column) =>
    html("td", { class: typeof value === "string" && value.length > 32 ? "long" : "", ...label(column) }, value);
  const lines = rows.map((row) => html("tr", { class: row.failed ? "failed" : (row.mark ?? "") }, row.cells.map(cell)));
  const body = html("tbody", {}, lines);
  const heading = (title, column) => (rows[0]?.keys ? sortingHeading(title, rows.map((row) => row.keys[column]), lines) : html("th", {}, title));
  return html("div", { class: "scroll" }, html("table", { class: figuresFrom ? "wrapping" : "" },
    html("thead", {}, html("tr", {}, headings.map(heading))), body));
}

// Rows with no value in the column stay last either way.
function sortingHeading(title, keys, lines) {
  const heading = html("th", {}, html("button", {}, title));
  heading.onclick = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const isMissing = (index) => keys[index] === undefined;
    const order = (a, b) => isMissing(a) - isMissing(b) || sign * ((keys[a] > keys[b]) - (keys[a] < keys[b])) || a - b;
    lines[0].parentElement.append(...[...lines.keys()].sort(order).map((index) => lines[index]));
  };
  return heading;
}

// To a file, since not every server lists a folder.
function reproducer(path) {
  const parts = path.split("/").filter((part) => part && part !== "..");
  const href = `./${parts.map((part) => encodeURIComponent(part.toWellFormed())).join("/")}/README.md`;
  return html("a", { href }, path);
}

function layersCompared(stage) {
  const compared = stage.outputs_only ? "outputs only" : stage.layers_total && `${stage.layers_compared ?? 0} of ${stage.layers_total} layers`;
  const paired = stage.layers_paired?.join(" of ");
  return [compared, paired && `${paired} paired`].filter(Boolean).join("; ");
}

function divergenceCard(found, entry) {
  const first = found.first ?? entry.divergences.find((each) => each.stage === found.stage) === found;
  const stage = entry.stages[found.stage] ?? {};
  const sample = found.sample === undefined ? "" : `, first in sample ${found.sample}`;
  const title = found.suspects ? "Fault somewhere" : first ? "First bad layer" : "Also wrong in isolation";
  return html("section", { class: "divergence" },
    html("div", {},
      html("h3", {}, html("span", {}, `${title} in ${found.stage}: `),
        found.node, found.op && html("span", {}, ` (${found.op})`)),
      html("p", { class: "cause" }, `Cause: ${found.cause}`),
      facts([
        ["Suspects", found.suspects?.join(", ")],
        ["Tensor", found.tensor],
        ["Differing", found.elements && `${number(found.mismatches ?? 0)} of ${number(found.elements)} elements${sample}`],
        ["Pattern", found.pattern],
        ["Compared", first && layersCompared(stage)],
        ["Reproducer", found.reproducer && reproducer(found.reproducer)],
        ["Matching settings", found.platform_toml && html("pre", {}, found.platform_toml.trim())],
      ])),
    found.heat_map?.[0]?.length > 0 && heatMap(found.heat_map, found.heat_map_axes));
}

// One rounding rule can put every layer wrong, so each cause gets one card and its repeats are folded.
function divergenceCards(entry) {
  const leads = (found) => entry.divergences.find((each) => each.stage === found.stage && each.cause === found.cause) === found;
  const [shown, alike] = [true, false].map((wanted) => entry.divergences.filter((each) => leads(each) === wanted));
  const cards = (list) => list.map((each) => divergenceCard(each, entry));
  const summary = `${alike.length} more ${alike.length === 1 ? "layer is" : "layers are"} wrong in isolation, with the same cause`;
  const folded = html("details", { class: "alike" }, html("summary", {}, summary), cards(alike));
  return [...cards(shown), ...(alike.length ? [folded] : [])];
}

const LAYER_MARKS = { marked: "shown to be wrong", suspected: "may be wrong", costly: "loses the most" };
const layerMarkKeys = (marks) => Object.entries(LAYER_MARKS).map(([mark, text]) => marks.includes(mark) && markKey(mark, text));

// Red is for a node that was shown to be wrong. One in a range of suspects may well be right.
function layerMarks({ layers = [], divergences }) {
  const wrong = new Set(divergences.flatMap((each) => (each.suspects ? [] : each.node)));
  const suspected = new Set(divergences.flatMap((each) => each.suspects ?? []));
  return layers.map((layer) => (wrong.has(layer.node) ? "marked" : suspected.has(layer.node) ? "suspected" : layer.costly ? "costly" : ""));
}

function plotPanel(title, plot, note) {
  const series = plot.series.filter((each) => each.values.some(Number.isFinite));
  if (!series.length) return null;
  return panel([title, legend(series.map((each) => each.name)), layerMarkKeys(plot.marks ?? [])], note, linePlot({ ...plot, series }));
}

// Layers are dumped for a few samples, so the last layer's SNR need not be that of its output over all.
function layerSamples(entry) {
  const all = entry.stages.float?.samples;
  if (!entry.layers?.some((layer) => layer.snr_db !== undefined)) return null;
  const few = entry.layer_samples ? plural(entry.layer_samples, "sample") : "the first few samples";
  const rest = all > (entry.layer_samples ?? 0) ? ` Comparisons use up to ${number(all)}, so the same tensor can read differently there.` : "";
  return html("p", { class: "muted note" }, `SNR by layer is measured on ${few}.${rest}`);
}

// With no integer graph, the noise that a layer adds stands in for its SNR in isolation.
const snrAlone = (layer) => layer.added_snr_db ?? layer.isolated_snr_db;

function snrByLayer(entry, width) {
  const layers = entry.layers ?? [];
  return plotPanel("SNR against float, by layer", {
    width,
    series: [
      { name: "accumulated", values: layers.map((layer) => layer.snr_db) },
      { name: "the layer alone", values: layers.map(snrAlone) },
    ],
    labels: layers.map((layer) => layer.node),
    // Converters join the names of fused nodes, which then all start and end alike.
    shortLabels: layers.map((layer, index) => (layer.node.length > 16 ? `${index + 1} ${layer.op.slice(0, 13)}` : layer.node)),
    marks: layerMarks(entry),
  }, layerSamples(entry));
}

function drift(comparisons, width) {
  const series = comparisons
    .filter((each) => each.snr_db_by_step)
    .map((each) => ({ name: `${each.output}: ${each.actual} against ${each.reference}`, values: each.snr_db_by_step }));
  const steps = Math.max(0, largest(series.map((each) => each.values.length)));
  const labels = Array.from({ length: steps }, (_, step) => `step ${step}`);
  return plotPanel("Drift over time", { series, labels, width });
}

// Converters join the names of fused nodes, so a long one is cut to two lines.
function layerName({ node, note }) {
  if (!note && node.length <= 32) return node;
  return html("div", { class: "long" }, html("div", { class: "node", title: node }, node), note && html("p", { class: "warned" }, note));
}

function layerTable(entry) {
  const layers = entry.layers ?? [];
  if (!layers.length) return null;
  const counted = ["cycles", "instructions"].filter((unit) => layers.some((layer) => layer[unit] !== undefined));
  const works = (counted.length ? counted : ["macs"]).map((unit) => [unit, largest(layers.map((layer) => layer[unit] ?? 0))]);
  const memory = (layer) => layer.weight_bytes + layer.output_bytes;
  const mostMemory = largest(layers.map(memory));
  const headings = ["#", "layer", "operator", "runs on", "SNR", "alone", "saturated",
    ...(counted.length ? counted : ["multiply-accumulates"]), ["memory", legend(["weights", "output"])]];
  const marks = layerMarks(entry);
  const exactLast = (snr) => (snr === null ? Infinity : snr);
  return panel([`Layers (${number(layers.length)})`, layerMarkKeys(marks)], layerSamples(entry), table(headings, layers.map((layer, index) => ({
    failed: marks[index] === "marked",
    mark: marks[index],
    keys: [
      index, layer.node, layer.op, layer.on_device, exactLast(layer.snr_db), exactLast(snrAlone(layer)), layer.saturation,
      ...works.map(([unit]) => layer[unit]), memory(layer),
    ],
    cells: [
      index + 1, layerName(layer),
      layer.op, layer.on_device ? "device" : html("span", { class: "badge warned" }, "CPU"),
      decibels(layer.snr_db), decibels(snrAlone(layer)), percent(layer.saturation),
      ...works.map(([unit, most]) => layer[unit] !== undefined && bar(number(Math.round(layer[unit])), [layer[unit]], most)),
      bar(bytes(memory(layer)), [layer.weight_bytes, layer.output_bytes], mostMemory),
    ],
  })), { figuresFrom: 2 }));
}

function comparisonTable({ comparisons, stages }) {
  if (!comparisons.length) return null;
  const headings = ["stage", "against", "output", "result", "samples", "SNR", "differing", "rule"];
  return panel("Comparisons", table(headings, comparisons.map((each) => ({
    failed: !each.passed,
    cells: [
      each.actual, each.reference, each.output, each.passed ? "passed" : "failed",
      Math.min(...[each.actual, each.reference].map((name) => stages[name]?.samples || Infinity)).toLocaleString("en-US"),
      each.snr_db !== null ? decibels(each.snr_db) : (each.exact ?? each.passed) ? "exact" : "none",
      number(each.mismatches) + (each.elements ? ` of ${number(each.elements)}` : ""), each.rule,
    ],
  })), { figuresFrom: 1 }));
}

function stageTable(stages) {
  const headings = ["stage", "status", "backend", "samples", "seconds", "top-1", "layers compared", "note"];
  const rows = Object.entries(stages).map(([name, stage]) => ({
    failed: stage.status === "error",
    cells: [
      name, stage.status, `${stage.backend ?? ""}${stage.emulated ? " (emulated)" : ""}`,
      stage.samples < stage.samples_total ? `${stage.samples} of ${stage.samples_total}` : stage.samples || "",
      stage.samples ? stage.seconds.toFixed(2) : "", percent(stage.accuracy),
      layersCompared(stage), stage.reason ?? stage.label ?? stage.caveat,
    ],
  }));
  return rows.length > 0 && panel("Stages", table(headings, rows, { figuresFrom: 1 }));
}

function cpuNodes(names) {
  return names.length > 0 && panel("CPU nodes", html("pre", {}, names.join("\n")));
}

function byStage(entry, pairsOf) {
  return Object.entries(entry.stages).flatMap(([stage, found]) =>
    pairsOf(found).map(([name, value]) => [`${stage} ${name}`, value]));
}

function background(entry) {
  const hashes = Object.entries(entry.hashes ?? {}).map(([name, hash]) => [`${name} hash`, hash.slice(0, 8)]);
  const details = byStage(entry, (each) => Object.entries(each.details ?? {}));
  const versions = [...new Map([...Object.entries(entry.versions ?? {}), ...details, ...hashes])];
  return html("div", { class: "columns" },
    panel("Device", facts([
      ["device", entry.device],
      ["work on device", percent(entry.device_mac_share)],
      ["CPU nodes", `${entry.cpu_nodes.length || (entry.device_mac_share === null ? "not known" : "none")}`],
      ...Object.entries(entry.memory ?? {}).map(counter),
      ...byStage(entry, (each) => Object.entries(each.counters).map(counter)),
      ["tags", entry.tags?.join(", ")],
    ])),
    versions.length > 0 && panel("Versions", facts(versions)));
}

{% include "report/copying.js" %}

const entryOf = (details) => JSON.parse(details.querySelector(":scope > script").textContent);

function sideBySide(details) {
  const found = document.querySelector(`.chips a[href="#${CSS.escape(details.id)}"]`)?.closest(".scroll");
  return found && panel("This model's platforms", html("div", { class: "chips" }, found.cloneNode(true)));
}

function draw(details) {
  if (!details.open || details.dataset.drawn) return;
  details.dataset.drawn = "true";
  const entry = entryOf(details);
  // The JSON has sorted keys; the page wants stages in the order in which they run.
  const order = ["float", "fixed", "csim", "hardware"];
  entry.stages = Object.fromEntries(Object.entries(entry.stages).sort(([a], [b]) => order.indexOf(a) - order.indexOf(b)));
  const body = details.querySelector(".body");
  const width = Math.max(320, details.clientWidth - 64);
  body.querySelectorAll(".command").forEach(addCopyButton);
  body.prepend(...divergenceCards(entry));
  filled(body, {}, [
    [entry.reason, ...(entry.notes ?? [])].map((note) => note && html("p", { class: "muted" }, note)),
    Object.entries(entry.samples_read ?? {}).reverse().map(([key, text]) => html("p", { class: "muted" }, `Read as ${key}: ${text}`)),
    taskPanels(entry), entry.history && historyPanel(entry.history), sideBySide(details),
    drift(entry.comparisons, width), snrByLayer(entry, width), layerTable(entry), cpuNodes(entry.cpu_nodes),
    comparisonTable(entry), stageTable(entry.stages), background(entry),
  ]);
}

{% include "report/task.js" %}
{% include "report/history.js" %}
{% include "report/navigation.js" %}
