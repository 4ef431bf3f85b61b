"""The parts of `PrecisionAudit`."""
