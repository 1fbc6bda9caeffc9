// What outlives a reload. It belongs to the tab, and ends with it.

const VERSION = 1;

/** Undefined if there is nothing, or if it is of another version. */
export function load(name) {
  try {
    const stored = JSON.parse(sessionStorage.getItem(`farstage.${name}`));
    return stored?.version === VERSION ? stored.value : undefined;
  } catch {
    return undefined;
  }
}

/** Says whether it could: a browser's storage may be full or switched off. */
export function save(name, value) {
  try {
    // First, so that a failure does not leave an older value to come back.
    sessionStorage.removeItem(`farstage.${name}`);
    sessionStorage.setItem(`farstage.${name}`, JSON.stringify({ version: VERSION, value }));
    return true;
  } catch {
    return false;
  }
}
