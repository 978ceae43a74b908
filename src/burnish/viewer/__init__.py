"""The viewer shows runs on a page, from a local server or as one file. It reads run folders, and loads no torch."""
