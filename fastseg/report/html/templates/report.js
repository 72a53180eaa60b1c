
for (const table of document.querySelectorAll("table.sortable")) {
  makeSortable(table);
  linkRowsToPictures(table);
}
showCases(JSON.parse(byId("case-data").textContent));

// It fires when a table is first laid out, as when its section is unfolded, and on every resize.
const resizeObserver = new ResizeObserver((entries) => entries.forEach(({ target }) => pinColumns(target.firstElementChild)));
for (const container of document.querySelectorAll(".scroll")) resizeObserver.observe(container);

for (const link of document.querySelectorAll("a.save")) link.href = link.closest("figure").querySelector("img").src;

// In a notebook's frame, a link to a fragment would resolve against the notebook's own URL.
document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  if (!link || location.protocol !== "about:") return;
  event.preventDefault();
  byId(link.getAttribute("href").slice(1)).scrollIntoView();
});

let foldedSections = [];
addEventListener("beforeprint", () => {
  foldedSections.push(...document.querySelectorAll("details:not([open])"));
  for (const section of foldedSections) section.open = true;
  for (const copy of document.querySelectorAll(".print-copy")) copy.remove();
  for (const table of document.querySelectorAll("table")) table.after(...splitForPrint(table));
});
addEventListener("afterprint", () => {
  for (const section of foldedSections) section.open = false;
  foldedSections = [];
  for (const copy of document.querySelectorAll(".print-copy")) copy.remove();
});

byId("copy").addEventListener("click", async () => {
  getSelection().selectAllChildren(byId("paragraph"));
  // The text stays selected where a browser keeps the clipboard from a local file.
  await navigator.clipboard?.writeText(byId("paragraph").textContent).then(
    () => { byId("copy").textContent = "Copied"; }, () => {});
});
