// <node-map>: the canvas, and the cursor that a pointer or the arrow keys move over it.

import { go, nodeLink } from "./address.js";
import { h, update } from "./dom.js";
import { layOut, paint } from "./map-painting.js";
import { count } from "./words.js";

const MOST_IN_TIP = 6;

customElements.define("node-map", class extends HTMLElement {
  #model;
  #layout;
  #place = -1;
  #canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": "Node map. The arrow keys move between nodes, and Enter opens one." });
  #cursor = h("div.cursor", { hidden: "" });
  #tip = h("div.tip", { role: "status", hidden: "" });
  #sizes = new ResizeObserver(() => requestAnimationFrame(this.#draw));

  constructor() {
    super();
    const on = (name, listener) => this.#canvas.addEventListener(name, listener);
    on("pointermove", (event) => this.#point(this.#under(event)));
    on("pointerleave", () => this.#point(-1));
    on("focus", () => this.#canvas.matches(":focus-visible") && this.#point(Math.max(this.#place, 0)));
    on("blur", () => this.#point(-1));
    on("click", (event) => this.#open(this.#under(event)));
    on("keydown", (event) => this.#press(event));
  }

  connectedCallback() {
    this.append(this.#canvas, this.#cursor, this.#tip);
    this.#draw();
    this.#sizes.observe(this);
    addEventListener("themechange", this.#draw);
  }

  disconnectedCallback() {
    this.#sizes.disconnect();
    removeEventListener("themechange", this.#draw);
  }

  get model() {
    return this.#model;
  }

  set model(model) {
    const changed = Object.keys(model).some((name) => model[name] !== this.#model?.[name]);
    this.#model = model;
    if (changed) this.#draw();
  }

  #draw = () => {
    if (!this.clientWidth) return;
    this.#layout = layOut(this.#model.nodes.length, this.clientWidth);
    paint(this.#canvas, this.#layout, this.#model);
    this.#point(this.#place);
  };

  #under({ offsetX, offsetY }) {
    const { columns, across, down } = this.#layout;
    return Math.floor(offsetY / down) * columns + Math.min(Math.floor(offsetX / across), columns - 1);
  }

  #open(place) {
    if (this.#model.nodes[place]) go(nodeLink(this.#model.nodes[place][0]));
  }

  #press(event) {
    const [{ columns }, { length }] = [this.#layout, this.#model.nodes];
    const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, Home: -length, End: length }[event.key];
    if (event.key === "Enter") this.#open(this.#place);
    if (!move || event.altKey) return;
    event.preventDefault();
    this.#point(Math.max(Math.min(this.#place + move, length - 1), 0));
    this.#cursor.scrollIntoView({ block: "nearest" });
  }

  #point(place) {
    const node = this.#model.nodes[(this.#place = place)];
    this.#cursor.hidden = this.#tip.hidden = !node;
    if (!node) return;
    const [name, state, cpus, stripes] = node;
    const { columns, across, down, gap } = this.#layout;
    const [x, y] = [(place % columns) * across, Math.floor(place / columns) * down];
    const used = stripes.reduce((sum, [, held]) => sum + held, 0);
    update(this.#tip,
      h("p", null, h("b", null, name), h("span.quiet", null, ` ${state && `${state}, `}${used} of ${count(cpus, "CPU")}`)),
      stripes.slice(0, MOST_IN_TIP).map(([holder, held]) => {
        const [user, id, job] = this.#model.holders[holder];
        return h("p", null, id ? `${id} ${job}` : "jobs of", h("span.quiet", null, ` ${user}, ${count(held, "CPU")}`));
      }),
      stripes.length > MOST_IN_TIP && h("p.quiet", null, `and ${stripes.length - MOST_IN_TIP} more`));
    this.#cursor.style.cssText = `left:${x}px;top:${y}px;width:${across - gap}px;height:${down - gap}px`;
    this.#tip.style.cssText = `left:${Math.max(Math.min(x, this.clientWidth - this.#tip.offsetWidth), 0)}px;top:${y + down + 4}px`;
  }
});
