"""The small, bounded language of a spec's expressions and formulas."""
