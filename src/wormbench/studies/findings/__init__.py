"""The findings page: its measurements and their presentation."""
