"""Tables and figures, shared by the terminal, the HTML report and the Space."""
