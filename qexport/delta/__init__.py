"""Updates that carry only what changed, and are checked in full before an engine loads them."""
