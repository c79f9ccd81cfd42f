// Shows a point's exact figures on hover, touch and focus. Tab reaches each chart, and the arrow keys move within it.
const tip = document.body.appendChild(Object.assign(document.createElement("div"), { id: "tip", hidden: true }));
const STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };
const GAP = 6;

function showTip(spot) {
  tip.textContent = spot.getAttribute("aria-label");
  tip.hidden = false;
  tip.style.left = "0";
  const box = spot.getBoundingClientRect();
  const mostLeft = document.documentElement.clientWidth - tip.offsetWidth - GAP;
  const left = Math.max(GAP, Math.min(box.left + (box.width - tip.offsetWidth) / 2, mostLeft));
  const above = box.top - tip.offsetHeight - GAP;
  tip.style.left = `${scrollX + left}px`;
  tip.style.top = `${scrollY + (above > 0 ? above : box.bottom + GAP)}px`;
}

function hideTip() {
  tip.hidden = true;
}

for (const group of document.querySelectorAll(".spots")) {
  const spots = [...group.children];
  spots.forEach((spot, place) => {
    // The title is what shows without this script. It would now be a second tip.
    spot.setAttribute("aria-label", spot.textContent);
    spot.replaceChildren();
    spot.setAttribute("role", "img");
    spot.setAttribute("tabindex", place ? -1 : 0);
    for (const name of ["mouseenter", "focus"]) spot.addEventListener(name, () => showTip(spot));
    for (const name of ["mouseleave", "blur"]) spot.addEventListener(name, hideTip);
    spot.addEventListener("keydown", (event) => {
      if (event.key === "Escape") hideTip();
      if (!(event.key in STEPS)) return;
      event.preventDefault();
      spots.at((place + STEPS[event.key]) % spots.length).focus();
    });
  });
}
