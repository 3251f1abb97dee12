"""Results as files: the HTML report, Markdown and the exports."""
