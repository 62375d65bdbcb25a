"""The live view of a peer: `live` gathers a `scene`, which `layout` draws on a `terminal`."""
