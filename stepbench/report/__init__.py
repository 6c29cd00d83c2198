"""Views of result records: terminal tables, HTML and Markdown."""
