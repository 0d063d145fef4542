// The dialog that reverts an agent, after it has shown what that undoes.

import { requestJson } from "./admin.js";
import { Dialog } from "./dialog.js";
import { formatCount, h } from "./dom.js";

function renderSummaries(title, summaries, total) {
  const items = summaries.map(({ subject, text }) => h("li", {}, h("code", {}, h("b", {}, subject), " ", text)));
  const rest = total > items.length && h("li", {}, `and ${formatCount(total - items.length)} more`);
  return h("section", {}, h("b", {}, `${title}: ${formatCount(total)}`), h("ul", {}, items, rest));
}

/** Reverts to the last point between invocations at or before the index `to`. Without `to`, reverts one invocation. */
export function openRevertDialog({ id }, to) {
  const dialog = new Dialog("Revert", id);

  function showPreview(preview) {
    dialog.setBody(
      h("p", {}, `The state and files return to index ${preview.to}, on revision ${preview.revision}. This is permanent.`),
      renderSummaries("Invocations to undo", preview.invocations, preview.invocation_count),
      preview.write_count > 0 && renderSummaries("Remote writes whose effects remain", preview.writes, preview.write_count),
      h("p", {}, "Timers that these invocations set are withdrawn, unless they have fired. Calls queued by others still run."),
    );
    dialog.setAction("Revert", () => revert(preview), { isDestructive: true });
  }

  async function revert(confirmed) {
    const preview = await requestJson("preview_revert", { agent: id, to: confirmed.to });
    if (JSON.stringify(preview) !== JSON.stringify(confirmed)) {
      showPreview(preview);
      throw new Error("The agent has run since the preview. Nothing was reverted. Check the new list, and confirm again.");
    }
    const result = await requestJson("revert", { agent: id, to: preview.to });
    const counts = `Calls still queued: ${result.queued}. Calls dropped: ${result.dropped.length}.`;
    dialog.finish(`Reverted to index ${result.to}. ${counts} Remote writes not undone: ${result.not_undone.length}.`);
  }

  dialog.run(async () => showPreview(await requestJson("preview_revert", { agent: id, to })));
}
