"""Layer tables: measured times, one layer a row. See docs/guides/layer-tables.md."""

from itercast_tracegen.importers.layer_table.graph import read_layer_table, unsized_rows

__all__ = ["read_layer_table", "unsized_rows"]
