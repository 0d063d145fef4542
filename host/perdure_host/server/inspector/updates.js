// The tab that lists an agent's updates, newest first.

import { formatDateTime, h, redraw, renderBadge, renderNote, renderTable } from "./dom.js";

const COLUMNS = ["Asked for", "To revision", "Mode", "Status", "Details"];

export class Updates {
  #body = h("div.scroll", { tabindex: 0 }, renderNote("Loading…"));
  element = h("div.panel", {}, this.#body);

  refresh({ updates }) {
    redraw(this.#body, updates, () => {
      if (updates.length) return renderTable(COLUMNS, updates.map(renderCells).reverse());
      return renderNote("The oplog records no update. A dry run is not recorded, nor is an update that is refused before it starts.");
    });
  }
}

function renderCells({ time, to, mode, status, code, details }) {
  return [formatDateTime(time), to, mode, renderBadge(status), code && h("pre", {}, h("b", {}, code), "\n", details)];
}
