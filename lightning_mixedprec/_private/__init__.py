"""Every use of another library's private API, one file for each part that we reach into."""
