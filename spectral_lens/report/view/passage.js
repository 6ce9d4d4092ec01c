// One text as colored tokens, with pointer and keyboard navigation.

const SPECIAL_TOKEN = /^<.+>$/;

class Passage {
  /** `onHover` receives the hovered or focused position, or null, and `onPin` the clicked one. */
  constructor(text, changed, onHover, onPin) {
    this.arcs = createSvg("svg", { class: "arcs", "aria-hidden": true });
    this.element = createHtml("div", { class: "passage", role: "group", "aria-label": "Tokens" });
    this.highlighted = [];
    this.tokens = text.labels.map((label, position) => {
      const token = createHtml("span", { class: "token", role: "button", "aria-label": label, tabindex: -1 });
      token.classList.toggle("changed", changed.has(position));
      token.addEventListener("pointerenter", () => onHover(position));
      token.addEventListener("focus", () => onHover(position));
      token.addEventListener("click", () => onPin(position));
      token.addEventListener("keydown", (event) => {
        if (event.key === "Enter" || event.key === " ") onPin(position);
        else if (!this.moveFocus(event.key, position)) return;
        event.preventDefault();
        event.stopPropagation(); // otherwise a notebook selects another cell
      });
      return token;
    });
    let line = null;
    for (const cluster of text.clusters) {
      line ??= this.element.appendChild(createHtml("div", { dir: "auto" }));
      const element = line.appendChild(this.createCluster(cluster));
      element.classList.toggle("prompt", cluster.positions[0] < text.promptLength);
      if (SPECIAL_TOKEN.test(cluster.characters)) element.dir = "ltr"; // it must not set the line's direction
      if (cluster.characters.includes("\n")) line = null;
    }
    this.element.append(this.arcs);
    this.element.addEventListener("pointerleave", () => onHover(null));
    this.element.addEventListener("focusout", () => onHover(null));
    this.tabStop = this.tokens[0];
    this.tabStop.tabIndex = 0;
  }

  /** Show the characters once, over one colored segment for each of their tokens. */
  createCluster({ characters, positions }) {
    const tokens = positions.map((position) => this.tokens[position]);
    if (tokens.length === 1) return populateElement(tokens[0], {}, [formatToken(characters)]);
    const segments = createHtml("span", { class: "segments" }, ...tokens);
    return createHtml("span", { class: "cluster" }, segments, createHtml("span", { class: "characters" }, formatToken(characters)));
  }

  /** Return the top center of `token`, on its last row, relative to the passage. */
  getAnchor(token) {
    const origin = this.element.getBoundingClientRect();
    const { left, top, width, height } = [...token.getClientRects()].at(-1) ?? origin;
    return { x: left + width / 2 - origin.left, y: top - origin.top, height };
  }

  setColors(values, scale) {
    this.tokens.forEach((token, position) => {
      token.style.background = getDivergingColor(values[position] / scale);
      token.classList.toggle("excluded", Number.isNaN(values[position]));
    });
  }

  /** Outline a token and draw its edges. With null, clear them. */
  highlightToken(position, edges) {
    for (const token of this.highlighted) token.classList.remove("active", "neighbor");
    this.highlighted = [];
    this.arcs.replaceChildren();
    if (position === null) return;
    this.highlighted = [position, ...edges.map((edge) => edge.to)].map((i) => this.tokens[i]);
    this.highlighted.forEach((token, i) => token.classList.add(i ? "neighbor" : "active"));
    const maxWeight = getMaxAbs(edges.map((edge) => edge.weight));
    this.arcs.append(...edges.map((edge) => this.createArc(position, edge.to, edge.weight / maxWeight)));
  }

  createArc(from, to, strength) {
    const [start, end] = [from, to].map((position) => this.getAnchor(this.tokens[position]));
    const height = Math.min(28, 10 + Math.abs(start.x - end.x) / 8);
    const controlPoint = `${(start.x + end.x) / 2} ${Math.min(start.y, end.y) - height}`;
    const d = `M ${start.x} ${start.y} Q ${controlPoint} ${end.x} ${end.y}`;
    return createSvg("path", { d, "stroke-width": 0.5 + 3 * strength });
  }

  /** Focus the token that `key` selects, and return whether it is a navigation key. */
  moveFocus(key, position) {
    const step = this.tokens[position].closest("div").matches(":dir(rtl)") ? -1 : 1;
    const targets = {
      ArrowLeft: () => this.tokens[position - step],
      ArrowRight: () => this.tokens[position + step],
      ArrowUp: () => this.findInAdjacentRow(position, -1),
      ArrowDown: () => this.findInAdjacentRow(position, 1),
      Home: () => this.tokens[0],
      End: () => this.tokens.at(-1),
    };
    if (!(key in targets)) return false;
    const next = targets[key]() ?? this.tokens[position];
    this.tabStop.tabIndex = -1; // the text is one stop for the Tab key
    this.tabStop = next;
    next.tabIndex = 0;
    next.focus();
    return true;
  }

  findInAdjacentRow(position, direction) {
    const anchors = this.tokens.map((token) => ({ token, ...this.getAnchor(token) }));
    const current = anchors[position];
    const getDeltaY = ({ y }) => direction * Math.round(y - current.y);
    const getDeltaX = ({ x }) => Math.abs(x - current.x);
    const candidates = anchors.filter((anchor) => getDeltaY(anchor) > current.height / 2);
    return candidates.sort((a, b) => getDeltaY(a) - getDeltaY(b) || getDeltaX(a) - getDeltaX(b))[0]?.token;
  }
}
