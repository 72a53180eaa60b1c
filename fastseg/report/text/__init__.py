"""Tables as text: for terminals, Markdown and LaTeX."""
