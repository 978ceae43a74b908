"""This package holds the records, protocols and settings that the other packages share."""
