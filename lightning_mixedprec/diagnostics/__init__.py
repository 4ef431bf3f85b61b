"""The tracer, the audit and the comparison of precisions. Nothing in a run depends on them."""
