// The files of a job's workspace, or of a step: those in its sandbox, or else those that it has stored.

import { asProblem, request } from "./api.js";
import { h, update } from "./dom.js";
import { bytes, counted, moment } from "./format.js";
import { card, choice, emptyState, entry, problemState, table } from "./parts.js";
import { address, chosen, chosenNumber, hereWith, pin } from "./place.js";

/** @typedef {{path: string, step?: string, index?: number}} Source */

/**
 * @param {JobPage} job
 * @param {Step | undefined} shown
 */
export function filesTab({ report, timeline, hasWorkspace, version }, shown) {
  const sandbox = chosen("sandbox") || (hasWorkspace ? "" : (shown?.name ?? ""));
  const size = timeline[report.steps.findIndex((step) => step.name === sandbox)]?.size;
  /** @type {[string, string][]} */
  const places = report.steps.map(({ name }) => [name, `Sandbox of ${name}`]);
  if (hasWorkspace) places.unshift(["", "Workspace"]);
  const index = chosenNumber("index");
  pin({ sandbox });
  const controls = [
    choice("Place", places, sandbox, (sandbox) => ({ sandbox, index: "", path: "" })),
    size && entry("Index", { type: "number", min: 0, max: size - 1, value: index }, (index) => ({ index })),
  ];
  const source = JSON.stringify({ path: chosen("path"), step: sandbox || undefined, index: size ? index : undefined });
  const list = h("file-list", { "data-key": `${version.uid} ${source}`, "data-source": source, tabindex: -1 });
  return card(crumbs(chosen("path")), h("div.controls", {}, controls), list);
}

/** @param {string} path */
function crumbs(path) {
  const names = path.split("/").filter((name) => name !== "");
  const links = names.map((name, position) => {
    return [" / ", h("a", { href: hereWith({ path: names.slice(0, position + 1).join("/") }) }, name)];
  });
  return h("span", {}, h("a", { href: hereWith({ path: "" }) }, "Files"), links);
}

/** Names the job that reads a workspace, so that a repeated request starts no second one. */
function newReaderId() {
  return crypto.randomUUID().slice(-12);
}

class FileList extends HTMLElement {
  #listing = h("div");
  #status = h("span", { role: "status" });
  #jobPath = location.pathname;

  connectedCallback() {
    const again = h("button.button", { onclick: () => void this.#list() }, "Refresh");
    this.append(this.#listing, h("div.pager", {}, this.#status, again));
    // The focus is moved here, since the link that had the focus has just been removed.
    if (document.activeElement === document.body) this.focus({ preventScroll: true });
    void this.#list();
  }

  /** @returns {Source} */
  get #source() {
    return JSON.parse(this.dataset.source ?? "");
  }

  /**
   * Repeats the request until the reader job has answered, or the user has left.
   * @param {() => Promise<FilesAnswer>} ask
   * @param {() => boolean} isStillWanted
   */
  async #awaitAnswer(ask, isStillWanted = () => true) {
    let answer = await ask();
    while (answer.waiting !== null && isStillWanted()) {
      update(this.#status, `Waiting for a small job that reads the workspace: ${answer.waiting}`);
      answer = await ask();
    }
    return answer;
  }

  async #list() {
    const path = address(`${this.#jobPath}/files`, { ...this.#source, reader: newReaderId() });
    update(this.#status, "Reading…");
    try {
      const { waiting, entries, leftOut, problems } = await this.#awaitAnswer(
        () => request(path),
        () => this.isConnected,
      );
      // An unwanted reader job is ended, since a namespace may have only a few.
      if (waiting !== null) await request(`${path}&action=close`);
      const nothing = emptyState("This folder is empty", "Refresh once the step has written something.");
      update(this.#listing, entries.length > 0 ? this.#table(entries) : nothing);
      const more = leftOut > 0 ? `${counted(leftOut, "more name")} can be seen with gpujob ls.` : "";
      update(this.#status, [more, ...problems].join(" "));
    } catch (error) {
      update(this.#listing, problemState(asProblem(error)));
      update(this.#status, "");
    }
  }

  /** @param {FileEntry[]} entries */
  #table(entries) {
    /** @param {FileEntry} file */
    const pathOf = (file) => [this.#source.path, file.path].filter((part) => part !== "").join("/");
    /** @param {FileEntry} file */
    const name = (file) => {
      if (file.kind === "other") return file.path;
      if (file.kind !== "file") {
        return h("a.name", { href: hereWith({ path: pathOf(file) }) }, file.path, file.kind === "folder" ? "/" : " →");
      }
      const onclick = () => void this.#download(pathOf(file));
      return h("button.link", { onclick, title: "Download" }, file.path || this.#source.path);
    };
    return table(entries, (file) => file.path, [
      { title: "Name", kind: "main", cell: name },
      { title: "Size", kind: "number", cell: (file) => (file.kind === "file" ? bytes(file.size) : "–") },
      { title: "Modified", kind: "number", cell: (file) => moment(file.modified * 1000) },
    ]);
  }

  /** @param {string} path */
  async #download(path) {
    const query = { ...this.#source, path, reader: newReaderId() };
    update(this.#status, `Preparing ${path}…`);
    try {
      const { ticket } = await this.#awaitAnswer(() => request(`${this.#jobPath}/files`, query));
      if (ticket) h("a", { href: `/download/${ticket}`, download: true }).click();
      update(this.#status, `Your browser is downloading ${path}.`);
    } catch (error) {
      update(this.#status, h("span.trouble", {}, `${path} cannot be downloaded: ${asProblem(error).message}`));
    }
  }
}

customElements.define("file-list", FileList);
