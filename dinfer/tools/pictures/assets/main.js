// Reads the plan, and keeps the page in step with the filters.

const PAGE_OF_LAYERS = 200;
const MOST_REASONS = 50;

const plan = JSON.parse(byId("plan").textContent);
const partitions = plan.partitions.map((entry, index) => {
  const isCopy = (layer) => layer.op === "dinfer.MemCopy";
  const partition = { ...entry, index, copies: entry.layers.filter(isCopy) };
  partition.layers = entry.layers.filter((layer) => !isCopy(layer)).map((layer) => {
    const reasons = reasonsFor(layer, entry.backend);
    const words = [layer.name, layer.op, entry.backend, layer.origins, layer.writes.map(([name]) => name)];
    const text = visible([...words, reasons.map(({ tag, text }) => [tag, text])].flat(2).join(" "));
    return { ...layer, partition, reasons, type: layer.op.replace(/^[^.]*\./, ""), text: text.toLowerCase() };
  });
  return partition;
});
const layers = partitions.flatMap((partition) => partition.layers);

// A filter has a `label` and a `test` of a layer. At most one in each slot is on.
const filters = { place: null, reason: null };
const switches = [];
const partitionFilters = partitions.map((partition) => ({
  label: `Partition ${partition.index}`,
  test: (layer) => layer.partition === partition,
  partition,
}));
let limit = PAGE_OF_LAYERS;
let showInOverview;

function toggle(slot, filter) {
  filters[slot] = filters[slot] === filter ? null : filter;
  limit = PAGE_OF_LAYERS;
  update();
}

function filterButton(slot, filter, properties, ...children) {
  const button = html("button", { type: "button", click: () => toggle(slot, filter), ...properties }, children);
  switches.push(() => button.setAttribute("aria-pressed", filters[slot] === filter));
  return button;
}

function goToPartition(index) {
  [filters.reason, byId("search").value] = [null, ""];
  toggle("place", partitionFilters[index]);
  byId("overview").scrollIntoView({ block: "nearest" });
}

function update() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const passes = (filter) => (layer) => !filter || filter.test(layer);
  const found = layers.filter(passes(filters.reason)).filter(({ text }) => words.every((word) => text.includes(word)));
  const listed = found.filter(passes(filters.place));
  const chosen = filters.place?.partition;
  const whole = !words.length && !filters.reason;

  const groups = [...grouped(listed.slice(0, limit), (layer) => layer.partition)].map(([partition, shown]) =>
    drawGroup(partition, shown, whole ? partition.copies : [], goToPartition),
  );
  put("rows", groups.length ? groups : html("p", { class: "nothing soft" }, "No layer matches."));
  put("count", (listed.length < layers.length ? `${number(listed.length)} of ` : "") + number(layers.length));
  put("more", `Show more (${number(listed.length - limit)} left)`).hidden = listed.length <= limit;
  put("filters", Object.entries(filters).filter(([, filter]) => filter).map(([slot, filter]) =>
    html("button", { type: "button", title: "Remove this filter", click: () => toggle(slot, filter) }, filter.label),
  ));
  for (const refresh of switches) refresh();
  showInOverview(chosen, new Set((chosen ? found : listed).map((layer) => layer.partition)));
}

function drawHeader() {
  const figures = {
    Layers: number(layers.length),
    Partitions: number(partitions.length),
    Stages: number(plan.stages.length),
    Weights: formatBytes(sum(partitions, (partition) => partition.weight_bytes)),
    "Across boundaries": formatBytes(sum(partitions.flatMap(({ copies }) => copies), ({ bytes }) => bytes)),
  };
  document.title = `${visible(plan.title)} · dinfer plan`;
  put("title", plan.title);
  put("figures", Object.entries(figures).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
  put("notes", plan.notes.map((note) => html("p", {}, note)));
}

function drawLanes() {
  put("lanes", [...grouped(partitions, (partition) => partition.backend)].map(([backend, own]) => {
    const filter = { label: backend, test: (layer) => layer.partition.backend === backend };
    const size = counted(sum(own, (partition) => partition.layers.length), "layer");
    const lane = filterButton("place", filter, { "--colour": own[0].colour, title: backend },
      html("strong", {}, backend), html("span", { class: "soft" }, size));
    lane.style.height = `${LANE}px`;
    return lane;
  }));
}

function drawStages() {
  put("stages", plan.stages.map((stage, index) => {
    const filter = { label: `Stage ${index}`, test: (layer) => layer.partition.stage === index };
    const percent = 100 * stage.cost_share;
    const look = { class: "choice", "--colour": partitions[stage.partitions[0]].colour, "--share": `${percent}%` };
    const about = ` · ${stage.backend} · ${counted(stage.partitions.length, "partition")}`;
    return filterButton("place", filter, look,
      html("span", {}, filter.label, html("span", { class: "soft" }, about)),
      html("span", {}, percent < 0.5 ? "<1%" : `${Math.round(percent)}%`),
      html("span", { class: "bar" }));
  }));
}

function drawFindings() {
  const milliseconds = (value) => (value === null ? "" : `${number(Number(value.toPrecision(3)))} ms`);
  const row = (name, about, figure) => html("div", { class: "choice" },
    html("span", {}, name, html("span", { class: "soft" }, ` · ${about}`)), html("span", {}, milliseconds(figure)));
  const predictions = [["This plan", plan.predicted], ["Plain replication", plan.plain_replication]];
  const rows = [
    ...predictions.filter(([, found]) => found).map(([name, found]) =>
      row(name, `predicted, ${number(Number(found.throughput.toPrecision(3)))} requests a second`, found.latency_ms)),
    ...[...(plan.tuning?.candidates ?? [])].sort((a, b) => b.chosen - a.chosen).map((each) =>
      row(each.backends, `${each.layers} · ${each.verdict}`, each.measured_ms)),
  ];
  put("goal", plan.tuning ? `Tuned for ${plan.tuning.goal}` : "");
  put("findings", rows);
  byId("measured").hidden = !rows.length;
}

function drawReasons() {
  const ranked = [...grouped(layers.flatMap((layer) => layer.reasons), (reason) => reason.key).values()];
  ranked.sort((a, b) => b.length - a.length);
  const buttons = ranked.slice(0, MOST_REASONS).map((same) => {
    const { tag, text, key } = same[0];
    const filter = { label: text ? `${tag}: ${text}` : tag, test: (layer) => layer.reasons.some((r) => r.key === key) };
    return filterButton("reason", filter, { class: "choice" }, drawReason(same[0]), html("span", {}, number(same.length)));
  });
  const rest = ranked.length - buttons.length;
  put("reasons", buttons, rest ? html("p", { class: "choice soft" }, `and ${counted(rest, "rarer reason")}`) : []);
}

function drawModel() {
  const ends = (heading, infos) => drawFacts(heading, infos.map(({ name, type }) => [name, type]));
  put("ends", ends("In", plan.inputs), ends("Out", plan.outputs));
  put("rewrites", plan.rewrites.map(({ rewrite, layers: names }) =>
    html("div", { class: "choice", title: names.slice(0, 10).join(", ") },
      html("span", {}, rewrite), html("span", {}, number(names.length))),
  ));
  byId("optimizer").hidden = !plan.rewrites.length;
}

function layOutOverview() {
  showInOverview = drawOverview(partitions, (partition) => toggle("place", partitionFilters[partition.index]));
  update();
}

drawHeader();
drawLanes();
drawStages();
drawFindings();
drawReasons();
drawModel();
layOutOverview();

let laidOutFor = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== laidOutFor) layOutOverview();
  laidOutFor = innerWidth;
});
byId("search").addEventListener("input", () => {
  limit = PAGE_OF_LAYERS;
  update();
});
byId("more").addEventListener("click", () => {
  limit *= 4;
  update();
});
