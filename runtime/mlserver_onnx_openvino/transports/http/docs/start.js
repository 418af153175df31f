// The OpenAPI document names the models, so it needs the API key if the server has one.
// The key stays in this page's memory.
const login = document.getElementById("login");

async function showRoutes(key) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch("openapi.json", { headers });
  login.hidden = reply.ok;
  if (!reply.ok) {
    document.getElementById("problem").textContent = key ? "The key is wrong." : "";
    return;
  }
  const spec = await reply.json();
  spec.servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];
  const page = SwaggerUIBundle({
    spec,
    dom_id: "#routes",
    tryItOutEnabled: true,
    defaultModelsExpandDepth: -1,
    validatorUrl: null,
    onComplete: () => key && page.preauthorizeApiKey("key", key),
  });
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  showRoutes(document.getElementById("key").value);
});
showRoutes();
