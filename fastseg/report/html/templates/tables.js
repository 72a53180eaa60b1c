"use strict";
const byId = (id) => document.getElementById(id);
const collator = new Intl.Collator(undefined, { numeric: true });
const articles = [...document.querySelectorAll("article")];

// Null values sort last in both directions.
function makeComparator(getKey, direction) {
  return (first, second) => {
    const [a, b] = [getKey(first), getKey(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (typeof a === "string" ? collator.compare(a, b) : a - b || 0);
  };
}

function markSorted(heading, direction) {
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
}

// The first click on a heading uses its `data-direction`, which puts the worst values first.
function sortOnClick(table, sortRows) {
  let previousHeading = null, direction = 1;
  table.tHead.addEventListener("click", (event) => {
    const heading = event.target.closest("th");
    if (!heading) return;
    direction = heading === previousHeading ? -direction : Number(heading.dataset.direction ?? 1);
    previousHeading = heading;
    markSorted(heading, direction);
    sortRows(heading.cellIndex, direction);
  });
}

function getCellValue(cell) {
  if (cell.classList.contains("text")) return cell.textContent;
  const text = (cell.firstChild?.textContent ?? "").replace(/^[[<]|,(?=\d)/g, "");
  const value = parseFloat(text.replace("inf", "Infinity"));
  return Number.isNaN(value) ? null : value;
}

function makeSortable(table) {
  const body = table.tBodies[0], rows = [...body.rows], firstTexts = rows.map((row) => row.cells[0].textContent);
  sortOnClick(table, (column, direction) => {
    const getKey = "ordered" in table.tHead.rows[0].cells[column].dataset
      ? (row) => firstTexts.indexOf(row.cells[0].textContent)
      : (row) => getCellValue(row.cells[column]);
    const sorted = [...rows].sort(makeComparator(getKey, direction));
    const isTotal = (row) => row.classList.contains("total");
    body.append(...sorted.sort((a, b) => isTotal(a) - isTotal(b)));
  });
}

// An undefined `label` or `method` matches any picture of the case.
function linkToPicture(cell, label, method) {
  const caseId = cell.textContent;
  const article = articles.find(({ dataset }) => dataset.case === caseId &&
    (label ?? dataset.label) === dataset.label && (method ?? dataset.method) === dataset.method);
  if (article) cell.replaceChildren(Object.assign(document.createElement("a"), { href: `#${article.id}`, textContent: caseId }));
}

function linkRowsToPictures(table) {
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  if (!headings.includes("label")) return;
  for (const row of table.tBodies[0].rows) {
    const [label, method, caseCell, casesCell] = ["label", "method", "case", "cases"].map((name) => row.cells[headings.indexOf(name)]);
    if (caseCell ?? casesCell) linkToPicture(caseCell ?? casesCell, label.textContent, method?.textContent);
  }
}

// Pins the leading columns that identify a row, as far as they leave room for the others.
function pinColumns(table) {
  const rows = [...table.rows], maxWidth = table.parentNode.clientWidth * 0.7;
  let left = 0, isPinned = true;
  const offsets = [...rows[0].cells].map((heading) => {
    const offset = left;
    left += heading.getBoundingClientRect().width;
    isPinned &&= !heading.cellIndex || (/^(case|label|method)$/.test(heading.textContent) && left <= maxWidth);
    return isPinned ? `${offset}px` : "";
  });
  for (const row of rows) {
    for (const cell of row.querySelectorAll(".text")) {
      cell.classList.toggle("pinned", Boolean(offsets[cell.cellIndex]));
      cell.style.left = offsets[cell.cellIndex];
    }
  }
}

// Returns copies of `table` that each fit a page, and repeat its text columns.
function splitForPrint(table) {
  const PAGE_CHARACTERS = 128, PADDING = 2, MAX_TEXT_WIDTH = 20;
  const headings = [...table.tHead.rows[0].cells];
  const measureCell = (cell) => Math.max(0, ...[...cell.childNodes].map((node) => node.textContent.length));
  const widths = headings.map((heading, column) => PADDING + Math.min(MAX_TEXT_WIDTH, Math.max(
    ...[...heading.firstChild.childNodes].flatMap((node) => node.textContent.split(" ")).map((word) => word.length + 1),
    ...[...table.tBodies[0].rows].map((row) => measureCell(row.cells[column])))));
  const isText = headings.map((heading) => heading.classList.contains("text"));
  const textWidth = widths.reduce((sum, width, column) => sum + width * isText[column], 0);
  let partCount = 1, usedWidth = textWidth;
  const partOfColumn = widths.map((width, column) => {
    if (isText[column]) return null;
    if (usedWidth > textWidth && usedWidth + width > PAGE_CHARACTERS) [partCount, usedWidth] = [partCount + 1, textWidth];
    usedWidth += width;
    return partCount - 1;
  });
  return Array.from({ length: partCount }, (_, part) => {
    const copy = table.cloneNode(true);
    copy.removeAttribute("id");
    copy.classList.add("print-copy");
    // Chromium does not repeat a header that holds buttons on the following pages.
    for (const button of copy.querySelectorAll("button")) button.replaceWith(...button.childNodes);
    for (const row of copy.rows) {
      for (const cell of [...row.cells].filter((_, column) => (partOfColumn[column] ?? part) !== part)) cell.remove();
    }
    return copy;
  });
}
