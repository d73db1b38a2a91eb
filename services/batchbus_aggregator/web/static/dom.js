// Builds and updates elements. Strings only ever become text, so nothing that a user wrote is read as markup.

const SVG = new Set(["svg", "path", "rect", "title"]);

export function h(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "model") element.model = value;
    else if (value !== false && value != null) set(element, name, value);
  }
  element.append(...present(children));
  return element;
}

// Changes only what differs, so that focus, selection and scrolling outlive an update.
export function update(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((fresh, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName || old.name !== fresh.name) old.replaceWith(fresh);
    else if (old instanceof Text) old.data === fresh.data || (old.data = fresh.data);
    else updateElement(old, fresh);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function updateElement(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) set(old, name, value);
  if (fresh.model) return void (old.model = fresh.model);
  const { value } = fresh;
  update(old, ...fresh.childNodes);
  if (old.matches("select, input:not(:focus)") && old.value !== value) old.value = value;
}

function set(element, name, value) {
  // The Content-Security-Policy forbids style attributes, but not the object model.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

const present = (children) => children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");
