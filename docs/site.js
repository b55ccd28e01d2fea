// The search takes a leading dash to mean "without", so it would find no flag such as --summary.
document.addEventListener("input", ({ target }) => {
  if (target.name === "query") target.value = target.value.replace(/(^|\s)-+/g, "$1");
}, true);
