"""Writes the generated pages as Markdown that reads the same on GitHub and in the site."""
