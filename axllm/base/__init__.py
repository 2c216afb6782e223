"""The values that all parts share: errors, files, tensors, options, messages and results."""
