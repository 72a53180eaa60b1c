
// The case table can be very long, so only the first `limit` rows are added to the DOM.
function showCases(data) {
  const PAGE_SIZE = 200, PRINT_LIMIT = 2000, MEAN = -1, ALL_LABELS = -2;
  const table = byId("case-table"), labelOfRow = data.columns[2];
  const isFailure = (status) => !/^(ok|absent|unannotated)$/.test(status);
  const makeTextColumn = (title, index, names) => ({ title, index, isText: true, getValue: (i) => names[data.columns[index][i]] ?? "all" });
  const labelColumn = makeTextColumn("label", 2, data.labels), methodColumn = makeTextColumn("method", 0, data.methods);
  const statusColumn = makeTextColumn("status", 3, data.statuses);
  statusColumn.getKey = (i) => `${isFailure(statusColumn.getValue(i)) ? "a" : "b"} ${statusColumn.getValue(i)}`;
  const columns = [
    makeTextColumn("case", 1, data.cases),
    ...(data.labels.length ? [labelColumn] : []),
    ...(data.methods.length > 1 ? [methodColumn] : []),
    statusColumn,
    ...data.metrics.map((title, m) => ({
      title, index: 4 + m, digits: data.digits[m], direction: data.directions[m],
      marked: new Set(data.marked[m]), getValue: (i) => data.columns[4 + m][i],
    })),
  ];
  const textColumns = columns.filter((column) => column.isText);
  const rowIndices = labelOfRow.map((_, i) => i);
  const normalizeText = (text) => text.toLowerCase().trim().split(/\s+/).join(" ");
  let limit = PAGE_SIZE;

  function addCell(row, column, rowIndex) {
    const cell = row.insertCell(), value = column.getValue(rowIndex);
    if (column.isText) {
      cell.className = column === statusColumn && isFailure(value) ? "text bad" : "text";
      cell.textContent = value;
    } else if (value === null) {
      cell.textContent = "–";
    } else {
      cell.textContent = (value / 10 ** column.digits).toFixed(column.digits) + (column.marked.has(rowIndex) ? "†" : "");
    }
  }

  // Returns the matching rows, and a description of the labels that they cover.
  function filterRows(query, label) {
    const words = query.split(" ").filter(Boolean);
    const isMatch = (i) => words.every((word) => textColumns.some((column) => column.getValue(i).toLowerCase().includes(word)));
    const isExact = (name) => normalizeText(name) === query;
    const namedLabel = data.labels.findIndex(isExact);
    if (label < 0 && namedLabel >= 0 && ![...data.cases, ...data.methods].some(isExact)) label = namedLabel;
    const matches = rowIndices.filter((i) => (label === ALL_LABELS ? labelOfRow[i] !== MEAN : labelOfRow[i] === label) && isMatch(i));
    // A mean over labels holds no label's name, so the search continues in the labels' own rows.
    if (label === MEAN && !matches.length && data.labels.length) return filterRows(query, ALL_LABELS);
    return [matches, label === MEAN ? "mean over labels" : label === ALL_LABELS ? "every label" : `label ${data.labels[label]}`];
  }

  function renderRows(rowLimit) {
    const query = byId("search").value;
    const [matches, scope] = filterRows(normalizeText(query), Number(byId("label").value));
    const body = table.tBodies[0];
    body.replaceChildren();
    for (const rowIndex of matches.slice(0, rowLimit)) {
      const row = body.insertRow();
      for (const column of columns) addCell(row, column, rowIndex);
      linkToPicture(row.cells[0], data.labels[labelOfRow[rowIndex]], methodColumn.getValue(rowIndex));
    }
    const count = `${body.rows.length.toLocaleString("en")} of ${matches.length.toLocaleString("en")} rows`;
    byId("count").textContent = count;
    byId("filter-statement").textContent = `Filter: ${scope}${query.trim() ? `, matching “${query}”` : ""}. ${count}.`;
    byId("more").hidden = matches.length <= limit;
    pinColumns(table);
  }

  const headings = table.tHead.insertRow();
  for (const column of columns) {
    const heading = headings.appendChild(document.createElement("th"));
    heading.scope = "col";
    heading.className = column.isText ? "text" : "";
    heading.dataset.direction = column.direction ?? 1;
    heading.appendChild(document.createElement("button")).textContent = column.title;
    if (column.index === data.order[0]) markSorted(heading, data.order[1]);
  }
  byId("label").append(new Option("Mean over labels", MEAN), new Option("Every label", ALL_LABELS));
  data.labels.forEach((name, index) => byId("label").append(new Option(name, index)));
  sortOnClick(table, (index, direction) => {
    rowIndices.sort(makeComparator(columns[index].getKey ?? columns[index].getValue, direction));
    renderRows(limit);
  });
  for (const id of ["search", "label"]) byId(id).addEventListener("input", () => renderRows(limit = PAGE_SIZE));
  byId("more").addEventListener("click", () => renderRows(limit *= 2));
  // After Back or a reload, browsers restore the controls' values without an input event.
  addEventListener("pageshow", () => { renderRows(limit); setTimeout(() => renderRows(limit)); });
  addEventListener("beforeprint", () => renderRows(Math.max(limit, PRINT_LIMIT)));
  addEventListener("afterprint", () => renderRows(limit));
  renderRows(limit);
}
