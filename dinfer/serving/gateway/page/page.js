"use strict";

// Names come from models, so every string enters the page as a text node.

const PERIOD_MS = 1000;
const PATIENCE_MS = 10000;
const STEPS_KEPT = 60;
const STEPS_AVERAGED = 5;
const MOST_PLANS_OPEN = 3;
const COLUMNS = 13;
const HASH_DIGITS = 8;
const NONE = "–";
const TONES = { ready: "good", up: "good", unloaded: "quiet", removed: "quiet", degraded: "warn" };
const TOTALS = ["succeeded", "failed", "rows", "runs", "success_ns", "queue_ns"];

let latest = null;
const steps = []; // what happened between one answer of the server and the next
const chosen = new Map(); // the plans that the reader has opened or closed

function make(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child !== null));
  return element;
}

const keyOf = (model) => JSON.stringify([model.name, model.version]);
const isServed = (model) => "plan" in model;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = (value) => value.toLocaleString("en");
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const pill = (text, tone = TONES[text] ?? "bad") => make(`span.pill.${tone}`, text);

function figure(value) {
  if (!Number.isFinite(value)) return NONE;
  return value >= 100 || value === 0 ? count(Math.round(value)) : value.toFixed(1);
}

function duration(ns) {
  if (!Number.isFinite(ns)) return NONE;
  return ns >= 1e9 ? `${figure(ns / 1e9)} s` : `${figure(ns / 1e6)} ms`;
}

function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 3);
  return power ? `${figure(size / 1024 ** power)} ${["KiB", "MiB", "GiB"][power - 1]}` : `${size} B`;
}

// By the server's clock, which the reader's may differ from.
function ago(moment) {
  const age = Math.max(latest.time - Date.parse(moment) / 1000, 0);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => age >= each) ?? [1, "s"];
  return `${Math.floor(age / size)} ${unit} ago`;
}

function spanning(columns, cell) {
  cell.colSpan = columns;
  return cell;
}

// A total that falls has started again, as it does when a model is unloaded and loaded.
const gain = (now, before = 0) => (now >= before ? now - before : now);

function stepBetween(before, now) {
  const earlier = new Map(before.models.filter(isServed).map((model) => [keyOf(model), model]));
  const busy = new Map(before.workers.filter((w) => w.reachable).map((w) => [w.id, w.compute_ns]));
  const models = now.models.filter(isServed).map((model) => {
    const old = earlier.get(keyOf(model)) ?? model; // one that comes back has its old totals
    const gains = Object.fromEntries(TOTALS.map((key) => [key, gain(model[key], old[key])]));
    gains.latencies = model.latencies.map((total, index) => gain(total, old.latencies[index]));
    return [keyOf(model), gains];
  });
  return {
    seconds: now.now - before.now,
    models: new Map(models),
    busy: new Map(now.workers.map((w) => [w.id, Math.max(w.compute_ns - (busy.get(w.id) ?? Infinity), 0)])),
    unserved: gain(now.unserved, before.unserved),
    inFlight: now.gateway.requests_in_flight,
  };
}

// Each of these makes a function of a step.
const ofModel = (model, key) => (step) => step.models.get(keyOf(model))?.[key] ?? 0;
const ofAll = (read) => (step) => sum([...step.models.values()].map(read));
const seconds = (step) => step.seconds;

const lately = (read) => sum(steps.slice(-STEPS_AVERAGED).map(read));
const ratio = (above, below) => lately(above) / lately(below);
const series = (above, below) => steps.map((step) => above(step) / below(step) || 0);

function percentile(share, some) {
  const bounds = [0, ...latest.latency_bounds_ns];
  const counts = bounds.map((_, index) => sum(some.map(ofAll((model) => model.latencies[index]))));
  let left = share * sum(counts);
  for (const [index, inside] of counts.entries()) {
    const width = (bounds[index + 1] ?? bounds[index]) - bounds[index];
    if (inside && left <= inside) return bounds[index] + (width * left) / inside;
    left -= inside;
  }
  return NaN;
}

function sparkline(values, tone) {
  const draw = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const peak = Math.max(...values) || 1;
  const first = STEPS_KEPT - values.length;
  const points = values.map((value, index) => `${first + index},${1 - value / peak}`).join(" ");
  const svg = draw("svg", { viewBox: `0 0 ${STEPS_KEPT - 1} 1`, preserveAspectRatio: "none" });
  svg.ariaHidden = "true";
  if (tone) svg.classList.add(tone);
  svg.append(draw("polygon", { points: `${first},1 ${points} ${STEPS_KEPT - 1},1` }));
  svg.append(draw("polyline", { points }));
  return svg;
}

function meter(share) {
  const fill = make("i");
  fill.style.width = `${Math.min(share || 0, 1) * 100}%`;
  return [make("span.meter", fill), Number.isFinite(share) ? `${Math.round(share * 100)}%` : NONE];
}

function tiles() {
  const answered = ofAll((model) => model.succeeded);
  const failed = (step) => ofAll((model) => model.failed)(step) + step.unserved;
  const spent = ofAll((model) => model.success_ns);
  const tile = (label, value, line) => make("div.card", make("span.quiet", label), make("b", value), line);
  const { gateway, workers, replacements } = latest;
  return [
    tile("Requests/s", figure(ratio(answered, seconds)), sparkline(series(answered, seconds))),
    tile("Failures/s", figure(ratio(failed, seconds)), sparkline(series(failed, seconds), "bad")),
    tile("Mean latency", duration(ratio(spent, answered)), sparkline(series(spent, answered))),
    tile(
      "95% within about",
      duration(percentile(0.95, steps.slice(-STEPS_AVERAGED))),
      sparkline(steps.map((step) => percentile(0.95, [step]) || 0)),
    ),
    tile("In flight", count(gateway.requests_in_flight), sparkline(steps.map((step) => step.inFlight))),
    tile(
      "Workers up",
      `${workers.filter((worker) => worker.reachable).length} of ${workers.length}`,
      make("span.quiet", `${count(replacements)} replaced, ${count(gateway.retries)} retried`),
    ),
  ];
}

const problems = () => latest.problems.map(({ subject, text }) => make("p", make("b", subject), " ", text));

function tensorBox(tensors) {
  const shapeOf = (shape) => (shape ? `[${shape.map((dim) => (Number.isInteger(dim) ? dim : "?")).join(", ")}]` : "");
  const line = ({ name, datatype, shape }) =>
    make("div", name, " ", make("span.quiet", `${datatype} ${shapeOf(shape)}`));
  return make("div.box", ...(tensors.length ? tensors.map(line) : ["none"]));
}

function stageBox(model, stage, index) {
  const { script, files } = model.plan;
  const { backend, workers } = model.stages[index];
  const lines = script
    ? [make("div", script), make("div.quiet", `${plural(files, "file")}, ${bytes(stage.weight_bytes)}`)]
    : [
        make("div", ...meter(stage.cost_share), " of the cost"),
        make(
          "div",
          `${plural(stage.layers, "layer")} in ${plural(stage.partitions, "partition")}, ${bytes(stage.weight_bytes)}`,
        ),
        make("div.quiet", stage.operators.map(([name, times]) => `${times}\u00a0${name}`).join(", ")),
      ];
  const lost = latest.workers.filter((worker) => !worker.reachable && workers.includes(worker.id)).length;
  const where = make("span.quiet", ` on ${plural(workers.length, "worker")}`);
  const trouble = lost ? make("div.bad", `${plural(lost, "worker")} unreachable`) : null;
  return make("div.box.stage", make("b", backend), where, trouble, ...lines);
}

// Those that can run at once share a column.
function ensembleColumns(model) {
  const total = sum(model.steps.map((each) => each.mean_ms ?? 0));
  const box = (each) =>
    make(
      "div.box.stage",
      make("b", each.model),
      make("span.quiet", each.version ? ` version ${each.version}` : ""),
      make("div", meter(each.mean_ms / total)[0], duration((each.mean_ms ?? NaN) * 1e6)),
      make("div.quiet", `${each.inputs.join(", ")} \u2192 ${each.outputs.join(", ")}`),
    );
  const columns = [];
  for (let left = model.steps; left.length; ) {
    const pending = new Set(left.flatMap((each) => each.outputs));
    const waiting = left.filter((each) => each.inputs.some((tensor) => pending.has(tensor)));
    columns.push(make("div.arrow"), make("div.column", ...left.filter((each) => !waiting.includes(each)).map(box)));
    left = waiting;
  }
  return columns;
}

function streamsLine({ generation: streams }) {
  if (!streams) return null;
  const figures = [
    `${count(streams.running)} of ${plural(streams.max_streams, "stream")} running, ${count(streams.waiting)} waiting`,
    `${plural(streams.cached_tokens, "token")} in the cache (${bytes(streams.cached_bytes)})`,
    `${plural(streams.generated_tokens, "token")} generated`,
    `on average ${duration(streams.mean_first_token_seconds * 1e9 || NaN)} to the first`,
    `${figure(streams.mean_tokens_per_second || NaN)} tokens/s for a stream`,
  ];
  return make("p", figures.join(" \u00b7 "));
}

function historyLines({ sha256, loaded_at: loaded, load_seconds: took, last_error: last, state }) {
  const digest = sha256 ? [" Its SHA-256 is ", make("code", sha256), "."] : [];
  const error = last && `The last error, ${ago(last.time)}, was ${last.status}. ${last.text}`;
  return [
    make("p.quiet", `It was loaded at ${loaded}, in ${duration(took * 1e9)}.`, ...digest),
    error && make(state === "failing" ? "p.bad" : "p.quiet", error),
  ];
}

function planRow(model) {
  const stages = (model.plan.stages ?? []).flatMap((stage, index) => [
    make("div.arrow", stage.boundary_bytes ? bytes(stage.boundary_bytes) : null),
    stageBox(model, stage, index),
  ]);
  const parts = [...stages, ...ensembleColumns(model)];
  const cell = make(
    "td",
    make("div.flow", tensorBox(model.inputs), ...parts, make("div.arrow"), tensorBox(model.outputs)),
    streamsLine(model),
    ...model.notes.map((note) => make("p.warn", note)),
    ...model.plan_notes.map((note) => make("p", note)),
    model.sequences ? make("p.quiet", `${plural(model.sequences, "sequence")} open`) : null,
    ...historyLines(model),
  );
  return make("tr.detail", spanning(COLUMNS, cell));
}

const versionCell = ({ version, sha256 }) =>
  make("td.version", version || NONE, sha256 && make("code", sha256.slice(0, HASH_DIGITS)));
const totalCells = (model) => [model.succeeded, model.failed].map((total) => make("td.number", count(total)));

function removedRow(model) {
  const cells = [make("td.name", model.name), versionCell(model), make("td", pill("removed"))];
  const last = model.last_error ? ` Its last error was ${model.last_error.status}. ${model.last_error.text}` : "";
  const text = spanning(COLUMNS - 6, make("td.name", `It was removed ${ago(model.removed_at)}.${last}`));
  return make("tr.quiet", ...cells, make("td.state", ago(model.loaded_at)), text, ...totalCells(model));
}

function modelRows(model, openAtFirst) {
  if (model.removed_at) return [removedRow(model)];
  const version = versionCell(model);
  if (!isServed(model)) {
    const rest = spanning(COLUMNS - 3, make("td"));
    return [make("tr", make("td.name.quiet", model.name), version, make("td", pill(model.state)), rest)];
  }
  const open = chosen.get(keyOf(model)) ?? openAtFirst;
  const notes = model.notes.length + model.plan_notes.length;
  const button = make("button", model.name);
  button.ariaExpanded = String(open);
  button.dataset.key = keyOf(model);
  const total = (key) => ofModel(model, key);
  const isEnsemble = model.steps.length > 0;
  const numbers = [
    figure(ratio(total("succeeded"), seconds)),
    make(model.state === "failing" ? "b.bad" : "span", `${figure(100 * model.error_rate)}%`),
    duration(ratio(total("success_ns"), total("succeeded"))),
    duration(ratio(total("queue_ns"), total("succeeded"))),
    model.max_batch ? `${figure(ratio(total("rows"), total("runs")))} of ${model.max_batch}` : isEnsemble ? NONE : "off",
  ];
  const row = make(
    "tr",
    make("td.name", button),
    version,
    make("td.state", pill(model.state), notes ? pill(plural(notes, "note"), model.notes.length ? "warn" : "quiet") : null),
    make("td.state", ago(model.loaded_at)),
    make("td", isEnsemble ? "ensemble" : [...new Set(model.stages.map((stage) => stage.backend))].join(", ")),
    make("td", sparkline(series(total("succeeded"), seconds))),
    ...numbers.map((text) => make("td.number", text)),
    ...totalCells(model),
  );
  return open ? [row, planRow(model)] : [row];
}

function workerRow(worker) {
  const degraded = worker.partitions.some((partition) => partition.degraded);
  const names = [...new Set(worker.partitions.map((partition) => partition.model))];
  const busy = ratio((step) => (step.busy.get(worker.id) ?? 0) / 1e9, seconds);
  return make(
    "tr",
    ...[worker.address, worker.backend, worker.host].map((text) => make("td", text)),
    make("td.number", String(worker.pid)),
    make("td", pill(worker.reachable ? (degraded ? "degraded" : "up") : "unreachable")),
    make("td.name", names.length > 4 ? plural(names.length, "model") : names.join(", ") || NONE),
    make("td.busy", ...(worker.reachable ? meter(busy) : [NONE])),
    make("td.number", worker.reachable ? `${Math.round(worker.cpu_percent)}%` : NONE),
    make("td.number", worker.reachable ? bytes(worker.memory_bytes) : NONE),
    make("td.number", worker.reachable ? count(worker.queued) : NONE),
    make("td.number", bytes(worker.weight_bytes_received)),
  );
}

function eventRow({ time, level, text }) {
  const when = [time, ago(time)].map((each) => make("td.state.quiet", each));
  return make("tr", ...when, make(level === "warning" ? "td.warn" : "td", text));
}

function show(selector, children) {
  document.querySelector(selector).replaceChildren(...children);
}

function render() {
  const focused = document.activeElement.dataset.key;
  const served = latest.models.filter(isServed).length;
  const found = problems();
  const summary = found.length ? pill(plural(found.length, "problem"), "bad") : pill("healthy", "good");
  show("#health", [served || found.length ? summary : pill("no model is loaded", "quiet")]);
  show("#tiles", tiles());
  show("#problems", found);
  const models = [...latest.models, ...latest.removed].toSorted((one, other) => one.name.localeCompare(other.name));
  show("#models tbody", models.flatMap((model) => modelRows(model, served <= MOST_PLANS_OPEN)));
  show("#workers tbody", latest.workers.map(workerRow));
  show("#events tbody", latest.events.toReversed().map(eventRow));
  const buttons = [...document.querySelectorAll("button")];
  buttons.find((button) => button.dataset.key === focused)?.focus({ preventScroll: true });
}

let pressed = false; // an element that is replaced between press and release gets no click

async function refresh() {
  try {
    // A relative address would inherit any password in the page's own, which fetch refuses.
    const address = new URL("status.json", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(`it answers ${response.status}`);
    const figures = await response.json();
    if (latest?.gateway.pid === figures.gateway.pid) steps.push(stepBetween(latest, figures));
    steps.splice(0, steps.length - STEPS_KEPT);
    latest = figures;
    document.body.classList.remove("stale");
  } catch (error) {
    document.body.classList.add("stale");
    show("#health", [pill(`no contact with the server (${error.message})`, "bad")]);
    return;
  } finally {
    setTimeout(refresh, PERIOD_MS);
  }
  if (!pressed && getSelection().isCollapsed) render(); // it holds still while text is selected
}

addEventListener("pointerdown", (event) => (pressed = event.button === 0));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (pressed = false));
addEventListener("click", ({ target }) => {
  if (!target.dataset.key) return;
  chosen.set(target.dataset.key, target.ariaExpanded !== "true");
  render();
});
refresh();
