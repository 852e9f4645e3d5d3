// The endpoint's answer, or an error with its refusal.
async function post(endpoint, body, type = "application/json") {
  const response = await fetch(`api/${endpoint}`, { method: "POST", headers: { "Content-Type": type }, body });
  if (!response.ok) throw new Error((await response.json()).detail);
  return response.status === 204 ? null : response.json();
}
