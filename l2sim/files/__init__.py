"""Text as people save and type it: encodings, units, named settings and safe writes."""
