"""JSON schemas, and the grammars that enforce them."""
