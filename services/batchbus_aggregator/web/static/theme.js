// Light or dark: the system's choice, until the viewer makes one.

const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");
const announce = () => dispatchEvent(new Event("themechange"));

root.style.colorScheme = localStorage.getItem("theme") ?? "";
system.addEventListener("change", announce);

export function switchTheme() {
  const dark = root.style.colorScheme ? root.style.colorScheme === "dark" : system.matches;
  localStorage.setItem("theme", (root.style.colorScheme = dark ? "light" : "dark"));
  announce();
}
