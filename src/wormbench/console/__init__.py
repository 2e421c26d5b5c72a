"""The options and output functions that commands share."""
