// The three charts under the text.

const CHART = { width: 320, height: 196, left: 34, right: 4, bottom: 26 };
const MAX_BARS = 9;
const MAX_TICKS = 12;

function createChart(description, ...children) {
  const viewBox = `0 0 ${CHART.width} ${CHART.height}`;
  return createSvg("svg", { class: "chart", viewBox, role: "img", "aria-label": description }, ...children);
}

function createLabel(x, y, text, anchor = "middle") {
  return createSvg("text", { x, y, "text-anchor": anchor }, String(text));
}

/** Return the linear map of `low` to `start` and `high` to `end`. */
function createScale(low, high, start, end) {
  return (value) => start + ((value - low) / (high - low || 1)) * (end - start);
}

/** Create the grid rows of the `tokens` with the largest absolute values. */
function createBars(tokens, format) {
  const scored = tokens.filter(({ value }) => !Number.isNaN(value));
  scored.sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
  const max = Math.abs(scored[0].value) || 1;
  return scored.slice(0, MAX_BARS).flatMap(({ position, token, value }) => {
    const style = `width: ${(100 * Math.abs(value)) / max}%; background: ${getDivergingColor(Math.sign(value))}`;
    return [
      createHtml("span", { class: "number muted" }, String(position)),
      createHtml("code", {}, token),
      createHtml("div", { class: "bar", style }),
      createHtml("span", { class: "number" }, format(value)),
    ];
  });
}

/** Plot eigenvalues and energy fractions by mode, with hfer's modes shaded. */
function createSpectrumChart(graphs) {
  const right = CHART.width - CHART.right;
  const bottom = CHART.height - CHART.bottom;
  const lastMode = Math.max(...graphs.map((graph) => graph.eigenvalues.length)) - 1;
  const x = createScale(-0.5, lastMode + 0.5, CHART.left, right);

  function createPanel(title, top, base, series, format) {
    const finite = series.flatMap((values) => [...values]).filter(Number.isFinite);
    const low = Math.floor(Math.min(...finite));
    const high = Math.max(low + 1, Math.ceil(Math.max(...finite)));
    const y = createScale(low, high, base, top);
    const dots = series.map((values, side) => {
      const modes = [...values.keys()].filter((mode) => Number.isFinite(values[mode]));
      const d = modes.map((mode) => `M ${x(mode)} ${y(values[mode])} h 0`).join(" ");
      const style = { stroke: getTextColor(side), "stroke-linecap": "round" };
      return createSvg("path", { d, ...style, "stroke-width": 3.4 - 1.4 * side });
    });
    return [
      createSvg("path", { class: "axis", d: `M ${CHART.left} ${top} V ${base} H ${right}` }),
      createLabel(CHART.left + 4, top - 3, title, "start"),
      ...[low, high].map((tick) => createLabel(CHART.left - 4, y(tick) + 3, format(tick), "end")),
      ...dots,
    ];
  }

  // The first eigenvalue is always 0, which a logarithmic axis cannot show.
  const floor = Math.max(1e-6, Math.min(...graphs.map((graph) => graph.eigenvalues[1])));
  const logs = graphs.map((graph) => graph.eigenvalues.map((v) => Math.log10(Math.max(v, floor))));
  const formatPower = (exponent) => (Math.abs(exponent) < 3 ? 10 ** exponent : `1e${exponent}`);
  const cutoffs = graphs.map((graph) => x(graph.firstHighMode - 0.5));
  return createChart(
    "Eigenvalues and fractions of energy, by mode",
    createSvg("rect", { class: "high", x: cutoffs[0], y: 0, width: right - cutoffs[0], height: bottom }),
    ...cutoffs.map((cutoff) => createSvg("line", { class: "cutoff", x1: cutoff, x2: cutoff, y1: 0, y2: bottom })),
    ...createPanel("eigenvalue", 14, 72, logs.map((values) => values.fill(NaN, 0, 1)), formatPower),
    ...createPanel("fraction of energy", 96, bottom, graphs.map((graph) => graph.logEnergies), formatPower),
    createLabel(x(0), bottom + 12, 0),
    createLabel(cutoffs[0], bottom + 12, `cutoff at ${graphs[0].firstHighMode}`),
    createLabel(right, bottom + 12, lastMode, "end"),
    createLabel((CHART.left + right) / 2, CHART.height - 1, "mode (hfer counts the shaded ones)"),
  );
}

/** Plot a layer-by-head heatmap. A click on a cell calls `onSelect`. */
function createHeatmap(locations, values, { selectedIndex, isCentered, onSelect }) {
  const layers = sortUnique(locations.map((location) => location.layer));
  const heads = sortUnique(locations.map((location) => location.head));
  const width = (CHART.width - CHART.left - CHART.right) / layers.length;
  const height = (CHART.height - CHART.bottom) / heads.length;
  const x = (layer) => CHART.left + width * layers.indexOf(layer);
  const y = (head) => height * heads.indexOf(head);
  const getBounds = ({ layer, head }) => ({ x: x(layer), y: y(head), width, height });
  const low = isCentered ? 0 : Math.min(...values);
  const normalize = createScale(low, getMaxAbs(values), 0, 1);
  const format = isCentered ? formatSigned : formatNumber;

  const cells = locations.map((location, index) => {
    const title = createSvg("title", {}, `${formatLocation(location)}: ${format(values[index])}`);
    const fill = getDivergingColor(normalize(values[index]));
    const cell = createSvg("rect", { class: "cell", ...getBounds(location), fill }, title);
    cell.addEventListener("click", () => onSelect(location));
    return cell;
  });
  const thinTicks = (ticks) => ticks.filter((_, i) => i % Math.ceil(ticks.length / (MAX_TICKS + 1)) === 0);
  const range = `${format(Math.min(...values))} to ${format(Math.max(...values))}`;
  return createChart(
    "The value at each layer and head",
    ...cells,
    createSvg("rect", { class: "selected", ...getBounds(locations[selectedIndex]) }),
    ...thinTicks(layers).map((layer) => createLabel(x(layer) + width / 2, CHART.height - CHART.bottom + 12, layer)),
    ...thinTicks(heads).map((head) => createLabel(CHART.left - 4, y(head) + height / 2 + 3, head ?? "all", "end")),
    createLabel(CHART.left, CHART.height - 1, "layers across, heads down", "start"),
    createLabel(CHART.width - CHART.right, CHART.height - 1, range, "end"),
  );
}

/** Return the distinct `numbers` in ascending order, with null first. */
function sortUnique(numbers) {
  return [...new Set(numbers)].sort((a, b) => (a ?? -1) - (b ?? -1));
}

function formatLocation({ layer, head }) {
  return head === null ? `layer ${layer}` : `L${layer}H${head}`;
}
