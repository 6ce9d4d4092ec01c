// Decoding of the data that viewer.py serializes.

const LEFT_TO_RIGHT_MARK = "\u200e";

async function decodeArray(base64) {
  const binary = atob(base64);
  const compressed = new Uint8Array(binary.length).map((_, i) => binary.charCodeAt(i));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const width = Float32Array.BYTES_PER_ELEMENT;
  const count = planes.length / width;
  const bytes = planes.map((_, i) => planes[(i % width) * count + Math.floor(i / width)]);
  return new Float32Array(bytes.buffer);
}

async function decodeData(json) {
  const data = JSON.parse(json);
  const stacks = data.texts.flatMap((text) => [text.withSink, text.withoutSink]).filter(Boolean);
  for (const { arrays } of stacks) {
    for (const name of Object.keys(arrays)) arrays[name] = await decodeArray(arrays[name]);
  }
  for (const text of data.texts) {
    text.clusters = groupTokens(text.tokens);
    text.labels = text.clusters.flatMap(formatLabels);
  }
  return data;
}

/** Group the tokens that share a grapheme. The later tokens of a multi-byte character are empty. */
function groupTokens(tokens) {
  const boundaries = new Set(Array.from(new Intl.Segmenter().segment(tokens.join("")), ({ index }) => index));
  const clusters = [];
  let offset = 0;
  tokens.forEach((token, position) => {
    if (position === 0 || (token && boundaries.has(offset))) clusters.push({ characters: "", positions: [] });
    clusters.at(-1).characters += token;
    clusters.at(-1).positions.push(position);
    offset += token.length;
  });
  return clusters;
}

/** Return a label for each token of a cluster, such as "日 (2/3)". */
function formatLabels({ characters, positions }) {
  const label = formatToken(characters);
  if (positions.length === 1) return [label];
  return positions.map((_, i) => `${label}${LEFT_TO_RIGHT_MARK} (${i + 1}/${positions.length})`);
}

/** Return chunk `index` of `count` equal chunks of `array`. */
function getChunk(array, index, count) {
  const length = array.length / count;
  return array.subarray(index * length, (index + 1) * length);
}

/** One text's graph at one layer and head, with the contributions to one metric. */
class Graph {
  constructor(data, text, locationIndex, { metric, sink }) {
    const stack = sink ? text.withSink : text.withoutSink;
    this.tokens = text.labels;
    this.firstPosition = stack.firstPosition;
    this.firstHighMode = stack.firstHighMode;
    for (const [name, array] of Object.entries(stack.arrays)) {
      this[name] = getChunk(array, locationIndex, data.locations.length);
    }
    this.contributions = getChunk(this.contributions, data.metrics.indexOf(metric), data.metrics.length);
    this.value = sumValues(this.contributions);
  }

  /** Return the Fiedler vector at each position, and NaN outside the graph. */
  getFiedlerVector() {
    return this.tokens.map((_, position) => this.fiedlerVector[position - this.firstPosition] ?? NaN);
  }

  getEdges(position) {
    if (position < this.firstPosition) return [];
    const getRow = (array) => getChunk(array, position - this.firstPosition, this.eigenvalues.length);
    const weights = getRow(this.weights);
    const edges = Array.from(getRow(this.neighbors), (to, i) => ({ to, weight: weights[i] }));
    return edges.filter((edge) => edge.weight > 0);
  }
}

/** Return, for each text, the valid one's contribution minus its twin's, at each position. */
function computeDifferences(graphs, matches) {
  const result = graphs.map((graph) => graph.tokens.map(() => NaN));
  for (const match of matches) {
    const [valid, twin] = match.map((position, side) => graphs[side].contributions[position] ?? NaN);
    if (Number.isNaN(valid) && Number.isNaN(twin)) continue;
    match.forEach((position, side) => {
      if (position !== null) result[side][position] = (valid || 0) - (twin || 0);
    });
  }
  return result;
}

/** Return each text's Fiedler vector. The sign is arbitrary, so the twin's is flipped to agree. */
function alignFiedlerVectors(graphs, matches) {
  const [valid, twin] = graphs.map((graph) => graph.getFiedlerVector());
  if (!twin) return [valid];
  const dotProduct = sumValues(matches.map(([i, j]) => valid[i] * twin[j]));
  return [valid, twin.map((entry) => (dotProduct < 0 ? -entry : entry))];
}
