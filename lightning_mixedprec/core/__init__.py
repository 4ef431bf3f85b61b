"""Small tools that every layer uses: names, dtypes, settings as typed, DTensors and patches."""
