// The list of layers, by partition, with the reasons for each one's place.

function reasonsFor(layer, backend) {
  const reason = (kind, tag, text = "") => ({ kind, tag, text, key: JSON.stringify([tag, text]) });
  if (layer.carried) return [reason("carried", "Carried", "it prepares a constant for this partition")];
  const reasons = Object.entries(layer.refusals).map(([other, why]) => reason("refused", `Not ${other}`, why));
  if (layer.hint === backend) reasons.unshift(reason("hinted", "Hinted", `to ${backend}`));
  if (!reasons.length) reasons.push(reason("first", "First choice"));
  if (layer.bond) reasons.push(reason("bonded", "Bonded", `by ${layer.bond}`));
  return reasons;
}

const drawReason = ({ kind, tag, text }) => html("div", {}, html("span", { class: `tag ${kind}` }, tag), text);
const drawName = (name) => html("span", { class: "mono clip clip-start", title: name }, html("bdi", {}, name));
const drawType = (type = "") => html("span", { class: "mono soft clip", title: type }, type);

function drawFacts(heading, entries) {
  const entry = ([name, type]) => html("dd", { class: "mono" }, name, " ", html("span", { class: "soft" }, type ?? ""));
  return entries.length ? [html("dt", {}, heading), entries.map(entry)] : [];
}

function drawLayer(layer) {
  const merged = layer.origins.length ? `made from ${counted(layer.origins.length, "layer")} of the model` : "";
  const reasons = [...layer.reasons, ...(merged ? [{ kind: "", tag: "Rewritten", text: merged }] : [])];
  const row = html(
    "details",
    { class: "layer" },
    html(
      "summary",
      {},
      html("span", { class: "op clip", title: layer.op }, layer.type),
      drawName(layer.name),
      drawType(layer.writes[0]?.[1]),
      html("div", { class: "why" }, reasons.map(drawReason)),
    ),
  );
  const facts = () => [
    drawFacts("Name", [[layer.name, layer.op]]),
    drawFacts("Reads", layer.reads),
    drawFacts("Writes", layer.writes),
    drawFacts("Made from", layer.origins.map((name) => [name])),
  ];
  row.addEventListener("toggle", () => row.append(html("dl", { class: "facts" }, facts())), { once: true });
  return row;
}

function drawCopy(copy, select) {
  const source = html("button", { type: "button", click: () => select(copy.source) }, `partition ${copy.source}`);
  return html(
    "div",
    { class: "copy" },
    html("span", { class: "op" }, "MemCopy"),
    drawName(copy.name),
    drawType(copy.writes[0][1]),
    html("span", { class: "why" }, `${formatBytes(copy.bytes)} from `, source),
  );
}

function drawGroup(partition, layers, copies, select) {
  const size = `${counted(partition.layers.length, "layer")} · ${formatBytes(partition.weight_bytes)} of weights`;
  return html(
    "section",
    { class: "group", "--colour": partition.colour },
    html(
      "div",
      { class: "group-head" },
      html("h3", {}, `Partition ${partition.index} on ${partition.backend}`),
      html("span", { class: "soft" }, `stage ${partition.stage} · ${size}`),
    ),
    copies.map((copy) => drawCopy(copy, select)),
    layers.map(drawLayer),
  );
}
