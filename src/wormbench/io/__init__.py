"""Archives, tables, atomic files, digests and dataset directories."""
