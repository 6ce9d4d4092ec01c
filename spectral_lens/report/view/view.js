// The custom element: its controls, and the panels that they update.

const MERGED = "all";
const SIDES = ["Valid text", "Twin"];
const HINT = "Point at a token to see its heaviest edges, and click to pin it. Tab, the arrow keys and Enter also work.";
const COLOR_KEYS = {
  contribution: "Color shows each token's term in the value.",
  difference: "Blue tokens contribute more in the valid text, and orange ones more in its twin.",
  "Fiedler vector":
    "The Fiedler vector splits the graph where it is most weakly connected: blue tokens are on one side, " +
    "orange ones on the other, and uncolored ones near the cut. Which side is blue is arbitrary.",
};

class SpectralView extends HTMLElement {
  async connectedCallback() {
    if (this.isInitialized) return; // a notebook detaches cells that scroll away, and attaches them again
    this.isInitialized = true;
    this.data = await decodeData(this.dataset.view);
    this.pinned = null;
    this.hasTwin = this.data.texts.length > 1;
    this.attachShadow({ mode: "open" }).innerHTML = MARKUP;
    this.getElement("subtitle").append(this.data.subtitle);
    this.getElement("notes").append(...this.data.notes.map((note) => createHtml("p", {}, note)));
    this.buildControls();
    this.passages = this.data.texts.map((text, side) => this.buildPassage(text, side));
    this.drawAll();
    this.addEventListener("keydown", (event) => event.key === "Escape" && this.togglePin(0, null));
    // The arcs of a pinned token follow the text when it wraps differently.
    new ResizeObserver(() => this.pinned && this.highlightToken(0, null)).observe(this.getElement("passages"));
  }

  getElement(id) {
    return this.shadowRoot.getElementById(id);
  }

  buildControls() {
    const { feature, metrics, locations, texts } = this.data;
    const form = this.getElement("controls");
    this.controls = form.elements;
    const addOptions = (name, choices, selected) => {
      this.controls[name].append(...choices.map((choice) => createHtml("option", {}, String(choice))));
      this.controls[name].value = selected;
    };
    const colorModes = ["contribution", "Fiedler vector"];
    if (this.hasTwin) colorModes.unshift("difference");
    addOptions("metric", metrics, feature.metric);
    addOptions("layer", sortUnique(locations.map((location) => location.layer)), feature.layer);
    const heads = sortUnique(locations.map((location) => location.head));
    addOptions("head", heads.map((head) => head ?? MERGED), feature.head ?? MERGED);
    addOptions("color", colorModes, colorModes[0]);
    this.getElement("sink-name").append(this.data.sinkName);
    this.controls.sink.checked = this.data.sink;
    this.controls.sink.disabled = !texts.every((text) => text.withoutSink);
    form.addEventListener("change", () => this.drawAll());
    form.addEventListener("submit", (event) => event.preventDefault());
  }

  buildPassage(text, side) {
    const { matches, texts } = this.data;
    const mismatches = matches.filter(([i, j]) => texts[0].labels[i] !== texts[1].labels[j]);
    const changed = new Set(mismatches.map((match) => match[side]));
    const onHover = (position) => this.highlightToken(side, position);
    const passage = new Passage(text, changed, onHover, (position) => this.togglePin(side, position));
    const section = createHtml("section", {}, createHtml("div", { class: "frame" }, passage.element));
    if (this.hasTwin) {
      const dot = createHtml("span", { style: `color: ${getTextColor(side)}` }, "● ");
      const key = createHtml("span", { class: "muted", style: "font-weight: 400" }, "  · changed tokens are underlined");
      section.prepend(createHtml("h3", {}, dot, SIDES[side], side ? key : ""));
    }
    this.getElement("passages").append(section);
    return passage;
  }

  /** Return the selected location's index. A large model's data omits the heads of distant layers. */
  resolveLocation() {
    const { layer, head } = this.controls;
    const keys = this.data.locations.map((location) => `${location.layer}.${location.head ?? MERGED}`);
    const indexOf = (name) => keys.indexOf(`${layer.value}.${name}`);
    for (const option of head.options) option.disabled = indexOf(option.value) < 0;
    if (indexOf(head.value) < 0) head.value = MERGED;
    return indexOf(head.value);
  }

  getGraphs(index) {
    const choice = { metric: this.controls.metric.value, sink: this.controls.sink.checked };
    return this.data.texts.map((text) => new Graph(this.data, text, index, choice));
  }

  drawAll() {
    const index = this.resolveLocation();
    this.graphs = this.getGraphs(index);
    this.drawHeadline(this.data.locations[index]);
    this.drawTokens();
    if (this.hasTwin) this.drawDifferences();
    else this.drawContributions();
    this.getElement("spectrum").replaceChildren(createSpectrumChart(this.graphs));
    this.drawMap(index);
    this.highlightToken(0, null);
  }

  drawHeadline(location) {
    const [first, twin] = this.graphs.map((graph) => graph.value);
    const emphasize = (text) => createHtml("strong", {}, text);
    const nodes = [emphasize(this.controls.metric.value), ` at ${formatLocation(location)}`];
    nodes.push(this.controls.sink.checked ? " is " : `, without the ${this.data.sinkName.toLowerCase()}, is `);
    if (this.hasTwin) {
      nodes.push(`${formatNumber(first, 5)} against the twin's ${formatNumber(twin, 5)}`);
      nodes.push(", a difference of ", emphasize(formatSigned(first - twin)));
    } else {
      nodes.push(emphasize(formatNumber(first, 4)));
      const sinkFraction = this.graphs[0].contributions[0] / first;
      if (sinkFraction > 0) nodes.push(`, and ${formatPercent(sinkFraction)} of it comes from the sink`);
    }
    this.getElement("headline").replaceChildren(...nodes);
  }

  drawTokens() {
    const color = this.controls.color.value;
    const colorings = {
      contribution: () => this.graphs.map((graph) => graph.contributions),
      difference: () => computeDifferences(this.graphs, this.data.matches),
      "Fiedler vector": () => alignFiedlerVectors(this.graphs, this.data.matches),
    };
    this.colorValues = colorings[color]();
    // The sink may outweigh all other tokens together, so it is excluded from the color scale.
    const scale = Math.max(...this.colorValues.map((values) => getMaxAbs(values.slice(1))));
    this.passages.forEach((passage, side) => passage.setColors(this.colorValues[side], scale));
    const hasValue = (predicate) => this.colorValues.some((values) => values.some(predicate));
    const stops = color !== "contribution" || hasValue((value) => value < 0) ? [-1, 0, 1] : [0, 1];
    this.getElement("color-key").textContent = COLOR_KEYS[color];
    this.getElement("ramp").style.background = `linear-gradient(to right, ${stops.map(getDivergingColor).join()})`;
    this.getElement("low").textContent = formatNumber(stops[0] * scale, 2) + (hasValue((value) => value < -scale) ? " or less" : "");
    this.getElement("high").textContent = formatNumber(scale, 2) + (hasValue((value) => value > scale) ? " or more" : "");
  }

  drawContributions() {
    const [first] = this.graphs;
    const tokens = first.tokens.map((token, position) => ({ position, token, value: first.contributions[position] }));
    this.getElement("bars-title").textContent = "Largest contributions";
    this.getElement("bars").replaceChildren(...createBars(tokens, formatNumber));
  }

  drawDifferences() {
    const values = computeDifferences(this.graphs, this.data.matches);
    const tokens = this.data.matches.map((match) => {
      const side = match.findIndex((position) => position !== null);
      const labels = match.map((position, i) => this.graphs[i].tokens[position] ?? "");
      return { position: match[side], token: [...new Set(labels)].join(`${LEFT_TO_RIGHT_MARK} →`), value: values[side][match[side]] };
    });
    this.getElement("bars-title").textContent = "Largest differences (valid − twin)";
    this.getElement("bars").replaceChildren(...createBars(tokens, formatSigned));
  }

  drawMap(selectedIndex) {
    const { locations } = this.data;
    const values = locations.map((_, index) => {
      const [first, twin] = this.getGraphs(index);
      return first.value - (twin?.value ?? 0);
    });
    const onSelect = ({ layer, head }) => {
      this.controls.layer.value = layer;
      this.controls.head.value = head ?? MERGED;
      this.drawAll();
    };
    this.getElement("map-title").textContent = `${this.hasTwin ? "The difference" : "The value"} across the model`;
    const options = { selectedIndex, isCentered: this.hasTwin, onSelect };
    this.getElement("map").replaceChildren(createHeatmap(locations, values, options));
  }

  /** Pin a token, or unpin it if it is pinned or `position` is null. */
  togglePin(side, position) {
    const isPinned = this.pinned?.[0] === side && this.pinned[1] === position;
    this.pinned = isPinned || position === null ? null : [side, position];
    this.highlightToken(side, position);
  }

  /** Show the edges of the pinned token or else of this one, and those of its match in the other text. */
  highlightToken(side, position) {
    if (this.pinned) [side, position] = this.pinned;
    const readout = this.getElement("readout");
    if (position === null) {
      for (const passage of this.passages) passage.highlightToken(null, []);
      readout.replaceChildren(createHtml("span", { class: "muted" }, HINT));
      return;
    }
    const match = this.data.matches.find((positions) => positions[side] === position) ?? [position];
    match.forEach((index, i) => {
      this.passages[i].highlightToken(index, index === null ? [] : this.graphs[i].getEdges(index));
    });
    const hint = this.pinned ? "Pinned. Click it again, or press Escape, to unpin it." : "Click to pin it.";
    readout.replaceChildren(...this.describeToken(side, position), createHtml("div", { class: "muted" }, hint));
  }

  describeToken(side, position) {
    const graph = this.graphs[side];
    const createToken = (index) => createHtml("code", {}, graph.tokens[index]);
    const contribution = graph.contributions[position];
    const nodes = [createToken(position), ` at position ${position} `];
    if (Number.isNaN(contribution)) {
      nodes.push("does not contribute to this value.");
    } else {
      nodes.push(`contributes ${formatNumber(contribution)}, or ${formatPercent(contribution / (graph.value || 1))}.`);
    }
    const color = this.controls.color.value;
    const colorValue = this.colorValues[side][position];
    if (color !== "contribution" && !Number.isNaN(colorValue)) nodes.push(` Its ${color}: ${formatSigned(colorValue)}.`);
    const edges = graph.getEdges(position).map(({ to, weight }) => {
      const subscript = createHtml("sub", { class: "muted" }, String(to));
      return createHtml("span", { class: "edge" }, createToken(to), subscript, ` ${formatNumber(weight, 2)}`);
    });
    if (edges.length) nodes.push(createHtml("br"), "Heaviest edges:", ...edges);
    return nodes;
  }
}
