"""One reader per file format or in-memory container."""
