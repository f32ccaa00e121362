"""Text as people save and type it: lines, tables and safe writes."""
