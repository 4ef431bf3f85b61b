"""`PrecisionAudit` and its parts."""
