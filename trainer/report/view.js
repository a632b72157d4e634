// Decides which sets are shown, and keeps that view in the address, as in `#sets&find=code&all=1`.
// It goes in the fragment because that works for a file and is never sent to a server.
"use strict";

const nav = document.querySelector("nav");
const filter = document.getElementById("filter");
const switches = { all: document.getElementById("show-all"), change: document.getElementById("show-change") };
const links = new Map([...nav.querySelectorAll("a")].map((link) => [link, link.hash.slice(1)]));
const sections = [...document.querySelectorAll("section")];
const setSections = sections.filter((section) => section.querySelector("[data-set]"));

const noMatch = document.createElement("p");
noMatch.className = "card no-match";
noMatch.setAttribute("role", "status");

const isShown = (element) => element.getClientRects().length > 0;
const belowNav = (element) => element.getBoundingClientRect().top - nav.offsetHeight;
const matchesIn = (section) => [...section.querySelectorAll("[data-set]:not([hidden])")];
const addressed = () => new URLSearchParams(location.hash.slice(1));
const addressedSection = () => sections.find((section) => addressed().has(section.id));

function address(sectionId) {
  const parts = sectionId ? [sectionId] : [];
  if (filter?.value) parts.push(new URLSearchParams({ find: filter.value }));
  for (const [key, box] of Object.entries(switches)) if (box?.checked) parts.push(`${key}=1`);
  return `#${parts.join("&")}`;
}

function showView() {
  const wanted = filter?.value.trim().toLowerCase() ?? "";
  const everySet = wanted !== "" || Boolean(switches.all?.checked);
  document.body.classList.toggle("show-all", everySet);
  for (const element of document.querySelectorAll("[data-set]")) {
    element.hidden = !element.dataset.set.toLowerCase().includes(wanted);
  }
  for (const part of document.querySelectorAll(".of-sets")) part.hidden = matchesIn(part).length === 0;

  // The first section holds the headline, so it stays, and says why it is empty.
  const [first, ...rest] = setSections;
  for (const section of rest) section.hidden = matchesIn(section).length === 0;
  noMatch.remove();
  if (first && matchesIn(first).length === 0) {
    const elsewhere = rest.some((section) => !section.hidden);
    noMatch.textContent = elsewhere ? "The matches are further down." : `No set matches “${filter.value.trim()}”.`;
    first.append(noMatch);
  }
  for (const [link, id] of links) {
    link.href = address(id);
    link.hidden = document.getElementById(id).hidden;
  }
  const detail = { wanted, everySet, change: Boolean(switches.change?.checked) };
  document.dispatchEvent(new CustomEvent("viewchange", { detail }));
}

function scrollToTopOf(section) {
  // The bar's height depends on how it wraps.
  section.style.setProperty("--nav-height", `${nav.offsetHeight}px`);
  if (section === sections[0]) window.scrollTo(0, 0);
  else section.scrollIntoView();
}

// An entry of the history that the reader has seen has a state, and the browser restores its scroll.
const SEEN = { seen: true };
const saveView = () => history.replaceState(SEEN, "", address(addressedSection()?.id));

function loadView() {
  if (filter) filter.value = addressed().get("find") ?? "";
  for (const [key, box] of Object.entries(switches)) if (box) box.checked = addressed().get(key) === "1";
  showView();
  if (history.state) return;
  if (addressedSection()) scrollToTopOf(addressedSection());
  history.replaceState(SEEN, "");
}

// Where the last search began. A typo that hides that section does not lose the reader's place.
let search = { section: null, scrollY: null };

function showMatches() {
  const reading = sections.findLast((section) => isShown(section) && belowNav(section) < innerHeight / 3);
  const began = scrollY === search.scrollY ? search.section : (reading ?? sections[0]);
  showView();
  const section = [began, ...setSections].find((candidate) => matchesIn(candidate).length) ?? setSections[0];
  scrollToTopOf(section);
  // On a phone, a section's heading and lead can fill the screen.
  const match = matchesIn(section).find(isShown) ?? noMatch;
  const lowest = 0.7 * innerHeight - nav.offsetHeight;
  if (belowNav(match) > lowest) window.scrollBy(0, belowNav(match) - lowest);
  search = { section: began, scrollY };
  saveView();
}

// Applies a switch while `anchor` stays where it is on the screen, though the page above it changes.
function switchView(anchor) {
  const before = anchor && belowNav(anchor);
  showView();
  if (anchor && isShown(anchor)) window.scrollBy(0, belowNav(anchor) - before);
  saveView();
}

const firstOnScreen = () =>
  [...document.querySelectorAll("h1, h2, [data-set]:not([data-extra])")].find((e) => isShown(e) && belowNav(e) >= 0);

filter?.addEventListener("input", showMatches);
switches.all?.addEventListener("change", () => switchView(firstOnScreen()));
switches.change?.addEventListener("change", () => switchView(switches.change));

for (const more of document.querySelectorAll(".more")) {
  more.querySelector("button").addEventListener("click", () => {
    switches.all.checked = true;
    switchView(more.previousElementSibling);
  });
}

for (const [link, id] of links) {
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // opens in another tab
    event.preventDefault();
    history.pushState(SEEN, "", address(id));
    scrollToTopOf(document.getElementById(id));
  });
}

window.addEventListener("popstate", loadView);
loadView();
