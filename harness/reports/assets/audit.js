
// A test suite's audit.

byId("controls").addEventListener("submit", event => event.preventDefault());
byId("search").addEventListener("input", ({target}) => {
  const wanted = target.value.trim().toLowerCase();
  for (const site of byId("sites").tBodies) site.hidden = !site.textContent.toLowerCase().includes(wanted);
});
