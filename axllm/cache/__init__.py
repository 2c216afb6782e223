"""Known prefixes of prompts: on the device, in host memory, and on disk."""
