"""One layout for every table, with a form for the terminal, for Markdown and for HTML."""
