"""Who runs, in which pass; sampling, drafts and beams."""
