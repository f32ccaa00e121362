"""Text as people save and type it: encodings, tables and safe writes."""
