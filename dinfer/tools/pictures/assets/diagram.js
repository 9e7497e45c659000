// The overview: a lane for each backend and a column for each partition.
// A boundary between neighbours lies in the gap. Any other runs along a track below the lanes.

const BOX = { width: 108, height: 58 };
const LETTERS_IN_BOX = 11;
const LANE = 78;
const GAP = { least: 66, most: 150 };
const MARGIN = 18;
const TRACK = 9;
const MOST_TRACKS = 8;

function findBoundaries(partitions) {
  return partitions.flatMap((target) =>
    [...grouped(target.copies, (copy) => copy.source)].map(([source, copies]) => ({
      source: partitions[source],
      target,
      copies,
      bytes: sum(copies, (copy) => copy.bytes),
      far: target.index - source > 1,
    })),
  );
}

// One track carries all that a partition sends far, and is free again after its last reader.
function assignTracks(boundaries) {
  const tracks = new Map();
  const busyUntil = [];
  const bySource = [...grouped(boundaries, (boundary) => boundary.source.index)].sort(([a], [b]) => a - b);
  for (const [source, sent] of bySource) {
    let track = busyUntil.findIndex((last) => last <= source);
    if (track < 0) track = busyUntil.length < MOST_TRACKS ? busyUntil.length : source % MOST_TRACKS;
    busyUntil[track] = Math.max(busyUntil[track] ?? 0, sent.at(-1).target.index);
    tracks.set(source, track);
  }
  return tracks;
}

function layOut(partitions, backends, tracks, room) {
  const spare = (room - 2 * MARGIN - partitions.length * BOX.width) / Math.max(partitions.length - 1, 1);
  const gap = Math.min(Math.max(Math.floor(spare), GAP.least), GAP.most);
  const floor = backends.length * LANE;
  const trackCount = new Set(tracks.values()).size;
  return {
    gap,
    floor,
    width: Math.max(room, 2 * MARGIN + partitions.length * (BOX.width + gap) - gap),
    height: floor + (trackCount ? 30 + trackCount * TRACK : 0),
    left: (partition) => MARGIN + partition.index * (BOX.width + gap),
    middle: (partition) => (backends.indexOf(partition.backend) + 0.5) * LANE,
    track: (partition) => floor + 26 + tracks.get(partition.index) * TRACK,
  };
}

function drawPartition(partition, at, select) {
  const line = (y, kind, text) => svg("text", { x: 10, y, class: kind }, text);
  const ops = [...grouped(partition.layers, (layer) => layer.type)].sort(([, a], [, b]) => b.length - a.length);
  const only = partition.layers.length === 1 ? visible(partition.layers[0].type) : "";
  const gist = only && only.length <= LETTERS_IN_BOX ? only : counted(partition.layers.length, "layer");
  const box = svg(
    "g",
    {
      class: "partition",
      role: "button",
      tabindex: 0,
      transform: `translate(${at.left(partition)} ${at.middle(partition) - BOX.height / 2})`,
      "--colour": partition.colour,
      click: () => select(partition),
    },
    svg("title", {}, ops.map(([op, layers]) => `${layers.length} ${op}`).join(", ")),
    svg("rect", { ...BOX, rx: 8 }),
    line(18, "name", `Partition ${partition.index}`),
    line(34, "", gist),
    line(49, "soft", `stage ${partition.stage}`),
  );
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    select(partition);
  });
  return box;
}

function drawBoundary({ source, target, copies, bytes, far }, at, mostBytes) {
  let path, head;
  if (far) {
    const [x0, x1] = [at.left(source) + BOX.width - 16, at.left(target) + 16];
    const [y0, y1] = [source, target].map((partition) => at.middle(partition) + BOX.height / 2);
    const y = at.track(source);
    path = `M${x0} ${y0} V${y - 6} q0 6 6 6 H${x1 - 6} q6 0 6 -6 V${y1 + 7}`;
    head = `${x1},${y1 + 1} ${x1 - 4.5},${y1 + 9} ${x1 + 4.5},${y1 + 9}`;
  } else {
    const [x0, x1] = [at.left(source) + BOX.width, at.left(target) - 1];
    const [y0, y1] = [source, target].map(at.middle);
    const bend = (x0 + x1 - 8) / 2;
    path = `M${x0} ${y0} C${bend} ${y0} ${bend} ${y1} ${x1 - 8} ${y1}`;
    head = `${x1},${y1} ${x1 - 9},${y1 - 5} ${x1 - 9},${y1 + 5}`;
  }
  const what = `${formatBytes(bytes)} in ${counted(copies.length, "tensor")}`;
  return svg(
    "g",
    { class: far ? "boundary far" : "boundary", "--weight": `${1 + (far ? 0.5 : 2) * Math.sqrt(bytes / mostBytes)}px` },
    svg("title", {}, `Partition ${source.index} to ${target.index}: ${what}`),
    svg("path", { d: path }),
    svg("polygon", { points: head }),
  );
}

// What a partition takes from afar has one label, since the arrows end together.
function drawLabels(boundaries, at) {
  const label = (x, y, anchor, text) => svg("text", { class: "bytes", x, y, "text-anchor": anchor }, text);
  const near = boundaries.filter(({ far }) => !far).map(({ source, target, bytes }) => {
    const y = (at.middle(source) + at.middle(target)) / 2 + (source.backend === target.backend ? -9 : 4);
    return label(at.left(target) - at.gap / 2 - 3, y, "middle", formatBytes(bytes));
  });
  const far = [...grouped(boundaries.filter(({ far }) => far), ({ target }) => target)].map(([target, taken]) =>
    label(at.left(target) + 23, at.floor + 13, "start", formatBytes(sum(taken, ({ bytes }) => bytes))),
  );
  return [near, far];
}

// Returns a function that shows which partition is chosen, and which have layers that match.
function drawOverview(partitions, select) {
  const scroller = byId("scroller");
  const backends = [...new Set(partitions.map((partition) => partition.backend))];
  const boundaries = findBoundaries(partitions);
  const tracks = assignTracks(boundaries.filter(({ far }) => far));
  const at = layOut(partitions, backends, tracks, scroller.clientWidth);
  const mostBytes = boundaries.reduce((most, { bytes }) => Math.max(most, bytes), 1);
  const arrows = boundaries.map((boundary) => drawBoundary(boundary, at, mostBytes));
  const boxes = partitions.map((partition) => drawPartition(partition, at, select));
  const rules = backends.slice(1).map((_, index) => {
    const y = (index + 1) * LANE;
    return svg("line", { class: "lane-rule", x2: at.width, y1: y, y2: y });
  });
  put("scroller", svg("svg", { width: at.width, height: at.height }, rules, arrows, boxes, drawLabels(boundaries, at)));

  const slices = partitions.map((partition) =>
    html("span", {
      "--colour": partition.colour,
      "flex-grow": partition.layers.length,
      title: `Partition ${partition.index}: ${counted(partition.layers.length, "layer")}`,
      click: () => select(partition),
    }),
  );
  put("ribbon", slices).classList.toggle("sparse", partitions.length <= 60);
  const isInView = (partition, slack) => {
    const left = at.left(partition) - scroller.scrollLeft;
    return left >= -slack && left + BOX.width <= scroller.clientWidth + slack;
  };
  scroller.onscroll = () =>
    slices.forEach((slice, index) => slice.classList.toggle("in-view", isInView(partitions[index], BOX.width / 2)));
  scroller.onscroll();

  return (chosen, matching) => {
    boxes.forEach((box, index) => {
      box.setAttribute("aria-pressed", partitions[index] === chosen);
      box.classList.toggle("faded", !matching.has(partitions[index]));
    });
    boundaries.forEach(({ source, target }, index) =>
      arrows[index].classList.toggle("lit", source === chosen || target === chosen),
    );
    const shown = chosen ? [chosen] : [...matching];
    if (shown.length && !shown.some((partition) => isInView(partition, 0))) {
      scroller.scrollLeft = at.left(shown[0]) - (scroller.clientWidth - BOX.width) / 2;
    }
  };
}
