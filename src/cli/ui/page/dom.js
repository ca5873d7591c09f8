// Builds elements, and updates those on the page. Text only ever becomes text nodes, and is never parsed as markup.

const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit"];

/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => void)>} Attributes */

/**
 * @param {string} tag A name, and then any classes, as in "td.number".
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const [name = "", ...classes] = tag.split(".");
  return fill(document.createElement(name), { class: classes.join(" ") || undefined, ...attributes }, children);
}

/**
 * @param {string} name
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(name, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

/**
 * @template {HTMLElement | SVGElement} Made
 * @param {Made} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      Reflect.set(element, name, value);
    } else if (value !== undefined && value !== false) {
      setAttribute(element, name, value === true ? "" : String(value));
    }
  }
  element.append(...nodesOf(children));
  return element;
}

/**
 * Sets a style through the style object, because the page's content policy refuses a style attribute.
 * @param {HTMLElement | SVGElement} element
 * @param {string} name
 * @param {string} value
 */
function setAttribute(element, name, value) {
  if (name === "style") {
    element.style.cssText = value;
  } else {
    element.setAttribute(name, value);
  }
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (child instanceof Node) return [child];
  if (child === false || child === null || child === undefined || child === "") return [];
  return [document.createTextNode(String(child))];
}

/** @param {Node} node */
function kindOf(node) {
  return node instanceof Element ? `${node.tagName} ${node.getAttribute("data-key") ?? ""}` : "text";
}

/**
 * Gives `parent` these children, and keeps each node that it can, so that focus, selection and scrolling survive.
 * @param {Element} parent
 * @param {Child} children
 */
export function update(parent, children) {
  const spare = Map.groupBy([...parent.childNodes], kindOf);
  const wanted = nodesOf(children).map((fresh) => {
    const old = spare.get(kindOf(fresh))?.shift();
    if (!old) return fresh;
    updateNode(old, fresh);
    return old;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) {
      next = next.nextSibling;
    } else {
      parent.insertBefore(node, next);
    }
  }
}

/**
 * @param {Node} old
 * @param {Node} fresh
 */
function updateNode(old, fresh) {
  if (!(old instanceof HTMLElement || old instanceof SVGElement) || !(fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  const value = fresh instanceof HTMLInputElement || fresh instanceof HTMLSelectElement ? fresh.value : undefined;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const attribute of fresh.attributes) {
    if (old.getAttribute(attribute.name) !== attribute.value) setAttribute(old, attribute.name, attribute.value);
  }
  // A custom element's children are left alone, since the element draws them itself.
  if (old.localName.includes("-")) return;
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(fresh, name));
  update(old, [...fresh.childNodes]);
  if (value !== undefined && old !== document.activeElement) Reflect.set(old, "value", value);
}

/** @param {Event} event */
export function fieldValue(event) {
  return /** @type {HTMLInputElement | HTMLSelectElement} */ (event.target).value;
}
