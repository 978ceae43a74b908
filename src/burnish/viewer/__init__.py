"""The page that shows runs, live from a local server or as one file. It reads run folders, and loads no torch."""
