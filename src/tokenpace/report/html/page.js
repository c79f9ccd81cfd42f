// Unfolds sections for links and for print, and copies commands.
function unfold(hash) {
  document.getElementById(hash.slice(1))?.querySelector("details")?.setAttribute("open", "");
}

unfold(location.hash);
addEventListener("hashchange", () => unfold(location.hash));
for (const link of document.querySelectorAll("nav a")) link.addEventListener("click", () => unfold(link.hash));
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((one) => (one.open = true)));

for (const button of document.querySelectorAll(".command button")) {
  button.addEventListener("click", async () => {
    const command = button.parentElement.querySelector("pre");
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP may not write to the clipboard.
      getSelection().selectAllChildren(command);
      button.textContent = "Selected: now copy it";
    }
  });
}
