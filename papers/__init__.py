"""One runnable module per paper: `python -m equishard.papers.zero`."""
