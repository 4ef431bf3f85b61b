"""Tables, plots and pages, with no dependency. All text that goes in stays text."""
