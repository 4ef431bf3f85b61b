"""Other libraries' private APIs, and Lightning's classes. No state, and no import of our other packages."""
